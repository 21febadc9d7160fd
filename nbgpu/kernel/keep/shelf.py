"""Where stashes lie, which notebook each belongs to, and when they go.

A stash is a folder named `TIME-NOTEBOOK-KERNEL`, so that finding a notebook's stashes opens no file. While it is being
written or removed its name has a suffix, and nothing reads it.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import sys
import time
from pathlib import Path
from typing import Any, Iterator, NamedTuple

from nbgpu.journal import Unreadable, files
from nbgpu.model import Record
from nbgpu.model.quick import quick_dataclass
from nbgpu.runtime.own_run import OwnRun
from nbgpu.units import BadInput, format_duration

FOLDER_VARIABLE = "NBGPU_KEEP_DIR"
KEPT_SECONDS = 7 * 86400

_ABANDONED_SECONDS = 3600
_NAME = r"([0-9a-f]{16})-([0-9a-f]{16})-([0-9a-f]{16})(\.partial|\.removed)?"
_TOPIC = "kept"


class Place(NamedTuple):
    """One finished stash's folder."""

    folder: Path
    time: float

    @property
    def id(self) -> str:
        """What the user types after `--from`."""
        return self.folder.name[:12]

    def is_awaited(self) -> bool:
        """Whether a plain `%gpu_restore` would bring anything from it."""
        from nbgpu.kernel.keep.stash import Stash  # most kernels load with nothing kept

        with contextlib.suppress(Unreadable):  # restoring says why
            stash = Stash(self.folder)
            return any(variable.name not in stash.outdated for variable in stash.variables)
        return True

    def remove(self) -> None:
        doomed = self.folder.with_name(self.folder.name + ".removed")
        with contextlib.suppress(OSError):
            self.folder.rename(doomed)
            shutil.rmtree(doomed)


@quick_dataclass(frozen=True)
class _Roots(Record):
    """Where a notebook has kept variables. A cell may have set the variables that decide it, and those do not last."""

    folders: tuple[str, ...]


class Shelf:
    def __init__(self, shell: Any, run: OwnRun) -> None:
        launch_folder, notebook = shell.starting_dir, run.journal.info.notebook
        self.notebook = notebook and os.path.realpath(os.path.join(launch_folder, notebook))
        self._store = run.store
        # The path finds a stash from a new kernel; the kernel's id finds it after the notebook was renamed.
        self._kernel_key = _digest(run.kernel_id or launch_folder)
        self._notebook_key = _digest(self.notebook) if self.notebook else self._kernel_key

    def own(self) -> list[Place]:
        """This notebook's stashes, newest first."""
        return self._places(own=True)

    def of_other_notebooks(self) -> list[Place]:
        return self._places(own=False)

    def reminder(self) -> str | None:
        """A clause for the load line if variables await this notebook."""
        self.prune()
        ages = [format_duration(max(0, time.time() - place.time)) for place in self.own() if place.is_awaited()]
        return f"%gpu_restore brings back the variables kept {ages[0]} ago" if ages else None

    def has_disk(self) -> bool:
        with contextlib.suppress(BadInput):
            return bool(self.writable_root())
        return False

    def writable_root(self) -> Path:
        roots = _usual_roots()[:1] if os.environ.get(FOLDER_VARIABLE) else _usual_roots()
        for root in roots:
            if not _is_in_ram(root):
                return root
        raise BadInput(
            f"Nothing was kept, because {roots[0]} is in RAM (tmpfs); "
            f"name a folder on a disk first, like %env {FOLDER_VARIABLE}=/scratch/me."
        )

    @contextlib.contextmanager
    def new_stash(self) -> Iterator[Path]:
        """A private folder to fill. It becomes a stash only if the block finishes."""
        root = self.writable_root()
        files.make_private_folder(root)
        self._remember(root)
        newest = max((int(place.folder.name[:16], 16) for place in self.own()), default=0)
        name = f"{max(time.time_ns(), newest + (1 << 16)):016x}-{self._notebook_key}-{self._kernel_key}"
        partial = root / f"{name}.partial"
        partial.mkdir(mode=0o700)
        try:
            yield partial
            partial.rename(root / name)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def prune(self) -> None:
        """Removes stashes past their time, and what a killed kernel left half written or half removed."""
        for folder, match in self._entries():
            age, suffix = time.time() - _last_written(folder), match[4]
            if suffix == ".removed" or (suffix and (match[3] == self._kernel_key or age > _ABANDONED_SECONDS)):
                shutil.rmtree(folder, ignore_errors=True)
            elif age > KEPT_SECONDS:
                Place(folder, 0).remove()

    def _places(self, own: bool) -> list[Place]:
        places = [
            Place(folder, int(match[1], 16) / 1e9)
            for folder, match in self._entries()
            if not match[4] and own == (match[2] == self._notebook_key or match[3] == self._kernel_key)
        ]
        return sorted(places, key=lambda place: place.folder.name, reverse=True)

    def _entries(self) -> Iterator[tuple[Path, re.Match[str]]]:
        for root in {os.path.realpath(root) for root in (*map(str, _usual_roots()), *self._remembered())}:
            with contextlib.suppress(OSError):
                for match in filter(None, (re.fullmatch(_NAME, name) for name in os.listdir(root))):
                    yield Path(root, match[0]), match

    def _remembered(self) -> list[str]:
        notes = [self._store.get(key, _TOPIC, _Roots) for key in {self._notebook_key, self._kernel_key}]
        return [folder for note in notes if note for folder in note.folders]

    def _remember(self, root: Path) -> None:
        note = _Roots(tuple({str(root), *filter(os.path.isdir, self._remembered())}))
        for key in {self._notebook_key, self._kernel_key}:
            self._store.put(key, _TOPIC, note)


def _usual_roots() -> list[Path]:
    if sys.platform == "win32":
        default = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    else:
        default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    caches = filter(None, (os.environ.get(FOLDER_VARIABLE), os.environ.get("XDG_CACHE_HOME"), default))
    return [Path(os.path.abspath(os.path.expanduser(cache)), "nbgpu", "kept") for cache in caches]


def _is_in_ram(folder: Path) -> bool:
    import psutil  # a tenth of `%load_ext nbgpu`, were it imported above

    real = os.path.join(os.path.realpath(folder), "")
    mounts = [it for it in psutil.disk_partitions(all=True) if real.startswith(os.path.join(it.mountpoint, ""))]
    # Of two mounts on one folder, the later hides the earlier.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype in ("tmpfs", "ramfs", "devtmpfs")


def _last_written(folder: Path) -> float:
    try:
        return max(path.stat().st_mtime for path in (folder, *folder.iterdir()))
    except OSError:
        return time.time()


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]

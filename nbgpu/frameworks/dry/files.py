"""Keeps a dry run from changing or removing any file that was there, and from leaving made-up numbers in new ones."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import shutil
import sys
import tempfile
from typing import Any, Iterable

from nbgpu.frameworks.dry.patching import Replacements
from nbgpu.frameworks.dry.run import Rehearsal

#: The last three took `open` under a name of their own when they were imported.
_OPENERS = {
    "builtins": "open",
    "io": "open",
    "IPython.core.interactiveshell": "io_open",
    "bz2": "_builtin_open",
    "tarfile": "bltn_open",
}
#: These open their files in compiled code.
_WRITERS = (("pyarrow.parquet", "write_table"), ("pyarrow.feather", "write_feather"), ("cv2", "imwrite"))


class Files:
    def __init__(self, run: Rehearsal) -> None:
        self._run = run
        self._new_files: set[str] = set()
        self._new_folders: list[str] = []
        self._decoys: list[str] = []
        #: The new files as they were before any model had run or any made-up value was about, such as a download.
        self._honest: dict[str, object] | None = None

    def protect(self, replacements: Replacements) -> None:
        replacements.callback(self._tidy)
        self._run.on_leak = self._leaked
        for module, name in _OPENERS.items():
            replacements.wrap(sys.modules.get(module), name, self._open)
        replacements.wrap(os, "open", self._open_descriptor)
        replacements.wrap(os, "mkdir", self._make_folder)
        for owner, name in ((os, "remove"), (os, "unlink"), (os, "rmdir"), (os, "truncate"), (shutil, "rmtree")):
            replacements.wrap(owner, name, self._remove)
        for name in ("rename", "replace"):
            replacements.wrap(os, name, self._rename)
        replacements.wrap(os, "system", self._run_nothing)
        for module, name in _WRITERS:
            replacements.wrap(sys.modules.get(module), name, self.skip)
        replacements.wrap(getattr(sys.modules.get("h5py"), "File", None), "__init__", self._open_hdf5)

    def hold_back(self, open_files: Iterable[Any], replacements: Replacements) -> None:
        """Files that were opened before, and the logs."""
        replacements.answer(logging.Logger, "handle")
        for file in open_files:
            if hasattr(file, "__dict__") and not file.closed and file.writable():
                replacements.wrap(file, "write", lambda _, content: len(content))

    def skip(self, *args: object, **kwargs: object) -> None:
        self._run.note(f"Nothing was written or removed for {self._run.where()}.")

    def _run_nothing(self, original: Any, command: object) -> int:
        self._run.note(f"The command at {self._run.where()} was not run.")
        return 0

    def _open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_writing = not set(mode).isdisjoint("wax+") and not isinstance(file, int)
        return original(self._target(file, "x" in mode) if is_writing else file, mode, *args, **kwargs)

    def _open_descriptor(self, original: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC):
            path = self._target(path, bool(flags & os.O_EXCL))
        return original(path, flags, *args, **kwargs)

    def _open_hdf5(self, original: Any, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        if mode != "r" and isinstance(name, (str, bytes, os.PathLike)):
            self.skip()
            name, mode = io.BytesIO(), "w"
        original(file, name, mode, *args, **kwargs)

    def _target(self, path: Any, must_be_new: bool) -> Any:
        if not os.path.exists(path):
            self._new_files.add(_absolute(path))
        elif os.path.isfile(path) and not must_be_new and not self._is_new(path):
            self.skip()
            descriptor, path = tempfile.mkstemp()  # an archive cannot be written to the null device
            os.close(descriptor)
            self._decoys.append(path)
        return path

    def _make_folder(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if not self._run.notes or not os.path.isdir(path):  # its removal may have been skipped
            original(path, *args, **kwargs)
            self._new_folders.append(_absolute(path))

    def _remove(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("dir_fd") is not None or self._is_new(path):  # the first only inside rmtree, of a new folder
            original(path, *args, **kwargs)
        else:
            self.skip()

    def _rename(self, original: Any, source: Any, target: Any, **kwargs: Any) -> None:
        if not self._is_new(source) or (os.path.lexists(target) and not self._is_new(target)):
            self.skip()
            return
        original(source, target, **kwargs)
        old, new = _absolute(source), _absolute(target)

        def moved(path: str) -> str:
            return new + path[len(old) :] if (path + os.sep).startswith(old + os.sep) else path

        self._new_files = set(map(moved, self._new_files))
        self._new_folders = list(map(moved, self._new_folders))

    def _is_new(self, path: Any) -> bool:
        return not isinstance(path, int) and _absolute(path) in (*self._new_files, *self._new_folders)

    def _leaked(self) -> None:
        if self._honest is None:
            self._honest = {path: _state_of(path) for path in self._new_files}

    def _tidy(self) -> None:
        for path in self._decoys:
            os.remove(path)
        for path in self._new_files if self._honest is not None else ():
            if _state_of(path) not in (None, self._honest.get(path)):  # type: ignore[union-attr]
                os.remove(path)
        for folder in reversed(self._new_folders):
            with contextlib.suppress(OSError):  # it holds a file that stays
                os.rmdir(folder)


def _absolute(path: Any) -> str:
    return os.path.realpath(os.fsdecode(path))


def _state_of(path: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns
    return None

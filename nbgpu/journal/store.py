"""The journal's folder, as every reader sees it.

KERNEL_ID.TIME/      one kernel process: info, state, cells, findings, stderr, printed, fault, peak
KERNEL_ID.handover   settings for that kernel's next process
KERNEL_ID.death      the server's verdict on its last death
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from pathlib import Path
from typing import Callable

from nbgpu.journal import files
from nbgpu.journal.files import R, Unreadable
from nbgpu.journal.records import Peak, RunInfo, RunState
from nbgpu.model import CellUse, Finding, Record

KEPT_RUNS = 100
KEPT_SECONDS = 7 * 86400
_RUN_NAME = r".+\.[0-9a-f]{16}"


class Run:
    """One kernel process's files. Reading raises `Unreadable` only where a method says so."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.id = folder.name
        self.stderr_path = folder / "stderr"
        self.printed_path = folder / "printed"
        self.fault_path = folder / "fault"

    @property
    def begun(self) -> float:
        return int(self.id[-16:], 16) / 1e9

    def info(self) -> RunInfo | None:
        """Raises `Unreadable` for a damaged, foreign or newer journal."""
        return files.read_record(self.folder / "info", RunInfo)

    def state(self) -> RunState | None:
        # It is overwritten in place, so a read can meet a write.
        for _ in range(3):
            with contextlib.suppress(Unreadable):
                return files.read_record(self.folder / "state", RunState)
        return None

    def cells(self) -> list[CellUse]:
        return self._lines("cells", CellUse)

    def findings(self) -> list[Finding]:
        return self._lines("findings", Finding)

    def peak(self) -> Peak | None:
        return next(iter(self._lines("peak", Peak)), None)

    def write_peak(self, peak: Peak) -> None:
        with contextlib.suppress(OSError):
            files.replace_file(self.folder / "peak", files.encode(peak))

    def _lines(self, name: str, record_type: type[R]) -> list[R]:
        with contextlib.suppress(Unreadable):
            return files.decode_whole_ones((files.read_tail(self.folder / name) or b"").splitlines(), record_type)
        return []


class Store:
    def __init__(self, folder: Path | None = None) -> None:
        if folder is None:
            from jupyter_core.paths import jupyter_runtime_dir

            folder = Path(jupyter_runtime_dir()) / "nbgpu"
        self.folder = folder

    def create_run(self, kernel_id: str | None) -> Run:
        """Raises OSError where the folder is full, read-only or not private."""
        files.make_private_folder(self.folder)
        run = Run(self.folder / new_run_id(kernel_id))
        run.folder.mkdir(mode=0o700)
        return run

    def runs(self, kernel_id: str | None = None) -> list[Run]:
        """Newest first; of one kernel, or of all."""
        prefix = _file_name(kernel_id) + "." if kernel_id else ""
        names = [name for name in self._names() if name.startswith(prefix) and re.fullmatch(_RUN_NAME, name)]
        return [Run(self.folder / name) for name in sorted(names, key=lambda name: name[-16:], reverse=True)]

    def put(self, kernel_id: str, topic: str, record: Record) -> bool:
        """Leaves a note about a kernel id, and says whether that worked."""
        try:
            files.make_private_folder(self.folder)
            files.replace_file(self._note(kernel_id, topic), files.encode(record))
        except OSError:
            return False
        return True

    def get(self, kernel_id: str, topic: str, record_type: type[R]) -> R | None:
        try:
            return self.read(kernel_id, topic, record_type)
        except Unreadable:
            return None

    def read(self, kernel_id: str, topic: str, record_type: type[R]) -> R | None:
        """As `get`, but raises `Unreadable` for a damaged, foreign or newer note."""
        return files.read_record(self._note(kernel_id, topic), record_type)

    def drop(self, kernel_id: str, topic: str) -> None:
        with contextlib.suppress(OSError):
            self._note(kernel_id, topic).unlink()

    def prune(self, is_live: Callable[[Run], bool]) -> None:
        """Removes what is past `KEPT_SECONDS` or `KEPT_RUNS`, unless its kernel still runs."""
        oldest = time.time() - KEPT_SECONDS
        runs = self.runs()
        for place, run in enumerate(runs):
            last_use = max(_modified(run.folder), _modified(run.folder / "state"))
            if (place >= KEPT_RUNS or last_use < oldest) and not is_live(run):
                shutil.rmtree(run.folder, ignore_errors=True)
        with_runs = {run.id.rpartition(".")[0] for run in runs}
        for name in self._names():
            if name.rpartition(".")[0] not in with_runs and _modified(self.folder / name) < oldest:
                with contextlib.suppress(OSError):
                    (self.folder / name).unlink()

    def _names(self) -> list[str]:
        try:
            return os.listdir(self.folder)
        except OSError:
            return []

    def _note(self, kernel_id: str, topic: str) -> Path:
        return self.folder / f"{_file_name(kernel_id)}.{topic}"


def new_run_id(kernel_id: str | None) -> str:
    return f"{_file_name(kernel_id or f'pid{os.getpid()}')}.{time.time_ns():016x}"


def _file_name(kernel_id: str) -> str:
    return re.sub("[^-0-9A-Za-z]", "_", kernel_id[:100])


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0.0

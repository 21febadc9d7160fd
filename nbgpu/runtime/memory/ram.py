"""This kernel's RAM, cheaply enough to read after every cell."""

from __future__ import annotations

import contextlib
import os

from nbgpu.probes import processes, system


class RamMeter:
    """Keeps /proc/PID/statm open where there is one, since finding that file costs more than reading it."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._statm: int | None = None
        #: The size of the address space at the last reading. None with children, whose own are not looked at.
        self.mapped_pages: int | None = None
        if system.has_proc():
            with contextlib.suppress(OSError):
                self._page_bytes = os.sysconf("SC_PAGE_SIZE")
                self._statm = os.open(f"/proc/{self._pid}/statm", os.O_RDONLY)

    def read(self) -> int | None:
        """Descendants included."""
        pid, statm = os.getpid(), self._statm
        if statm is not None and pid == self._pid and system.has_children() is False:
            try:
                mapped, resident, _ = os.pread(statm, 128, 0).split(None, 2)
                self.mapped_pages = int(mapped)
                return int(resident) * self._page_bytes
            except (OSError, ValueError):  # a cell has closed it
                self._statm = None
        self.mapped_pages = None
        return processes.ram_bytes(pid)

    def close(self) -> None:
        statm, self._statm = self._statm, None
        if statm is not None:
            os.close(statm)

"""Tells that nothing has run since the last reading that could have changed what this process holds on a GPU."""

from __future__ import annotations

import sys
import threading

from nbgpu.frameworks.running import Frameworks
from nbgpu.frameworks.threads import is_users_only_thread
from nbgpu.model import Pool
from nbgpu.runtime.memory.ram import RamMeter

#: tqdm's thread only redraws its bars.
_HARMLESS_THREADS = ("tqdm",)


class Stillness:
    def __init__(self, frameworks: Frameworks, ram: RamMeter) -> None:
        self._frameworks, self._ram = frameworks, ram
        self._marked: tuple[list[Pool], int] | None = None
        self._harmless_threads: list[threading.Thread] = []

    def mark(self, counted: list[Pool]) -> None:
        """Just after the counters and RAM were read."""
        mapped = self._ram.mapped_pages
        self._marked = (counted, mapped) if mapped is not None and self._is_alone() else None

    def disturb(self) -> None:
        self._marked = None

    def has_lasted(self) -> bool:
        """Just after RAM was read. Native threads and timers cannot be listed, but show in counters or mappings."""
        marked = self._marked
        if marked is None or marked[1] != self._ram.mapped_pages:
            return False
        return self._is_alone() and marked[0] == self._frameworks.counted_pools()

    def _is_alone(self) -> bool:
        threads = threading.enumerate()
        if threads != self._harmless_threads:
            if not is_users_only_thread(_HARMLESS_THREADS):
                return False
            self._harmless_threads = threads
        return not _has_users_task()


def _has_users_task() -> bool:
    asyncio = sys.modules.get("asyncio")
    try:
        tasks = asyncio.all_tasks() - {asyncio.current_task()} if asyncio else ()
    except RuntimeError:  # no loop is running
        return False
    frames = (getattr(getattr(task, "_coro", None), "cr_frame", None) for task in tasks)
    return not all(frame and str(frame.f_globals.get("__name__")).startswith("ipykernel.") for frame in frames)

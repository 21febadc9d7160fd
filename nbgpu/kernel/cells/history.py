"""The cells that this kernel has run, and which of them keep growing."""

from __future__ import annotations

import dataclasses
import operator
from collections import deque
from typing import Iterable, NamedTuple

from nbgpu.model import CellUse
from nbgpu.runtime.memory.measurement import RAM_NOISE
from nbgpu.units import MIB

KEPT_CELLS = 1000
GROWING_RUNS = 3
#: For the driver's figure, what is in use in the pools, and RAM.
_NOISE = (0, MIB - 1, RAM_NOISE)


def gpu_kept_bytes(use: CellUse) -> int:
    """A pool that has grown once hides what later runs keep, so what is live in it counts too."""
    in_use = use.in_use_delta_bytes or 0
    return in_use if in_use >= MIB else use.gpu_delta_bytes or 0


class _Streak(NamedTuple):
    runs: int
    #: The running totals after the last of them.
    totals: tuple[int, ...]


class History:
    def __init__(self) -> None:
        self.cells: deque[CellUse] = deque(maxlen=KEPT_CELLS)
        self._streaks: dict[object, _Streak] = {}
        self._totals: tuple[int, ...] = (0,) * len(_NOISE)

    def may_begin_growing(self, cell_id: str | None, source: str) -> bool:
        streak = self._streaks.get(cell_id or hash(source))
        return streak is not None and streak.runs == GROWING_RUNS - 1

    def add(self, use: CellUse, source: str) -> tuple[CellUse, bool]:
        """Returns the run as recorded, and whether it is the one that showed its cell to be growing."""
        key = use.cell_id or hash(source)
        changes = (use.gpu_delta_bytes or 0, use.in_use_delta_bytes or 0, use.ram_delta_bytes or 0)
        self._totals = tuple(map(operator.add, self._totals, changes))
        earlier, runs = self._streaks.pop(key, None), 0
        if _is_growth(changes):
            # What other cells have freed since, such as a failed run's traceback, has not piled up.
            since = map(min, changes, map(operator.sub, self._totals, earlier.totals)) if earlier else ()
            runs = earlier.runs + 1 if earlier and _is_growth(since) else 1
            self._streaks[key] = _Streak(runs, self._totals)
            if len(self._streaks) > KEPT_CELLS:
                del self._streaks[next(iter(self._streaks))]
        if runs >= GROWING_RUNS:
            use = dataclasses.replace(use, grows=True)
        self.cells.append(use)
        return use, runs == GROWING_RUNS


def _is_growth(changes: Iterable[int]) -> bool:
    return any(map(operator.gt, changes, _NOISE))

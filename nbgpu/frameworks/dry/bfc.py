"""A model of the allocator that TensorFlow and JAX share, whose segments double as it grows."""

from __future__ import annotations

from typing import Sequence

from nbgpu.frameworks.dry.best_fit import BestFit, rounded
from nbgpu.frameworks.dry.engine import Stand
from nbgpu.frameworks.dry.trace import Allocation
from nbgpu.units import MIB

_FIRST_SEGMENT, _MOST_WASTE = 2 * MIB, 128 * MIB


class Bfc(BestFit):
    grain = 256

    def __init__(self, framework: str, stand: Stand, found: Sequence[Allocation], room_bytes: int | None) -> None:
        """Neither tells its segments, so what it holds is taken to have come by doubling, and to be filled in order."""
        super().__init__(None)
        self.framework, self.releases = framework, framework == "TensorFlow"
        pool = stand.pools[0]
        held, in_use = (pool.held_bytes or 0, pool.in_use_bytes or 0) if pool else (0, 0)
        self._next = _FIRST_SEGMENT if stand.grows else held or room_bytes or _FIRST_SEGMENT
        while self.reserved_bytes < held:
            self.adopt(None, None, [(min(self._next, held - self.reserved_bytes), None)])
            self._next *= 2
        unseen = max(0, in_use - sum(block.nbytes for block in found))
        for block in (*found, *(Allocation(MIB) for _ in range(unseen // MIB))):
            self.take(block)
        self.room_bytes = room_bytes

    def segment_for(self, size: int) -> int:
        total = self._next
        while total < size:
            total *= 2
        left = total if self.room_bytes is None else self.room_bytes - self.reserved_bytes
        return max(size, min(total, rounded(left - self.grain + 1, self.grain)))

    def has_grown(self, segment: int, size: int) -> None:
        if size <= self._next:
            self._next *= 2
        while self._next < size:
            self._next *= 2

    def splits(self, size: int, spare: int) -> bool:
        return spare >= min(size, _MOST_WASTE)

"""A model of PyTorch's caching allocator. The sizes are those of its source."""

from __future__ import annotations

from typing import Any, Iterable, Mapping

from nbgpu.frameworks.dry.best_fit import BestFit, rounded
from nbgpu.units import MIB

_MOST_SMALL = MIB
_SMALL_SEGMENT, _MIDDLE_SEGMENT, _LEAST_OWN_SEGMENT, _LARGE_GRAIN = 2 * MIB, 20 * MIB, 10 * MIB, 2 * MIB


class CachingAllocator(BestFit):
    framework, grain = "PyTorch", 512

    def __init__(self, segments: Iterable[Mapping[str, Any]], room_bytes: int | None) -> None:
        """`segments` are from `torch.cuda.memory_snapshot`."""
        super().__init__(room_bytes)
        for segment in segments:
            is_open_to_all = not segment["stream"] and not any(segment.get("segment_pool_id", ()))
            pieces = [(it["size"], None if it["state"] == "inactive" else it["address"]) for it in segment["blocks"]]
            self.adopt(segment["address"], segment["segment_type"] if is_open_to_all else None, pieces)

    def pool_for(self, size: int) -> object:
        return "small" if size <= _MOST_SMALL else "large"

    def segment_for(self, size: int) -> int:
        if size < _LEAST_OWN_SEGMENT:
            return _SMALL_SEGMENT if size <= _MOST_SMALL else _MIDDLE_SEGMENT
        return rounded(size, _LARGE_GRAIN)

    def splits(self, size: int, spare: int) -> bool:
        return spare >= self.grain if size <= _MOST_SMALL else spare > _MOST_SMALL

"""A model of PyTorch's caching allocator, through which a trace is replayed. The sizes are those of its source."""

from __future__ import annotations

import bisect
from typing import Any, Iterable, Mapping

from nbgpu.frameworks.dry.trace import Block, Peak, Trace, rows_of
from nbgpu.units import MIB

_GRAIN, _MOST_SMALL = 512, MIB
_SMALL_SEGMENT, _MIDDLE_SEGMENT, _LEAST_OWN_SEGMENT, _LARGE_GRAIN = 2 * MIB, 20 * MIB, 10 * MIB, 2 * MIB


class _Piece:
    __slots__ = ("address", "after", "before", "is_free", "is_small", "size")

    def __init__(self, address: int, size: int, is_small: bool) -> None:
        self.address, self.size, self.is_small = address, size, is_small
        self.is_free = False
        #: Its neighbours in the same segment.
        self.before: _Piece | None = None
        self.after: _Piece | None = None


class Allocator:
    def __init__(self, segments: Iterable[Mapping[str, Any]], room_bytes: int | None) -> None:
        """`segments` are from `torch.cuda.memory_snapshot`."""
        self._room = room_bytes
        self.reserved_bytes = self.in_use_bytes = 0
        #: The free pieces of the large pool and of the small one, by size and address.
        self._free: tuple[list[Any], list[Any]] = ([], [])
        self._in_use: dict[object, _Piece] = {}
        #: The driver hands out addresses downwards, and among equal pieces the allocator takes the lowest.
        self._lowest = 1 << 62
        for segment in segments:
            self._adopt(segment)

    def take(self, block: Block) -> bool:
        size = _rounded(block.nbytes, _GRAIN)
        is_small = size <= _MOST_SMALL
        pool = self._free[is_small]
        index = bisect.bisect_left(pool, (size,))
        piece = pool.pop(index)[2] if index < len(pool) else self._new_segment(size, is_small)
        if piece is None:
            return False
        if piece.size - size >= (_GRAIN if is_small else _MOST_SMALL + 1):
            rest = _Piece(piece.address + size, piece.size - size, is_small)
            _link(rest, piece.after)
            _link(piece, rest)
            piece.size = size
            self._list(rest)
        piece.is_free = False
        self._in_use[block] = piece
        self.in_use_bytes += piece.size
        return True

    def give_back(self, key: object) -> None:
        """`key` is a block that was taken here, or the address of one that was there before."""
        piece = self._in_use.pop(key, None)
        if piece is None:
            return
        self.in_use_bytes -= piece.size
        for other in (piece.before, piece.after):
            if other is not None and other.is_free:
                pool = self._free[other.is_small]
                del pool[bisect.bisect_left(pool, (other.size, other.address))]
                low, high = (other, piece) if other is piece.before else (piece, other)
                before, after = low.before, high.after
                piece.address, piece.size = low.address, low.size + high.size
                _link(before, piece)
                _link(piece, after)
        self._list(piece)

    def empty_cache(self) -> None:
        for pool in self._free:
            self.reserved_bytes -= sum(size for size, _, piece in pool if not piece.before and not piece.after)
            pool[:] = [entry for entry in pool if entry[2].before or entry[2].after]

    def _new_segment(self, size: int, is_small: bool) -> _Piece | None:
        if size < _LEAST_OWN_SEGMENT:
            size = _SMALL_SEGMENT if is_small else _MIDDLE_SEGMENT
        size = _rounded(size, _LARGE_GRAIN)
        if self._room is not None and self.reserved_bytes + size > self._room:
            self.empty_cache()
            if self.reserved_bytes + size > self._room:
                return None
        self.reserved_bytes += size
        self._lowest -= size
        return _Piece(self._lowest, size, is_small)

    def _list(self, piece: _Piece) -> None:
        piece.is_free = True
        bisect.insort(self._free[piece.is_small], (piece.size, piece.address, piece))

    def _adopt(self, segment: Mapping[str, Any]) -> None:
        address, before = segment["address"], None
        self.reserved_bytes += segment["total_size"]
        self._lowest = min(self._lowest, address)
        is_open_to_all = not segment["stream"] and not any(segment.get("segment_pool_id", ()))
        for block in segment["blocks"]:
            piece = _Piece(address, block["size"], segment["segment_type"] == "small")
            _link(before, piece)
            if block["state"] != "inactive":
                self._in_use[address] = piece
                self.in_use_bytes += piece.size
            elif is_open_to_all:
                self._list(piece)
            address, before = address + piece.size, piece


def replay(trace: Trace, segments: Iterable[Mapping[str, Any]], room_bytes: int | None) -> Peak | None:
    """None if an allocation would fail."""
    allocator = Allocator(segments, room_bytes)
    most_reserved, most_in_use, when = allocator.reserved_bytes, allocator.in_use_bytes, 0
    for count, (block, is_taken) in enumerate(trace.events, 1):
        if block is None:
            allocator.empty_cache()
        elif not is_taken:
            allocator.give_back(block.address or block)
        elif not allocator.take(block):
            return None
        else:
            most_reserved = max(most_reserved, allocator.reserved_bytes)
            if allocator.in_use_bytes > most_in_use:
                most_in_use, when = allocator.in_use_bytes, count
    starts = [(it["address"], it["address"] + it["total_size"]) for it in segments]
    live = [it for it in trace.live_after(when) if not it.address or any(a <= it.address < b for a, b in starts)]
    return Peak(most_reserved, most_in_use, rows_of(live, most_in_use, most_reserved, "PyTorch"))


def _rounded(size: int, grain: int) -> int:
    return -(-size // grain) * grain


def _link(low: _Piece | None, high: _Piece | None) -> None:
    if low is not None:
        low.after = high
    if high is not None:
        high.before = low

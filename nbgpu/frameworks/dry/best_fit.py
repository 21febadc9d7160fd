"""What the frameworks' allocators share: segments from the driver, cut into pieces of which the tightest is used."""

from __future__ import annotations

import bisect
import collections
from typing import Any, Callable, Iterable

from nbgpu.frameworks.dry.trace import Allocation, HighWater, Trace, rows_of


class _Piece:
    __slots__ = ("address", "after", "before", "is_free", "pool", "size")

    def __init__(self, address: int, size: int, pool: object) -> None:
        self.address, self.size, self.pool = address, size, pool
        self.is_free = False
        #: Its neighbours in the same segment.
        self.before: _Piece | None = None
        self.after: _Piece | None = None


class BestFit:
    framework: str
    grain: int
    #: Whether it gives its unused segments back before it fails.
    releases = True

    def __init__(self, room_bytes: int | None) -> None:
        self.room_bytes = room_bytes
        self.reserved_bytes = self.in_use_bytes = 0
        #: Each pool's free pieces, by size and address.
        self._free: dict[object, list[Any]] = collections.defaultdict(list)
        self._in_use: dict[object, _Piece] = {}
        #: The driver hands out addresses downwards, and among equal pieces the lowest is taken.
        self._lowest = 1 << 62

    def pool_for(self, size: int) -> object:
        return None

    def segment_for(self, size: int) -> int:
        raise NotImplementedError

    def splits(self, size: int, spare: int) -> bool:
        raise NotImplementedError

    def adopt(self, address: int | None, pool: object, pieces: Iterable[tuple[int, object]]) -> None:
        """A segment that is there already. Each piece is its size, and what frees it, or None if it is free."""
        pieces = list(pieces)
        total = sum(size for size, _ in pieces)
        address, before = address or self._lowest - total, None
        self._lowest = min(self._lowest, address)
        self.reserved_bytes += total
        for size, key in pieces:
            piece = _Piece(address, size, pool)
            _link(before, piece)
            if key is None:
                self._list(piece)
            else:
                self._in_use[key] = piece
                self.in_use_bytes += size
            address, before = address + size, piece

    def holds(self, block: Allocation) -> bool:
        return (block.address or block) in self._in_use

    def take(self, block: Allocation) -> bool:
        size = rounded(block.nbytes, self.grain)
        free = self._free[self.pool_for(size)]
        index = bisect.bisect_left(free, (size,))
        piece = free.pop(index)[2] if index < len(free) else self._new_segment(size)
        if piece is None:
            return False
        if self.splits(size, piece.size - size):
            rest = _Piece(piece.address + size, piece.size - size, piece.pool)
            _link(rest, piece.after)
            _link(piece, rest)
            piece.size = size
            self._list(rest)
        piece.is_free = False
        self._in_use[block] = piece
        self.in_use_bytes += piece.size
        return True

    def give_back(self, block: Allocation) -> None:
        piece = self._in_use.pop(block.address or block, None)
        if piece is None:
            return
        self.in_use_bytes -= piece.size
        for other in (piece.before, piece.after):
            if other is not None and other.is_free:
                free = self._free[other.pool]
                del free[bisect.bisect_left(free, (other.size, other.address))]
                low, high = (other, piece) if other is piece.before else (piece, other)
                before, after = low.before, high.after
                piece.address, piece.size = low.address, low.size + high.size
                _link(before, piece)
                _link(piece, after)
        self._list(piece)

    def empty_cache(self) -> None:
        for free in self._free.values():
            self.reserved_bytes -= sum(size for size, _, piece in free if not piece.before and not piece.after)
            free[:] = [entry for entry in free if entry[2].before or entry[2].after]

    def _new_segment(self, size: int) -> _Piece | None:
        if self.releases and not self._has_room(self.segment_for(size)):
            self.empty_cache()
        total = self.segment_for(size)
        if not self._has_room(total):
            return None
        self.reserved_bytes += total
        self._lowest -= total
        self.has_grown(total, size)
        return _Piece(self._lowest, total, self.pool_for(size))

    def has_grown(self, segment: int, size: int) -> None:
        pass

    def _has_room(self, total: int) -> bool:
        return self.room_bytes is None or self.reserved_bytes + total <= self.room_bytes

    def _list(self, piece: _Piece) -> None:
        piece.is_free = True
        bisect.insort(self._free[piece.pool], (piece.size, piece.address, piece))


def peak_in(allocator_with: Callable[[int | None], BestFit], trace: Trace, room_bytes: int | None) -> HighWater:
    """With all the room that it likes, unless it gets by with what there is."""
    peak: Any = _replay(allocator_with(None), trace)
    if room_bytes is not None and peak.nbytes > room_bytes:
        peak = _replay(allocator_with(room_bytes), trace) or peak
    return peak  # type: ignore[no-any-return]


def _replay(allocator: BestFit, trace: Trace) -> HighWater | None:
    elsewhere = {block for block in trace.found if not allocator.holds(block)}
    most_reserved, most_in_use, when = allocator.reserved_bytes, allocator.in_use_bytes, 0
    for count, (block, is_taken) in enumerate(trace.events, 1):
        if block is None:
            allocator.empty_cache()
        elif not is_taken:
            allocator.give_back(block)
        elif block.nbytes and not allocator.take(block):
            return None
        else:
            most_reserved = max(most_reserved, allocator.reserved_bytes)
            if allocator.in_use_bytes > most_in_use:
                most_in_use, when = allocator.in_use_bytes, count
    live = trace.live_after(when) - elsewhere
    return HighWater(most_reserved, most_in_use, rows_of(live, most_in_use, most_reserved, allocator.framework))


def rounded(size: int, grain: int) -> int:
    return -(-size // grain) * grain


def _link(low: _Piece | None, high: _Piece | None) -> None:
    if low is not None:
        low.after = high
    if high is not None:
        high.before = low

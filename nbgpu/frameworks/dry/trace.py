"""What a dry run records: the blocks that come and go on the card, and the steps that the work takes."""

from __future__ import annotations

import collections
from typing import Iterable, NamedTuple

from nbgpu.model import Category, Held


class Allocation:
    __slots__ = ("address", "category", "is_live", "name", "nbytes", "outlives")

    def __init__(self, nbytes: int, category: Category = Category.DATA, address: int | None = None) -> None:
        self.nbytes, self.category = nbytes, category
        #: Set for one that was on the card before the dry run.
        self.address = address
        #: The user's variable.
        self.name: str | None = None
        self.is_live = True
        #: Blocks that stand for the turns of a loop that were not run, and go when this one does.
        self.outlives: tuple[Allocation, ...] = ()


class Event(NamedTuple):
    #: None where the framework's cache is emptied.
    block: Allocation | None
    is_taken: bool = False


class Trace:
    def __init__(self) -> None:
        self.events: list[Event] = []
        #: The blocks that were there before, as far as the dry run has met them.
        self.found: list[Allocation] = []
        #: The new ones, in order.
        self.taken: list[Allocation] = []
        #: Both are counted from what was in use before.
        self.live_bytes = self.peak_bytes = 0
        #: The framework's number for the card, once the work has used one.
        self.card: int | None = None
        self.steps = self.backward_passes = 0
        self.has_optimiser = False
        #: The id of each outermost model that was called, and how many calls of the framework are under way.
        self.models_called: list[int] = []
        self.depth = 0
        self.is_over = False

    def take(self, nbytes: int, category: Category = Category.DATA) -> Allocation:
        block = Allocation(nbytes, category)
        self.events.append(Event(block, True))
        self.taken.append(block)
        self.live_bytes += nbytes
        if self.live_bytes > self.peak_bytes:
            self.peak_bytes = self.live_bytes
        return block

    def free(self, block: Allocation) -> None:
        if block.is_live and not self.is_over:
            block.is_live = False
            self.events.append(Event(block))
            self.live_bytes -= block.nbytes
            for other in block.outlives:
                self.free(other)

    def use_briefly(self, sizes: Iterable[int], category: Category) -> None:
        for block in [self.take(nbytes, category) for nbytes in sizes if nbytes]:
            self.free(block)

    def live_after(self, events: int) -> set[Allocation]:
        live = set(self.found)
        for block, is_taken in self.events[:events]:
            if block is not None:
                (live.add if is_taken else live.discard)(block)
        return live


class HighWater(NamedTuple):
    nbytes: int
    #: Of that, what is in use. The rest is the allocator's cache.
    in_use_bytes: int
    held: tuple[Held, ...]


def rows_of(blocks: Iterable[Allocation], in_use_bytes: int, nbytes: int, framework: str) -> tuple[Held, ...]:
    """They add up to `nbytes`."""
    sums: dict[tuple[Category, tuple[str, ...]], int] = collections.Counter()
    for block in blocks:
        names = (framework,) if block.category is Category.UNNAMED else (block.name,) if block.name else ()
        sums[block.category, names] += block.nbytes
    sums[Category.UNNAMED, (framework,)] += max(0, in_use_bytes - sum(sums.values()))
    sums[Category.CACHE, (framework,)] += nbytes - sum(sums.values())
    return tuple(Held(category, count, names) for (category, names), count in sums.items())


def plain_peak(trace: Trace, in_use_before: int, held_before: int, framework: str) -> HighWater:
    """For an allocator that is not modelled: the most in use at once, or what it holds already if that is more."""
    live = most = when = 0
    for count, (block, is_taken) in enumerate(trace.events, 1):
        if block is not None:
            live += block.nbytes if is_taken else -block.nbytes
            if live > most:
                most, when = live, count
    in_use = in_use_before + most
    nbytes = max(in_use, held_before)
    return HighWater(nbytes, in_use, rows_of(trace.live_after(when), in_use, nbytes, framework))

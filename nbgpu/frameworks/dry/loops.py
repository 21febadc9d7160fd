"""Ends a loop once further turns would show nothing new, and books what those turns would have left behind."""

from __future__ import annotations

import itertools
from typing import Any, Iterable, NamedTuple

from nbgpu.frameworks.dry.run import Growth, Rehearsal, Settled
from nbgpu.units import MIB

#: A list or the like that is no longer than this may be of settings, each unlike the last, so all of it runs.
SHORT_LIST = 16
#: An optimiser's state appears in its first step, and the allocator finds its rhythm after the second.
_FEWEST_STEPS = 3
#: Rounds to wait where batches differ in shape, or memory grows and may yet level off.
_PATIENCE = 12
_MOST_TURNS_FOR_A_STEP = 64
#: A loop that calls no model may be building something that later lines need whole.
_PATIENCE_WITHOUT_A_MODEL = 1000
#: Running on is better than reckoning, for what the loop gathers and for when it ends: always, and while memory grows.
_FEW_BLOCKS, _MANY_BLOCKS = 2000, 5000
_SLIGHT_GROWTH = 16 * MIB
_FOR_EVER = itertools.repeat(None)


class _RoundEnd(NamedTuple):
    """The trace's counts at the end of a round: one turn, or as many as lead to an optimiser's step."""

    turns: int
    blocks: int
    calls: int
    steps: int
    backward_passes: int
    live_bytes: int
    peak_bytes: int


class Loop:
    def __init__(self, run: Rehearsal, items: Iterable[Any], length: int | None, is_users: bool) -> None:
        self._run, self._trace, self._items = run, run.trace, iter(items)
        self._length, self._is_users = length, is_users
        self._turns = 0
        self._marks = [self._mark()]
        self._has_ended = False
        self._known_ways = set(run.ways)

    def __iter__(self) -> Loop:
        return self

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("this loop has no length")
        return self._length

    def __next__(self) -> Any:
        self._run.check_time()
        if self._is_users:
            self._run.steps_at_news = self._trace.steps
        if not self._has_ended and self._turns != self._length and self._ends_a_round():
            self._has_ended = self._has_settled()
        if self._has_ended and not self._forces_other_ways():
            self._run.was_cut = True
            raise StopIteration
        self._turns += 1
        return next(self._items)

    def _forces_other_ways(self) -> bool:
        """One more turn, in which each `if step % 500 == 0` that has gone one way only goes the other."""
        ways = self._run.ways
        self._run.forced = {key for key, seen in ways.items() if len(seen) == 1 and key not in self._known_ways}
        self._known_ways.update(ways)
        return bool(self._run.forced)

    def _mark(self) -> _RoundEnd:
        trace = self._trace
        counts = len(trace.taken), len(trace.models_called), trace.steps, trace.backward_passes
        return _RoundEnd(self._turns, *counts, trace.live_bytes, trace.peak_bytes)

    def _ends_a_round(self) -> bool:
        last, now = self._marks[-1], self._mark()
        is_idle = now[1:5] == last[1:5]
        is_accumulating = now.backward_passes > last.backward_passes and now.steps == last.steps
        may_step_later = self._trace.has_optimiser and (now.turns < _MOST_TURNS_FOR_A_STEP or self._steps())
        if is_idle or (is_accumulating and may_step_later):
            return False
        self._marks.append(now)
        return len(self._marks) > 2

    def _steps(self) -> int:
        return self._marks[-1].steps - self._marks[0].steps

    def _has_settled(self) -> bool:
        marks, rounds = self._marks, len(self._marks) - 1
        first, before, now = marks[0], marks[-2], marks[-1]
        trains = self._steps() or now.backward_passes > first.backward_passes
        if self._steps() and (self._steps() < 2 or now.steps < _FEWEST_STEPS):
            return False
        if not trains and now.calls == first.calls and rounds < _PATIENCE_WITHOUT_A_MODEL:
            return False
        growth = now.live_bytes - before.live_bytes
        is_quiet_epoch = now.steps - before.steps > 1 and now.peak_bytes - before.peak_bytes <= max(0, growth)
        if not trains and self._length and self._blocks_in(self._length) < _FEW_BLOCKS:
            return False
        if is_quiet_epoch or self._work_of(-1) == self._work_of(-2):
            is_slight = growth * self._turns_left(unknown=_PATIENCE_WITHOUT_A_MODEL) < _SLIGHT_GROWTH
            return growth <= 0 or ((is_slight or self._keeps_growing()) and self._book_growth(before))
        if rounds <= _PATIENCE or self._gets_heavier():
            return False
        is_level = now.peak_bytes - marks[-_PATIENCE].peak_bytes < MIB
        if is_level or (trains and self._keeps_growing() and self._book_growth(marks[-_PATIENCE])):
            self._run.note(
                f"The turns of {self._run.where()} differ in their shapes. The peak is that of the first "
                f"{now.turns}, and a larger batch later on would need more."
            )
            return True
        return False

    def _work_of(self, index: int) -> tuple[list[int], list[int]]:
        start, end, trace = self._marks[index - 1], self._marks[index], self._trace
        return [it.nbytes for it in trace.taken[start.blocks : end.blocks]], trace.models_called[
            start.calls : end.calls
        ]

    def _gets_heavier(self) -> bool:
        totals = [sum(self._work_of(index)[0]) for index in range(-_PATIENCE, 0)]
        return totals == sorted(totals) and totals[0] < totals[-1]

    def _keeps_growing(self) -> bool:
        recent = [mark.live_bytes for mark in self._marks[-_PATIENCE:]]
        is_late = len(self._marks) > _PATIENCE and self._blocks_in(self._turns) > _MANY_BLOCKS
        return is_late and all(earlier < later for earlier, later in zip(recent, recent[1:]))

    def _blocks_in(self, turns: int) -> int:
        """A measure of the time that so many take."""
        return max(1, (self._marks[-1].blocks - self._marks[0].blocks) // self._turns) * turns

    def _turns_left(self, unknown: int) -> int:
        return unknown if self._length is None else max(0, self._length - self._turns)

    def _book_growth(self, since: _RoundEnd) -> bool:
        """The turns that are left become one block, which lives as long as what an earlier turn has left."""
        now, trace = self._marks[-1], self._trace
        each = (now.live_bytes - since.live_bytes) // (now.turns - since.turns)
        left = [it for it in trace.taken[self._marks[-3].blocks : self._marks[-2].blocks] if it.is_live]
        if left and self._turns_left(unknown=0):
            like = max(left, key=lambda block: block.nbytes)
            if each * self._turns_left(unknown=0) > _SLIGHT_GROWTH:
                self._run.note("What later lines make of all that the loop gathers is not counted.", is_rough=True)
            like.outlives += (trace.take(each * self._turns_left(unknown=0), like.category),)
        if self._run.growth is None or self._length is None or each > self._run.growth.bytes_a_turn:
            self._run.growth = Growth(self._run.where(), each, self._length)
        return True


def shortened(
    run: Rehearsal,
    items: Any = _FOR_EVER,
) -> Any:
    """With no items it drives a `while` loop."""
    if run.is_inside_framework():
        return items
    try:
        length: int | None = len(items)
    except (TypeError, OverflowError):
        length = None
    is_short_list = isinstance(items, (list, tuple, dict, set, type({}.items()))) and len(items) <= SHORT_LIST
    return items if is_short_list else Loop(run, items, length, is_users=True)


def way(run: Rehearsal, key: object, doubts: int, test: object) -> bool:
    """`doubts` is their count before the test, which is left to `depends_on_data` if it has read a stand-in."""
    outcome = bool(test)
    if key in run.forced:
        run.forced.remove(key)
        outcome = not outcome
    if len(run.branches) == doubts and not run.is_inside_framework():
        run.ways.setdefault(key, set()).add(outcome)
    return outcome


def after_step(run: Rehearsal, peak_before: int) -> None:
    """A library's own loop cannot be ended, only left."""
    trace = run.trace
    trace.steps += 1
    if trace.peak_bytes - peak_before >= MIB:
        run.steps_at_news = trace.steps
    if trace.steps - run.steps_at_news > 2 * _PATIENCE:
        run.steps_at_news, run.was_cut, run.was_left = trace.steps, True, True
        raise Settled

"""One dry run: what it is asked to do otherwise than the work as written, and what it has found."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import textwrap
import time
import traceback
from types import FrameType
from typing import Any, Callable, Iterable, NamedTuple, NoReturn

from nbgpu.frameworks.dry.trace import Trace
from nbgpu.units import format_duration

_LONGEST_QUOTE, _LONGEST_ERROR = 100, 300


class Stopped(BaseException):
    """No answer can be given. Not an `Exception`, which the user's code may well catch."""


class Settled(BaseException):
    """Leaves a library's loop once its peak has settled."""


class BranchSite(NamedTuple):
    file: str
    line: int


class Variation(NamedTuple):
    #: The varied variable's value, and the batch size that loaders have in place of another.
    value: int | None = None
    batches: tuple[int, int] | None = None
    #: One of the keys of an engine's `options`.
    option: str | None = None
    #: For work that never asks for a card.
    all_on_card: bool = False
    #: What a whole number is taken to be when it has no value, and the lines that take their other branch.
    whole_number: int = 1
    flipped: frozenset[BranchSite] = frozenset()


class Growth(NamedTuple):
    where: str
    bytes_a_turn: int
    #: None if the loop does not say how long it is.
    turns: int | None


class Doubt(NamedTuple):
    """A moment at which the work used a value that a dry run does not have."""

    site: BranchSite
    where: str
    is_users: bool
    blocks_taken: int


class Rehearsal:
    def __init__(self, variation: Variation, own_globals: dict[str, Any], seconds: float) -> None:
        self.variation, self.trace = variation, Trace()
        self._own_globals, self._seconds = own_globals, seconds
        self._deadline = time.monotonic() + seconds
        #: Why there is no answer. `is_error` is set where the work itself raised.
        self.problem: str | None = None
        self.is_error = False
        self.notes: dict[str, None] = {}
        self.is_rough = self.was_cut = self.was_left = False
        self.growth: Growth | None = None
        self.branches: list[Doubt] = []
        self.whole_numbers: list[Doubt] = []
        #: Set while doubts cannot matter, as inside an optimiser's step.
        self.is_sure = False
        #: Called whenever a made-up value reaches the user's code.
        self.on_leak: Callable[[], None] = lambda: None
        #: What the work showed of itself, from which an engine picks the options that apply.
        self.traits: set[str] = set()
        self.loader_batch: int | None = None
        #: Loops inside a model, an optimiser or a traced function run to their end.
        self.is_inside_framework: Callable[[], bool] = lambda: self.trace.depth > 0
        #: The varied variable's own value, once the work has reached it.
        self.written_value: int | None = None
        #: The branch that was taken blind just before the work raised.
        self.suspect: BranchSite | None = None
        #: Set where the work raised only after a loop had been cut short, so that what was counted still stands.
        self.lost_from: str | None = None
        #: The ways that each `if` on a loop's counters has gone, and those that are to go the other way once.
        self.ways: dict[object, set[bool]] = {}
        self.forced: set[object] = set()
        #: The count of optimiser steps when a loop of the user's last turned, or the peak last rose.
        self.steps_at_news = 0

    def note(self, sentence: str, is_rough: bool = False) -> None:
        self.notes[sentence] = None
        self.is_rough = self.is_rough or is_rough

    def stop(self, reason: str) -> NoReturn:
        self.problem = self.problem or f"The dry run stopped at {self.where()}: {reason}."
        raise Stopped

    def fail(self, error: BaseException) -> str:
        """Returns where, and with what."""
        if self.branches and self.branches[-1].blocks_taken == len(self.trace.taken):
            self.suspect = self.suspect or self.branches[-1].site
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        text = textwrap.shorten(f"{type(error).__name__}: {error}", _LONGEST_ERROR, placeholder="...")
        return f"{self.where(frames)}: {text.rstrip('.')}"

    def check_time(self) -> None:
        if time.monotonic() > self._deadline:
            self.stop(f"its peak had not settled after {format_duration(self._seconds)}")

    def where(self, frames: Iterable[tuple[FrameType, int]] | None = None) -> str:
        """The innermost of the user's lines. `frames` are innermost first, and by default those that are running."""
        own = (it for it in frames or _running() if it[0].f_globals is self._own_globals)
        frame, line = next(own, (None, 0))
        return "the call" if frame is None else _described(frame.f_code.co_filename, frame.f_code.co_name, line)

    def branch(self, usual: bool) -> bool:
        """Answers a question about a value that is not there."""
        if self.is_sure:
            return usual
        self.branches.append(self._doubt())
        return usual != (self.branches[-1].site in self.variation.flipped)

    def whole_number(self) -> int:
        if not self.is_sure:
            self.whole_numbers.append(self._doubt())
        return self.variation.whole_number

    def _doubt(self) -> Doubt:
        self.on_leak()
        frame, line = next(it for it in _running() if not _is_plumbing(str(it[0].f_globals.get("__name__"))))
        file = frame.f_code.co_filename
        is_users = frame.f_globals is self._own_globals or not is_installed(file)
        return Doubt(BranchSite(file, line), self.where(), is_users, len(self.trace.taken))


@functools.lru_cache(maxsize=None)
def is_installed(file: str) -> bool:
    """Whether it is a library's or Python's own, and not the user's."""
    return "-packages" in os.path.realpath(file) or file.startswith((os.path.dirname(os.__file__), "<frozen"))


def _is_plumbing(module: str) -> bool:
    return module.startswith(("nbgpu.", "torch.overrides", "torch._tensor", "torch.utils._device"))


def _running() -> Iterable[tuple[FrameType, int]]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame, frame.f_lineno
        frame = frame.f_back


def _described(file: str, function: str, line: int) -> str:
    text = linecache.getline(file, line).strip()
    text = text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."
    return f"line {line}" + ("" if function[0] == "<" else f", in {function}") + (f" (`{text}`)" if text else "")

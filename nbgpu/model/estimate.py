"""Whether some work will fit on a card."""

from __future__ import annotations

from dataclasses import dataclass

from nbgpu.model.held import Held
from nbgpu.model.record import Record


@dataclass(frozen=True)
class Option(Record):
    """A change to the work, with the peak of a dry run of its own."""

    label: str
    peak_bytes: int
    changes_results: bool
    fits: bool | None = None


@dataclass(frozen=True)
class Estimate(Record):
    version: int = 1
    #: None where it cannot be told.
    fits: bool | None = None
    #: The most that the framework would reserve, with what it holds already, and without the CUDA context.
    peak_bytes: int | None = None
    room_bytes: int | None = None
    #: At the peak.
    held: tuple[Held, ...] = ()
    #: Why it does not fit, or why that cannot be told.
    problem: str | None = None
    #: The varied variable, with the largest value that fits.
    largest: dict[str, int] | None = None
    options: tuple[Option, ...] = ()
    framework: str | None = None
    #: Such as `GPU 0`, or `an empty card of 24.0 GiB`.
    card: str | None = None
    is_rough: bool = False
    #: What each step of a loop leaves behind on the card.
    growth_bytes: int = 0
    notes: tuple[str, ...] = ()

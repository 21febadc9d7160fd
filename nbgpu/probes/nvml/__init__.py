"""Reads the NVIDIA driver. Nothing here raises, waits for a hung driver, or starts CUDA."""

from __future__ import annotations

import importlib
import time
from typing import TYPE_CHECKING, Callable, TypeVar

from nbgpu.model import Snapshot
from nbgpu.probes import system
from nbgpu.probes.nvml import problems
from nbgpu.probes.nvml.watchdog import NoAnswer, Watchdog

if TYPE_CHECKING:
    from nbgpu.probes.nvml.cards import Cards, Holders

#: How long to wait for the driver: inside the user's own code; for an answer that was asked for; and for a decision
#: that cannot be made later, since a driver without persistence mode takes seconds to start.
BRIEF_SECONDS, USUAL_SECONDS, STARTING_SECONDS = 0.25, 2.0, 10.0
#: The share of the time allowed after which a snapshot asks only for what is essential.
_HURRY_AFTER = 0.6
#: How long `read_holders` believes that there is no driver.
_ABSENCE_SECONDS = 2.0

T = TypeVar("T")


class _Connection:
    """One process's use of the driver. Until starting succeeds it is tried again, for a driver that comes later."""

    def __init__(self) -> None:
        self.watchdog = Watchdog()
        self._cards: Cards | None = None
        self._absent_until = 0.0

    def was_just_absent(self) -> bool:
        return self._cards is None and time.monotonic() < self._absent_until

    def prepare(self) -> None:
        """Imports on the caller's thread, where a slow disk is not mistaken for a hung driver."""
        if self._cards is None:
            self._absent_until = time.monotonic() + _ABSENCE_SECONDS
            importlib.import_module("nbgpu.probes.nvml.cards")

    def ask(self, question: Callable[[Cards], T], timeout: float, patience: float) -> T:
        return self.watchdog.run(lambda: self._answer(question), timeout, patience)

    def _answer(self, question: Callable[[Cards], T]) -> T:
        try:
            return question(self._connect())
        except problems.WasShutDown:
            self._cards = None
            return question(self._connect())

    def _connect(self) -> Cards:
        if self._cards is None:
            from nbgpu.probes.nvml.cards import Cards
            from nbgpu.probes.nvml.library import Library

            self._cards = Cards(Library(self.watchdog.tick))
        return self._cards


_connection = _Connection()


def read_gpus(details: bool = False, timeout: float = USUAL_SECONDS) -> Snapshot:
    """Devices, `gpu_problem` and versions. `details` adds utilisation, temperature and power."""
    try:
        _connection.prepare()
        hurry_after = time.monotonic() + _HURRY_AFTER * timeout
        return _connection.ask(lambda cards: cards.snapshot(details, hurry_after), timeout, timeout)
    except Exception as error:
        return Snapshot(gpu_problem=_reason(error), is_unanswered=isinstance(error, NoAnswer))


def read_holders() -> Holders | None:
    """Who holds how much, in as few calls as can be; None if that is not known."""
    if _connection.was_just_absent():
        return None
    try:
        _connection.prepare()
        return _connection.ask(lambda cards: cards.holders(), 4 * BRIEF_SECONDS, BRIEF_SECONDS)
    except Exception:
        return None


def in_background(work: Callable[[], None]) -> Callable[[], None]:
    """Runs `work`, which may read the driver, on the driver's thread. Returns what waits for it, briefly."""
    watchdog = _connection.watchdog
    job = watchdog.start(work)
    return lambda: watchdog.join(job, 5 * BRIEF_SECONDS, BRIEF_SECONDS)


def busy_seconds() -> float:
    """How long this process has spent on the driver's answers, apart from waiting for its thread."""
    return _connection.watchdog.busy_seconds


def rest() -> None:
    """Ends the thread that talks to the driver. The next reading starts another."""
    _connection.watchdog.rest()


def _reason(error: Exception) -> str:
    if isinstance(error, NoAnswer):
        return problems.NO_ANSWER
    if isinstance(error, problems.DriverProblem):
        return str(error)
    if isinstance(error, ImportError) and error.name == "pynvml":
        return problems.NO_BINDING
    return f"The NVIDIA driver could not be read ({type(error).__name__}: {error})."


def _reconnect() -> None:
    """A forked child has no watchdog thread, and NVML promises nothing across a fork."""
    global _connection
    _connection = _Connection()


system.after_fork_in_child(_reconnect)

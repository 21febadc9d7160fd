"""Runs driver calls on one thread that can be abandoned, because any of them can hang for good."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from typing import Any, Callable, Generic, TypeVar

T = TypeVar("T")
_LOOK_EVERY_SECONDS = 0.05


class NoAnswer(Exception):
    """The driver did not answer in time."""


class Job(Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        self.work = work
        self.is_wanted = True
        self.is_done = False
        self.result: T
        self.error: Exception | None = None
        self.done = threading.Lock()
        self.done.acquire()

    def run(self) -> None:
        try:
            self.result = self.work()
        except Exception as error:
            self.error = error

    def announce(self) -> None:
        self.is_done = True
        self.done.release()


class Watchdog:
    """The work calls `tick` as each driver call returns, which tells a slow driver from a hung one."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Job[Any] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._ticks = 0
        #: How long all finished jobs took.
        self.busy_seconds = 0.0
        #: A tick count, and for how long someone has watched it stand still.
        self._silence = (-1, 0.0)

    def tick(self) -> None:
        self._ticks += 1

    def run(self, work: Callable[[], T], timeout: float, patience: float) -> T:
        """Raises NoAnswer after `timeout` in all, or once one call has taken `patience`: at once if it already has."""
        if self._thread is threading.current_thread():  # a job of `start` is asking
            return work()
        if self._silent_seconds() >= patience:
            raise NoAnswer
        job = Job(work)
        self._submit(job)
        try:
            self._wait(job, timeout, patience)
        finally:
            job.is_wanted = False
        if job.error is not None:
            raise job.error
        return job.result

    def start(self, work: Callable[[], None]) -> Job[None]:
        """For work that nobody has to wait for. It takes as long as the driver does."""
        job = Job(work)
        self._submit(job)
        return job

    def join(self, job: Job[None], timeout: float, patience: float) -> None:
        """Waits no longer than `run` would. A job that has not begun by then is dropped."""
        with contextlib.suppress(NoAnswer):
            if self._silent_seconds() < patience:
                self._wait(job, timeout, patience)
        job.is_wanted = False

    def rest(self) -> None:
        """Lets the thread end, once it has nothing to do. The next job starts another."""
        thread = self._thread
        if thread is not None:
            self._jobs.put(None)
            thread.join(_LOOK_EVERY_SECONDS)

    def _wait(self, job: Job[T], timeout: float, patience: float) -> None:
        # A look that comes late counts for little: a cell may have held the GIL, and the driver is not to blame.
        step = min(_LOOK_EVERY_SECONDS, timeout, patience)
        waited = 0.0
        while True:
            ticks, silent, began = self._ticks, self._silent_seconds(), time.monotonic()
            if job.is_done or job.done.acquire(timeout=step) or job.is_done:
                return
            passed = min(time.monotonic() - began, 2 * step)
            waited += passed
            if ticks == self._ticks:
                self._silence = (ticks, max(silent + passed, self._silent_seconds()))
            if waited >= timeout or self._silent_seconds() >= patience:
                raise NoAnswer

    def _silent_seconds(self) -> float:
        ticks, seconds = self._silence
        return seconds if ticks == self._ticks else 0.0

    def _submit(self, job: Job[T]) -> None:
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="nbgpu-driver", daemon=True)
                thread.start()
                self._thread = thread
            self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            job = self._jobs.get()
            if job is None:
                with self._lock:
                    if self._jobs.empty():
                        self._thread = None
                        return
            elif job.is_wanted:
                began = time.monotonic()
                job.run()
                self.busy_seconds += time.monotonic() - began
                job.announce()
            self.tick()

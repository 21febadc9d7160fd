"""The one sampler. It samples when somebody asks, twice a second while a cell runs, and otherwise hardly at all."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import json
import time
from dataclasses import dataclass, field

from nbgpu.control.survey import run_is_live, survey
from nbgpu.journal import Store
from nbgpu.model import Kernel, ProcessId, Snapshot
from nbgpu.probes import processes
from nbgpu.probes.oom.counters import read_counters
from nbgpu.server.background import Background, off_loop
from nbgpu.server.lifecycle.journals import JournalFollower, JournalNews, stamp
from nbgpu.server.lifecycle.kernels import Kernels
from nbgpu.server.lifecycle.launch import Launch, Sighting
from nbgpu.server.lifecycle.watched import WatchedKernel
from nbgpu.server.sampling.names import NotebookNames

#: With a poll each second, an allocation then reaches the panel within 1.5 s.
FRESH_SECONDS = 0.4
BUSY_STEP_SECONDS = 0.5
QUIET_STEP_SECONDS = 1.0
#: Longer than an open panel's gap between polls, so that its samples are all the watch that an idle server needs.
STEP_AFTER_POLL_SECONDS = 1.5
IDLE_SAMPLE_SECONDS = 15.0
#: How long a request waits for a slow sample before it takes the last one.
PATIENCE_SECONDS, FIRST_PATIENCE_SECONDS = 1.0, 10.0
PRUNE_SECONDS = 300.0


@dataclass
class TimedSnapshot:
    snapshot: Snapshot
    started: float
    #: Once this differs, the sample is out of date however young.
    kernels_then: object

    @property
    def age(self) -> float:
        return time.monotonic() - self.started

    @functools.cached_property
    def json(self) -> str:
        return json.dumps(self.snapshot.to_json(), separators=(",", ":"))


@dataclass
class _Subject:
    """One kernel in one sample: what the event loop hands to the thread, and what the thread adds."""

    kernel: WatchedKernel
    outline: Kernel
    launch: Launch | None
    journal: JournalFollower
    #: Worth the dearer readings, which an idle kernel does not need every time.
    look_closely: bool
    news: JournalNews = field(default_factory=list)
    oom_counters: dict[str, int] | None = None
    descendants: frozenset[ProcessId] | None = None


class Sampler:
    def __init__(self, kernels: Kernels, names: NotebookNames, store: Store, background: Background) -> None:
        self.latest: TimedSnapshot | None = None
        self._kernels = kernels
        self._names = names
        self._store = store
        self._background = background
        self._sampling: asyncio.Task[None] | None = None
        self._activity: dict[str, object] = {}
        self._looked_closely = float("-inf")
        self._pruned = float("-inf")
        self._next_step: asyncio.TimerHandle | None = None
        self._step_is_due: asyncio.Event | None = None

    async def fresh(self, max_age: float = FRESH_SECONDS) -> TimedSnapshot | None:
        """A sample that all callers share: an older one if the machine is slow, and None if there was never any."""
        now = time.monotonic()
        deadline = now + (PATIENCE_SECONDS if self.latest else FIRST_PATIENCE_SECONDS)
        # A sample that was already under way may be out of date when it arrives.
        for _ in range(2):
            if self.latest and self.latest.started >= now - max_age and self.latest.kernels_then == self._kernels_now():
                break
            await asyncio.wait([self._sample_soon()], timeout=max(0, deadline - time.monotonic()))
        return self.latest

    async def run(self) -> None:
        self._step_is_due = asyncio.Event()  # on Python 3.9 it belongs to the loop that it is made in
        while True:
            with self._background.logging_failure_to("keep watch"):
                await self._step()
            self._step_in(BUSY_STEP_SECONDS if self._was_busy() else QUIET_STEP_SECONDS)
            await self._step_is_due.wait()

    def _step_in(self, seconds: float) -> None:
        if self._next_step is not None:
            self._next_step.cancel()
        if self._step_is_due is not None:
            self._step_is_due.clear()
            self._next_step = asyncio.get_running_loop().call_later(seconds, self._step_is_due.set)

    async def _step(self) -> None:
        if await self._is_due():
            await asyncio.wait([self._sample_soon()])

    def _prune_if_due(self) -> None:
        if time.monotonic() - self._pruned >= PRUNE_SECONDS:
            self._pruned = time.monotonic()
            self._background.start(off_loop(self._store.prune, run_is_live), "prune the journal")

    async def _is_due(self) -> bool:
        if self.latest is None or self.latest.age >= IDLE_SAMPLE_SECONDS:
            return True
        if self.latest.age < FRESH_SECONDS:
            return False
        kernels = list(self._kernels.current().values())
        has_changed = self.latest.kernels_then != self._kernels_now()
        if has_changed or self._was_busy() or any(map(self._was_active_since_sample, kernels)):
            return True
        # A kernel that takes the GIL at once looks idle to the server, and only its journal tells.
        journals = [kernel.journal for kernel in kernels if kernel.launch]
        return bool(journals) and await off_loop(self._any_changed, journals)

    def _any_changed(self, journals: list[JournalFollower]) -> bool:
        folder_stamp = stamp(self._store.folder)
        return any(journal.has_changed(folder_stamp) for journal in journals)

    def _was_busy(self) -> bool:
        kernels = self.latest.snapshot.kernels if self.latest else ()
        return any(kernel.state == "busy" and not kernel.remote for kernel in kernels)

    def _was_active_since_sample(self, kernel: WatchedKernel) -> bool:
        return self._activity.get(kernel.id) != _activity_of(kernel)

    def _kernels_now(self) -> object:
        return self._names.changes, [
            (kernel.id, kernel.launch, kernel.death, kernel.last_restart, kernel.state == "restarting")
            for kernel in self._kernels.current().values()
        ]

    def _sample_soon(self) -> asyncio.Task[None]:
        if self._sampling is None or self._sampling.done():
            self._sampling = self._background.start(self._sample(), "take a sample")
        return self._sampling

    async def _sample(self) -> None:
        started, kernels_then = time.monotonic(), self._kernels_now()
        await self._names.refresh(self._kernels.current())
        subjects = self._subjects(started)
        snapshot = await off_loop(self._measure, subjects)
        for subject, row in zip(subjects, snapshot.kernels):
            self._record(subject, row, snapshot)
        self.latest = TimedSnapshot(snapshot, started, kernels_then)
        self._step_in(BUSY_STEP_SECONDS if self._was_busy() else STEP_AFTER_POLL_SECONDS)
        self._prune_if_due()

    def _subjects(self, now: float) -> list[_Subject]:
        kernels = self._kernels.current().values()
        everyone = now - self._looked_closely >= IDLE_SAMPLE_SECONDS
        if everyone:
            self._looked_closely = now
        subjects = []
        for kernel in kernels:
            closely = everyone or kernel.state == "busy" or self._was_active_since_sample(kernel)
            subjects.append(_Subject(kernel, kernel.unmeasured_row(), kernel.launch, kernel.journal, closely))
        self._activity = {kernel.id: _activity_of(kernel) for kernel in kernels}
        return subjects

    def _measure(self, subjects: list[_Subject]) -> Snapshot:
        """The part that reads the machine, off the event loop."""
        started, folder_stamp = time.time(), stamp(self._store.folder)
        outlines, runs = [], {}
        for subject in subjects:
            outline, journal = subject.outline, subject.journal
            if outline.pid:
                subject.look_closely |= journal.has_changed(folder_stamp)
            if outline.pid and journal.run:
                runs[outline.id] = journal.run
            outlines.append(dataclasses.replace(outline, problem=journal.problem) if journal.problem else outline)
        snapshot = survey(outlines, details=True, runs=runs)
        for subject, row in zip(subjects, snapshot.kernels):
            subject.journal.note_peak(row, started)
            subject.news = subject.journal.take_news()
            if row.pid and (subject.look_closely or row.state == "busy"):
                subject.oom_counters = read_counters(row.pid)
                subject.descendants = frozenset(filter(processes.is_alive, subject.kernel.known_descendants)).union(
                    processes.descendants(row.pid)
                )
        return snapshot

    def _record(self, subject: _Subject, row: Kernel, snapshot: Snapshot) -> None:
        kernel, launch, when = subject.kernel, subject.launch, snapshot.time or time.time()
        kernel.add_news(subject.news)
        if subject.journal.problem:
            self._background.warn_once(f"nbgpu, kernel {kernel.id}: {subject.journal.problem}")
        if subject.descendants is not None:
            kernel.known_descendants = subject.descendants
        # A process that is on its way out has no RAM any more, and its figures would say nothing about why.
        if launch is None or launch.ended or row.ram_bytes is None:
            return
        kernel.timeline.add_sample(when, row.gpu_bytes, row.ram_bytes)
        launch.follow_stderr()
        counters = subject.oom_counters or (launch.sightings[-1].oom_counters if launch.sightings else {})
        launch.sightings.append(Sighting(when, counters, row.ram_bytes, row.gpu_bytes, snapshot))


def _activity_of(kernel: WatchedKernel) -> object:
    return kernel.launch, kernel.state, kernel.last_activity

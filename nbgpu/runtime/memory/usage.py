"""Measures what each cell does to this kernel's memory."""

from __future__ import annotations

import os
import queue
import sys
import threading
import time
from collections import deque
from typing import Callable

from nbgpu.control.meter import GpuMeter
from nbgpu.frameworks.accounts import accounts
from nbgpu.frameworks.running import Frameworks
from nbgpu.model import Cell, CellUse, Pool
from nbgpu.probes import nvml
from nbgpu.probes.oom import counters
from nbgpu.runtime.memory.late import LateReading
from nbgpu.runtime.memory.measurement import RAM_NOISE, Measurement, Reading
from nbgpu.runtime.memory.ram import RamMeter
from nbgpu.runtime.memory.stillness import Stillness
from nbgpu.runtime.own_run import OwnRun

#: Short enough to meet a spike of 100 ms. Waking costs more than reading, so it should be no shorter.
SAMPLE_SECONDS = 0.07
SLOWEST_SAMPLE_SECONDS = 3.5
#: The sampler rests this many times as long as a reading takes, which keeps it under 2% of a core.
REST_FACTOR = 60
JOURNAL_SECONDS = 0.5
#: A reading this fresh also serves as the start of the next cell, which halves the cost of Run All.
FRESH_SECONDS = 0.25
#: A brief cell that shows no sign of using the GPU is read only if the driver has not been for this long.
TRUSTED_SECONDS = 1.0
#: A driver that takes longer over a reading is not waited for at a cell's end.
QUICK_SECONDS = 0.001
#: The server samples about once a second, so a shorter cell has no peak of the server's.
SERVER_PEAK_SECONDS = 0.5


class Usage:
    """Reads memory at the ends of a measurement, and samples from a thread while any is open."""

    def __init__(self, run: OwnRun, frameworks: Frameworks) -> None:
        self._journal, self._voice, self.frameworks = run.journal, run.voice, frameworks
        self.meter = GpuMeter(os.getpid())
        #: Called from the sampler's thread, about twice a second while a measurement is open.
        self.on_tick: Callable[[], None] = lambda: None
        self._open: list[Measurement] = []
        #: The sampler gives up a cell's once IPython calls the cell over, which is before its error is explained.
        self._abandoned: Measurement | None = None
        self._last: Reading | None = None
        #: When the last reading was last known to hold.
        self._held_at = float("-inf")
        self._late: LateReading | None = None
        #: The sampler's last figure from the driver, after the sizes of the address space and the pools at that time.
        self._sampled: tuple[list[int | None], Reading] = ([], Reading(None, None, ()))
        self._driver_seconds = deque([0.0] * 2, maxlen=2)
        self._ram = RamMeter()
        self._stillness = Stillness(frameworks, self._ram)
        #: The OOM killer's counters as the journal has them, and as the last cell began.
        self._oom_counters: dict[str, int] = {}
        self.oom_baseline: dict[str, int] = {}
        self._counters_read = float("-inf")
        # The least counts, so it takes this many slow readings in a row to slow the sampler.
        self._costs = deque([0.0] * 5, maxlen=5)
        # Waiting on this queue costs a third of what waiting on an Event does.
        self._alarm: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_parked = self._is_stopped = False
        self._sampling = threading.Lock()

    def prepare(self, is_cell: bool = False) -> Measurement:
        """Apart from `begin`, so that whoever an interrupt stops in there already has something to `abandon`."""
        self.settle()
        last, ram = self._last, self._ram.read()
        # Where shares are inferred, what came since the last cell must be booked as other processes'.
        can_reuse = is_cell and not accounts.inferred_shares()
        if can_reuse and last and (time.monotonic() - self._held_at < FRESH_SECONDS or self._stillness.has_lasted()):
            return Measurement(Reading(last.gpu, ram, last.pools))
        return Measurement(self._timed_read(ram))

    def begin(self, measurement: Measurement, cell: Cell | None = None) -> None:
        """With a cell, the journal says that it is running."""
        if cell is not None:
            accounts.is_idle = False
            self._write_state(measurement.start, cell=cell)
            self.oom_baseline = self._oom_counters
        self._open.append(measurement)
        self._wake_sampler()

    def abandon(self, measurement: Measurement) -> None:
        """Stops sampling for it, if that has not happened yet."""
        self._abandoned = measurement
        try:  # noqa: SIM105 (for every cell)
            self._open.remove(measurement)
        except ValueError:
            pass

    def end(self, measurement: Measurement, cell: Cell, failed: bool) -> CellUse:
        self.settle()
        self._close(measurement, cell)
        return measurement.result(cell, self._timed_read(self._ram.read()), failed)

    def end_soon(self, measurement: Measurement, cell: Cell, take: Callable[[CellUse], None]) -> None:
        """Ends a cell that passed without waiting for a slow driver. `take` may be called later, from its thread."""
        self.settle()
        self._close(measurement, cell)
        ended, ram, last = time.monotonic(), self._ram.read(), self._last

        def conclude(reading: Reading) -> None:
            with self._voice.contain_faults("measure this cell"):
                take(measurement.result(cell, Reading(reading.gpu, ram, reading.pools, ended), failed=False))

        if last is not None and self._has_stood_still(measurement, last, ended):
            self._journal.update_state(cell=None, finished=time.time(), ram_bytes=ram)
            self._held_at, accounts.is_idle = ended, True
            conclude(last)
        elif min(self._driver_seconds) > QUICK_SECONDS:
            self._journal.update_state(cell=None, finished=time.time(), ram_bytes=ram)
            self._read_later(ram).then(conclude)
        else:
            try:
                reading = self._timed_read(ram)
            finally:
                self.write_idle()
            conclude(reading)

    def settle(self) -> None:
        """Call it before anything that can change GPU memory, or the last cell would be charged for that."""
        late = self._late
        if late is not None:
            late.settle()
            self._late = None

    def expect_change(self) -> None:
        """For code that is about to run outside any cell."""
        self.settle()
        self._held_at = float("-inf")
        self._stillness.disturb()

    def include_now(self) -> None:
        """For just before memory is given back, so that the peak does not depend on the sampler's luck."""
        reading = self._read()
        for measurement in list(self._open):
            measurement.include_reading(reading)

    def most_in_use(self) -> dict[tuple[str, str | None], int]:
        """The most that can have been live as the cell, or the guarded block, failed."""
        measurement = next(reversed(self._open.copy()), self._abandoned)
        return {**measurement.most_in_use, **measurement.stalled_in_use} if measurement else {}

    def write_idle(self) -> None:
        self._write_state(self._last or self._timed_read(self._ram.read()), cell=None, finished=time.time())
        accounts.is_idle = True

    def stop(self) -> None:
        self._is_stopped, accounts.is_idle = True, False
        self._alarm.put(None)
        self._ram.close()

    def _close(self, measurement: Measurement, cell: Cell) -> None:
        self.abandon(measurement)
        run = self._journal.run
        if run is not None and time.monotonic() - measurement.began > SERVER_PEAK_SECONDS:
            peak = run.peak()
            if peak is not None and peak.cell_started == cell.started:
                measurement.include(peak.gpu_bytes, peak.ram_bytes)

    def _has_stood_still(self, measurement: Measurement, last: Reading, now: float) -> bool:
        is_recent = now - measurement.began < SAMPLE_SECONDS and now - last.time < TRUSTED_SECONDS
        # No counter shows a first context.
        return is_recent and bool(last.gpu) and not accounts.inferred_shares() and self._stillness.has_lasted()

    def _read(self) -> Reading:
        return self._reading_of(self.meter.read(), self.frameworks.counted_pools(), self._ram.read())

    def _reading_of(self, gpu: int | None, counted: list[Pool], ram: int | None) -> Reading:
        pools = self.frameworks.pools(gpu, counted)
        if gpu is None:
            held = [pool.held_bytes for pool in pools if pool.held_bytes is not None]
            gpu = sum(held) if held else None
        return Reading(gpu, ram, pools)

    def _timed_read(self, ram: int | None) -> Reading:
        began, busy = time.monotonic(), nvml.busy_seconds()
        gpu, counted = self.meter.read(), self.frameworks.counted_pools()
        self._last = reading = self._reading_of(gpu, counted, ram)
        self._held_at = reading.time
        self._costs.append(reading.time - began)
        self._driver_seconds.append(nvml.busy_seconds() - busy)
        if gpu is None:
            self._stillness.disturb()
        else:
            self._stillness.mark(counted)
        return reading

    def _read_later(self, ram: int | None) -> LateReading:
        """The counters are read here and now: some answer only on the user's thread."""
        counted = self.frameworks.counted_pools()
        self._stillness.mark(counted)

        def with_driver() -> Reading:
            began, gpu = time.monotonic(), self.meter.read()
            if self._late is not late:  # given up on, and the counters are out of date by now
                return Reading(None, None, ())
            reading = without_driver() if gpu is None else self._reading_of(gpu, counted, ram)
            self._costs.append(reading.time - began)
            self._driver_seconds.append(reading.time - began)
            return reading

        def without_driver() -> Reading:
            self._stillness.disturb()
            return self._reading_of(None, counted, ram)

        self._late = late = LateReading(without_driver)
        late.then(self._take_late)
        late.start(with_driver)
        return late

    def _take_late(self, reading: Reading) -> None:
        self._last, self._held_at, accounts.is_idle = reading, reading.time, not self._is_stopped
        self._write_state(reading)

    def _write_state(self, reading: Reading, **changes: object) -> None:
        if reading.time - self._counters_read >= JOURNAL_SECONDS:
            self._counters_read = reading.time
            changes["oom_counters"] = self._oom_counters = counters.read_counters()
        self._journal.update_state(pools=reading.pools, gpu_bytes=reading.gpu, ram_bytes=reading.ram, **changes)

    def _wake_sampler(self) -> None:
        if not self._sampling.locked():
            threading.Thread(target=self._sample_forever, name="nbgpu-sampler", daemon=True).start()
        if self._is_parked:
            self._alarm.put(None)

    def _sample_forever(self) -> None:
        if not self._sampling.acquire(blocking=False):
            return
        sampled, took = 0.0, deque([0.0] * 2, maxlen=2)
        while not self._is_stopped:
            measurements = list(self._open)
            if not measurements:
                self._park()
                continue
            rest = max(SAMPLE_SECONDS, REST_FACTOR * min(self._costs.copy()), 2 * min(took))
            # A cell's start was itself a reading, so a run of short cells needs no sample.
            due = max(sampled + min(rest, SLOWEST_SAMPLE_SECONDS), measurements[0].began + SAMPLE_SECONDS)
            now = time.monotonic()
            if now < due:
                # In steps, since the next cell may find the driver quick again.
                self._sleep(min(due - now, JOURNAL_SECONDS))
                continue
            with self._voice.contain_faults("sample memory"):
                # Waking late means a wait for the GIL or a core, and then the reading's time says nothing of its cost.
                self._sample(measurements, is_undisturbed=now - due < sys.getswitchinterval() / 2)
            sampled = now
            took.append(time.monotonic() - now)

    def _park(self) -> None:
        self._is_parked = True
        if not self._open:
            self._alarm.get()
        self._is_parked = False

    def _sleep(self, seconds: float) -> None:
        try:  # noqa: SIM105 (many times a second)
            self._alarm.get(timeout=seconds)
        except queue.Empty:
            pass

    def _sample(self, measurements: list[Measurement], is_undisturbed: bool) -> None:
        reading = self._read_sparingly(is_undisturbed)
        if measurements[0] not in self._open:
            return
        for measurement in measurements:
            measurement.include_reading(reading)
        state = self._journal.state
        moved = reading.gpu != state.gpu_bytes or abs((reading.ram or 0) - (state.ram_bytes or 0)) > RAM_NOISE
        if moved or reading.time - self._counters_read >= JOURNAL_SECONDS:
            self._write_state(reading)
            self.on_tick()

    def _read_sparingly(self, is_undisturbed: bool) -> Reading:
        """Each call to the driver takes the GIL from a busy cell again, so it is spared while nothing seems to move."""
        began, ram, counted = time.monotonic(), self._ram.read(), self.frameworks.counted_pools()
        sizes = [self._ram.mapped_pages, *(pool.held_bytes for pool in counted)]
        last_sizes, last = self._sampled
        if sizes[0] and sizes == last_sizes and last.gpu and began - last.time < JOURNAL_SECONDS:
            return self._reading_of(last.gpu, counted, ram)
        gpu = self.meter.read()
        reading = self._reading_of(gpu, counted, self._ram.read())
        # A figure that came as the sizes changed may belong to either.
        self._sampled = sizes, Reading(gpu if sizes[0] == self._ram.mapped_pages else None, ram, ())
        if is_undisturbed:
            self._costs.append(reading.time - began)
        return reading

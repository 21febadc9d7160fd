"""What a cell did to this kernel's memory, worked out from readings."""

from __future__ import annotations

import time

from nbgpu.model import Cell, CellUse, Pool
from nbgpu.units import MIB

#: TensorFlow waits 10 s for memory before it gives up, so even the slowest sampler has two samples this far apart.
STALL_SECONDS = 3.0
#: Python's own allocator moves RAM by a few MiB all the time.
RAM_NOISE = 32 * MIB
_WRAPPERS = ("%%gpu_guard", "%gpu_guard", "%%time")


class Reading:
    def __init__(self, gpu: int | None, ram: int | None, pools: tuple[Pool, ...], when: float | None = None) -> None:
        self.time = when or time.monotonic()
        self.gpu, self.ram, self.pools = gpu, ram, pools


class Measurement:
    """From one reading to a later one, with the most that was seen in between."""

    def __init__(self, start: Reading) -> None:
        self.start = start
        self.began = time.monotonic()
        self.gpu_peak, self.ram_peak = start.gpu, start.ram
        #: The most that was seen live in each pool, by framework and card.
        self.most_in_use: dict[tuple[str, str | None], int] = {}
        #: What was live in each when it last stood still for seconds, and its latest figure with the time it came.
        self.stalled_in_use: dict[tuple[str, str | None], int] = {}
        self._latest: dict[tuple[str, str | None], tuple[int, float]] = {}

    def include_reading(self, reading: Reading) -> None:
        self.include(reading.gpu, reading.ram)
        for pool in reading.pools:
            if pool.in_use_bytes is not None:
                key, start = _key(pool), next((it for it in self.start.pools if _key(it) == _key(pool)), None)
                # A counter's older record says nothing about this measurement.
                is_record = start is None or pool.peak_in_use_bytes != start.peak_in_use_bytes
                seen = (pool.in_use_bytes, start and start.in_use_bytes, pool.peak_in_use_bytes if is_record else 0)
                self.most_in_use[key] = max(self.most_in_use.get(key, 0), *(count or 0 for count in seen))
                in_use, since = self._latest.get(key, (None, 0.0))
                if in_use != pool.in_use_bytes:
                    self._latest[key] = pool.in_use_bytes, reading.time
                elif reading.time - since > STALL_SECONDS:
                    self.stalled_in_use[key] = pool.in_use_bytes

    def include(self, gpu: int | None, ram: int | None) -> None:
        self.gpu_peak, self.ram_peak = _larger(self.gpu_peak, gpu), _larger(self.ram_peak, ram)

    def result(self, cell: Cell, end: Reading, failed: bool) -> CellUse:
        self.include_reading(end)
        if end.gpu is not None and end.pools:
            self.include(end.gpu + _returned_since_peak(self.start.pools, end.pools), None)
        # With no figure from the driver, a framework that had not started yet held nothing.
        gpu_at_start = 0 if self.start.gpu is None and end.pools and not self.start.pools else self.start.gpu
        return CellUse(
            cell.execution_count,
            cell.started,
            end.time - self.began,
            cell.cell_id,
            _label(cell.first_lines),
            _difference(end.gpu, gpu_at_start),
            self.gpu_peak,
            _difference(end.ram, self.start.ram),
            self.ram_peak,
            failed,
            gpu_before_bytes=gpu_at_start,
            in_use_delta_bytes=_in_use(end.pools) - _in_use(self.start.pools) if self.most_in_use else None,
            in_use_peak_bytes=sum(self.most_in_use.values()) if self.most_in_use else None,
        )


def moved_memory(use: CellUse, measurement: Measurement) -> bool:
    gpu_spike = (use.gpu_peak_bytes or 0) - (measurement.start.gpu or 0)
    ram_spike = (use.ram_peak_bytes or 0) - (measurement.start.ram or 0)
    on_gpu = use.gpu_delta_bytes or gpu_spike or abs(use.in_use_delta_bytes or 0) >= MIB
    return bool(on_gpu) or max(abs(use.ram_delta_bytes or 0), ram_spike) > RAM_NOISE


def _returned_since_peak(before: tuple[Pool, ...], after: tuple[Pool, ...]) -> int:
    """What pools gave back after setting a new record in this cell. An older record says nothing about it."""
    records = {_key(pool): pool.peak_held_bytes or 0 for pool in before}
    return sum(
        pool.peak_held_bytes - pool.held_bytes
        for pool in after
        if pool.peak_held_bytes is not None
        and pool.held_bytes is not None
        and pool.peak_held_bytes > max(pool.held_bytes, records.get(_key(pool), 0))
    )


def _key(pool: Pool) -> tuple[str, str | None]:
    return pool.framework, pool.device_uuid


def _in_use(pools: tuple[Pool, ...]) -> int:
    return sum(pool.in_use_bytes or 0 for pool in pools)


def _label(first_lines: str) -> str:
    """The first line that says what the cell does."""
    lines = first_lines.split("\n")
    return next((line for line in lines if line and not line.startswith(_WRAPPERS)), lines[0])


def _larger(one: int | None, other: int | None) -> int | None:
    return other if one is None else one if other is None else max(one, other)


def _difference(end: int | None, start: int | None) -> int | None:
    return None if end is None or start is None else end - start

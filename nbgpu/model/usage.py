"""What a kernel knows about itself: its settings, its frameworks' pools and its cells."""

from __future__ import annotations

from typing import NamedTuple

from nbgpu.model.quick import quick_dataclass
from nbgpu.model.record import Record
from nbgpu.units import Size

DEFAULT_SOURCE = "default"


@quick_dataclass(frozen=True)
class Settings(Record):
    """Each `*_source` says where its value came from, in words for the user."""

    growth: bool = True
    limit: Size | None = None
    #: `auto`, or indices such as `0,2`.
    device: str | None = None
    growth_source: str = DEFAULT_SOURCE
    limit_source: str = DEFAULT_SOURCE
    device_source: str = DEFAULT_SOURCE


@quick_dataclass(frozen=True)
class InForce(Record):
    """What the process runs with, whatever its settings ask for."""

    growth: bool = True
    limit: Size | None = None
    #: The cards that it may use, such as `0,2`. None for all.
    device: str | None = None
    #: Which of `growth`, `limit` and `device` wait for a restart.
    waiting: tuple[str, ...] = ()


class Late(NamedTuple):
    """A setting that something had already fixed otherwise."""

    name: str
    fixed_by: str
    #: Such as `growth off`, `no limit` or `device 0,1`.
    fixed_at: str
    is_inferred: bool = False


@quick_dataclass(frozen=True)
class Pool(Record):
    """One framework's allocator on one device. No figure includes the CUDA context."""

    #: `TensorFlow`, `PyTorch`, `JAX` or `CuPy`.
    framework: str
    device_uuid: str | None = None
    held_bytes: int | None = None
    in_use_bytes: int | None = None
    #: The most that it has held, by its own counter.
    peak_held_bytes: int | None = None
    #: The cap that nbgpu or the user set.
    limit_bytes: int | None = None
    #: What was free when it started, for a framework that never grows past that.
    ceiling_bytes: int | None = None
    #: The most that such a framework then allowed itself: its limit, or the ceiling less its reserve.
    capacity_bytes: int | None = None
    peak_in_use_bytes: int | None = None


@quick_dataclass(frozen=True)
class CardShare(Record):
    """How a card's memory divides between one process and the rest, inferred where the driver does not say."""

    device_uuid: str | None
    #: All that came while the process ran. None if it had opened the card before anyone looked.
    own_bytes: int | None
    #: Was there before the process opened the card, or came while it stood idle.
    others_bytes: int
    #: The driver does list the process, under a pid that could be singled out.
    is_listed: bool = False


@quick_dataclass(frozen=True)
class Cell(Record):
    execution_count: int | None
    started: float
    cell_id: str | None = None
    first_lines: str = ""


@quick_dataclass(frozen=True)
class CellUse(Record):
    """What one run of a cell did to this kernel's memory. A peak is the most that the kernel held."""

    execution_count: int | None
    started: float
    seconds: float
    cell_id: str | None = None
    first_line: str = ""
    gpu_delta_bytes: int | None = None
    gpu_peak_bytes: int | None = None
    ram_delta_bytes: int | None = None
    ram_peak_bytes: int | None = None
    failed: bool = False
    #: It has kept more memory on each of its last runs.
    grows: bool = False
    #: What the kernel held when the cell began, which tells a spike from memory that was already there.
    gpu_before_bytes: int | None = None
    #: The same change and peak for what was live in the frameworks' pools, which a grown pool's size does not show.
    in_use_delta_bytes: int | None = None
    in_use_peak_bytes: int | None = None

"""What the journal's files hold."""

from __future__ import annotations

from dataclasses import field

from nbgpu.model import Cell, InForce, Pool, ProcessId, Record, Settings
from nbgpu.model.quick import quick_dataclass


@quick_dataclass(frozen=True)
class RunInfo(Record):
    """One kernel process. Rewritten rarely."""

    process: ProcessId
    #: Home folders are often shared between machines, and a pid means something on one boot of one of them.
    hostname: str
    boot_id: str | None
    time: float
    kernel_id: str | None = None
    notebook: str | None = None
    cwd: str | None = None
    settings: Settings = field(default_factory=Settings)
    #: How it meant to end, once it does: `restart` asks the server for one; also `exit` and `unload`.
    ending: str | None = None
    in_force: InForce | None = None


@quick_dataclass(frozen=True)
class RunState(Record):
    """What changes with each cell and each sample."""

    cell: Cell | None = None
    #: When a cell last finished.
    finished: float | None = None
    pools: tuple[Pool, ...] = ()
    gpu_bytes: int | None = None
    ram_bytes: int | None = None
    #: The OOM killer's counters as last seen, to compare with after a death.
    oom_counters: dict[str, int] = field(default_factory=dict)
    parked_bytes: int = 0


@quick_dataclass(frozen=True)
class Peak(Record):
    """The most that the server saw during one cell, which counts when the kernel's own sampler cannot run."""

    cell_started: float
    gpu_bytes: int | None
    ram_bytes: int | None


@quick_dataclass(frozen=True)
class Handover(Record):
    """What a kernel leaves for the next process with its id."""

    settings: Settings
    #: The variables that make the settings hold from the first line on, even without nbgpu.
    environment: dict[str, str] = field(default_factory=dict)
    #: Set by `%gpu_restart`, so that the next kernel can check what came back.
    restarted: ProcessId | None = None
    held_bytes: int | None = None
    #: The pids that held it.
    holders: tuple[int, ...] = ()

"""The machine at one moment. A figure that is not known is None, never 0."""

from __future__ import annotations

from typing import Iterable

from nbgpu.model.finding import Finding
from nbgpu.model.quick import quick_dataclass
from nbgpu.model.record import Record
from nbgpu.model.usage import CardShare, Cell, InForce, Pool, Settings


@quick_dataclass(frozen=True)
class ProcessId(Record):
    """Pids are reused, so a process is its pid together with its start time."""

    pid: int
    #: Only for comparing: its origin differs between systems.
    started: float


@quick_dataclass(frozen=True)
class Process(Record):
    pid: int
    used_bytes: int | None = None
    kernel_id: str | None = None
    #: The program's name, never its command line. None if the pid means nothing here.
    name: str | None = None
    user: str | None = None
    own: bool = False
    #: Outside its kernel's process group, or ignoring SIGHUP: perhaps left running on purpose.
    detached: bool = False

    @property
    def owner(self) -> str:
        """Fit to be saved with a notebook: it names no other user and no command."""
        if self.own:
            return "your process"
        return "another user's process" if self.user or self.name else "a process that cannot be seen from here"


@quick_dataclass(frozen=True)
class Device(Record):
    index: int
    uuid: str | None
    name: str
    total_bytes: int | None = None
    used_bytes: int | None = None
    #: Less than total minus used where the driver reserves some.
    free_bytes: int | None = None
    processes: tuple[Process, ...] = ()
    #: `shared`, `exclusive` or `prohibited`.
    compute_mode: str | None = None
    utilization_percent: int | None = None
    temperature_celsius: int | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None
    #: Which instance of the card this is, for a MIG device.
    mig_index: int | None = None
    #: For a MIG device, `CARD_UUID/GPU_INSTANCE/COMPUTE_INSTANCE`.
    mig_path: str | None = None
    #: For a MIG device: a process may use other instances beside it, as it may from driver 570.
    mig_combines: bool = False
    #: It has no memory of its own, so the figures are the host's.
    unified: bool = False
    #: Why its figures are missing.
    problem: str | None = None
    #: Why the process list cannot be trusted to say who holds what.
    processes_problem: str | None = None
    #: Such as `8.6`.
    compute_capability: str | None = None
    #: `processes_problem` for programs: `no_list`, `empty_list`, `foreign_pids`, `no_figures` or `mps_server`.
    processes_problem_code: str | None = None

    @property
    def label(self) -> str:
        return f"GPU {self.index}" + ("" if self.mig_index is None else f" MIG {self.mig_index}")

    @property
    def room_bytes(self) -> int | None:
        if self.free_bytes is not None or self.total_bytes is None or self.used_bytes is None:
            return self.free_bytes
        return max(0, self.total_bytes - self.used_bytes)

    @property
    def has_local_pids(self) -> bool:
        return self.processes_problem_code != "foreign_pids"

    @property
    def usable_bytes(self) -> int | None:
        """What CUDA gives as its size, and frameworks take their fraction of: without the driver's reserve."""
        if self.used_bytes is None or self.free_bytes is None:
            return self.total_bytes
        return self.used_bytes + self.free_bytes


@quick_dataclass(frozen=True)
class Host(Record):
    """RAM under the tightest limit that applies."""

    total_bytes: int | None = None
    available_bytes: int | None = None
    shm_total_bytes: int | None = None
    shm_used_bytes: int | None = None
    #: What sets the total: `machine`, `cgroup`, `wsl2` or `jupyterhub`.
    limited_by: str = "machine"
    #: `docker`, `kubernetes`, `slurm` or `wsl2`, where that is known.
    platform: str | None = None


@quick_dataclass(frozen=True)
class Restart(Record):
    """What the driver reported after a restart."""

    freed_bytes: int | None
    remaining: tuple[Process, ...] = ()
    #: Why `freed_bytes` is unknown, or what else went differently.
    note: str | None = None
    time: float | None = None


@quick_dataclass(frozen=True)
class Kernel(Record):
    id: str
    notebook: str | None = None
    pid: int | None = None
    #: Descendants included.
    gpu_bytes: int | None = None
    #: `driver`, `framework` or `unknown`.
    gpu_source: str = "unknown"
    death: Finding | None = None
    ram_bytes: int | None = None
    #: `busy`, `idle`, `starting`, `restarting`, `dead` or `unknown`.
    state: str = "unknown"
    idle_since: float | None = None
    #: It runs on another machine, through a gateway.
    remote: bool = False
    last_restart: Restart | None = None
    #: Why the server knows less about it than usual.
    problem: str | None = None
    #: Set while nbgpu is loaded in the kernel, which is where the fields below come from.
    run_id: str | None = None
    settings: Settings | None = None
    pools: tuple[Pool, ...] = ()
    cell: Cell | None = None
    #: These two are known only inside the process: its cards as CUDA numbers them, and its share of each.
    cuda_order: tuple[str, ...] = ()
    inferred_shares: tuple[CardShare, ...] = ()
    #: Device data that waits in RAM.
    parked_bytes: int = 0
    in_force: InForce | None = None
    #: When the server launched its present process, or its last.
    started: float | None = None


@quick_dataclass(frozen=True)
class Snapshot(Record):
    devices: tuple[Device, ...] = ()
    host: Host = Host()
    kernels: tuple[Kernel, ...] = ()
    gpu_problem: str | None = None
    driver_version: str | None = None
    #: The newest CUDA that the driver supports, such as `12.4`.
    cuda_version: str | None = None
    time: float | None = None
    version: int = 1
    #: The driver gave no answer in time, so it may well have cards.
    is_unanswered: bool = False

    def devices_with(self, uuids: Iterable[str | None]) -> tuple[Device, ...]:
        return tuple(device for uuid in uuids for device in self.devices if uuid and device.uuid == uuid)

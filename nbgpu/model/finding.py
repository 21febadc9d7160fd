"""What went wrong, how that is known, and what to do."""

from __future__ import annotations

from nbgpu.model.held import Held
from nbgpu.model.quick import quick_dataclass
from nbgpu.model.record import Code, Record

FINDING_MIME_TYPE = "application/vnd.nbgpu.finding+json"


class Kind(Code):
    GPU_OOM = "gpu_oom"
    GPU_LIBRARY_INIT = "gpu_library_init"
    GPU_BUSY = "gpu_busy"
    GPU_CONTEXT_LOST = "gpu_context_lost"
    GPU_UNAVAILABLE = "gpu_unavailable"
    CONFIG_TOO_LATE = "config_too_late"
    HOST_OOM = "host_oom"
    SHM_EXHAUSTED = "shm_exhausted"
    KILLED = "killed"
    CRASHED = "crashed"
    NONE = "none"


class Confidence(Code):
    CERTAIN = "certain"
    LIKELY = "likely"
    POSSIBLE = "possible"


class ActionType(Code):
    """The closed set of actions. `advice` and `code` are only read or copied; the rest are buttons."""

    ADVICE = "advice"
    CODE = "code"
    RESTART = "restart", "%gpu_restart"
    RESTART_KEEP = "restart_keep", "%gpu_restart --keep"
    RESTART_RUN_TO_CELL = "restart_run_to_cell"
    FREE = "free", "%gpu_free"
    WHO = "who", "%gpu_who"
    OPEN_PANEL = "open_panel", "%gpu_status"
    PARK = "park"
    SHUT_DOWN = "shut_down"

    #: Does the button's work where the JupyterLab extension is absent.
    magic: str | None

    def __new__(cls, code: str, magic: str | None = None) -> ActionType:
        member = str.__new__(cls, code)
        member._value_, member.magic = code, magic
        return member


@quick_dataclass(frozen=True)
class Action(Record):
    type: ActionType
    label: str
    code: str | None = None
    #: Of a fix: sources that, run in order straight after the failure, do the failed cell's work.
    cells: tuple[str, ...] = ()
    #: How they differ from the user's code. A line begins with `+`, `-` or a space, or is `...` for a gap.
    diff: str | None = None
    saves_bytes: int | None = None
    changes_results: bool | None = None
    #: The user's other kernel that the button acts on.
    kernel_id: str | None = None


@quick_dataclass(frozen=True)
class Evidence(Record):
    label: str
    value: str
    #: Quoted program text, shown in a fixed-width block.
    verbatim: bool = False


@quick_dataclass(frozen=True)
class Finding(Record):
    """Saved with notebooks, so it never names another user or a command line."""

    kind: Kind
    summary: str
    cause: str = "unknown"
    confidence: Confidence = Confidence.POSSIBLE
    requested_bytes: int | None = None
    evidence: tuple[Evidence, ...] = ()
    actions: tuple[Action, ...] = ()
    #: The kernel process that it is about. Its buttons work only while that process lives.
    run_id: str | None = None
    cell_id: str | None = None
    time: float | None = None
    version: int = 1
    #: What the card had in use at a `gpu_oom`.
    held: tuple[Held, ...] = ()
    #: What the user's code did, such as `second_copy`.
    pattern: str | None = None

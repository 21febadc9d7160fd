"""The Python API, which `import nbgpu` offers. It works in notebooks and in plain scripts."""

from __future__ import annotations

import contextlib
import gc
import sys
import time
import traceback
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, Iterator, Sequence

from nbgpu import diagnosis
from nbgpu.control.survey import survey_machine
from nbgpu.kernel import extension
from nbgpu.kernel.session import Session
from nbgpu.model import Cell, CellUse, Finding, Settings, Snapshot
from nbgpu.runtime.failures.errors import chain
from nbgpu.runtime.failures.explainer import remember
from nbgpu.runtime.guard.guard import FREED_AFTER, Guard, read_options
from nbgpu.runtime.guard.guard import NotRun as NotRun
from nbgpu.runtime.memory import release
from nbgpu.runtime.memory.measurement import Measurement
from nbgpu.runtime.own_run import OwnRun
from nbgpu.runtime.process import Runtime
from nbgpu.runtime.voice import Voice
from nbgpu.runtime.workspace import Workspace

if TYPE_CHECKING:
    from nbgpu.report.estimate import ShownEstimate


@dataclass
class Guarded:
    """Filled in when a `guard` block ends."""

    use: CellUse | None = None
    finding: Finding | None = None


def snapshot() -> Snapshot:
    """The GPUs, who holds them, RAM and /dev/shm, as `%gpu_status --json` gives them."""
    return Runtime.current.snapshot(details=True) if Runtime.current else survey_machine(details=True)


def configure(
    *, limit: str | None = None, device: str | int | Sequence[int] | None = None, growth: bool | None = None
) -> Settings:
    """Change what is given, as `%gpu_config` does, and return what is then in force.

    `limit` is a size such as "4GB" or "50%", or "none". `device` is "auto", "all", or one or more indices.
    A bad value raises ValueError and changes nothing.
    """
    configuration = _runtime().configuration
    if device is not None and not isinstance(device, str):
        device = ",".join(map(str, device)) if isinstance(device, Sequence) else str(device)
    configuration.change(limit=None if limit is None else str(limit), device=device, growth=growth)
    return configuration.settings


def explain(failure: BaseException | str | None = None) -> Finding:
    """Say what kind of failure this is, and why it happened. The kind is "none" if it is not one of memory or the GPU.

    An exception is explained with this process's figures. Text may come from anywhere, so it is explained without them.
    With no argument it is the last failure, or the previous kernel's death.
    """
    if isinstance(failure, str):
        return diagnosis.explain(failure)
    if failure is None:
        return _runtime().explainer().last_failure()
    if not isinstance(failure, BaseException):
        raise TypeError(f"explain() takes an exception or text, not {type(failure).__name__}.")
    return _runtime().explainer().explain(failure) or diagnosis.diagnose(None)


def estimate(__function: Callable[..., object], *args: Any, **kwargs: Any) -> ShownEstimate:
    """Tell whether the call will fit on the card, by a dry run, as `%%gpu_fit` does for a cell.

    No GPU memory is taken, and the arguments are as they were afterwards. The function's other Python does run.
    """
    from nbgpu.report.estimate import ShownEstimate
    from nbgpu.runtime.fit import estimating
    from nbgpu.runtime.fit.work import CallWork

    if not callable(__function):
        raise TypeError(f"estimate() takes a function and then its arguments, not {type(__function).__name__}.")
    runtime = _runtime()
    work = CallWork(runtime.workspace, __function, args, kwargs)
    return ShownEstimate(**vars(estimating.estimate(runtime.premises(), work)))


def free() -> release.Freed:
    """Give back what old tracebacks, displayed outputs and framework caches hold, as `%gpu_free` does."""
    runtime = _runtime()
    return release.free(runtime.frameworks, runtime.workspace, runtime.usage.meter)


@contextlib.contextmanager
def guard(
    *, need: str | None = None, wait: str | None = None, ram: str | None = None, debug: bool = False
) -> Iterator[Guarded]:
    """Run a block as `%%gpu_guard` runs a cell. Its error is raised as it was.

    If there is no room for `need` within `wait`, the block does not run, and `nbgpu.NotRun` is raised.
    """
    need, wait, ram = (None if value is None else str(value) for value in (need, wait, ram))
    options = read_options(need, wait, ram, None, debug)
    runtime = _runtime()
    block, usage, measurement = Guard(options, runtime.run, runtime.measure), runtime.usage, None

    def stop() -> None:
        block.stop()
        if measurement is not None:
            usage.abandon(measurement)

    with contextlib.ExitStack() as ending:
        if isinstance(runtime, Session):
            ending.enter_context(runtime.cells.ending_with(stop))
        ending.callback(stop)
        block.start()
        measurement = usage.prepare()
        yield from _run_guarded(runtime, block, measurement)


def _runtime() -> Runtime:
    """Starts it if need be: under IPython by loading the extension."""
    if Runtime.current is not None:
        return Runtime.current
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is not None:
        shell.extension_manager.loaded.add("nbgpu")
        return extension.load(shell, was_asked=False)
    runtime = Runtime(OwnRun(Voice()), Workspace())
    runtime.start()
    return runtime


def _run_guarded(runtime: Runtime, block: Guard, measurement: Measurement) -> Iterator[Guarded]:
    outcome, started, failed = Guarded(), time.time(), True
    runtime.usage.begin(measurement)
    try:
        yield outcome
        failed = False
    except BaseException as error:
        with runtime.run.voice.contain_faults("explain this error"):
            outcome.finding = block.stop() or runtime.explainer().explain(error)
            if outcome.finding is not None:
                remember(error, outcome.finding)
                is_in_cell = isinstance(runtime, Session) and runtime.cells.running
                if not is_in_cell:  # there it goes under the traceback
                    runtime.run.report(outcome.finding)
                if outcome.finding.kind in FREED_AFTER and not block.options.debug:
                    runtime.usage.include_now()
                    _empty_frames(error)
                    runtime.frameworks.release()
        raise
    finally:
        block.stop()
        with runtime.run.voice.contain_faults("measure this block"):
            outcome.use = runtime.usage.end(measurement, Cell(None, started), failed)


def _empty_frames(error: BaseException) -> None:
    """The traceback is still to be shown, so its frames stay, and only their variables go."""
    for link in chain(error):
        traceback.clear_frames(link.__traceback__)
        for frame, _ in traceback.walk_tb(link.__traceback__):
            frame.f_locals  # noqa: B018 (reading it refreshes the copy that would keep the variables alive)
    gc.collect()

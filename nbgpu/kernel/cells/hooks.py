"""The hooks that run before and after every cell."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import threading
import time
from typing import TYPE_CHECKING, Any, Callable, Iterator

from nbgpu.kernel.cells.history import GROWING_RUNS, History, gpu_kept_bytes
from nbgpu.kernel.cells.running import RunningCell, is_ipythons
from nbgpu.kernel.cells.unused_gpu import UnusedGpu
from nbgpu.kernel.front_end import in_visible_cell
from nbgpu.kernel.notebook import Notebook
from nbgpu.kernel.stderr.shm_messages import ShmMessages
from nbgpu.model import Cell, CellUse, Finding
from nbgpu.runtime.memory.measurement import moved_memory
from nbgpu.runtime.memory.usage import SERVER_PEAK_SECONDS, Usage
from nbgpu.runtime.own_run import OwnRun
from nbgpu.units import format_change

if TYPE_CHECKING:
    from nbgpu.journal import Run
    from nbgpu.runtime.failures.explainer import Explainer

_FIRST_LINES, _FIRST_CHARACTERS = 3, 240


class Cells:
    def __init__(self, shell: Any, run: OwnRun, usage: Usage, notebook: Notebook, explainer: Callable[[], Explainer]):
        self._shell, self._run, self._usage, self._notebook, self._explainer = shell, run, usage, notebook, explainer
        self._voice, self._last_words = run.voice, notebook.last_words
        #: Called before each cell that the user runs.
        self.on_cell: Callable[[], None] = lambda: None
        self.running: RunningCell | None = None
        #: The last cell, until all that was started for it has been stopped.
        self._untidy: RunningCell | None = None
        self.history = History()
        self._shm_messages = ShmMessages(self._run.store.folder / self._run.journal.run_id)
        self._unused_gpu = UnusedGpu()
        self._next_count: int = self._shell.execution_count
        self._loaded_unseen = not in_visible_cell(shell)
        self.last_finished = time.time()

    def start(self) -> None:
        self._usage.on_tick = self._on_tick
        self._shell.events.register("pre_execute", self._before_any_code)
        self._shell.events.register("pre_run_cell", self._before)
        self._shell.events.register("post_run_cell", self._after)
        self._shell.events.register("post_run_cell", self._tidy)
        if self._last_words is not None:
            self._last_words.on_output = self._shm_messages.note
            self._last_words.start(self._shell)
        if not self._loaded_unseen:  # the cell that loads nbgpu may go on to use the GPU
            result = self._shell.displayhook.exec_result
            self._begin(result.info, result.execution_count)
        threading.Thread(target=self._run.store.prune, args=(_is_live,), name="nbgpu-prune", daemon=True).start()

    def stop(self) -> None:
        self._shell.events.unregister("pre_execute", self._before_any_code)
        self._shell.events.unregister("pre_run_cell", self._before)
        self._shell.events.unregister("post_run_cell", self._after)
        self._shell.events.unregister("post_run_cell", self._tidy)
        running, self.running, self._untidy = self.running, None, None
        if running is not None and running.guard is not None:
            running.guard.stop()
        self._shm_messages.stop()
        if self._last_words is not None:
            self._last_words.stop()

    @contextlib.contextmanager
    def ending_with(self, stop: Callable[[], None]) -> Iterator[None]:
        """An interrupt can make Python skip a block's exit, and then the end of the cell calls `stop`."""
        running = self.running
        blocks = running.blocks if running and running.thread == threading.get_ident() else []
        blocks.append(stop)
        try:
            yield
        finally:
            stop()
            blocks.remove(stop)

    def _before_any_code(self) -> None:
        """A silent request and a widget's callback are no cells, and get no other hook."""
        if self.running is None and self._request().get("silent", True):
            with self._voice.contain_faults("measure this cell"):
                self._usage.expect_change()

    def _request(self) -> dict[str, Any]:
        return (getattr(self._shell, "parent_header", None) or {}).get("content") or {}

    def _before(self, info: Any) -> None:
        self._tidy()
        if self.running is not None:  # a cell inside a cell, as with %%capture
            return
        with self._voice.contain_faults("watch this cell"):
            if info.store_history:
                self.on_cell()
            if self._loaded_unseen and re.search(r"(?m)^%load_ext +nbgpu\b", info.raw_cell):
                # Otherwise IPython answers "already loaded", and the user does not learn what is in force.
                self._shell.extension_manager.loaded.discard("nbgpu")
                self._loaded_unseen = False
            self._begin(info, self._next_count)

    def _begin(self, info: Any, count: int | None) -> None:
        source = info.raw_cell
        first_lines = "\n".join(source[:_FIRST_CHARACTERS].strip().split("\n")[:_FIRST_LINES])
        cell = Cell(count if info.store_history else None, time.time(), getattr(info, "cell_id", None), first_lines)
        if self._last_words is not None:
            self._last_words.mark()
        self._untidy = self.running = running = RunningCell(info, cell, self._usage.prepare(is_cell=True))
        self._usage.begin(running.measurement, cell)
        if "gpu_guard" in source and self._shell.displayhook.exec_result is None:
            from nbgpu.kernel.cells.shrink import Attempts, allow_repeating

            begin = functools.partial(Attempts, self._shell, running, self._voice, self._usage, self._notebook)
            allow_repeating(self._shell, running, lambda: self.running is running, begin)

    def _after(self, result: Any) -> None:
        running = self.running
        self._next_count = self._shell.execution_count
        if running is None or os.getpid() != self._run.process.pid:
            return
        # The result is None when an `await` was interrupted.
        if result is not None and result.info is not running.info and result.info.raw_cell != running.info.raw_cell:
            return
        self.running, self.last_finished = None, time.time()
        error = _error_of(result, running)
        failed = error is not None and (result is None or not result.success or _was_caught_by_ipython(error))
        ram_finding = running.guard.stop() if running.guard else None
        if error is not None:
            self._notebook.failed_cells.add(running.cell.execution_count or 0)
            if running.guard is not None and result is not None and _was_caught_by_cell_time(error, running):
                result.error_in_exec = error
            with self._voice.contain_faults("explain this error"):
                self._explain(running, error, ram_finding)
        elif ram_finding is not None:  # the cell swallowed the interrupt
            with self._voice.contain_faults("explain this interrupt"):
                self._run.report(ram_finding)
        with self._voice.contain_faults("measure this cell"):
            self._measure(running, failed, is_plain=error is None and running.guard is None)
        if not isinstance(error, KeyboardInterrupt):
            self._untidy = None

    def _tidy(self, result: Any = None) -> None:
        """After an interrupt, which may have landed in either hook. IPython then goes on to the next hook, this one."""
        cell = self._untidy
        if cell is None or os.getpid() != self._run.process.pid or (cell is self.running and not self._is_over(cell)):
            return
        self.running = None
        with self._voice.contain_faults("stop watching this cell"):
            self._usage.abandon(cell.measurement)
            if cell.guard is not None:
                cell.guard.stop()
            for stop in cell.blocks[::-1]:
                stop()
            self._usage.write_idle()
        self._untidy, self._next_count = None, self._shell.execution_count

    def _is_over(self, cell: RunningCell) -> bool:
        return getattr(self._shell.last_execution_result, "info", None) is cell.info

    def _explain(self, running: RunningCell, error: BaseException, finding: Finding | None) -> None:
        from nbgpu.runtime.memory.release import note_failure

        self._usage.include_now()
        finding = finding or self._explainer().explain(error)
        if finding is not None and not (running.early_finding and running.early_finding.kind is finding.kind):
            self._run.report(finding)
        if running.guard is not None and finding is not None:
            from nbgpu.kernel.cells.shrink import free_after

            free_after(self._voice, self._usage, self._notebook, finding, error, running.guard.options.debug)
        note_failure(self._usage.frameworks, self._notebook, error)

    def _measure(self, running: RunningCell, failed: bool, is_plain: bool) -> None:
        has_more_to_run = bool(self._request().get("user_expressions"))
        # A notice that the cell keeps growing belongs under it, so that run is waited for.
        needs_figures = not is_plain or self.history.may_begin_growing(running.cell.cell_id, running.info.raw_cell)
        if needs_figures or has_more_to_run:
            self._measure_now(running, failed)
        else:
            self._usage.end_soon(running.measurement, running.cell, functools.partial(self._record, running))
        if has_more_to_run:
            self._usage.expect_change()
        notice = self._unused_gpu.notice(self._usage.frameworks.started)
        if notice:
            self._voice.say(notice)

    def _measure_now(self, running: RunningCell, failed: bool) -> None:
        try:
            use = self._usage.end(running.measurement, running.cell, failed)
        finally:
            self._usage.write_idle()
        if running.guard is not None:
            from nbgpu.report.history import describe_use

            self._voice.say(describe_use(use, self._usage.frameworks.pools()))
        self._record(running, use)

    def _record(self, running: RunningCell, use: CellUse) -> None:
        if running.cell.execution_count is None:
            return
        use, began_growing = self.history.add(use, running.info.raw_cell)
        if use.failed or use.seconds > SERVER_PEAK_SECONDS or moved_memory(use, running.measurement):
            self._run.journal.add_cell(use)
        if began_growing:
            on_gpu = gpu_kept_bytes(use)
            grew, where = (on_gpu, "GPU memory") if on_gpu > 0 else (use.ram_delta_bytes, "RAM")
            self._voice.say(
                f"this cell has kept more {where} on each of its last {GROWING_RUNS} runs ({format_change(grew)} now); "
                "something may still refer to what the earlier runs made."
            )

    def _on_tick(self) -> None:
        cell = self._untidy
        if cell is not None and self._is_over(cell):  # an interrupt between two hooks makes IPython skip the rest
            self._usage.abandon(cell.measurement)
        self._look_for_silent_failure()

    def _look_for_silent_failure(self) -> None:
        running, message = self.running, self._shm_messages.take()
        if message and running is not None and running.early_finding is None:
            finding = self._explainer().explain_stall(message)
            if finding is not None and self.running is running:
                running.early_finding = finding
                running.context.run(self._run.report, finding)


def _is_live(run: Run) -> bool:
    """Asked only about a run that is due to be pruned."""
    from nbgpu.control.survey import run_is_live

    return run_is_live(run)


def _was_caught_by_ipython(error: BaseException) -> bool:
    return error.__traceback__ is not None and is_ipythons(error.__traceback__.tb_frame)


def _was_caught_by_cell_time(error: BaseException, running: RunningCell) -> bool:
    """The `%%time` of IPython 7 shows an error and then reports success, so that Run All would go on."""
    catcher = error.__traceback__ and error.__traceback__.tb_frame
    return bool(
        catcher and is_ipythons(catcher) and catcher.f_code.co_name == "time" and "%%time" in running.info.raw_cell
    )


def _error_of(result: Any, running: RunningCell) -> BaseException | None:
    if result is not None and result.error_in_exec is not None:
        error: BaseException = result.error_in_exec
        return error
    # Some cell magics show an error's traceback themselves, and swallow it.
    shown: BaseException | None = getattr(sys, "last_value", None)
    return shown if id(shown) != running.earlier_error else None

"""Makes dry runs of one piece of work, and leaves the process as it was after each."""

from __future__ import annotations

import builtins
import contextlib
import functools
import gc
import io
import signal
import sys
import threading
from typing import Iterator

from nbgpu.frameworks.dry import loops, rewriting
from nbgpu.frameworks.dry.engine import Engine, Setting
from nbgpu.frameworks.dry.files import Files
from nbgpu.frameworks.dry.patching import Replacements
from nbgpu.frameworks.dry.rollback import Rollback
from nbgpu.frameworks.dry.run import Rehearsal, Stopped, Variation
from nbgpu.runtime.fit.work import Work

#: Each `assert` on a value that is not there costs a run.
_MOST_RETRIES = 4


class Runner:
    def __init__(self, engine: Engine, work: Work, seconds: float) -> None:
        self._engine, self._work, self.seconds = engine, work, seconds
        self._is_working = self._was_interrupted = False

    def run(self, variation: Variation) -> Rehearsal:
        """Where the work raises straight after a blind branch, as an `assert` does, the other one is taken."""
        run = self.run_once(variation)
        for _ in range(_MOST_RETRIES):
            if run.suspect is None or run.suspect in run.variation.flipped:
                break
            run = self.run_once(run.variation._replace(flipped=run.variation.flipped | {run.suspect}))
        return run

    def run_once(self, variation: Variation) -> Rehearsal:
        engine, work = self._engine, self._work
        run = Rehearsal(variation, work.globals, self.seconds)
        with self._holding_interrupts(), Replacements() as replacements:
            self._silence(replacements)
            # A progress bar that was left midway prints as it is collected.
            replacements.callback(lambda: (run.problem or run.was_left) and gc.collect())
            files = Files(run)
            files.protect(replacements)
            rollback = Rollback(work.globals, [*work.roots, *engine.shared_state], engine.arrays, work.names)
            replacements.callback(rollback.put_back)
            replacements.callback(setattr, run.trace, "is_over", True)
            files.hold_back(rollback.instances_of(io.IOBase), replacements)
            if rollback.partial:
                run.note(f"What the work changed in `{'`, `'.join(rollback.partial)}` could not all be put back.")
            replacements.set(builtins, rewriting.WAY, functools.partial(loops.way, run))
            replacements.set(builtins, rewriting.DOUBTS, run.branches.__len__)
            replacements.set(builtins, rewriting.SHORTENED, functools.partial(loops.shortened, run))
            rewriting.shorten_functions([*work.globals.values(), *work.roots], work.globals, replacements)
            engine.perform(Setting(run, rollback, files, replacements, work.variables), lambda: self._perform(run))
        return run

    def _perform(self, run: Rehearsal) -> None:
        try:
            self._is_working = True
            if not self._was_interrupted:
                self._work.perform(run)
        except Stopped:
            pass
        except (Exception, SystemExit) as error:
            run.is_error = run.problem is None
            run.problem = run.problem or f"The dry run stopped at {run.fail(error)}."
        finally:
            self._is_working = False

    def _silence(self, replacements: Replacements) -> None:
        """Losses and plots of made-up numbers would mislead."""
        for stream in (sys.stdout, sys.stderr):
            if hasattr(stream, "__dict__"):
                replacements.wrap(stream, "write", lambda _, text: len(text))
        for publisher in self._work.workspace.publishers():
            replacements.answer(publisher, "publish")
        replacements.callback(_close_figures, _figures())
        replacements.answer(sys.modules.get("matplotlib.pyplot"), "show")

    @contextlib.contextmanager
    def _holding_interrupts(self) -> Iterator[None]:
        """One stops the work at once, and waits while things are swapped or put back. The work may swallow it."""

        def interrupted(*args: object) -> None:
            self._was_interrupted = True
            if self._is_working:
                raise KeyboardInterrupt

        is_main = threading.current_thread() is threading.main_thread()
        previous = signal.signal(signal.SIGINT, interrupted) if is_main else None
        try:
            yield
        finally:
            if is_main:
                signal.signal(signal.SIGINT, previous)
        if self._was_interrupted:
            raise KeyboardInterrupt


def _figures() -> set[int]:
    pyplot = sys.modules.get("matplotlib.pyplot")
    return set(pyplot.get_fignums()) if pyplot else set()


def _close_figures(earlier: set[int]) -> None:
    for number in _figures() - earlier:
        sys.modules["matplotlib.pyplot"].close(number)

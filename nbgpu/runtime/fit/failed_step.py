"""Dry-runs the model that has just run out of memory at other batch sizes, for the sake of a Finding's fix.

Nobody has asked for it, so it runs no line of the cell, only the model on inputs of the same shapes, and gives up soon.
"""

from __future__ import annotations

import contextlib
import sys
import time
import traceback
from typing import Any

from nbgpu.frameworks.dry.run import Rehearsal, Variation
from nbgpu.frameworks.threads import is_users_only_thread
from nbgpu.runtime.fit.estimating import Estimator, NoDryRun
from nbgpu.runtime.fit.stand import Premises
from nbgpu.runtime.fit.work import Work
from nbgpu.runtime.voice import Voice
from nbgpu.runtime.workspace import Workspace
from nbgpu.values import Value

_SECONDS = 3


class _ModelStep(Work):
    def __init__(self, workspace: Workspace, model: Any, inputs: Any, written: int, trains: bool) -> None:
        super().__init__(workspace)
        self._model, self._inputs, self._written, self._trains = model, inputs, written, trains
        self._optimisers = self._of_the_model() if trains else []
        self.roots = [model, *self._optimisers]

    def libraries(self) -> set[str]:
        return {"torch"}

    def perform(self, run: Rehearsal) -> None:
        from nbgpu.frameworks.pytorch.dry.step import take_steps

        if self._trains and not self._optimisers:
            run.stop("the optimiser is not at hand")
        take_steps(run, self._model, self._inputs, self._written, self._optimisers)

    def _of_the_model(self) -> list[Any]:
        """Among the variables, or inside a trainer, which may have wrapped it."""
        values = [Value(it) for it in self.workspace.variables().values()]
        for _ in range(2):
            values += [it.attribute("optimizer") for it in values if it.is_a("transformers.Trainer", "torch.Optimizer")]
        weights = set(map(id, self._model.parameters()))
        plain = {
            id(it.live): it.live for it in values if it.is_a("torch.Optimizer") and it.attribute("optimizer").is_blank
        }
        return [it for it in plain.values() if any(id(weight) in weights for weight in it.param_groups[0]["params"])]


class FailedStep:
    def __init__(self, here: Premises, voice: Voice, error: BaseException) -> None:
        self._here, self._voice, self._error = here, voice, error
        self._estimator: Estimator | None = None
        self._deadline = 0.0
        self._known: dict[int, int | None] = {}

    def bytes_with(self, written: int, batch: int, trains: bool) -> int | None:
        """The most that the step adds to what is in use. Once one batch has had no answer, none has."""
        if batch not in self._known and None not in self._known.values():
            self._known[batch] = None
            with self._voice.contain_faults("dry-run the step"), contextlib.suppress(NoDryRun, KeyboardInterrupt):
                self._known[batch] = self._measure(written, batch, trains)
        return self._known.get(batch)

    def _measure(self, written: int, batch: int, trains: bool) -> int | None:
        if self._estimator is None:
            call = _outermost_call(self._error)
            if call is None or not is_users_only_thread(beside=("tqdm",)):
                return None
            self._estimator = Estimator(
                self._here, _ModelStep(self._here.workspace, *call, written, trains), None, _SECONDS
            )
            self._deadline = time.monotonic() + _SECONDS
        self._estimator.runner.seconds = self._deadline - time.monotonic()
        run = self._estimator.runner.run_once(Variation(batch))
        is_in_doubt = run.problem or run.is_rough or run.whole_numbers or any(it.is_users for it in run.branches)
        return None if is_in_doubt else run.trace.peak_bytes


def _outermost_call(error: BaseException) -> tuple[Any, Any] | None:
    module = sys.modules.get("torch.nn.modules.module")
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if module is not None and frame.f_globals is vars(module) and frame.f_code.co_name == "_call_impl":
            given = frame.f_locals
            return (given["self"], (given["args"], given["kwargs"])) if "kwargs" in given else None
    return None

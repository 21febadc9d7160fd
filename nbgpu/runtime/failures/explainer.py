"""Turns an error in this process into a Finding, by gathering the evidence that only this process has."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import re
import sys
from typing import Callable

from nbgpu.control import doctor, situations
from nbgpu.control.ending.postmortem import explain_killed_worker, previous_death
from nbgpu.diagnosis import Failure, Situation, diagnose, recognise
from nbgpu.diagnosis.findings import NOTHING_ON_RECORD
from nbgpu.diagnosis.room.held import held_now
from nbgpu.diagnosis.scene import Scene
from nbgpu.diagnosis.situation import USERS_OWN, FailingCall
from nbgpu.frameworks.adapter import Fixed
from nbgpu.frameworks.running import Frameworks
from nbgpu.model import DEFAULT_SOURCE, Finding, Held, Kind, Settings, Snapshot
from nbgpu.model.holding import PINNED
from nbgpu.runtime.cluster.client import worker_finding
from nbgpu.runtime.failures.batch_variable import batch_variable
from nbgpu.runtime.failures.call import failing_call
from nbgpu.runtime.failures.errors import error_text, failure_in
from nbgpu.runtime.failures.scene import pinned_bytes, scene_of
from nbgpu.runtime.memory.census import take_census, variables_as_roots
from nbgpu.runtime.memory.usage import Usage
from nbgpu.runtime.own_run import OwnRun
from nbgpu.runtime.workspace import Workspace

_REMEMBERED = "_nbgpu_finding"
_LARGEST_VARIABLES = 3
# concurrent.futures, torch.multiprocessing, joblib and the DataLoader
_DEAD_WORKER = re.compile(r"BrokenProcessPool|ProcessExitedException|TerminatedWorkerError|DataLoader worker \(pid")
_SETS_LIMIT = re.compile(r"^[ \t]*%gpu_config\b[^#\n]*--limit|^[^#\n]*\bnbgpu\.configure\([^)]*limit", re.MULTILINE)


@dataclasses.dataclass
class Explainer:
    run: OwnRun
    workspace: Workspace
    frameworks: Frameworks
    usage: Usage
    take_snapshot: Callable[[], Snapshot]
    dry_run_for: Callable[[BaseException], Callable[[int, int, bool], int | None]]

    def explain(self, error: BaseException) -> Finding | None:
        remembered: Finding | None = vars(error).get(_REMEMBERED)
        if remembered is not None:
            return remembered
        log = self.workspace.native_log()
        failure = failure_in(error, log)
        if (failure is None or failure.kind is Kind.KILLED) and _DEAD_WORKER.search(error_text(error)):
            return self._explain_dead_worker(failure, log)
        if failure is None:
            return None
        return worker_finding(error) or self._explain_here(failure, error)

    def held_now(self) -> tuple[Held, ...]:
        snapshot, workspace = self.take_snapshot(), self.workspace
        roots = {**variables_as_roots(workspace.variables()), PINNED: [*workspace.tracebacks(), *workspace.outputs()]}
        census = take_census(self.frameworks, roots if self.frameworks.started() else {})
        return held_now(situations.of_this_process(snapshot, snapshot.kernels[0]), census.holdings)

    def last_failure(self) -> Finding:
        """The last one in this process, even from before nbgpu was loaded, or else the previous kernel's death."""
        error, info, run_id = getattr(sys, "last_value", None), self.run.journal.info, self.run.journal.run_id
        finding = self.run.last_finding or (None if error is None else self.explain(error))
        finding = finding or previous_death(self.run.store, info.kernel_id, info.notebook, info.cwd, run_id)
        return dataclasses.replace(finding, run_id=finding.run_id or run_id) if finding else NOTHING_ON_RECORD

    def explain_stall(self, message: str) -> Finding | None:
        failure = recognise(message)
        if failure is None or failure.kind is not Kind.SHM_EXHAUSTED:
            return None
        return diagnose(failure, self._situation(failure.kind))

    def _explain_here(self, failure: Failure, error: BaseException) -> Finding:
        situation = self._situation(failure.kind, error)
        finding = diagnose(failure, situation)
        if finding.kind is Kind.GPU_OOM and situation.scene.cells:
            # An old environment may lack asttokens.
            with self.run.voice.contain_faults("write a fix"), contextlib.suppress(ImportError):
                from nbgpu.diagnosis.cures.choosing import with_cure

                return with_cure(finding, failure, situation, self.run.last_finding)
        return finding

    def _explain_dead_worker(self, failure: Failure | None, log: str) -> Finding | None:
        """The error says only that a worker has gone. Why is in its last words, or in the OOM killer's counters."""
        last_words = recognise(log)
        if last_words is not None and not last_words.is_warning:
            failure = last_words
        if failure is None or failure.kind is Kind.KILLED:
            killed = explain_killed_worker(self.usage.oom_baseline, self._situation(Kind.KILLED))
            if killed is not None:
                return killed
        return diagnose(failure, self._situation(failure.kind)) if failure else None

    def _situation(self, kind: Kind, error: BaseException | None = None) -> Situation:
        frameworks, workspace = self.frameworks, self.workspace
        call = FailingCall() if error is None else failing_call(frameworks, workspace, error)
        snapshot, on_gpu = self.take_snapshot(), kind is Kind.GPU_OOM
        scene = Scene()
        if on_gpu and error is not None and frameworks.started():
            with self.run.voice.contain_faults("find what holds the card"):
                scene = scene_of(frameworks, workspace, error)._replace(step_bytes=self.dry_run_for(error))
        return situations.of_this_process(
            snapshot,
            snapshot.kernels[0],
            call=call,
            scene=scene,
            pinned_bytes=pinned_bytes(scene),
            largest_variables=_largest_variables(scene),
            batch_variable=batch_variable(workspace, error) if on_gpu and error is not None else None,
            limit_cell=workspace.last_cell_with(_SETS_LIMIT),
            is_hosted="google.colab" in sys.modules or "KAGGLE_KERNEL_RUN_TYPE" in os.environ,
            problems=doctor.problems(snapshot),
            in_kernel=workspace.is_kernel(),
            can_keep=workspace.can_keep(),
            log=workspace.native_log(),
            most_in_use=self.usage.most_in_use(),
            fixed={name: _as_settings(fixed) for name, fixed in frameworks.fixed().items()},
        )


def remember(error: BaseException, finding: Finding) -> None:
    """For an error whose evidence is about to be freed, while the error itself travels on."""
    vars(error)[_REMEMBERED] = finding


def _largest_variables(scene: Scene) -> tuple[tuple[str, int], ...]:
    sizes: collections.Counter[str] = collections.Counter()
    for holding in scene.holdings:
        if holding.owner.step is None:
            sizes[holding.owner.name] += holding.nbytes
    return tuple(sizes.most_common(_LARGEST_VARIABLES))


def _as_settings(fixed: Fixed) -> Settings:
    return Settings(fixed.growth, fixed.limit, growth_source=USERS_OWN if fixed.growth_is_the_users else DEFAULT_SOURCE)

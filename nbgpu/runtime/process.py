"""Puts nbgpu's parts together in this process, and takes them off again."""

from __future__ import annotations

import atexit
import contextlib
import os
from typing import TYPE_CHECKING, Callable, Mapping

from nbgpu.frameworks.running import Frameworks
from nbgpu.model import Kernel, Snapshot
from nbgpu.probes import nvml
from nbgpu.runtime.memory.usage import Usage
from nbgpu.runtime.own_run import OwnRun
from nbgpu.runtime.settings.configuration import Configuration
from nbgpu.runtime.workspace import Workspace

if TYPE_CHECKING:
    from nbgpu.runtime.failures.explainer import Explainer
    from nbgpu.runtime.fit.stand import Premises


class Runtime:
    #: The one that has been started in this process.
    current: Runtime | None = None

    def __init__(self, run: OwnRun, workspace: Workspace) -> None:
        self.run, self.workspace = run, workspace
        self.frameworks = Frameworks(run.voice.say)
        self.configuration = Configuration(run, self.frameworks)
        self.usage = Usage(run, self.frameworks)
        #: What `stop` runs, last in first out.
        self.undo = contextlib.ExitStack()

    def start(self, config: Mapping[str, object] | None = None) -> None:
        Runtime.current = self
        self.undo.callback(nvml.rest)
        self.undo.callback(self.run.journal.close, "unload")
        atexit.register(self._at_exit)
        self.undo.callback(atexit.unregister, self._at_exit)
        with self.run.voice.contain_faults("configure the frameworks"):
            self.undo.callback(self.configuration.stop)
            self.configuration.start(config)
        self.undo.callback(self.usage.stop)

    def stop(self) -> None:
        Runtime.current = None
        with self.run.voice.contain_faults("undo all that it had set up"):
            self.undo.close()

    def measure(self) -> Kernel:
        """This process, with what only it can know."""
        journal, settings = self.run.journal, self.configuration.settings
        own = Kernel(
            self.run.id, journal.info.notebook, os.getpid(), state="busy", run_id=journal.run_id, settings=settings
        )
        return self.frameworks.measure(own)

    def snapshot(self, details: bool = False) -> Snapshot:
        from nbgpu.control.survey import survey_machine

        own = self.measure()
        self.run.journal.update_state(pools=own.pools)
        return survey_machine(details, own)

    def explainer(self) -> Explainer:
        """Importing the diagnosis would double the time that loading takes."""
        from nbgpu.runtime.failures.explainer import Explainer

        return Explainer(self.run, self.workspace, self.frameworks, self.usage, self.snapshot, self._dry_run_for)

    def premises(self) -> Premises:
        from nbgpu.runtime.fit.stand import Premises

        return Premises(self.workspace, self.frameworks, self.configuration.settings, self.snapshot)

    def _dry_run_for(self, error: BaseException) -> Callable[[int, int, bool], int | None]:
        from nbgpu.runtime.fit.failed_step import FailedStep

        return FailedStep(self.premises(), self.run.voice, error).bytes_with

    def _at_exit(self) -> None:
        if os.getpid() == self.run.process.pid:
            self.usage.settle()
            self.run.journal.close("exit")

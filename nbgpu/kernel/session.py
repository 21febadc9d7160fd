"""Puts nbgpu's parts together in an IPython shell. Only the extension, the magics and the API see the whole."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Any

from nbgpu.kernel import front_end, greeting
from nbgpu.kernel.cells.hooks import Cells
from nbgpu.kernel.notebook import Notebook
from nbgpu.kernel.voice import KernelVoice
from nbgpu.runtime.own_run import OwnRun
from nbgpu.runtime.process import Runtime
from nbgpu.settings import idle_seconds_to_park

if TYPE_CHECKING:
    from nbgpu.kernel.park.lot import Lot


class Session(Runtime):
    def __init__(self, shell: Any) -> None:
        self.shell, self.voice = shell, KernelVoice(shell)
        run = OwnRun(self.voice, front_end.kernel_id(), front_end.notebook_path(shell))
        run.lasting_id = front_end.lasting_id(shell)
        notebook = Notebook(shell, run)
        super().__init__(run, notebook)
        self.cells = Cells(shell, run, self.usage, notebook, self.explainer)
        self.cells.on_cell = self._catch_up
        #: Closes what `%gpu_watch` is showing.
        self.live_view = contextlib.ExitStack()
        self._lot: Lot | None = None

    @property
    def lot(self) -> Lot:
        if self._lot is None:
            from nbgpu.kernel.park.lot import Lot

            self._lot = Lot(self.shell, self)
            self.undo.callback(self._lot.close)
        return self._lot

    def park_by_default(self) -> None:
        seconds = idle_seconds_to_park(os.environ, self.shell.config.get("Nbgpu"), self.voice.say)
        if seconds is not None and self.workspace.is_kernel():
            self.lot.park_when_idle_for(seconds)

    def _catch_up(self) -> None:
        """Says what came up while nbgpu was loaded unseen, as at the kernel's start."""
        if self.voice.waiting_lines is not None:
            with self.voice.contain_faults("read what the last kernel left"):
                greeting.meet_notebook(self.shell, self.run, self.configuration)
            self.voice.show_waiting_lines()

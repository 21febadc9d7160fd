"""What IPython keeps beside the user's variables: displayed outputs, its own traceback, and native stderr."""

from __future__ import annotations

import re
from typing import Any

from nbgpu.kernel.front_end import FrontEnd, front_end
from nbgpu.kernel.keep.shelf import Shelf
from nbgpu.kernel.stderr.last_words import LastWords
from nbgpu.runtime.own_run import OwnRun
from nbgpu.runtime.workspace import Workspace

_RECENT_OUTPUTS = ("_", "__", "___")


class Notebook(Workspace):
    def __init__(self, shell: Any, run: OwnRun) -> None:
        super().__init__()
        self.namespace, self.globals = shell.user_ns, shell.user_global_ns
        self.last_words = LastWords(run.journal.run) if run.journal.run else None
        self._shell, self._run = shell, run

    def is_kernel(self) -> bool:
        return front_end(self._shell) is not FrontEnd.TERMINAL

    def can_keep(self) -> bool:
        return self.is_kernel() and Shelf(self._shell, self._run).has_disk()

    def native_log(self) -> str:
        return self.last_words.since_mark() if self.last_words else ""

    def variables(self) -> dict[str, object]:
        outputs = self._output_names()
        history = {id(self._shell.user_ns_hidden.get(name)) for name in ("Out", "_oh", "In", "_ih", "_dh")}
        return {name: it for name, it in super().variables().items() if name not in outputs and id(it) not in history}

    def cells(self) -> list[str]:
        return list(self._shell.history_manager.input_hist_raw)

    def publishers(self) -> list[object]:
        return [self._shell.display_pub]

    def outputs(self) -> list[object]:
        recent = (getattr(self._shell.displayhook, name) for name in _RECENT_OUTPUTS)
        return [*self._shell.history_manager.output_hist.values(), *recent]

    def forget_outputs(self) -> int:
        """`%reset out` misses `user_ns_hidden`, and would take a `_` that the user has assigned."""
        shell = self._shell
        count = len(shell.history_manager.output_hist)
        shell.history_manager.output_hist.clear()
        for name in self._output_names():
            if name in _RECENT_OUTPUTS:
                shell.user_ns[name] = ""
            else:
                del shell.user_ns[name]
        for name in [name for name in shell.user_ns_hidden if name[:1] == "_" and name[1:].isdigit()]:
            del shell.user_ns_hidden[name]
        for name in _RECENT_OUTPUTS:
            # As in a new kernel, where these are empty strings.
            setattr(shell.displayhook, name, "")
            shell.user_ns_hidden[name] = ""
        shell.last_execution_result = None
        return count

    def tracebacks(self) -> list[object]:
        return [*super().tracebacks(), *filter(None, [getattr(self._shell.InteractiveTB, "tb", None)])]

    def forget_failure(self) -> None:
        super().forget_failure()
        self._shell.InteractiveTB.tb = self._shell.InteractiveTB.pdb = None

    def _output_names(self) -> set[str]:
        """Those of `_`, `__`, `___` and `_N` that IPython bound to a result, and that the user has not rebound."""
        return {
            name
            for name, value in list(self._shell.user_ns_hidden.items())
            if re.fullmatch(r"_{1,3}|_\d+", name) and name in self.namespace and self.namespace[name] is value
        }

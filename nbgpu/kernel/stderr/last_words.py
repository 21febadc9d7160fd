"""Keeps what a kernel says as it dies: its native stderr, and the Python stack at a fatal signal."""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import os
import signal
import sys
from typing import TYPE_CHECKING, Any, Callable

from nbgpu.journal import Run, files
from nbgpu.probes import system

if TYPE_CHECKING:
    from nbgpu.kernel.stderr.echo import Echo
    from nbgpu.kernel.stderr.tap import StderrTap

REMEMBERED_CHARACTERS = 64 << 10

_log = logging.getLogger(__name__)


class LastWords:
    def __init__(self, run: Run) -> None:
        #: Called from a thread with each piece of native stderr. It must be quick.
        self.on_output: Callable[[str], None] | None = None
        self._run = run
        self._heard = ""
        self._tap: StderrTap | None = None
        self._echo: Echo | None = None
        self._fault_descriptor: int | None = None
        self._undo = contextlib.ExitStack()

    def start(self, shell: Any) -> None:
        """Does what the disk and the platform allow, and never raises for the rest."""
        with contextlib.suppress(OSError):
            self._record_signals()
        system.after_fork_in_child(self._leave_to_parent)
        if os.name == "posix" and hasattr(shell, "kernel"):  # a terminal's stderr must stay a terminal
            with contextlib.suppress(OSError):
                self._tap_stderr(shell)
            if getattr(sys.stderr, "echo", True) is None:
                self._copy_pythons_stderr()

    def stop(self) -> None:
        self._undo.close()
        self._tap = self._echo = self._fault_descriptor = None

    def mark(self) -> None:
        """Forgets earlier output, which would otherwise be blamed for this cell's failure."""
        if self._echo is not None:
            self._echo.forget()
        if self._heard:
            self._heard = ""
            with contextlib.suppress(OSError):
                os.truncate(self._run.stderr_path, 0)

    def since_mark(self) -> str:
        self._flush()
        return self._heard

    def _record_signals(self) -> None:
        descriptor = files.open_private(self._run.fault_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._fault_descriptor = descriptor
        self._undo.callback(os.close, descriptor)
        # A handler that is there already is the user's, or a runtime's: the JVM lives on segmentation faults.
        if not faulthandler.is_enabled() and not system.handles_signal(signal.SIGSEGV):
            faulthandler.enable(descriptor, all_threads=False)
            self._undo.callback(faulthandler.disable)
        # A stock restart ends a stuck kernel with SIGTERM. No Python code runs then: only this tells it from a death.
        if os.name == "posix" and _is_default(signal.SIGTERM) and not system.handles_signal(signal.SIGTERM):
            faulthandler.register(signal.SIGTERM, descriptor, all_threads=True, chain=True)
            self._undo.callback(_forget_termination)

    def _tap_stderr(self, shell: Any) -> None:
        from nbgpu.kernel.stderr.tap import StderrTap

        self._tap = StderrTap(self._run.stderr_path, self._note)
        self._undo.callback(self._tap.close)
        flush = self._flush
        shell.events.register("post_execute", flush)
        self._undo.callback(shell.events.unregister, "post_execute", flush)

    def _copy_pythons_stderr(self) -> None:
        from nbgpu.kernel.stderr.echo import Echo

        self._echo = Echo(sys.stderr, self._run.printed_path)
        self._undo.callback(self._echo.close)

    def _flush(self) -> None:
        if self._tap is not None:
            with contextlib.suppress(OSError):
                self._tap.flush()

    def _note(self, text: str) -> None:
        self._heard = (self._heard + text)[-REMEMBERED_CHARACTERS:]
        if self.on_output is not None and self._tap is not None:
            try:
                self.on_output(text)
            except Exception:
                _log.debug("nbgpu could not examine native output", exc_info=True)

    def _leave_to_parent(self) -> None:
        """A forked worker's signals are not the kernel's."""
        with contextlib.suppress(OSError):
            if self._fault_descriptor is not None:
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), self._fault_descriptor, inheritable=False)
            if self._tap is not None:
                self._tap.leave_to_parent()
        self._tap = self._echo = self._fault_descriptor = None
        self._heard = ""
        self._undo.pop_all()


def _is_default(number: int) -> bool:
    return signal.getsignal(number) == signal.SIG_DFL


def _forget_termination() -> None:
    users_handler = signal.getsignal(signal.SIGTERM)
    faulthandler.unregister(signal.SIGTERM)  # puts back the handler that it found, over any set since
    if users_handler not in (None, signal.SIG_DFL):
        signal.signal(signal.SIGTERM, users_handler)

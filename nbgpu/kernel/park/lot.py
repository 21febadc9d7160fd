"""Parks a kernel, at once or when it has been idle, and wakes it."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import signal
import sys
import threading
import time
from typing import Any, Iterator

from tornado.ioloop import IOLoop

from nbgpu.frameworks.pytorch import parking
from nbgpu.kernel.park.gate import Gate
from nbgpu.kernel.park.safety import storages_to_park
from nbgpu.runtime.process import Runtime
from nbgpu.units import BadInput, format_bytes

_POLL_SECONDS = 0.5


class Lot:
    def __init__(self, shell: Any, runtime: Runtime) -> None:
        self._shell, self._runtime = shell, runtime
        self._gate = Gate(shell, self.wake)
        #: Subshells and the debugger have threads of their own.
        self._lock = threading.RLock()
        self._idle_seconds: float | None = None
        self._last_active = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None
        # A kernel that is still starting has no loop of its own yet, and will take this one.
        self._loop = IOLoop.current().asyncio_loop  # type: ignore[attr-defined]
        shell.events.register("post_execute", self._note_request)

    def park_after_this_request(self) -> None:
        """The rest of the cell, and the hooks after it, may still use tensors. ipykernel's last call is this one."""
        if parking.parked_bytes():
            self._runtime.run.voice.say(f"{format_bytes(parking.parked_bytes())} is parked already.")
            return
        storages_to_park(self._runtime.frameworks, self._runtime.workspace)
        shell, request = self._shell, self._shell.parent_header
        evaluate = type(shell).user_expressions

        def then_park(expressions: Any) -> Any:
            del shell.user_expressions
            answers = evaluate(shell, expressions)
            if shell.parent_header is request:  # a cell that fails evaluates none
                with self._runtime.run.voice.contain_faults("park"):
                    self._runtime.run.voice.say(self._park())
            return answers

        shell.user_expressions = then_park

    def park_when_idle_for(self, seconds: float | None) -> None:
        self._idle_seconds = seconds
        self._note_activity()

    def wake(self) -> str | None:
        """Returns why it could not."""
        with self._lock, _uninterrupted():
            need = parking.parked_bytes()
            self._runtime.usage.expect_change()
            if need and not parking.wake(sys.modules["torch"]):
                return (
                    f"This kernel is parked, and the GPU has no room for its {format_bytes(need)}, so nothing ran and "
                    "nothing is lost. Wait for room with %gpu_park --wait 30m, or use %gpu_restart --keep."
                )
            self._gate.open()
            atexit.unregister(self.wake)
            self._publish()
            self._note_activity()
        return None

    def wake_within(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.wake() is not None:
            if time.monotonic() > deadline:
                raise BadInput("No room came free in that time, so the kernel is still parked, and nothing is lost.")
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        """If there is no room, the gate outlives nbgpu, since without it a cell would follow null pointers."""
        self._shell.events.unregister("post_execute", self._note_request)
        self.park_when_idle_for(None)
        self.wake()

    def _park(self) -> str:
        with self._lock, _uninterrupted():
            try:
                storages = storages_to_park(self._runtime.frameworks, self._runtime.workspace)
            except BadInput as refusal:
                return str(refusal)
            self._runtime.usage.expect_change()
            self._gate.close()
            atexit.register(self.wake)  # the user's own handler may save a model
            parking.park(sys.modules["torch"], storages)
            self._publish()
        return f"parked {format_bytes(parking.parked_bytes())} in RAM. It goes back to the GPU before anything runs."

    def _publish(self) -> None:
        pools = self._runtime.frameworks.pools()
        self._runtime.run.journal.update_state(parked_bytes=parking.parked_bytes(), pools=pools)

    def _note_request(self) -> None:
        """A silent one is a front end's, such as the panel's look at the variables."""
        self._note_activity(is_users=not (self._shell.parent_header or {}).get("content", {}).get("silent"))

    def _note_activity(self, is_users: bool = True) -> None:
        if is_users:
            self._last_active = time.monotonic()
        if self._timer is None and self._idle_seconds is not None:
            self._loop.call_soon_threadsafe(self._look_at_the_clock)

    def _look_at_the_clock(self) -> None:
        """On the kernel's own loop, so between two messages, unless a cell is waiting at an `await`."""
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None
        if self._idle_seconds is None or parking.parked_bytes() or self._shell.displayhook.exec_result is not None:
            return
        left = self._last_active + self._idle_seconds - time.monotonic()
        if left > 0:
            self._timer = self._loop.call_later(left, self._look_at_the_clock)
        else:
            with self._runtime.run.voice.contain_faults("park"):
                self._park()


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN) if is_main else None
    try:
        yield
    finally:
        if is_main:
            signal.signal(signal.SIGINT, previous)

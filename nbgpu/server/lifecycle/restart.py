"""The verified restart: end the kernel and its workers, start it again, and ask the driver what came back."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import Any

from jupyter_core.utils import ensure_async

from nbgpu.control.ending import workers
from nbgpu.control.ending.freed import HeldBefore, verify_freed
from nbgpu.control.ending.workers import Worker
from nbgpu.control.survey import live_run
from nbgpu.journal import Run, Store
from nbgpu.model import Process, Restart
from nbgpu.probes.nvml import read_gpus
from nbgpu.server.background import Background, off_loop
from nbgpu.server.lifecycle import channels, ports
from nbgpu.server.lifecycle.ending import end_kernel
from nbgpu.server.lifecycle.kernels import Kernels
from nbgpu.server.lifecycle.launch import Launch
from nbgpu.server.lifecycle.watched import WatchedKernel

#: Only a kernel without a journal has to be asked whether it is busy.
ANSWER_SECONDS = 1.0
ASK_AGAIN_SECONDS = 5.0
SHUTDOWN_POLL_SECONDS = 0.1
LOAD_SECONDS = 10.0
NO_NEW_KERNEL = "The new kernel did not start; the server's log says why."
SHUT_DOWN = "The kernel was shut down before it could be restarted."
REMOTE = "This kernel runs on another machine, so nbgpu cannot see what was freed."
_LOAD_NBGPU = "__import__('IPython').get_ipython().extension_manager.load_extension('nbgpu')"


class RestartFailed(Exception):
    """The message is one sentence, for the user."""


class ServerStopping(RestartFailed):
    pass


@dataclass(frozen=True)
class RestartRequest:
    end_detached: bool = False
    #: The kernel has left of its own accord, by `%gpu_restart`, and this is what it held then.
    left_holding: HeldBefore | None = None


@dataclass(frozen=True)
class _Stock:
    workers: list[Worker]
    holding: HeldBefore
    run: Run | None
    has_running_cell: bool


class Restarts:
    def __init__(self, connection_class: Any, kernels: Kernels, store: Store, background: Background) -> None:
        self._connection_class = connection_class
        self._kernels = kernels
        self._store = store
        self._background = background

    async def preview(self, kernel: WatchedKernel) -> tuple[bool, list[Process]]:
        """Whether a restart would meet a running cell, and the detached jobs that `end_detached` would end."""
        if kernel.launch is None:
            return kernel.state == "busy", []
        before = await off_loop(self._take_stock, kernel, kernel.launch)
        is_busy = kernel.state == "busy" or before.has_running_cell
        if not is_busy and kernel.state == "idle" and before.run is None:
            is_busy = not await channels.answers(kernel.manager, ANSWER_SECONDS)
        return is_busy, [job.describe(kernel.id) for job in before.workers if job.detached and job.in_the_way]

    async def restart(self, kernel: WatchedKernel, request: RestartRequest) -> Restart:
        """A second request joins the one under way, unless it asks for more."""
        if request.end_detached:
            await kernel.restarts.outwait_one_that_spares_detached()
        restart = self.start(kernel, request)
        await asyncio.wait([restart])
        if restart.cancelled():
            raise ServerStopping("The server is stopping, so the kernel was not started again.")
        return restart.result()

    def start(self, kernel: WatchedKernel, request: RestartRequest) -> asyncio.Task[Restart]:
        restart = functools.partial(self._restart, kernel, request)
        return kernel.restarts.start_or_join_verified(restart, kernel.launch, request.end_detached, self._background)

    async def _restart(self, kernel: WatchedKernel, request: RestartRequest) -> Restart:
        self._kernels.current()  # adopts the process of a relaunch that no hook saw
        if kernel.launch is None:
            await self._relaunch(kernel, now=False)
            result = Restart(None, note=REMOTE, time=time.time())
        else:
            result = await self._restart_local(kernel, kernel.launch, request)
        kernel.add_restart(result)
        return result

    async def _restart_local(self, kernel: WatchedKernel, launch: Launch, request: RestartRequest) -> Restart:
        ending = kernel.restarts.end_before_any_relaunch(launch, self._end(kernel, launch, request))
        try:
            holding, survivors = await ending
        except Exception:
            self._refuse_if_shut_down(kernel)
            kernel.manager.start_restarter()
            raise
        _, (freed_bytes, note) = await asyncio.gather(
            self._start_again(kernel, survivors), off_loop(verify_freed, holding, survivors)
        )
        remaining = [worker.describe(kernel.id) for worker in survivors]
        if launch.check():
            remaining.insert(0, Process(launch.process.pid, kernel_id=kernel.id, own=True))
            note = "The old kernel process has not ended; it may be stuck in the driver."
        return Restart(freed_bytes, tuple(remaining), note, time.time())

    async def _end(
        self, kernel: WatchedKernel, launch: Launch, request: RestartRequest
    ) -> tuple[HeldBefore, list[Worker]]:
        is_busy = kernel.jupyter_state == "busy"
        before = await off_loop(self._take_stock, kernel, launch)
        if before.run is not None or request.left_holding is not None:
            kernel.restarts.load_nbgpu_in_next()
        kernel.known_descendants |= {worker.process for worker in before.workers}
        await end_kernel(kernel.manager, launch, before.workers, is_busy or before.has_running_cell)
        kernel.manager.stop_restarter()
        survivors = await off_loop(self._sweep, kernel, launch, request.end_detached)
        if launch.ended and kernel.manager.has_kernel and not kernel.manager.shutting_down:
            await kernel.manager.provisioner.wait()  # with no process on its books, Jupyter signals nobody
        if any(worker.holds_ports for worker in survivors) and kernel.id in self._kernels.current():
            ports.renew_ports(kernel, survivors)
        return request.left_holding or before.holding, survivors

    async def _start_again(self, kernel: WatchedKernel, survivors: Sequence[Worker]) -> None:
        await self._relaunch(kernel, now=True)
        has_new_ports = any(worker.holds_ports for worker in survivors)
        if has_new_ports and not ports.reconnect_browsers(self._connection_class, kernel.id):
            self._background.warn_once("nbgpu moved a kernel to new ports, and its notebook has to be reloaded.")
        await self._unless_shut_down(kernel, self._wait_for_answer(kernel))
        if kernel.restarts.next_loads_nbgpu:
            await self._unless_shut_down(kernel, channels.run_silently(kernel.manager, _LOAD_NBGPU, LOAD_SECONDS))
        if kernel.jupyter_state == "starting":
            kernel.manager.execution_state = "idle"

    async def _relaunch(self, kernel: WatchedKernel, now: bool) -> None:
        self._refuse_if_shut_down(kernel)
        try:
            answer = await ensure_async(self._kernels.manager.restart_kernel(kernel.id, now=now))
        except Exception as error:
            if kernel.id not in self._kernels.current():
                raise RestartFailed(SHUT_DOWN) from None
            raise RestartFailed(NO_NEW_KERNEL) from error
        # Jupyter's own wait for an answer never ends if the ports have changed, so its outcome is dropped.
        if isinstance(answer, asyncio.Future):
            answer.add_done_callback(lambda done: done.cancelled() or done.exception())

    def _refuse_if_shut_down(self, kernel: WatchedKernel) -> None:
        if kernel.id not in self._kernels.current() or (kernel.launch and kernel.is_shutting_down):
            raise RestartFailed(SHUT_DOWN)

    async def _unless_shut_down(self, kernel: WatchedKernel, work: Awaitable[object]) -> None:
        task = asyncio.ensure_future(work)
        try:
            while not task.done():
                await asyncio.wait([task], timeout=SHUTDOWN_POLL_SECONDS)
                self._refuse_if_shut_down(kernel)
            task.result()
        finally:
            task.cancel()

    async def _wait_for_answer(self, kernel: WatchedKernel) -> None:
        deadline = time.monotonic() + self._kernels.manager.kernel_info_timeout
        while not await channels.answers(kernel.manager, ASK_AGAIN_SECONDS):
            if time.monotonic() > deadline:
                raise RestartFailed(NO_NEW_KERNEL)
            if kernel.jupyter_state == "busy":  # with a cell that was waiting for it
                return

    def _take_stock(self, kernel: WatchedKernel, launch: Launch) -> _Stock:
        gpus = read_gpus()
        found = workers.find_workers(kernel.family(launch), gpus)
        pids = {launch.process.pid, *(worker.process.pid for worker in found)}
        run = live_run(self._store, kernel.id)
        state = run.state() if run else None
        holding = HeldBefore.of(gpus, pids, has_forks=any(worker.is_fork for worker in found))
        return _Stock(found, holding, run, bool(state and state.cell))

    def _sweep(self, kernel: WatchedKernel, launch: Launch, end_detached: bool) -> list[Worker]:
        # Looked for anew: the kernel may have started more while it was ending.
        return workers.sweep(workers.find_workers(kernel.family(launch), read_gpus()), end_detached)

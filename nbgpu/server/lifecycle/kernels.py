"""Keeps up with the server's kernels, by way of hooks on Jupyter's kernel managers."""

from __future__ import annotations

import functools
import inspect
import os
import subprocess
import time
from typing import Any, Callable

from jupyter_core.utils import ensure_async

from nbgpu.journal import HANDOVER, Handover, Store
from nbgpu.model import Settings
from nbgpu.probes import processes
from nbgpu.probes.oom.counters import read_counters
from nbgpu.server.background import Background, off_loop
from nbgpu.server.defaults import Defaults, loading_nbgpu
from nbgpu.server.lifecycle.journals import JournalFollower
from nbgpu.server.lifecycle.launch import Launch, Sighting
from nbgpu.server.lifecycle.stderr import StderrTail
from nbgpu.server.lifecycle.watched import Tally, WatchedKernel
from nbgpu.settings import SERVER_SESSION

NO_LAUNCH_HOOK = (
    "This Jupyter launches kernels in a way that nbgpu cannot hook, so the server's default growth and limit are not "
    "applied, and a restart may miss workers whose parent has gone."
)


class Kernels:
    def __init__(self, server: Any, store: Store, defaults: Defaults, background: Background, tally: Tally) -> None:
        self.manager, self._sessions = server.kernel_manager, server.session_manager
        #: Called on the event loop as soon as a kernel's process has ended.
        self.on_exit: Callable[[WatchedKernel, Launch], None] = lambda kernel, launch: None
        self._store = store
        self._defaults = defaults
        self._background = background
        self._tally = tally
        self._watched: dict[str, WatchedKernel] = {}
        self._hook_new_managers()

    def current(self) -> dict[str, WatchedKernel]:
        """The kernels that the server has now, including those that came by no hook."""
        managers = {kernel_id: self.manager.get_kernel(kernel_id) for kernel_id in self.manager.list_kernel_ids()}
        for kernel_id in self._watched.keys() - managers.keys():
            self._forget(self._watched.pop(kernel_id))
        for kernel_id, manager in managers.items():
            if kernel_id not in self._watched or self._watched[kernel_id].manager is not manager:
                known = getattr(manager, "nbgpu_watched", None)
                self._watched[kernel_id] = known or WatchedKernel(kernel_id, manager, self._store, self._tally)
            self._adopt_process(self._watched[kernel_id])
        return self._watched

    def _forget(self, kernel: WatchedKernel) -> None:
        kernel.stop_listening()
        if kernel.launch:
            self._background.start(off_loop(self._store.drop, kernel.id, HANDOVER), "tidy the journal")

    def _hook_new_managers(self) -> None:
        pre_start_kernel = getattr(self.manager, "pre_start_kernel", None)
        if pre_start_kernel is None:
            return

        def hooked(*arguments: Any, **options: Any) -> Any:
            made = pre_start_kernel(*arguments, **options)
            with self._background.logging_failure_to("attach to a kernel"):
                manager, _name, kernel_id = made
                self._hook(WatchedKernel(kernel_id, manager, self._store, self._tally))
            return made

        self.manager.pre_start_kernel = hooked

    def _hook(self, kernel: WatchedKernel) -> None:
        manager = kernel.manager
        manager.nbgpu_watched = kernel
        # A synchronous manager runs its coroutines on another thread's loop.
        if not inspect.iscoroutinefunction(manager.restart_kernel):
            return
        manager.restart_kernel = _one_at_a_time(kernel, manager.restart_kernel)
        # jupyter_client 8 calls the first, and 7 the second. Neither calls the other.
        for name in ("_async_launch_kernel", "_launch_kernel"):
            if inspect.iscoroutinefunction(getattr(manager, name, None)):
                setattr(manager, name, functools.partial(self._launch, kernel, getattr(manager, name)))
        if manager.has_trait("execution_state"):
            manager.observe(lambda _change: kernel.launch.follow_stderr() if kernel.launch else None, "execution_state")

    async def _launch(self, kernel: WatchedKernel, launch_kernel: Any, command: list[str], /, **options: Any) -> None:
        started, stderr = time.time(), None
        counters: dict[str, int] = {}
        with self._background.logging_failure_to("prepare a kernel's launch"):
            environment = dict(options.get("env") or os.environ)
            has_settings, counters = await off_loop(self._prepare, kernel, environment)
            options = {**options, "env": environment}
            # No variable can put a limit on PyTorch, nor tell the panel what is in force.
            if kernel.restarts.next_loads_nbgpu or self._defaults.limit or has_settings:
                command = loading_nbgpu(command)
            if os.name == "posix" and hasattr(kernel.manager.provisioner, "pgid") and options.get("stderr") is None:
                stderr = StderrTail()
                options["stderr"] = stderr.writer
        if kernel.launch and options.get("cwd") and not await off_loop(os.path.isdir, options["cwd"]):
            with self._background.logging_failure_to("find a notebook's folder"):
                options = {**options, "cwd": await self._present_folder(kernel)}
        try:
            await launch_kernel(command, **options)
        finally:
            if stderr:
                stderr.launched()
        with self._background.logging_failure_to("watch a kernel"):
            self._watch(kernel, started, stderr, counters)

    async def _present_folder(self, kernel: WatchedKernel) -> str:
        """Jupyter relaunches in the first process's folder, and fails if that has been renamed or removed."""
        sessions = await ensure_async(self._sessions.list_sessions())
        paths = (it["path"] for it in sessions if (it.get("kernel") or {}).get("id") == kernel.id)
        return str(self.manager.cwd_for_path(next(paths, "")))

    def _prepare(self, kernel: WatchedKernel, environment: dict[str, str]) -> tuple[bool, dict[str, int]]:
        """Adds to `environment`. Says whether the last process left settings, and gives the OOM killer's counters."""
        environment[processes.LAUNCH_MARKER] = kernel.marker
        environment[SERVER_SESSION] = kernel.manager.session.session
        handover = self._store.get(kernel.id, HANDOVER, Handover) if kernel.launch else None
        environment.update(self._defaults.variables())
        environment.update(handover.environment if handover else self._defaults.for_frameworks(environment))
        # The kernel will start in the server's own cgroup.
        return handover is not None and handover.settings != Settings(), read_counters()

    def _adopt_process(self, kernel: WatchedKernel) -> None:
        popen = _local_process(kernel.manager)
        if popen and (kernel.launch is None or kernel.launch.popen is not popen):
            kernel.problem = NO_LAUNCH_HOOK
            self._background.warn_once(NO_LAUNCH_HOOK)
            # It started at some time after the last process did, or else after the kernel id came to be.
            self._watch(kernel, kernel.launch.ended or kernel.launch.started if kernel.launch else 0.0, None, {})

    def _watch(
        self, kernel: WatchedKernel, started: float, stderr: StderrTail | None, counters: dict[str, int]
    ) -> None:
        popen = _local_process(kernel.manager)
        if popen is None:
            return
        if kernel.launch:
            kernel.launch.check()
            kernel.journal = JournalFollower(self._store, kernel.id, started)
            # Jupyter would go on showing the state in which the last process ended.
            if kernel.jupyter_state == "busy":
                kernel.manager.execution_state = "starting"
        kernel.launch = Launch(popen, started, stderr, lambda launch: self.on_exit(kernel, launch))
        if counters:
            kernel.launch.sightings.append(Sighting(time.time(), counters))
        kernel.listen()


def _local_process(manager: Any) -> subprocess.Popen[Any] | None:
    process = getattr(getattr(manager, "provisioner", None), "process", None)
    return process if isinstance(process, subprocess.Popen) else None


def _one_at_a_time(kernel: WatchedKernel, restart_kernel: Any) -> Any:
    async def restart_once(*arguments: Any, **options: Any) -> Any:
        def relaunch() -> Any:
            if kernel.launch and kernel.launch.check():
                kernel.launch.intend_end()
                if not kernel.restarts.is_verifying:
                    kernel.timeline.add_event("restart", "Restarted", None)
            return restart_kernel(*arguments, **options)

        return await kernel.restarts.start_or_join_relaunch(relaunch)

    return restart_once

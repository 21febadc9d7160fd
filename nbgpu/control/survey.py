"""Joins the driver, the process table and the journals into one snapshot: who holds what."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from typing import Any, Iterator, Mapping, Sequence

from nbgpu.control.kernels import kernels_on
from nbgpu.journal import Run, RunInfo, RunState, Store, Unreadable
from nbgpu.model import Device, Kernel, Pool, Process, Snapshot
from nbgpu.probes import host, nvml, processes, system
from nbgpu.probes.nvml.pids import could_use_gpu
from nbgpu.probes.process_table import Entry, Owner
from nbgpu.units import total_if_known


def survey(
    kernels: Sequence[Kernel],
    details: bool = False,
    runs: Mapping[str, Run] | None = None,
    timeout: float = nvml.USUAL_SECONDS,
) -> Snapshot:
    """Fills in the given kernels' memory, and from `runs`, by kernel id, what their journals say."""
    return _attribute(nvml.read_gpus(details, timeout), kernels, runs or {})


def survey_machine(details: bool = False, own: Kernel | None = None, timeout: float = nvml.USUAL_SECONDS) -> Snapshot:
    """Finds this user's kernels by itself: those with a journal, and those on a GPU. `own` comes first."""
    gpus = nvml.read_gpus(details, timeout)
    kernels = {own.id: own} if own else {}
    runs: dict[str, Run] = {}
    for run, info in _live_runs(Store()):
        is_own = own is not None and own.pid == info.process.pid
        kernel_id = own.id if own and is_own else info.kernel_id or run.id.rpartition(".")[0]
        kernels.setdefault(kernel_id, Kernel(kernel_id, info.notebook, info.process.pid))
        runs.setdefault(kernel_id, run)
    pids = {process.pid for device in gpus.devices if device.has_local_pids for process in device.processes}
    for kernel in kernels_on(pids, known={kernel.pid for kernel in kernels.values() if kernel.pid}):
        kernels.setdefault(kernel.id, kernel)
    return _attribute(gpus, list(kernels.values()), runs)


def live_run(store: Store, kernel_id: str) -> Run | None:
    return next((run for run, _ in _live_runs(store, kernel_id)), None)


def run_is_live(run: Run) -> bool:
    """Whether its process still runs on this machine, with nbgpu loaded."""
    return _live_info(run) is not None


def _live_runs(store: Store, kernel_id: str | None = None) -> Iterator[tuple[Run, RunInfo]]:
    for run in store.runs(kernel_id):
        info = _live_info(run)
        if info:
            yield run, info


def _live_info(run: Run) -> RunInfo | None:
    info = _info(run)
    is_here = info is not None and (info.hostname, info.boot_id) == (system.hostname(), system.boot_id())
    if info is None or not is_here or info.ending == "unload":
        return None
    return info if processes.is_alive(info.process) else None


def _info(run: Run) -> RunInfo | None:
    with contextlib.suppress(Unreadable):
        return run.info()
    return None


def _attribute(gpus: Snapshot, kernels: Sequence[Kernel], runs: Mapping[str, Run]) -> Snapshot:
    tree = processes.Tree()
    families = {kernel.id: tree.family(kernel.pid) for kernel in kernels if kernel.pid and not kernel.remote}
    # Larger families first, so that a kernel started by another kernel keeps its own processes.
    by_size = sorted(kernels, key=lambda kernel: -len(families.get(kernel.id, ())))
    kernel_of = {member.pid: kernel for kernel in by_size for member in families.get(kernel.id, ())}
    by_id = {kernel.id: kernel for kernel in kernels}
    devices = tuple(_name_processes(device, kernel_of, by_id) for device in gpus.devices)
    held: dict[str | None, list[int | None]] = {}
    for device in devices:
        for process in device.processes:
            held.setdefault(process.kernel_id, []).append(process.used_bytes)
    measured = []
    for kernel in kernels:
        family = families.get(kernel.id, [])
        fields = {**vars(kernel), **_journal_fields(kernel, runs.get(kernel.id))}
        fields.update(_gpu_fields(_driver_bytes(held.get(kernel.id, []), family, devices), fields["pools"]))
        fields["ram_bytes"] = processes.family_ram_bytes(family)
        measured.append(Kernel(**fields))
    return dataclasses.replace(gpus, devices=devices, host=host.read_host(), kernels=tuple(measured), time=time.time())


def _name_processes(device: Device, kernel_of: Mapping[int, Kernel], by_id: Mapping[str, Kernel]) -> Device:
    if not device.processes or not device.has_local_pids:
        return device
    return dataclasses.replace(device, processes=tuple(_named(it, kernel_of, by_id) for it in device.processes))


def _named(process: Process, kernel_of: Mapping[int, Kernel], by_id: Mapping[str, Kernel]) -> Process:
    pid = process.pid
    entry = processes.entry_of(pid)
    owner, launched_for = _origin(entry) if entry else (None, "")
    if entry is None or owner is None:
        return process
    kernel = kernel_of.get(pid) or by_id.get(launched_for)
    return Process(
        pid,
        process.used_bytes,
        kernel_id=kernel.id if kernel else None,
        name=entry.name,
        user=owner.name,
        own=owner.is_this_user,
        detached=bool(kernel and kernel.pid and processes.is_detached(pid, kernel.pid)),
    )


@functools.lru_cache(maxsize=1024)
def _origin(entry: Entry) -> tuple[Owner | None, str]:
    """Whose it is, and the id of the kernel whose launch it inherited: for one that has left its kernel's tree."""
    owner = processes.owner_of(entry.pid)
    environment = processes.environment_of(entry.pid) if owner and owner.is_this_user else {}
    return owner, environment.get(processes.LAUNCH_MARKER, "").rpartition(":")[0]


def _journal_fields(kernel: Kernel, run: Run | None) -> dict[str, Any]:
    info = _info(run) if run else None
    if run is None or info is None:
        return {}
    state = run.state() or RunState()
    fields = {"run_id": run.id, "settings": info.settings, "pools": state.pools, "cell": state.cell}
    fields.update(parked_bytes=state.parked_bytes, in_force=info.in_force)
    # A kernel that takes the GIL at once never gets to tell the server that it is busy.
    if state.cell and kernel.state in ("idle", "unknown"):
        return {**fields, "state": "busy", "idle_since": None}
    if kernel.state == "unknown":
        return {**fields, "state": "idle", "idle_since": state.finished or info.time}
    return fields


def _driver_bytes(held: Sequence[int | None], family: Sequence[Entry], devices: Sequence[Device]) -> int | None:
    if held:
        return total_if_known(held)
    if not family or all(device.problem for device in devices):
        return None
    lists_are_whole = all(not it.problem and it.processes_problem_code in (None, "no_figures") for it in devices)
    return 0 if lists_are_whole or all(could_use_gpu(member.pid) is False for member in family) else None


def _gpu_fields(driver_bytes: int | None, pools: Sequence[Pool]) -> dict[str, Any]:
    if driver_bytes is not None:
        return {"gpu_bytes": driver_bytes, "gpu_source": "driver"}
    figures = [pool.in_use_bytes if pool.held_bytes is None else pool.held_bytes for pool in pools]
    if any(figure is not None for figure in figures):
        return {"gpu_bytes": sum(filter(None, figures)), "gpu_source": "framework"}
    return {"gpu_bytes": None, "gpu_source": "unknown"}

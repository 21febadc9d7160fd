"""What a status report says, apart from how it is drawn."""

from __future__ import annotations

from pathlib import PureWindowsPath
from typing import Iterator, NamedTuple, Sequence

from nbgpu.model import Device, Host, Kernel, Pool, Process, Snapshot
from nbgpu.units import MIB, format_bytes, format_duration, total_if_known

_LIMITS = {
    "cgroup": "the limit of this container or job",
    "wsl2": "the limit of the WSL2 virtual machine",
    "jupyterhub": "the limit set by JupyterHub",
}
_LONGEST_NAME = 40
_NEARLY_FULL = 0.9
#: Below this, what no process accounts for is the driver's own.
_WORTH_A_ROW = 64 * MIB


class Row(NamedTuple):
    name: str
    size: str
    remark: str = ""
    is_own: bool = False


class Section(NamedTuple):
    title: str
    summary: str = ""
    #: How full it is, from 0 to 1.
    share: float | None = None
    rows: Sequence[Row] = ()
    notes: Sequence[str] = ()
    #: What it is, such as a card's model and readings.
    description: str = ""
    #: The part of `share` that this kernel holds.
    own_share: float = 0.0

    @property
    def is_nearly_full(self) -> bool:
        return (self.share or 0) >= _NEARLY_FULL


def sections(snapshot: Snapshot, own_kernel_id: str | None = None) -> Iterator[Section]:
    names = _kernel_names(snapshot.kernels, own_kernel_id)
    if not snapshot.devices:
        yield Section("No GPU", snapshot.gpu_problem or "None was found.")
    for device in snapshot.devices:
        yield _device(device, names, own_kernel_id)
    for kernel in snapshot.kernels:
        if kernel.id == own_kernel_id:
            yield _own_kernel(kernel, snapshot)
    yield from _host(snapshot.host)
    others = [kernel for kernel in snapshot.kernels if kernel.id != own_kernel_id]
    if others:
        others.sort(key=lambda kernel: -(kernel.gpu_bytes or 0))
        rows = [_other_kernel(kernel, names[kernel.id], snapshot) for kernel in others]
        yield Section("Other kernels" if own_kernel_id else "Kernels", rows=rows)


def _kernel_names(kernels: Sequence[Kernel], own_kernel_id: str | None) -> dict[str, str]:
    """A notebook goes by its file's name, with its folder where two share one."""
    paths = {kernel.id: PureWindowsPath(kernel.notebook or f"kernel {kernel.id[:12]}") for kernel in kernels}
    folders: dict[str, set[PureWindowsPath]] = {}
    for path in paths.values():
        folders.setdefault(path.name, set()).add(path.parent)
    names = {}
    for kernel_id, path in paths.items():
        name = "/".join(path.parts[-2:]) if len(folders[path.name]) > 1 else path.name
        short = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 19]}...{name[-16:]}"
        names[kernel_id] = "this kernel" if kernel_id == own_kernel_id else short
    return names


def _device(device: Device, names: dict[str, str], own_kernel_id: str | None) -> Section:
    if device.problem:
        return Section(device.label, device.name, notes=[device.problem])
    summary, share = _use(device.used_bytes, device.total_bytes)
    notes = [device.processes_problem] if device.processes_problem else []
    if device.unified:
        notes.append("It has no memory of its own: these figures are the machine's RAM.")
    if device.compute_mode == "exclusive":
        notes.append("Exclusive mode: one process at a time can use it.")
    if device.compute_mode == "prohibited":
        notes.append("Prohibited mode: no process can compute on it.")
    own = _held([process for process in device.processes if own_kernel_id and process.kernel_id == own_kernel_id])
    return Section(
        device.label,
        summary,
        share,
        list(_holders(device, names, own_kernel_id)),
        notes,
        description=", ".join([device.name, *_readings(device)]),
        own_share=min(share, own / device.total_bytes) if share and own and device.total_bytes else 0.0,
    )


def _use(used: int | None, total: int | None) -> tuple[str, float | None]:
    if used is None or not total:
        return f"{format_bytes(total)} in all, use unknown" if total else "unknown", None
    return f"{format_bytes(used)} of {format_bytes(total)} used", min(1.0, used / total)


def _readings(device: Device) -> Iterator[str]:
    if device.utilization_percent is not None:
        yield f"{device.utilization_percent}% busy"
    if device.temperature_celsius is not None:
        yield f"{device.temperature_celsius} °C"
    if device.power_watts is not None:
        yield f"{device.power_watts:.0f} W" + (
            f" of {device.power_limit_watts:.0f} W" if device.power_limit_watts else ""
        )


def _holders(device: Device, names: dict[str, str], own_kernel_id: str | None) -> Iterator[Row]:
    groups: dict[str | int, list[Process]] = {}
    for process in device.processes:
        groups.setdefault(process.kernel_id or process.pid, []).append(process)
    for group in sorted(groups.values(), key=lambda group: -(_held(group) or 0)):
        pids = f"pid {group[0].pid}" if len(group) == 1 else f"{len(group)} processes"
        program = f" ({group[0].name})" if group[0].own and group[0].name else ""
        name = names.get(group[0].kernel_id or "") or group[0].owner + program
        is_own = own_kernel_id is not None and group[0].kernel_id == own_kernel_id
        yield Row(name, format_bytes(_held(group)), pids, is_own)
    listed = _held(device.processes)
    if listed is not None and not device.unified and (device.used_bytes or 0) - listed > _WORTH_A_ROW:
        yield Row("not listed by the driver", format_bytes((device.used_bytes or 0) - listed))


def _held(processes: Sequence[Process]) -> int | None:
    return total_if_known(process.used_bytes for process in processes)


def _own_kernel(kernel: Kernel, snapshot: Snapshot) -> Section:
    figures = [f"{format_bytes(kernel.ram_bytes)} of RAM"] if kernel.ram_bytes is not None else []
    if snapshot.devices or kernel.gpu_bytes is not None:
        figures.insert(0, _gpu_figure(kernel))
    labels = {device.uuid: device.label for device in snapshot.devices if device.uuid}
    rows = [_pool(pool, labels.get(pool.device_uuid or "")) for pool in kernel.pools]
    return Section("This kernel", ", ".join(figures) or "unknown", rows=rows)


def _gpu_figure(kernel: Kernel) -> str:
    if kernel.gpu_bytes is None:
        return "GPU memory unknown"
    source = " (by the framework's count)" if kernel.gpu_source == "framework" else ""
    return f"{format_bytes(kernel.gpu_bytes)} of GPU memory held{source}"


def _pool(pool: Pool, device_label: str | None) -> Row:
    remarks = ["use not reported" if pool.in_use_bytes is None else f"{format_bytes(pool.in_use_bytes)} in use"]
    if pool.limit_bytes is not None:
        remarks.append(f"limit {format_bytes(pool.limit_bytes)}")
    name = f"{pool.framework} on {device_label}" if device_label else pool.framework
    return Row(name, "" if pool.held_bytes is None else f"{format_bytes(pool.held_bytes)} held", ", ".join(remarks))


def _other_kernel(kernel: Kernel, name: str, snapshot: Snapshot) -> Row:
    remarks = [_state(kernel, snapshot.time), f"{format_bytes(kernel.parked_bytes)} parked" * bool(kernel.parked_bytes)]
    in_use = total_if_known(pool.in_use_bytes for pool in kernel.pools)
    if kernel.ram_bytes is not None:
        remarks.insert(0, f"{format_bytes(kernel.ram_bytes)} of RAM")
    if kernel.pools and in_use is not None:
        remarks.insert(0, f"{format_bytes(in_use)} in use")
    if kernel.gpu_source == "framework":
        remarks.insert(0, "by the framework's count")
    size = "GPU unknown" if snapshot.devices else ""
    if kernel.gpu_bytes is not None:
        size = f"{format_bytes(kernel.gpu_bytes)} on GPU"
    return Row(name, size, ", ".join(filter(None, remarks)))


def _state(kernel: Kernel, now: float | None) -> str:
    if kernel.state == "idle" and kernel.idle_since and now and now - kernel.idle_since >= 60:
        return f"idle for {format_duration(now - kernel.idle_since)}"
    return "" if kernel.state == "unknown" else kernel.state


def _host(host: Host) -> Iterator[Section]:
    total, available = host.total_bytes, host.available_bytes
    summary, share = _use(None if total is None or available is None else max(0, total - available), total)
    yield Section("RAM", summary, share, description=_LIMITS.get(host.limited_by, ""))
    if host.shm_total_bytes is not None:
        yield Section("/dev/shm", *_use(host.shm_used_bytes, host.shm_total_bytes))

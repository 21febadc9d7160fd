"""What loading says: one line on what is in force, and a line for each thing that calls for action."""

from __future__ import annotations

import os
from collections import Counter
from typing import Any

from nbgpu.control.sharing import devices
from nbgpu.frameworks import cuda
from nbgpu.frameworks.accounts import accounts
from nbgpu.frameworks.running import Frameworks
from nbgpu.journal import DEATH, HANDOVER, Handover, Unreadable
from nbgpu.kernel import front_end
from nbgpu.kernel.keep.shelf import Shelf
from nbgpu.model import Finding, Snapshot
from nbgpu.probes.nvml import read_gpus
from nbgpu.probes.processes import is_alive
from nbgpu.probes.visibility import visible_devices
from nbgpu.runtime.own_run import OwnRun
from nbgpu.runtime.settings.configuration import Configuration
from nbgpu.units import format_bytes


def greet(
    shell: Any, run: OwnRun, configuration: Configuration, frameworks: Frameworks, restart_report: str | None
) -> None:
    gpus = read_gpus()
    accounts.update(gpus.devices, frameworks.counted_pools(), was_idle=False)
    reminder = None
    if front_end.in_visible_cell(shell):
        run.voice.say(f"{configuration.describe()}; {_cards(gpus)}.")
        reminder = Shelf(shell, run).reminder()
    for line in (restart_report, _last_death(run), devices.hint(gpus, os.environ), reminder):
        if line:
            run.voice.say(line.rstrip(".") + ".")


def meet_notebook(shell: Any, run: OwnRun, configuration: Configuration) -> None:
    """At the first cell of an nbgpu that was loaded unseen.

    VS Code names the notebook only after start-up, and the panel may have restored the kept variables since.
    """
    lasting_id, report = front_end.lasting_id(shell), None
    if lasting_id != run.lasting_id:
        run.lasting_id = lasting_id
        run.journal.update_info(notebook=front_end.notebook_path(shell))
        report = restart_report(run)
        configuration.resume()
    for line in filter(None, (report, Shelf(shell, run).reminder())):
        run.voice.say(line.rstrip(".") + ".")


def restart_report(run: OwnRun) -> str | None:
    """After `%gpu_restart`, what the driver says came back. Read it before the handover is written anew."""
    if run.lasting_id is None:
        return None
    try:
        handover = run.store.read(run.lasting_id, HANDOVER, Handover)
    except Unreadable as reason:
        run.store.drop(run.lasting_id, HANDOVER)
        return f"the file with the last kernel's settings is ignored, because {reason}; %gpu_config sets them anew."
    if handover is None or handover.restarted is None or not handover.held_bytes:
        return None
    if is_alive(handover.restarted):
        return f"the kernel before the restart (pid {handover.restarted.pid}) has not ended yet."
    left = [
        process for device in read_gpus().devices for process in device.processes if process.pid in handover.holders
    ]
    freed = handover.held_bytes - sum(process.used_bytes or 0 for process in left)
    still_held = "".join(f"; pid {process.pid} still holds {format_bytes(process.used_bytes)}" for process in left)
    return f"the restart freed {format_bytes(max(0, freed))}{still_held}."


def _last_death(run: OwnRun) -> str | None:
    died = run.kernel_id and run.store.get(run.kernel_id, DEATH, Finding)
    return "the previous kernel died; %gpu_explain says why." if died else None


def _cards(gpus: Snapshot) -> str:
    if not gpus.devices:
        return f"no GPU ({(gpus.gpu_problem or 'none found').rstrip('.')})"
    visible = gpus.devices_with(cuda.order()) or visible_devices(gpus.devices, os.environ)
    if not visible:
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    kinds = Counter((device.name, device.total_bytes) for device in visible)
    return ", ".join(f"{count} × {name}, {format_bytes(total)}" for (name, total), count in kinds.items())

"""A restart that the kernel asks for itself: it says so in the journal and exits, and its server starts another."""

from __future__ import annotations

import dataclasses
import os
import re
import threading
from typing import Any

from IPython.core.error import UsageError

from nbgpu.control.ending.workers import end_workers
from nbgpu.journal import HANDOVER, Handover
from nbgpu.kernel.front_end import FrontEnd, front_end, is_served
from nbgpu.model import Snapshot
from nbgpu.runtime.own_run import OwnRun
from nbgpu.units import BadInput, format_bytes

#: A thread that never ends would keep Python from exiting, and the card from being freed.
GRACE_SECONDS = 5.0


def restart(shell: Any, run: OwnRun, snapshot: Snapshot, settings: Handover, has_kept: bool) -> None:
    held, where = _write_handover(run, snapshot, settings), front_end(shell)
    what = f"restarting to free {format_bytes(held)} of GPU memory" if held else "restarting"
    then = "afterwards, %gpu_restore brings the variables back" if has_kept else "variables are lost"
    run.voice.say(f"{what}; {then}.")
    if where is FrontEnd.VS_CODE:
        run.voice.say(
            "VS Code does not start a new kernel by itself: when it reports that this one died, press Restart."
        )
    elif where is FrontEnd.COLAB:
        run.voice.say("Colab will call this a crash, and start a new session.")
    if shell.displayhook.exec_result is None:
        _exit(shell, run)
    else:
        shell.events.register("post_run_cell", lambda result: _exit(shell, run))


def stop_the_cell(shell: Any) -> None:
    """What the rest of the cell made would not be among the variables that were kept."""
    result = shell.displayhook.exec_result
    if result is not None and not _ends_with_restart(result.info.raw_cell):
        raise BadInput("The kernel is restarting, so the rest of this cell was not run; run it after %gpu_restore.")


def _ends_with_restart(cell: str) -> bool:
    *earlier, last = [line for line in cell.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    may_repeat = last[0].isspace() and any(re.match(r"\s*(async +)?(for|while)\b", line) for line in earlier)
    return "gpu_restart" in last and not may_repeat and not any("gpu_restart" in line for line in earlier)


def _write_handover(run: OwnRun, snapshot: Snapshot, settings: Handover) -> int | None:
    held = next((kernel.gpu_bytes for kernel in snapshot.kernels if kernel.id == run.id), None)
    processes = [process for device in snapshot.devices for process in device.processes]
    holders = tuple(process.pid for process in processes if process.kernel_id == run.id)
    handover = dataclasses.replace(
        settings, restarted=run.process, held_bytes=held if holders else None, holders=holders
    )
    run.store.put(run.lasting_id or run.id, HANDOVER, handover)
    run.journal.update_info(ending="restart")
    return held


def _exit(shell: Any, run: OwnRun) -> None:
    if shell.exit_now:
        return
    if not is_served():
        with run.voice.contain_faults("end this kernel's workers"):
            end_workers(run.process)
    shell.input_transformers_post.append(_refuse_cell)
    shell.exit_now = True
    deadline = threading.Timer(GRACE_SECONDS, os._exit, (0,))
    deadline.daemon = True
    deadline.start()


def _refuse_cell(lines: list[str]) -> list[str]:
    """Cells that Run All has queued would otherwise start in the kernel that is about to go."""
    raise UsageError("The kernel is restarting, so this cell was not run; run it again in a moment.")

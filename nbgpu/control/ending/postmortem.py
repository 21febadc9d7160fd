"""Collects what a dead kernel left, for the verdict on why it died."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from nbgpu.control import doctor, situations
from nbgpu.control.survey import run_is_live, survey
from nbgpu.diagnosis import Situation, recognise
from nbgpu.diagnosis.deaths.facts import Death, signal_in, signal_of
from nbgpu.diagnosis.deaths.oom_killer import killed_by_oom_killer
from nbgpu.diagnosis.deaths.rules import judge
from nbgpu.journal import DEATH, HANDOVER, Handover, Run, RunInfo, RunState, Store, Unreadable, files
from nbgpu.model import Evidence, Finding, Kernel, OomEvidence, ProcessId, Snapshot
from nbgpu.model.checkup import Check
from nbgpu.probes import system
from nbgpu.probes.cgroups import ROOT
from nbgpu.probes.oom import counters, gathering
from nbgpu.units import BadInput

#: The relay holds a lock until it has written the kernel's last words. A surviving worker keeps it from ending.
LAST_WORDS_SECONDS = 0.3
_READ_BYTES = 64 << 10
_INTENDED_END = "intended"


@dataclass(frozen=True)
class LastSeen:
    """The newest sample taken while the kernel lived."""

    process: ProcessId
    oom_counters: dict[str, int] = field(default_factory=dict)
    ram_bytes: int | None = None
    gpu_bytes: int | None = None
    snapshot: Snapshot | None = None
    stderr: str = ""
    #: The first word of its command. If that is a Python, the doctor looks at its environment.
    program: str = ""


def explain_death(last_seen: LastSeen, returncode: int | None, run: Run | None, root: Path = ROOT) -> Finding:
    """`run` is None for a kernel without nbgpu. This reads files and may wait briefly: keep it off an event loop."""
    info, notes = _info_of(run)
    if info is None:
        run = None
    state = run.state() if run else None
    fault = _read(run.fault_path) if run else ""
    known = state or RunState()
    elsewhere = info is not None and info.hostname != system.hostname() and info.boot_id != system.boot_id()
    restarted = info is not None and not elsewhere and info.boot_id != system.boot_id()
    pids = {last_seen.process.pid, *([info.process.pid] if info else [])}
    baselines = [last_seen.oom_counters, known.oom_counters]
    signal = signal_of(returncode) if returncode is not None else signal_in(fault)
    stderr = _last_stderr(run, last_seen)
    situation = _situation(Snapshot() if elsewhere else last_seen.snapshot or survey(()), last_seen, run, info, known)
    if recognise(stderr):  # the doctor starts a Python, and only a failure with words can use what it finds
        situation = dataclasses.replace(situation, problems=problems_of(last_seen.program))
    death = Death(
        situation,
        signal=signal,
        exit_code=returncode,
        cell=known.cell,
        was_idle=state is not None and state.cell is None,
        stderr=stderr,
        printed=_read(run.printed_path) if run else "",
        fault=fault,
        ram_bytes=_most(last_seen.ram_bytes, known.ram_bytes),
        gpu_bytes=_most(last_seen.gpu_bytes, known.gpu_bytes),
        oom=OomEvidence() if elsewhere or restarted else gathering.gather(_baseline(baselines), pids, root),
        machine_restarted=restarted,
        on_another_machine=elsewhere,
    )
    finding = judge(death)
    return dataclasses.replace(
        finding,
        evidence=finding.evidence + notes,
        run_id=run.id if run else None,
        cell_id=known.cell.cell_id if known.cell else None,
        time=time.time(),
    )


def note_intended_end(run: Run) -> None:
    """For whoever ends a kernel on request, since one that is killed cannot record that itself."""
    with contextlib.suppress(OSError):
        files.replace_file(run.folder / _INTENDED_END, b"")


def previous_death(
    store: Store, kernel_id: str | None, notebook: str | None, cwd: str | None, own_run_id: str | None
) -> Finding | None:
    """Why this kernel's predecessor died, or None if it did not. Raises BadInput if its journal cannot be used."""
    verdict = store.get(kernel_id, DEATH, Finding) if kernel_id else None
    try:
        run, info = _predecessor(store, kernel_id, notebook, cwd, own_run_id)
    except Unreadable as reason:
        if verdict is not None:
            return verdict
        raise BadInput(f"The journal of an earlier kernel cannot say how it ended, because {reason}.") from None
    if run is None or info is None:
        return verdict
    verdict = verdict or (store.get(info.kernel_id, DEATH, Finding) if info.kernel_id else None)
    if verdict is not None and (verdict.run_id == run.id or (verdict.time or 0) >= info.time):
        return verdict
    if _ended_on_request(run, info):
        return None
    return explain_death(LastSeen(info.process, program=sys.executable), None, run)


def explain_killed_worker(baseline: dict[str, int], situation: Situation) -> Finding | None:
    """For a cell that failed because a worker died. None unless the OOM killer has acted since the baseline."""
    evidence = gathering.gather(baseline, ())
    if not evidence.group_kills:
        return None
    # Without the worker's pid the log cannot help. However long the cell ran, both the kill and the death lie in it.
    evidence = dataclasses.replace(evidence, log="silent", baseline_age_seconds=None)
    return killed_by_oom_killer(Death(situation, "A worker of this kernel", "SIGKILL", oom=evidence))


def problems_of(program: str) -> tuple[Check, ...]:
    """The doctor's evidence, where a program is a Python and so says which environment to look at."""
    if not re.fullmatch(r"python[\d.]*(\.exe)?", os.path.basename(program)):
        return ()
    try:
        return tuple(check for check in doctor.examine(program).checks if check.status != "ok")
    except BadInput:
        return ()


def _predecessor(
    store: Store, kernel_id: str | None, notebook: str | None, cwd: str | None, own_run_id: str | None
) -> tuple[Run | None, RunInfo | None]:
    """The last run under this kernel id. A new server gives out new ids, so failing that, the last of this notebook."""
    own_runs = {run.id for run in store.runs(kernel_id)} if kernel_id else set()
    unreadable: Unreadable | None = None
    for run in sorted(store.runs(), key=lambda run: run.id not in own_runs):
        try:
            info = run.info() if run.id != own_run_id else None
        except Unreadable as reason:
            if run.id in own_runs:
                raise
            unreadable = unreadable or reason
            continue
        if info is None or (info.process.pid == os.getpid() and info.ending == "unload"):
            continue
        if (run.id in own_runs or _is_same_notebook(info, notebook, cwd)) and not run_is_live(run):
            return run, info
    if unreadable is not None:
        raise unreadable
    return None, None


def _is_same_notebook(info: RunInfo, notebook: str | None, cwd: str | None) -> bool:
    return info.notebook == notebook and (info.cwd == cwd or os.path.isabs(notebook or ""))


def _ended_on_request(run: Run, info: RunInfo) -> bool:
    was_terminated = signal_in(_read(run.fault_path)) == "SIGTERM"
    return info.ending is not None or was_terminated or (run.folder / _INTENDED_END).exists()


def _info_of(run: Run | None) -> tuple[RunInfo | None, tuple[Evidence, ...]]:
    try:
        info = run.info() if run else None
    except Unreadable as reason:
        return None, (Evidence("The kernel's journal", f"was not used, because {reason}"),)
    return (None if info and info.ending == "unload" else info), ()


def _baseline(samples: list[dict[str, int]]) -> dict[str, int]:
    """The newest, unless it counts more kills than one just before it: a large victim takes seconds to go."""
    taken = sorted((sample for sample in samples if sample), key=lambda sample: sample.get(counters.TIME, 0))
    newest = taken[-1] if taken else {}
    close = [sample for sample in taken if newest.get(counters.TIME, 0) - sample.get(counters.TIME, 0) <= 5]
    return min(close, key=lambda sample: sample.get(counters.MACHINE_KILLS, 0), default=newest)


def _situation(
    snapshot: Snapshot, last_seen: LastSeen, run: Run | None, info: RunInfo | None, state: RunState
) -> Situation:
    kernel = next((kernel for kernel in snapshot.kernels if kernel.pid == last_seen.process.pid), None)
    kernel = dataclasses.replace(
        kernel or Kernel("dead", gpu_bytes=state.gpu_bytes, ram_bytes=state.ram_bytes),
        pools=state.pools,
        settings=info.settings if info else None,
    )
    handover = Store(run.folder.parent).get(info.kernel_id or "", HANDOVER, Handover) if run and info else None
    return situations.of_ended_process(snapshot, kernel, {**os.environ, **(handover.environment if handover else {})})


def _last_stderr(run: Run | None, last_seen: LastSeen) -> str:
    """The journal's copy begins with the cell, while the server's goes back to ipykernel's start-up warnings."""
    if run is None or not run.stderr_path.exists():
        return re.sub(r"(?m)^\[IPKernelApp\] WARNING \|.*", "", last_seen.stderr)
    deadline = time.monotonic() + LAST_WORDS_SECONDS
    while files.is_locked(run.stderr_path) and time.monotonic() < deadline:
        time.sleep(0.01)
    return _read(run.stderr_path)


def _read(path: Path) -> str:
    try:
        return (files.read_tail(path, _READ_BYTES) or b"").decode(errors="replace")
    except Unreadable:
        return ""


def _most(*figures: int | None) -> int | None:
    """Two samplers looked at different moments, and a dying process's figure only falls."""
    return max((figure for figure in figures if figure is not None), default=None)

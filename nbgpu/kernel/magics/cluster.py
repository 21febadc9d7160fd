"""`%gpu_status --cluster`."""

from __future__ import annotations

import asyncio
import json
import sys
from typing import TYPE_CHECKING, Any

from nbgpu.kernel.voice import KernelVoice
from nbgpu.model import Snapshot
from nbgpu.report import escape
from nbgpu.report.status import as_html, as_text
from nbgpu.runtime.cluster.client import WORKER_SECONDS, is_usable
from nbgpu.runtime.cluster.worker import describe_worker, survey_workers
from nbgpu.runtime.settings.wording import clause
from nbgpu.units import BadInput

if TYPE_CHECKING:
    from distributed import Client


def show_status(voice: KernelVoice, client: Any, as_json: bool) -> None:
    """One snapshot for each machine, with its workers in the place of kernels."""
    _check_client(client)
    machines, silent = _survey(client)
    if as_json:
        listed = [{"host": host, "snapshot": snapshot.to_json()} for host, snapshot in machines.items()]
        print(json.dumps({"version": 1, "machines": listed, "unreachable": silent}))
        return
    for host, snapshot in machines.items():
        title = f"{host}: {len(snapshot.kernels)} worker{'' if len(snapshot.kernels) == 1 else 's'}"
        settings = _settings_in_force(snapshot)
        text = "\n".join([escape.as_line(title), as_text(snapshot), *map(escape.as_line, settings)])
        notes = "".join(f"<div>{escape.as_html(line)}</div>" for line in settings)
        voice.display(text, f"<div><b>{escape.as_html(title)}</b></div>{as_html(snapshot)}{notes}")
    for address, reason in silent.items():
        voice.say(f"the worker at {address} is left out: {reason}.")
    if not machines and not silent:
        voice.say("the cluster has no workers yet.")


def _check_client(client: Any) -> None:
    distributed = sys.modules.get("distributed")
    if distributed is None or not isinstance(client, distributed.Client):
        raise BadInput(f"--cluster needs a Dask Client, not a {type(client).__name__}; write it like: --cluster client")
    if not is_usable(client):
        raise BadInput("That Dask client is closed or asynchronous; make one with Client(address).")


def _survey(client: Client) -> tuple[dict[str, Snapshot], dict[str, str]]:
    """The snapshots by host, and why each missing worker is missing."""
    silent: dict[str, str] = {}
    by_host: dict[str, list[dict[str, Any]]] = {}
    for address, worker in _ask(client, describe_worker, dict.fromkeys(sorted(client.nthreads()), ()), silent):
        by_host.setdefault(worker["host"], []).append({**worker["kernel"], "id": address})
    hosts = {kernels[0]["id"]: host for host, kernels in by_host.items()}
    answers = _ask(client, survey_workers, {address: (by_host[host],) for address, host in hosts.items()}, silent)
    return {hosts[address]: Snapshot.from_json(snapshot) for address, snapshot in answers}, silent


def _ask(
    client: Client, function: Any, arguments: dict[str, tuple[Any, ...]], silent: dict[str, str]
) -> list[tuple[str, Any]]:
    """Asks each worker apart, and all at once, so that a stuck one costs only its own answer."""

    async def ask_one(address: str) -> Any:
        asking = client.run(function, *arguments[address], workers=[address])
        return (await asyncio.wait_for(asking, WORKER_SECONDS))[address]

    async def ask_all() -> list[Any]:
        return await asyncio.gather(*map(ask_one, arguments), return_exceptions=True)

    answers = dict(zip(arguments, client.sync(ask_all)))
    for address, answer in answers.items():
        if isinstance(answer, asyncio.TimeoutError):
            silent[address] = f"it did not answer within {WORKER_SECONDS} s"
        elif isinstance(answer, ImportError):
            silent[address] = f"it needs nbgpu installed ({answer})"
        elif isinstance(answer, BaseException):
            silent[address] = f"{type(answer).__name__}: {answer}"
    return [(address, answer) for address, answer in answers.items() if address not in silent]


def _settings_in_force(snapshot: Snapshot) -> list[str]:
    workers: dict[str, list[str]] = {}
    for kernel in snapshot.kernels:
        settings = clause(kernel.settings, {}, ()) if kernel.settings else "not configured by nbgpu.dask.GpuPlugin"
        workers.setdefault(settings, []).append(kernel.notebook or kernel.id)
    return [f"{', '.join(sorted(names))}: {settings}" for settings, names in workers.items()]

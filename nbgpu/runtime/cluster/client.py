"""The failures that come back to a Dask client from its workers."""

from __future__ import annotations

import asyncio
import json
import sys
import time
import traceback
from typing import TYPE_CHECKING, Any, Iterator

from nbgpu.control import situations
from nbgpu.diagnosis import diagnose, recognise
from nbgpu.diagnosis.cluster import measured_on_worker, unmeasured_on_worker
from nbgpu.model import Finding, Snapshot
from nbgpu.runtime.cluster.worker import NAME, fingerprint, is_in_process, with_traceback

if TYPE_CHECKING:
    from distributed import Client


#: How long a worker has to answer. A task that holds the GIL keeps it from answering at all.
WORKER_SECONDS = 10
_SCHEDULER_SECONDS = 3
_POLL_SECONDS = 0.05


def worker_finding(error: BaseException) -> Finding | None:
    """The finding for an error that a worker raised. This kernel's own figures say nothing about it."""
    distributed = sys.modules.get("distributed")
    if distributed is None:
        return None
    clients = [client for client in list(distributed.Client._instances) if is_usable(client)]
    futures = [item for client in clients for item in list(client.futures.items())]
    tasks = {str(key) for key, state in futures if getattr(state, "exception", None) is error}
    if not tasks and not _was_unpickled(error):
        return None

    if clients and all(is_in_process(client.scheduler.address) for client in clients):
        return None
    failure = recognise(with_traceback(error))
    if failure is None:
        return None
    alike = _findings_for(fingerprint(error), tasks, clients)
    if not alike:
        unmeasured = situations.of_this_process(Snapshot(), None, in_kernel=False, on_dask_worker=True)
        return unmeasured_on_worker(diagnose(failure, unmeasured))
    report = ([report for report in alike if report["task"] in tasks] or alike)[-1]
    finding = Finding.from_json(json.loads(json.dumps(report["finding"])))  # Dask turns lists into tuples
    return measured_on_worker(finding, report["name"], report["worker"])


def is_usable(client: Client) -> bool:
    return bool(client.status == "running" and not client.asynchronous)


def _was_unpickled(error: BaseException) -> bool:
    """`compute()` has released its futures by now, but tblib rebuilt the worker's frames from a stub of its own."""
    return any("__traceback_maker" in frame.f_code.co_names for frame, _ in traceback.walk_tb(error.__traceback__))


def _findings_for(wanted: str, tasks: set[str], clients: list[Any]) -> list[dict[str, Any]]:
    """A worker announces a failure at once, and its finding when it has measured."""
    deadline = time.monotonic() + WORKER_SECONDS
    while True:
        reports = list(_reports(clients))
        latest = {_task_of(report): report for report in reports}
        awaited = {task for (_, task), report in latest.items() if report.get("measuring") == wanted}
        if not (awaited & tasks if tasks else awaited):
            return [report for report in reports if report.get("error") == wanted]
        if time.monotonic() > deadline:
            return []
        time.sleep(_POLL_SECONDS)


def _reports(clients: list[Any]) -> Iterator[dict[str, Any]]:
    """What the workers' plugins have told each scheduler, oldest first."""

    for client in clients:
        try:
            events = client.sync(client.scheduler.events, topic=NAME, callback_timeout=_SCHEDULER_SECONDS)
        except (OSError, asyncio.TimeoutError):
            continue
        reports = [report for _, report in events if isinstance(report, dict)]
        # Once the plugin is gone, its old reports must not be taken for those of new failures.
        gone = max((place for place, report in enumerate(reports) if "unregistered" in report), default=-1)
        # A look that was under way then ends later.
        begun = {_task_of(report) for report in reports[gone + 1 :] if "measuring" in report}
        yield from (report for report in reports[gone + 1 :] if gone < 0 or _task_of(report) in begun)


def _task_of(report: dict[str, Any]) -> tuple[object, object]:
    return report.get("worker"), report.get("task")

"""The routes that answer in JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import time
from typing import Any

from jupyter_server.base.handlers import APIHandler

from nbgpu import diagnosis
from nbgpu.control import situations
from nbgpu.model import Finding, Kind, Snapshot
from nbgpu.server.background import off_loop
from nbgpu.server.http.guards import BoundedHandler, Refusal, guarded
from nbgpu.server.lifecycle.kernels import Kernels
from nbgpu.server.lifecycle.restart import RestartFailed, RestartRequest, Restarts, ServerStopping
from nbgpu.server.lifecycle.watched import WatchedKernel
from nbgpu.server.sampling.sampler import FRESH_SECONDS, Sampler, TimedSnapshot
from nbgpu.units import MIB, quote


class JsonHandler(BoundedHandler, APIHandler):
    def initialize(self, kernels: Kernels, sampler: Sampler, restarts: Restarts) -> None:
        self.kernels, self.sampler, self.restarts = kernels, sampler, restarts
        # An open panel must not keep the server from being culled.
        self._track_activity = self.request.method != "GET"

    def compute_etag(self) -> None:
        """No two answers are the same."""

    def kernel(self, kernel_id: str) -> WatchedKernel:
        kernel = self.kernels.current().get(kernel_id)
        if kernel is None:
            raise Refusal(404, f"This server has no kernel {quote(kernel_id)}.")
        return kernel

    async def sample(self, max_age: float = FRESH_SECONDS) -> TimedSnapshot:
        sample = await self.sampler.fresh(max_age)
        if sample is None:
            raise Refusal(503, "nbgpu has not been able to read this machine yet; the server's log says why.")
        return sample


class SnapshotHandler(JsonHandler):
    @guarded("read")
    async def get(self) -> None:
        self.body()
        since = self._since()
        sample = await self.sample()
        extra: dict[str, Any] = {"age_seconds": round(sample.age, 3)}
        # A notebook can be polled for a moment after its kernel has gone, which is no error.
        kernel = self.kernels.current().get(self.get_query_argument("kernel", ""))
        if kernel:
            extra["timeline"] = kernel.timeline.since(since)
        self.set_header("Cache-Control", "no-store")
        self.finish(f"{sample.json[:-1]},{json.dumps(extra)[1:]}")

    def _since(self) -> float:
        text = self.get_query_argument("since", "") or "0"
        with contextlib.suppress(ValueError):
            if math.isfinite(float(text)):
                return float(text)
        raise Refusal(400, f"since must be a time in seconds, not {quote(text)}.")


class RestartHandler(JsonHandler):
    @guarded("read")
    async def get(self, kernel_id: str) -> None:
        self.body()
        is_busy, detached = await self.restarts.preview(self.kernel(kernel_id))
        self.finish(json.dumps({"busy": is_busy, "detached": [process.to_json() for process in detached]}))

    @guarded("write")
    async def post(self, kernel_id: str) -> None:
        end_detached = self.body().get("end_detached", False)
        if not isinstance(end_detached, bool):
            raise Refusal(400, "end_detached must be true or false.")
        kernel = self.kernel(kernel_id)
        if kernel.launch is None and not kernel.is_remote:
            raise Refusal(409, "This kernel has not started yet.")
        try:
            result = await self.restarts.restart(kernel, RestartRequest(end_detached))
        except RestartFailed as failure:
            raise Refusal(503 if isinstance(failure, ServerStopping) else 500, str(failure)) from None
        self.finish(json.dumps(result.to_json()))


class DeathHandler(JsonHandler):
    @guarded("write")
    def delete(self, kernel_id: str) -> None:
        self.body()
        self.kernel(kernel_id).dismiss_death()
        self.set_status(204)
        self.finish()


class ExplainHandler(JsonHandler):
    largest_body = MIB

    @guarded("read")
    async def post(self) -> None:
        body = self.body()
        text, kernel_id = body.get("text"), body.get("kernel_id")
        if not isinstance(text, str) or not isinstance(kernel_id, (str, type(None))):
            raise Refusal(400, 'The body must be like {"text": "the error", "kernel_id": "optional"}.')
        kernel = self.kernels.current().get(kernel_id or "")
        if kernel is None or kernel.launch is None:
            finding = await off_loop(diagnosis.explain, text)
        else:
            snapshot = (await self.sample(max_age=0)).snapshot
            finding = await off_loop(_explain_here, text, snapshot, kernel.id, kernel.launch.process.pid)
            # With nbgpu loaded, the kernel's journal reports the failure.
            if finding.kind is not Kind.NONE and kernel.journal.run is None:
                kernel.add_failure(finding)
        self.finish(json.dumps(finding.to_json()))


def _explain_here(text: str, snapshot: Snapshot, kernel_id: str, pid: int) -> Finding:
    finding = diagnosis.explain(text, situations.of_running_kernel(snapshot, kernel_id, pid))
    run_id = next((kernel.run_id for kernel in snapshot.kernels if kernel.id == kernel_id), None)
    return dataclasses.replace(finding, run_id=run_id, time=time.time())


_KERNEL = r"/nbgpu/api/kernels/([^/]+)"
ROUTES = (
    ("/nbgpu/api/snapshot", SnapshotHandler),
    (f"{_KERNEL}/restart", RestartHandler),
    (f"{_KERNEL}/death", DeathHandler),
    ("/nbgpu/api/explain", ExplainHandler),
)

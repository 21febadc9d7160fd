"""Which notebook each kernel belongs to, from the server's sessions."""

from __future__ import annotations

import asyncio
import posixpath
import re
import time
from collections.abc import Mapping
from typing import Any

from jupyter_core.utils import ensure_async

from nbgpu.server.background import Background
from nbgpu.server.lifecycle.watched import WatchedKernel

#: For the changes that no hook reports.
REREAD_SECONDS = 5.0
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class NotebookNames:
    def __init__(self, sessions: Any, background: Background) -> None:
        #: How often a session has been renamed, moved or given another kernel.
        self.changes = 0
        self._sessions = sessions
        self._background = background
        self._read_at = float("-inf")
        self._reading: asyncio.Task[None] | None = None
        self._hook_updates()

    async def refresh(self, kernels: Mapping[str, WatchedKernel]) -> None:
        """Waits only briefly, because with a gateway the list of sessions comes from another machine."""
        is_unnamed = any(kernel.launch and not kernel.notebook for kernel in kernels.values())
        is_due = is_unnamed or time.monotonic() - self._read_at >= REREAD_SECONDS
        if kernels and is_due and (self._reading is None or self._reading.done()):
            self._read_at = time.monotonic()
            self._reading = self._background.start(self._read(kernels), "list the notebooks")
            await asyncio.wait([self._reading], timeout=0.1)

    async def _read(self, kernels: Mapping[str, WatchedKernel]) -> None:
        sessions = await ensure_async(self._sessions.list_sessions())
        # A console can share a notebook's kernel, and the notebook's name is the one that people know.
        for session in sorted(sessions, key=lambda session: session.get("type") == "notebook"):
            kernel = kernels.get((session.get("kernel") or {}).get("id", ""))
            if kernel:
                kernel.notebook = _path_of(session)

    def _hook_updates(self) -> None:
        update_session = self._sessions.update_session

        async def hooked(*arguments: Any, **options: Any) -> Any:
            try:
                return await ensure_async(update_session(*arguments, **options))
            finally:
                self.changes += 1
                self._read_at = float("-inf")

        self._sessions.update_session = hooked


def _path_of(session: Mapping[str, Any]) -> str | None:
    """JupyterLab starts a session under a random file name, and gives it the real one once the kernel is up.

    A console keeps the random one.
    """
    path: str = session.get("path") or ""
    name: str | None = session.get("name") or None
    folder, file = posixpath.split(path)
    is_random = _UUID.fullmatch(file) or (session.get("type") == "console" and _UUID.search(file))
    return posixpath.join(folder, name) if name and is_random else path or name

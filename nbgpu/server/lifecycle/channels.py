"""The little that the server says to a kernel, around a restart, and the little that it hears: when cells end."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time
from typing import Any, Callable

from jupyter_client.session import Session

#: What the panel sends.
_OWN_MAGIC = re.compile(r"%gpu_.*|%load_ext nbgpu")


async def answers(manager: Any, seconds: float) -> bool:
    """Whether its main thread is free. This is no activity in the eyes of the culler."""
    return await _ask(manager, "kernel_info_request", {}, seconds) is not None


async def run_silently(manager: Any, code: str, seconds: float, **expressions: str) -> dict[str, str] | None:
    """The expressions' values as text, or None if the code failed or no answer came."""
    content = {"code": code, "silent": True, "store_history": False, "allow_stdin": False, "stop_on_error": False}
    reply = await _ask(manager, "execute_request", {**content, "user_expressions": expressions}, seconds)
    if reply is None or reply.get("status") != "ok":
        return None
    values = reply.get("user_expressions", {})
    return {name: str(value.get("data", {}).get("text/plain", "")) for name, value in values.items()}


class CellListener:
    """Hears the work of one process. Silent executions announce no input, and so do not count.

    Jupyter's own `last_activity` moves whenever a page loads, and with each request of the panel's.
    """

    def __init__(self, manager: Any, on_finished: Callable[[], None]) -> None:
        self._session = manager.session
        self._on_finished = on_finished
        self._worked = time.time()
        self._running: str | None = None
        self._is_working = self._has_opened_comm = False
        self._stream = manager.connect_iopub()
        self._stream.on_recv(self._on_message, copy=False)

    @property
    def last_work(self) -> float:
        """When a cell or a widget's callback last ran, or else when the process began."""
        return time.time() if self._is_working else self._worked

    def close(self) -> None:
        self._stream.close(linger=0)

    def _on_message(self, frames: list[Any]) -> None:
        with contextlib.suppress(ValueError, LookupError, AttributeError, TypeError):
            _signature, header, parent, _metadata, content = self._session.feed_identities(frames, copy=False)[1][:5]
            kind = self._session.unpack(header.bytes)["msg_type"]
            if kind in ("execute_input", "status"):
                self._hear(kind, self._session.unpack(parent.bytes), self._session.unpack(content.bytes))

    def _hear(self, kind: str, request: dict[str, Any], content: dict[str, Any]) -> None:
        if kind == "execute_input":
            self._running, self._is_working = request["msg_id"], not _OWN_MAGIC.fullmatch(content["code"])
        elif content["execution_state"] != "idle":
            return
        elif request["msg_id"] == self._running:
            self._worked, self._running, self._is_working = self.last_work, None, False
            self._on_finished()
        elif request["msg_type"] == "comm_open":
            self._has_opened_comm = True
        elif request["msg_type"] == "comm_msg":
            # A page that loads opens a comm, and asks through it for the widgets' state.
            self._worked, self._has_opened_comm = self._worked if self._has_opened_comm else time.time(), False


async def _ask(manager: Any, request: str, content: dict[str, Any], seconds: float) -> dict[str, Any] | None:
    session = _session_for(manager)
    frames: asyncio.Queue[list[bytes]] = asyncio.Queue()
    stream = manager.connect_shell()
    try:
        stream.on_recv(frames.put_nowait)
        session.send(stream, request, content)
        return dict(_decode(session, await asyncio.wait_for(frames.get(), seconds))["content"])
    except asyncio.TimeoutError:
        return None
    finally:
        stream.close(linger=0)  # or the next process on that port would get the request


def _session_for(manager: Any) -> Session:
    # A session refuses a message that it has seen before, so the manager's own cannot be shared.
    session: Session = manager.session.clone()
    return session


def _decode(session: Session, frames: list[bytes]) -> dict[str, Any]:
    return session.deserialize(session.feed_identities(frames)[1])

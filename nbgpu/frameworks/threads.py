"""Which thread calls a framework matters: CUDA's current device is a thread's own, and allocators have locks."""

from __future__ import annotations

import sys
import threading
from types import FrameType
from typing import Any, Callable

#: Their threads never call into a framework's allocator.
_MACHINERY = ("IPython", "ipykernel", "nbgpu")
_STARTERS = ("threading", "decorator")


def in_another_thread(work: Callable[..., Any], *arguments: Any) -> Any:
    """For a call that changes the current device. Changing it back would open a context on the first card."""
    outcome: list[Any] = [None, None]

    def run() -> None:
        try:
            outcome[0] = work(*arguments)
        except Exception as error:
            outcome[1] = error

    thread = threading.Thread(target=run, name="nbgpu-aside", daemon=True)
    thread.start()
    thread.join()
    if outcome[1] is not None:
        raise outcome.pop()
    return outcome[0]


def is_users_only_thread(beside: tuple[str, ...] = ()) -> bool:
    """Whether no other thread can be inside a framework, or get there. Threads of the packages `beside` cannot."""
    own = threading.get_ident()
    if own != threading.main_thread().ident:
        return False
    others = (frame for ident, frame in sys._current_frames().items() if ident != own)
    return all(_started_by(frame) in (*_MACHINERY, *beside) for frame in others)


def _started_by(frame: FrameType | None) -> str | None:
    outermost = None
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        outermost, frame = outermost if package in _STARTERS else package, frame.f_back
    return outermost

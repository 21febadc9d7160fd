"""Keeps what Python code writes to `sys.stderr`, which ipykernel holds back for 0.2 s and a crash takes along."""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path
from typing import Any

from nbgpu.journal import files

LARGEST_COPY = 64 << 10


class Echo:
    """Stands in the `echo` of ipykernel's stream."""

    def __init__(self, stream: Any, path: Path) -> None:
        self._stream, self._path, self._pid = stream, path, os.getpid()
        self._descriptor: int | None = None
        self._size = 0
        #: Reentrant, since a signal handler or a finaliser may write as well.
        self._lock = threading.RLock()
        stream.echo = self

    def write(self, text: str) -> None:
        # ipykernel's own thread brings native output, which the relay has copied already.
        if os.getpid() != self._pid or threading.current_thread() is getattr(self._stream, "watch_fd_thread", None):
            return
        with self._lock, contextlib.suppress(OSError):
            if self._stream.echo is self:
                if self._size > LARGEST_COPY and text != "\n":
                    self.forget()
                if self._descriptor is None:
                    self._descriptor = files.open_private(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
                self._size += os.write(self._descriptor, text[-LARGEST_COPY:].encode(errors="replace"))

    def flush(self) -> None:
        """Nothing is held back."""

    def forget(self) -> None:
        if self._size:
            with self._lock, contextlib.suppress(OSError):
                self._size = 0
                os.truncate(self._path, 0)

    def close(self) -> None:
        with self._lock:
            if self._stream.echo is self:
                self._stream.echo = None
            if self._descriptor is not None:
                os.close(self._descriptor)

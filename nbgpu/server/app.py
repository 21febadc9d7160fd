"""The extension's settings, and the wiring of its parts."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

from jupyter_server.extension.application import ExtensionApp
from prometheus_client import REGISTRY
from tornado.ioloop import IOLoop
from traitlets import CUnicode

from nbgpu.journal import Store
from nbgpu.server.background import Background
from nbgpu.server.defaults import Defaults
from nbgpu.server.http.docs import CausesHandler
from nbgpu.server.http.handlers import ROUTES
from nbgpu.server.lifecycle.exits import Exits
from nbgpu.server.lifecycle.kernels import Kernels
from nbgpu.server.lifecycle.restart import Restarts
from nbgpu.server.lifecycle.watched import Tally
from nbgpu.server.sampling.metrics import Collector
from nbgpu.server.sampling.names import NotebookNames
from nbgpu.server.sampling.sampler import Sampler
from nbgpu.settings import parse_growth, parse_idle_time, parse_limit
from nbgpu.units import BadInput


class Nbgpu(ExtensionApp):
    name = "nbgpu"

    # They are read as text, since traitlets would refuse a mistyped value with a traceback.
    default_growth = CUnicode(
        None,
        allow_none=True,
        help="Whether frameworks in every kernel take GPU memory as they need it. A user's own setting wins.",
    ).tag(config=True)
    default_park_after = CUnicode(
        None,
        allow_none=True,
        help="How long a kernel with nbgpu loaded is idle before its PyTorch data moves to RAM, like 30m.",
    ).tag(config=True)
    default_limit = CUnicode(
        None,
        allow_none=True,
        help="GPU memory that a framework in any kernel may take of each card, like 4GB or 50%. A user's own wins.",
    ).tag(config=True)

    def initialize_settings(self) -> None:
        server: Any = self.serverapp
        store, tally = Store(), Tally()
        self._background = Background(server.log)
        defaults = Defaults(
            self._usable("default_growth", parse_growth),
            self._usable("default_limit", parse_limit),
            self._usable("default_park_after", parse_idle_time),
        )
        self.kernels = Kernels(server, store, defaults, self._background, tally)
        names = NotebookNames(server.session_manager, self._background)
        self.sampler = Sampler(self.kernels, names, store, self._background)
        self.restarts = Restarts(server.kernel_websocket_connection_class, self.kernels, store, self._background)
        self.kernels.on_exit = Exits(self.kernels, self.restarts, store, self._background).handle
        self._collector: Any = Collector(lambda: self.sampler.latest.snapshot if self.sampler.latest else None, tally)
        REGISTRY.register(self._collector)
        IOLoop.current().add_callback(self._start_sampling)

    def initialize_handlers(self) -> None:
        parts = {"kernels": self.kernels, "sampler": self.sampler, "restarts": self.restarts}
        self.handlers.extend((pattern, handler, parts) for pattern, handler in ROUTES)
        self.handlers.append(("/nbgpu/docs/causes", CausesHandler))

    async def stop_extension(self) -> None:
        self.kernels.on_exit = lambda kernel, launch: None
        self._background.cancel()
        with contextlib.suppress(KeyError):  # Jupyter stops its extensions once for each signal
            REGISTRY.unregister(self._collector)

    def _start_sampling(self) -> None:
        self._background.start(self.sampler.run(), "keep watch")

    def _usable(self, name: str, parse: Callable[[str], object]) -> str | None:
        typed: str | None = getattr(self, name)
        try:
            return typed if typed and parse(typed) is not None else None
        except BadInput as error:
            self._background.warn_once(f"nbgpu ignores Nbgpu.{name}: {error}")
            return None

"""A reading that arrives after its cell's reply has gone."""

from __future__ import annotations

import threading
from collections import deque
from typing import Callable

from nbgpu.probes import nvml
from nbgpu.runtime.memory.measurement import Reading


class LateReading:
    def __init__(self, without_driver: Callable[[], Reading]) -> None:
        self._without_driver = without_driver
        self._reading: Reading | None = None
        self._takers: deque[Callable[[Reading], None]] = deque()
        self._lock = threading.RLock()
        self._wait: Callable[[], None] = lambda: None

    def start(self, read: Callable[[], Reading]) -> None:
        self._wait = nvml.in_background(lambda: self._hand_out(read()))

    def then(self, take: Callable[[Reading], None]) -> None:
        """Takers are called in order, on any thread."""
        self._takers.append(take)
        if self._reading is not None:
            self._hand_out(self._reading)

    def settle(self) -> None:
        """Returns once every taker has had a reading. The driver's answer does not count after that."""
        if self._reading is None:
            self._wait()
        self._hand_out(self._reading or self._without_driver())

    def _hand_out(self, reading: Reading) -> None:
        with self._lock:
            self._reading = reading = self._reading or reading
            while self._takers:
                self._takers.popleft()(reading)

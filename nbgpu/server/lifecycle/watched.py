"""What the server remembers about one kernel id, across that kernel's processes."""

from __future__ import annotations

import secrets
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from nbgpu.control.ending.workers import Family
from nbgpu.journal import Store
from nbgpu.model import Finding, Kernel, Kind, ProcessId, Restart
from nbgpu.server.lifecycle import channels
from nbgpu.server.lifecycle.journals import JournalFollower, JournalNews
from nbgpu.server.lifecycle.launch import Launch
from nbgpu.server.lifecycle.restart_state import RestartState
from nbgpu.server.lifecycle.timeline import Timeline
from nbgpu.units import format_bytes

_STATES = ("busy", "idle", "starting", "restarting", "dead")


@dataclass
class Tally:
    """Counts since the server started. Failures and deaths are counted by kind, which is a closed set."""

    failures: Counter[Kind] = field(default_factory=Counter)
    deaths: Counter[Kind] = field(default_factory=Counter)
    restarts: int = 0


class WatchedKernel:
    def __init__(self, kernel_id: str, manager: Any, store: Store, tally: Tally) -> None:
        self.id = kernel_id
        self.manager = manager
        self.marker = f"{kernel_id}:{secrets.token_hex(8)}"
        self.notebook: str | None = None
        #: None until it has started, and for a kernel on another machine.
        self.launch: Launch | None = None
        self.journal = JournalFollower(store, kernel_id)
        self.timeline = Timeline()
        #: As last seen, with those that earlier processes left running.
        self.known_descendants: frozenset[ProcessId] = frozenset()
        self.forks: frozenset[ProcessId] = frozenset()
        self.death: Finding | None = None
        self.last_restart: Restart | None = None
        self.problem: str | None = None
        self.restarts = RestartState()
        self._tally = tally
        self._cell_listener: channels.CellListener | None = None

    @property
    def is_remote(self) -> bool:
        return self.launch is None and bool(getattr(self.manager, "has_kernel", False))

    @property
    def jupyter_state(self) -> str | None:
        return getattr(self.manager, "execution_state", None)

    @property
    def is_shutting_down(self) -> bool:
        return bool(getattr(self.manager, "shutting_down", False)) and not self.restarts.is_relaunching

    @property
    def state(self) -> str:
        if self.restarts.is_verifying:
            return "restarting"
        if self.launch and self.launch.ended:
            return "restarting" if getattr(self.manager, "autorestart", False) else "dead"
        return self.jupyter_state if self.jupyter_state in _STATES else "unknown"

    @property
    def last_activity(self) -> float | None:
        moment = getattr(self.manager, "last_activity", None)
        return moment.timestamp() if moment else None

    @property
    def _last_work(self) -> float | None:
        return self._cell_listener.last_work if self._cell_listener else self.last_activity

    def family(self, launch: Launch) -> Family:
        ports = self.manager.ports if self.manager.transport == "tcp" else ()
        return Family(launch.process, self.marker, self.known_descendants, tuple(ports), self.forks)

    def unmeasured_row(self) -> Kernel:
        return Kernel(
            self.id,
            self.notebook,
            pid=self.launch.process.pid if self.launch and not self.launch.ended else None,
            death=self.death,
            state=self.state,
            idle_since=self._last_work if self.state in ("idle", "starting") else None,
            remote=self.is_remote,
            last_restart=self.last_restart,
            problem=self.problem,
            started=self.launch.started if self.launch else None,
        )

    def add_news(self, news: JournalNews) -> None:
        for record in news:
            if isinstance(record, Finding):
                self.add_failure(record)
            else:
                self.timeline.add_cell(record)

    def add_failure(self, finding: Finding) -> None:
        self.timeline.add_finding(finding)
        self._tally.failures[finding.kind] += 1

    def add_death(self, finding: Finding) -> None:
        self.death = finding
        self.timeline.add_finding(finding, "death")
        self._tally.deaths[finding.kind] += 1

    def add_restart(self, restart: Restart) -> None:
        self.last_restart = restart
        freed = "" if restart.freed_bytes is None else f"; freed {format_bytes(restart.freed_bytes)}"
        self.timeline.add_event("restart", f"Restarted{freed}", restart.time)
        self._tally.restarts += 1

    def listen(self) -> None:
        """Each new process needs this anew, as its ports may differ. A death stands until a cell finishes."""
        self.stop_listening()
        self._cell_listener = channels.CellListener(self.manager, self.dismiss_death)

    def stop_listening(self) -> None:
        if self._cell_listener:
            self._cell_listener.close()
        self._cell_listener = None

    def dismiss_death(self) -> None:
        self.death = None

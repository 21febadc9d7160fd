"""What an estimate needs from a framework."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Sequence

from nbgpu.frameworks.dry.files import Files
from nbgpu.frameworks.dry.patching import Replacements
from nbgpu.frameworks.dry.rollback import Rollback
from nbgpu.frameworks.dry.run import Rehearsal
from nbgpu.frameworks.dry.trace import HighWater
from nbgpu.model import Device, Pool

#: The option that every engine prices by a smaller batch.
ACCUMULATION = "accumulation"


class Stand(NamedTuple):
    """Where the work would run."""

    #: In the framework's order. Where there is no card, or another is asked about, one that is imagined.
    devices: Sequence[Device]
    #: The framework's own, for each of those.
    pools: Sequence[Pool | None]
    #: Of memory that stays whatever happens to the variables.
    pinned_addresses: frozenset[int] = frozenset()
    #: False for a framework that takes its whole share of a card at once.
    grows: bool = True


class Setting(NamedTuple):
    """What one run is given."""

    run: Rehearsal
    rollback: Rollback
    files: Files
    #: It closes once the work has ended.
    replacements: Replacements
    #: The user's variables, as they are at the moment.
    variables: Callable[[], Mapping[str, Any]]


class Change(NamedTuple):
    label: str
    changes_results: bool


class Engine:
    """Made once for an estimate, while nothing is replaced."""

    def __init__(self, stand: Stand) -> None:
        self.stand = stand
        #: The types whose objects `perform` swaps for stand-ins, and libraries' own state that must be put back.
        self.arrays: tuple[type, ...] = ()
        self.shared_state: list[object] = []

    def perform(self, setting: Setting, work: Callable[[], None]) -> None:
        """Calls the work so that it fills `setting.run.trace`, and takes no GPU memory."""
        raise NotImplementedError

    def peak(self, run: Rehearsal, room_bytes: int | None) -> HighWater:
        """It is above the room exactly if the work would fail."""
        raise NotImplementedError

    def options(self, run: Rehearsal) -> dict[str, Change]:
        """Those that apply to this work, by the key that a `Variation` names them with."""
        return {}

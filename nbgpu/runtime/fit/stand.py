"""The card that an estimate is for, and the most that a framework could have of it."""

from __future__ import annotations

import os
from typing import Callable, NamedTuple

from nbgpu.frameworks import cuda
from nbgpu.frameworks.dry.engine import Stand
from nbgpu.frameworks.running import Frameworks
from nbgpu.model import Device, Pool, Settings, Snapshot
from nbgpu.probes.visibility import visible_devices
from nbgpu.runtime.memory import release
from nbgpu.runtime.memory.walk import Walk
from nbgpu.runtime.workspace import Workspace
from nbgpu.settings import limit_bytes
from nbgpu.units import GIB, MIB, BadInput, format_bytes, parse_size, quote

_SMALLEST_CARD, _LARGEST_CARD = 256 * MIB, 1 << 50
#: What `torch.cuda` answers where there is no card to ask about.
_IMAGINED_BYTES = 16 * GIB
#: Allowed for what cannot be measured without a context: the context itself, and an unknown card's reserve.
_CONTEXT_BYTES, _CONTEXT_SHARE, _RESERVE_SHARE = 128 * MIB, 0.01, 0.02
#: What these leave of a card, unless they are given a limit.
_JAX_SHARE, _TENSORFLOW_SHARE = 0.75, 0.9


class Premises(NamedTuple):
    workspace: Workspace
    frameworks: Frameworks
    settings: Settings
    snapshot: Callable[[], Snapshot]


class Space(NamedTuple):
    label: str | None = None
    nbytes: int | None = None


def parse_card(text: str) -> int:
    nbytes = parse_size(text).of(None)
    if nbytes is None or not _SMALLEST_CARD <= nbytes <= _LARGEST_CARD:
        raise BadInput(f"{quote(text)} is not the size of a card; write it like: %%gpu_fit --on 24GB")
    return nbytes


class Spaces:
    def __init__(self, here: Premises, framework: str, other_bytes: int | None) -> None:
        self._framework, self._other_bytes = framework, other_bytes
        self._limit = here.settings.limit
        snapshot, order = here.snapshot(), cuda.order()
        self._devices = snapshot.devices_with(order) if order else visible_devices(snapshot.devices, os.environ)
        own = {pool.device_uuid: pool for pool in snapshot.kernels[0].pools if pool.framework == framework}
        pools = [own.get(device.uuid) for device in self._devices] or [next(iter(own.values()), None)]
        size = other_bytes or _IMAGINED_BYTES
        imagined = Device(0, None, "an imagined card", size, 0, int(size * (1 - _RESERVE_SHARE)))
        workspace = here.workspace
        pinned = Walk(here.frameworks).blocks("", [*workspace.tracebacks(), *release.pinning(workspace)])
        self.stand = Stand(
            self._devices if self._devices and not other_bytes else [imagined],
            pools,
            frozenset(block.address for block in pinned if block.address),
            here.frameworks.fixed().get(framework, here.settings).growth,
        )

    def space_on(self, number: int) -> Space:
        if self._other_bytes:
            label = f"an empty card of {format_bytes(self._other_bytes)}"
            return Space(label, self._room(self.stand.devices[0], None, has_context=False, limit=None))
        if number >= len(self._devices) or self._devices[number].room_bytes is None:
            return Space()
        device, pool = self._devices[number], self.stand.pools[number]
        limit = pool.limit_bytes if pool else limit_bytes(self._limit, device.usable_bytes)
        room = self._room(device, pool, number in cuda.ordinals_in_use(), limit)
        return Space(device.label + (", under its limit," if room == limit and self._limit else ""), room)

    def _room(self, device: Device, pool: Pool | None, has_context: bool, limit: int | None) -> int:
        total = device.usable_bytes or 0
        room = (device.room_bytes or 0) + (pool.held_bytes or 0 if pool else 0)
        if not has_context:
            room -= _CONTEXT_BYTES + int(_CONTEXT_SHARE * total)
        if self._framework == "JAX":
            limit = limit or int(_JAX_SHARE * total)
        if self._framework == "TensorFlow":
            limit = (pool and pool.capacity_bytes) or limit or int(_TENSORFLOW_SHARE * room)
        return max(0, min(room, limit or room))

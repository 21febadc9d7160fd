"""A card's memory as rows that add up to what the driver says is in use."""

from __future__ import annotations

import collections
from typing import Iterable, Iterator, Sequence

from nbgpu.diagnosis.room.arithmetic import Room
from nbgpu.diagnosis.room.split import Split, listed_bytes, split_of
from nbgpu.diagnosis.site import Clue, Stage
from nbgpu.diagnosis.situation import Situation
from nbgpu.model import Category, Device, Held, Pool
from nbgpu.model.holding import CALL, Holding

_ROWS_OF_A_CATEGORY, _NAMES_IN_A_ROW = 3, 5
_ROWS_IN_A_LIST = 12
#: PyTorch's message has three digits.
_ROUNDING = 0.01
#: What a call's temporaries are, which go as the error travels up.
_MADE_IN = {
    Stage.BACKWARD: Category.ACTIVATIONS,
    Stage.STEPPING: Category.OPTIMIZER,
    Stage.LOADING: Category.WEIGHTS,
    Stage.READING_CHECKPOINT: Category.WEIGHTS,
}


def held_now(situation: Situation, holdings: Sequence[Holding]) -> tuple[Held, ...]:
    """On all the cards that the process uses, in more rows than a legend can take."""
    rows: list[Held] = []
    for device in situation.snapshot.devices:
        pools = _pools_on(device, situation)
        if pools or listed_bytes(device, situation):
            in_pools = sum(pool.held_bytes or pool.in_use_bytes or 0 for pool in pools)
            rows += _on_card(device, split_of(device, situation, in_pools), pools, holdings, None)
    return tidied(rows, _ROWS_IN_A_LIST)


def held_at_failure(room: Room) -> tuple[Held, ...]:
    if room.device is None or room.situation is None:
        return tidied(_by_the_message(room))
    scene, pools = room.situation.scene, _pools_on(room.device, room.situation)
    steps = [step for step in scene.steps if step.cell is not None] or scene.steps
    where = steps[-1].where if steps else None
    now = next((pool for pool in pools if pool.framework == room.framework), None)
    if now is None:
        return tidied(_on_card(room.device, room.split, pools, scene.holdings, where))
    then = Pool(now.framework, now.device_uuid, room.held, room.in_use)
    gone = vanished_bytes(room)
    if room.framework == "PyTorch":
        then = Pool(now.framework, now.device_uuid, room.held, now.in_use_bytes)
    rows = list(_on_card(room.device, room.split, [then if it is now else it for it in pools], scene.holdings, where))
    if gone:
        # They are in the cache now, unless the cache has been emptied since.
        held = max(now.held_bytes or 0, room.failure.stated.held_bytes or 0) if _was_emptied(room) else room.pool
        rows.append(Held(Category.CACHE, held - room.pool - gone, (now.framework,)))
        category = _category_of_temporaries(room)
        rows.append(
            Held(category, gone, (now.framework,)) if category is Category.UNNAMED else Held(category, gone, (), where)
        )
    return tidied(rows)


def vanished_bytes(room: Room) -> int:
    """In use when PyTorch failed, and not by the time that the error had reached the top."""
    pools = _pools_on(room.device, room.situation) if room.device and room.situation else []
    now = next((pool.in_use_bytes for pool in pools if pool.framework == room.framework == "PyTorch"), None)
    then = room.failure.stated.in_use_bytes
    return then - now if now is not None and then is not None and then - now > _ROUNDING * then else 0


def _was_emptied(room: Room) -> bool:
    return (room.failure.stated.held_bytes or 0) > (1 + _ROUNDING) * room.pool


def _category_of_temporaries(room: Room) -> Category:
    if room.shows(Clue.LIGHTNING):  # it moves the model and the optimiser off the card
        return Category.UNNAMED
    holdings = room.situation.scene.holdings if room.situation else ()
    is_recording = room.stage in (Stage.FORWARD, Stage.ATTENTION) and any(it.in_graph for it in holdings)
    return Category.ACTIVATIONS if is_recording else _MADE_IN.get(room.stage, Category.DATA)  # type: ignore[arg-type]


def _pools_on(device: Device, situation: Situation) -> list[Pool]:
    pools = situation.kernel.pools if situation.kernel else ()
    return [pool for pool in pools if pool.device_uuid in (device.uuid, None)]


def _on_card(
    device: Device, split: Split, pools: Sequence[Pool], holdings: Sequence[Holding], where: str | None
) -> Iterator[Held]:
    in_pools = 0
    for pool in pools:
        its = [it for it in holdings if it.framework == pool.framework and it.device_uuid in (device.uuid, None)]
        named = sum(holding.nbytes for holding in its)
        in_use = max(named, (pool.held_bytes or 0) if pool.in_use_bytes is None else pool.in_use_bytes)
        held = max(in_use, pool.held_bytes or 0)
        in_pools += held
        yield from (_row(holding, where) for holding in its)
        yield Held(Category.UNNAMED, in_use - named, (pool.framework,))
        yield Held(Category.CACHE, held - in_use, (pool.framework,))
    rest = max(0, (device.used_bytes or 0) - in_pools)
    others = min(rest, split.others or 0)
    outside = min(rest - others, max(0, (split.own or 0) - split.allowance - in_pools))
    yield Held(Category.OUTSIDE, outside)
    yield Held(Category.OTHERS, others)
    yield Held(Category.UNATTRIBUTED, rest - outside - others)


def _row(holding: Holding, where: str | None) -> Held:
    owner = holding.owner
    names = () if owner.step is not None and owner.step < 0 else (owner.name,)
    is_in_call = owner == CALL or (owner.step is not None and owner.step >= 0)
    return Held(holding.category, holding.nbytes, names, where if is_in_call else None)


def _by_the_message(room: Room) -> Iterator[Held]:
    if room.total is None or room.free is None or room.held is None:
        return
    framework, rest = (room.framework,) if room.framework else (), max(0, room.total - room.free - room.held)
    outside = min(rest, room.outside) if room.own == room.failure.stated.process_bytes else None
    yield Held(Category.UNNAMED, room.held - room.spare, framework)
    yield Held(Category.CACHE, room.spare, framework)
    yield Held(Category.OUTSIDE, outside or 0)
    yield Held(Category.UNATTRIBUTED if outside is None else Category.OTHERS, rest - (outside or 0))


def tidied(rows: Iterable[Held], most: int = _ROWS_OF_A_CATEGORY) -> tuple[Held, ...]:
    """In the order of the categories, largest first, and with each category's smallest as one row."""
    sums: dict[tuple[Category, tuple[str, ...], str | None], int] = collections.Counter()
    for row in rows:
        sums[row.category, row.names, row.where] += row.bytes
    merged = [Held(category, count, names, where) for (category, names, where), count in sums.items() if count > 0]
    merged.sort(key=lambda row: -row.bytes)
    tidy = []
    for category in Category:
        its = [row for row in merged if row.category is category]
        rest = its[most - 1 :]
        if len(rest) > 1:
            names = tuple(dict.fromkeys(name for row in rest for name in row.names))
            its[most - 1 :] = [Held(category, sum(row.bytes for row in rest), names[:_NAMES_IN_A_ROW])]
        tidy += its
    return tuple(tidy)

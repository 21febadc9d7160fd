"""Long lists and dicts of plain data, pickled a stretch at a time with no call into Python for each object.

An object with one reference cannot be an alias, so a stretch made of such objects needs no search for aliases.
"""

from __future__ import annotations

import functools
import gc
import pickle
import sys
from itertools import compress
from typing import Any, Callable, Iterator

from nbgpu.frameworks.keeping.stand_ins import Block, Call, Cyclic

STRETCH = 1000
#: A longer string is worth sharing, though nobody could tell a copy from an alias.
SHORT = 4096
NUMBERS = frozenset((int, float, bool, complex, type(None)))

_TEXTS, _CONTAINERS = frozenset((str, bytes)), frozenset((list, dict, tuple, set))
_PLAIN = NUMBERS | _TEXTS | _CONTAINERS
_DEEPEST = 8


def stand_in(collection: Any, is_trial: bool) -> Cyclic | None:
    """For a list or a dict. A trial gets the sizes of the blocks, and holds nothing that they would be made from."""
    is_list = type(collection) is list
    columns = [collection] if is_list else [list(collection), list(collection.values())]
    other_holders = 1 if is_list else 2
    pieces = [tuple(_pieces(column, other_holders, is_trial)) for column in columns]
    if not any(type(piece) is Call for column in pieces for piece in column):
        return None
    empty = Call("list" if is_list else "dict")
    return Cyclic(Call("fill_list" if is_list else "fill_dict", empty, *pieces), empty)


def _pieces(items: list[object], other_holders: int, is_trial: bool) -> Iterator[object]:
    for start in range(0, len(items), STRETCH):
        stretch = items[start : start + STRETCH]
        if not _is_private(stretch, other_holders):
            yield stretch
        elif is_trial:
            yield Call("plain", Block(len(_pickled(stretch)[0]), list))
        else:
            yield Call("plain", Block(0, functools.partial(_pickled, stretch)))


def _pickled(stretch: list[object]) -> list[bytes]:
    return [pickle.dumps(stretch, 4)]


def _is_private(level: list[Any], other_holders: int) -> bool:
    for _ in range(_DEEPEST):
        kinds = list(map(type, level))
        present = set(kinds)
        if not present <= _PLAIN:
            return False
        if present & _TEXTS and max(map(len, compress(level, map(_TEXTS.__contains__, kinds)))) >= SHORT:
            return False
        if not present & _CONTAINERS:
            return True
        containers = list(compress(level, map(_CONTAINERS.__contains__, kinds)))
        if _most_references(containers) > _most_references([[]]) + 1 + other_holders:  # `level` is the 1
            return False
        level, other_holders = gc.get_referents(*containers), 1
    return False


def _most_references(items: list[Any]) -> int:
    return max(map(sys.getrefcount, items))


def _build_plain(block: Any) -> object:
    pickled = bytearray(block.nbytes)
    block.read_into(pickled)
    return pickle.loads(pickled)


def _fill_list(empty: list[object], pieces: tuple[list[object], ...]) -> list[object]:
    for piece in pieces:
        empty.extend(piece)
    return empty


def _fill_dict(empty: dict[object, object], keys: tuple[Any, ...], values: tuple[Any, ...]) -> dict[object, object]:
    for some_keys, their_values in zip(keys, values):
        empty.update(zip(some_keys, their_values))
    return empty


BUILDERS: dict[str, Callable[..., object]] = {
    "plain": _build_plain,
    "list": list,
    "dict": dict,
    "fill_list": _fill_list,
    "fill_dict": _fill_dict,
}

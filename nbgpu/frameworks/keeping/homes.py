"""The devices that restored data came from. It is always loaded on the host, and only then moved, if at all."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, Hashable, Iterable, NamedTuple

from nbgpu.frameworks.keeping.stand_ins import Call, Cyclic


class Home(NamedTuple):
    #: The `module_name` of its keeper, beside which is the `MOVER` that knows the way.
    library: str
    #: In that library's terms, as plain data.
    device: Any


class Mover:
    """Moves one library's share of some data that goes together. Nothing changes until all of it has been copied."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def is_on_host(self, item: Any) -> bool:
        return True

    def memory_of(self, item: Any) -> Hashable:
        """Equal for views of the same memory."""
        return id(item)

    def copy(self, item: Any, device: Any) -> object:
        """Raises if the device is full or gone."""
        raise NotImplementedError

    def settle(self, item: Any, copy: Any) -> object:
        """Gives what takes the item's place: itself, if it can take the copy's memory."""
        return copy

    def retrace(self, objects: Iterable[Any]) -> None:
        """Makes those of the notebook's objects that were compiled for the host's copies compile again."""

    def release(self) -> None:
        """Gives back the memory of copies that were dropped."""


_homes: dict[int, tuple[weakref.ref[Any], Home]] = {}


def away_from(home: Home | None, item: object, stand_in: Any) -> Any:
    """A stand-in that also notes the home of what it comes back as."""
    if home is None:
        return stand_in
    whole, empty = stand_in if isinstance(stand_in, Cyclic) else (stand_in, stand_in)
    return Cyclic(Call("away", item if whole is None else whole, *home), empty)


def note(item: object, library: str, device: object) -> object:
    when_freed = functools.partial(_homes.pop, id(item))
    _homes.setdefault(id(item), (weakref.ref(item, when_freed), Home(library, device)))
    return item


def of(item: object) -> Home | None:
    noted = _homes.get(id(item))
    return noted[1] if noted else None


def forget(item: object) -> None:
    _homes.pop(id(item), None)


def any_away() -> bool:
    return bool(_homes)


BUILDERS: dict[str, Callable[..., object]] = {"away": note}

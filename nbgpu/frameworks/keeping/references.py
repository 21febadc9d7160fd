"""What holds what among a notebook's variables, so that an array that cannot move can be replaced everywhere."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import types
from typing import Any, Callable, Iterable, Iterator

from nbgpu.frameworks.keeping.instances import attributes_of
from nbgpu.frameworks.keeping.plain_data import NUMBERS

_LEAVES = NUMBERS | {str, bytes}
#: From these, references lead to the whole process.
_OPAQUE = (types.ModuleType, types.FrameType, types.CodeType, types.BuiltinFunctionType)


class ReferenceMap:
    def __init__(self, values: Iterable[object], closed: Iterable[object]) -> None:
        """Follows references from `values`, but not into what is `closed`."""
        self.objects: dict[int, Any] = {id(value): value for value in values}
        self._holders: dict[int, list[Any]] = {}
        closed_ids, unvisited = set(map(id, closed)), list(self.objects.values())
        while unvisited:
            holder = unvisited.pop()
            for item in () if id(holder) in closed_ids else _inside(holder):
                if type(item) not in _LEAVES:
                    self._holders.setdefault(id(item), []).append(holder)
                    if id(item) not in self.objects:
                        self.objects[id(item)] = item
                        unvisited.append(item)

    def links_above(self, items: Iterable[object]) -> Iterator[tuple[int, int]]:
        """By id, each object with each of its holders, from `items` up to the variables."""
        unvisited = list(map(id, items))
        seen = set(unvisited)
        while unvisited:
            key = unvisited.pop()
            for holder in map(id, self._holders.get(key, ())):
                yield key, holder
                if holder not in seen:
                    seen.add(holder)
                    unvisited.append(holder)

    def replace(self, replacements: dict[int, object], namespace: dict[str, Any]) -> None:
        """Puts each replacement where the object with that id is. Tuples on the way are made anew."""
        touched: dict[int, Any] = {}
        unvisited = list(replacements)
        while unvisited:
            for holder in self._holders.get(unvisited.pop(), ()):
                if id(holder) not in touched and issubclass(type(holder), tuple):
                    unvisited.append(id(holder))
                touched[id(holder)] = holder

        def current(item: Any) -> object:
            if id(item) in touched and id(item) not in replacements and issubclass(type(item), tuple):
                replacements[id(item)] = tuple.__new__(type(item), map(current, item))
            return replacements.get(id(item), item)

        for holder in (*touched.values(), namespace) if replacements else ():
            _refill(holder, current)


def _inside(holder: Any) -> Iterable[object]:
    kind = type(holder)
    if kind is types.FunctionType:
        return holder.__closure__, holder.__defaults__, holder.__kwdefaults__
    if issubclass(kind, type):
        return list(vars(holder).values()) if vars(holder).get("__module__") == "__main__" else ()
    if kind.__module__ == "numpy" and kind.__name__ == "ndarray" and holder.dtype == object:
        return list(holder.flat)
    return () if issubclass(kind, _OPAQUE) else gc.get_referents(holder)


def _refill(holder: Any, current: Callable[[Any], object]) -> None:
    kind = type(holder)
    for key, value, assign in _places(holder, kind):
        if current(value) is not value:
            assign(holder, key, current(value))
    if kind is functools.partial:
        holder.__setstate__((holder.func, current(holder.args), holder.keywords, holder.__dict__))


def _places(holder: Any, kind: Any) -> Iterator[tuple[Any, object, Callable[..., None]]]:
    """Each key with its value, and what assigns to it without running the holder's own code."""
    if issubclass(kind, dict):
        yield from ((key, value, dict.__setitem__) for key, value in list(dict.items(holder)))
    for base in (list, collections.deque):
        if issubclass(kind, base):
            yield from ((key, value, base.__setitem__) for key, value in enumerate(list(base.__iter__(holder))))
    if issubclass(kind, type):
        yield from ((key, value, type.__setattr__) for key, value in list(vars(holder).items()))
    elif kind is types.FunctionType:
        yield "__defaults__", holder.__defaults__, setattr
    elif kind.__name__ == "cell":
        with contextlib.suppress(ValueError):
            yield "cell_contents", holder.cell_contents, setattr
    elif kind.__name__ == "ndarray":
        yield from ((index, holder[index], kind.__setitem__) for index in _indices(holder))
    else:
        yield from ((key, value, object.__setattr__) for key, value in attributes_of(holder).items())


def _indices(array: Any) -> Iterable[tuple[int, ...]]:
    return itertools.product(*map(range, array.shape))

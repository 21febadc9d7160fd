"""Ordinary objects that pickle saves without complaint and then cannot load, when it is too late.

- A wrapper whose `__getattr__` reads an attribute is asked for `__setstate__` while it has none, and recurses.
- An object in a set that it also refers to is hashed before it has the attributes that its `__hash__` reads.
- An exception is made again by calling its class with `args`, which its own `__init__` may not accept.
"""

from __future__ import annotations

import contextlib
import copyreg
import types
from typing import Any, Callable

from nbgpu.frameworks.keeping.stand_ins import Call, Cyclic, Handler, Keeper

_PICKLING = ("__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs_ex__")
_SCALARS = (int, float, bool, str, bytes, type(None))
#: A larger instance has slots, or state in C.
_PLAIN_SIZES = {base: type("Plain", (base,), {}).__basicsize__ for base in (Exception, dict, object)}


class InstanceKeeper(Keeper):
    module_name = "builtins"

    def handler_for(self, kind: type) -> Handler | None:
        base = next(base for base in _PLAIN_SIZES if issubclass(kind, base))
        hooks = ("__init__",) if base is Exception else ("__getattr__", "__hash__")
        if not any(type(_inherited(kind, hook)) is types.FunctionType for hook in hooks):
            return None
        if kind in copyreg.dispatch_table or kind.__basicsize__ > _PLAIN_SIZES[base] or not kind.__dictoffset__:
            return None
        # Each built-in exception has a `__new__` of its own, and they all do the same.
        built_in = next(parent for parent in kind.__mro__ if parent.__module__ == "builtins")
        return (
            by_attributes if all(_inherited(kind, name) is _inherited(built_in, name) for name in _PICKLING) else None
        )


def _inherited(kind: type, name: str) -> object:
    return next((vars(parent)[name] for parent in kind.__mro__ if name in vars(parent)), None)


def by_attributes(item: Any) -> Cyclic:
    """Stands in for an object whose whole state is its `__dict__`, and runs none of its hooks."""
    attributes = object.__getattribute__(item, "__dict__")
    scalars = {name: value for name, value in attributes.items() if type(value) in _SCALARS}
    empty = Call("instance", type(item), item.args if issubclass(type(item), Exception) else (), scalars)
    entries = list(dict.items(item)) if issubclass(type(item), dict) else []
    return Cyclic(Call("fill_instance", empty, list(attributes.items()), entries), empty)


def attributes_of(item: object) -> dict[str, object]:
    """Those in its `__dict__` and in its slots."""
    attributes: dict[str, object] = {}
    with contextlib.suppress(AttributeError):
        attributes.update(object.__getattribute__(item, "__dict__"))
    for parent in type(item).__mro__:
        for name, slot in vars(parent).items() if "__slots__" in vars(parent) else ():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    attributes[name] = slot.__get__(item)
    return attributes


def _add_attributes(item: object, attributes: dict[str, object]) -> object:
    for name, value in attributes.items():
        if type(_inherited(type(item), name)) is types.MemberDescriptorType:
            object.__setattr__(item, name, value)
        else:
            vars(item)[name] = value
    return item


def _build_instance(kind: Any, arguments: tuple[object, ...], scalars: dict[str, object]) -> object:
    item = kind.__new__(kind, *arguments)
    object.__getattribute__(item, "__dict__").update(scalars)
    return item


def _fill_instance(item: Any, attributes: list[tuple[str, object]], entries: list[tuple[object, object]]) -> object:
    own = object.__getattribute__(item, "__dict__")
    own.clear()  # so that the attributes have their first order
    own.update(attributes)
    if entries:
        dict.update(item, entries)
    return item


BUILDERS: dict[str, Callable[..., object]] = {
    "instance": _build_instance,
    "fill_instance": _fill_instance,
    "add_attributes": _add_attributes,
}

"""Saves the Python objects that the work can reach, swaps stand-ins into them, and puts all back afterwards.

The objects keep their identity, so closures, bound methods and an optimiser's link to its model all go on working.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import operator
import os
import random
import sys
import types
from typing import Any, Callable, Iterable

from nbgpu.frameworks.dry.run import is_installed
from nbgpu.units import MIB
from nbgpu.values import kinds_of, module_of

#: A longer container is put back, but not looked into, and a variable is followed to so many objects.
MOST_ITEMS, MOST_OBJECTS = 20_000, 200_000
#: NumPy arrays are copied up to this total. The others are read-only meanwhile.
_COPIED_BYTES = 128 * MIB
#: Their objects keep their state in Python. Another library's, put back by half, could be left broken.
_LIBRARIES = str.split("""
    torch torchvision torchmetrics transformers peft accelerate lightning timm keras flax optax argparse
""")
_CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)
_HOLDERS = ("types.SimpleNamespace", "collections.UserDict", "collections.UserList")
_LINKS = {
    "builtins.method": ("__self__", "__func__"),
    "builtins.function": ("__closure__", "__defaults__", "__kwdefaults__", "__dict__"),
    "functools.partial": ("func", "args", "keywords"),
}
_GENERATORS = {
    "random.Random": ("getstate", "setstate"),
    "numpy.RandomState": ("get_state", "set_state"),
    "torch.Generator": ("get_state", "set_state"),
}

Swap = Callable[[Any], Any]


class Rollback:
    def __init__(
        self, namespace: dict[str, Any], roots: Iterable[object], arrays: tuple[type, ...], named: Iterable[str] = ()
    ) -> None:
        """`named` are the variables that the work mentions, which are looked into however long they are."""
        self._arrays = arrays
        self._frames: tuple[type, ...] = tuple(
            getattr(sys.modules.get("pandas"), it) for it in ("DataFrame", "Series") if "pandas" in sys.modules
        )
        self._seen: dict[int, object] = {}
        self._savers: dict[type, Callable[[Any], Iterable[object]] | None] = {}
        self._undo: list[Callable[[], object]] = []
        #: Each container or cell that may hold one of the framework's arrays.
        self._holders: list[Any] = []
        self._too_large: list[Any] = []
        self._left_to_copy = _COPIED_BYTES
        self._seen[id(namespace)] = namespace
        numpy = sys.modules.get("numpy")
        shared = [random._inst, *([numpy.random.mtrand._rand] if numpy else [])]
        self._modules = set(sys.modules)
        own = [vars(it) for it in list(sys.modules.values()) if _is_own_module(it) and vars(it) is not namespace]
        self._most_items = MOST_OBJECTS
        #: The named variables that cannot be put back whole.
        self.partial = [name for name in named if not self._follow(namespace.get(name))]
        self._most_items = MOST_ITEMS
        for variables in (namespace, *own):
            for root in (*self._save_container(dict, variables, is_whole=True), *roots, *shared):
                self._follow(root)

    def swap_in(self, swap: Swap) -> None:
        copies: dict[int, Any] = {}

        def swapped(item: Any) -> Any:
            if issubclass(type(item), self._frames):
                if id(item) not in copies:
                    self._left_to_copy -= 8 * item.size
                    copies[id(item)] = item.copy(deep=self._left_to_copy > 0)
                return copies[id(item)]
            if issubclass(type(item), self._arrays):
                return swap(item)
            if not issubclass(type(item), tuple) or tuple.__len__(item) > MOST_ITEMS:
                return item
            parts = list(map(swapped, item))
            if _are_same(parts, item):
                return item
            return type(item)._make(parts) if hasattr(item, "_make") else type(item)(parts)

        for array in self._too_large:
            array.flags.writeable = False
        for holder in self._holders:
            if type(holder).__name__ == "cell":
                holder.cell_contents = swapped(holder.cell_contents)
            else:
                base = _base_of(type(holder))
                _fill(base, holder, list(map(swapped, _items_of(base, holder))))

    def instances_of(self, kind: type) -> list[Any]:
        return [item for item in self._seen.values() if issubclass(type(item), kind)]

    def put_back(self) -> None:
        for name in set(sys.modules) - self._modules:  # it may have made stand-ins as it was imported
            if _is_own_module(sys.modules[name]):
                del sys.modules[name]
        for undo in self._undo:
            undo()
        for array in self._too_large:  # an array comes before its views, which cannot be writable without it
            array.flags.writeable = True

    def _follow(self, root: object) -> bool:
        waiting, seen, savers = collections.deque([root]), self._seen, self._savers
        most = len(seen) + MOST_OBJECTS
        while waiting and len(seen) < most:
            item = waiting.popleft()
            kind = type(item)
            if kind not in savers:
                savers[kind] = self._saver_for(kind)
            saver = savers[kind]
            if saver is not None and id(item) not in seen:
                seen[id(item)] = item
                waiting.extend(saver(item))
        return not waiting and not (hasattr(type(root), "__next__") and not isinstance(root, io.IOBase))

    def _saver_for(self, kind: type) -> Callable[[Any], Iterable[object]] | None:
        kinds = kinds_of(kind)
        if issubclass(kind, self._arrays):
            return None
        special: dict[str, Callable[[Any], Iterable[object]]] = {
            **{name: functools.partial(_linked, links) for name, links in _LINKS.items()},
            **{name: functools.partial(self._save_generator, *calls) for name, calls in _GENERATORS.items()},
            "builtins.tuple": lambda items: tuple.__iter__(items) if tuple.__len__(items) <= MOST_ITEMS else (),
            "_io._IOBase": lambda file: (),
            "torch.RemovableHandle": lambda handle: [handle.hooks_dict_ref()],
            "builtins.cell": self._save_cell,
            "builtins.type": self._save_class,
            "functools._lru_cache_wrapper": self._save_cache,
            "numpy.ndarray": self._save_array,
            "numpy.Generator": self._save_numpy_generator,
        }
        found = next((special[name] for name in kinds if name in special), None)
        is_known = any(name.partition(".")[0] in _LIBRARIES or name in _HOLDERS for name in kinds) or _is_users(kind)
        if found is None and (is_known or (_base_of(kind) and module_of(kind) in ("builtins", "collections"))):
            return functools.partial(self._save_object, _base_of(kind))
        return found

    def _save_object(self, base: Any, item: Any) -> Iterable[object]:
        inside = [*self._save_container(base, item)] if base else []
        if type(item) not in _CONTAINERS:
            self._undo.append(functools.partial(_set_class, item, type(item)))
            with contextlib.suppress(AttributeError):
                inside.append(object.__getattribute__(item, "__dict__"))
            kind: type = type(item)
            for slot in _slots_of(kind):
                with contextlib.suppress(AttributeError):  # not set
                    inside.append(slot.__get__(item))
                    self._undo.append(functools.partial(slot.__set__, item, inside[-1]))
        return inside

    def _save_container(self, base: Any, container: Any, is_whole: bool = False) -> Iterable[object]:
        items = _items_of(base, container)
        if not is_whole and issubclass(base, dict) and dict.__contains__(container, "__builtins__"):
            return ()  # a module's globals
        self._undo.append(functools.partial(_fill, base, container, items))
        if len(items) > self._most_items and not is_whole:
            return ()
        if any(issubclass(kind, (*self._arrays, *self._frames, tuple)) for kind in set(map(type, items))):
            self._holders.append(container)
        return items

    def _save_cell(self, cell: Any) -> Iterable[object]:
        with contextlib.suppress(ValueError):  # empty
            self._undo.append(functools.partial(setattr, cell, "cell_contents", cell.cell_contents))
            self._holders.append(cell)
            return [cell.cell_contents]
        return ()

    def _save_class(self, kind: type) -> Iterable[object]:
        fields = dict(vars(kind)) if _is_users(kind) else {}

        def undo() -> None:
            for name in set(vars(kind)) - set(fields) if fields else ():
                delattr(kind, name)
            for name, value in fields.items():
                if vars(kind).get(name) is not value:
                    setattr(kind, name, value)

        self._undo.append(undo)
        return [value for name, value in fields.items() if not name.startswith("__")]

    def _save_cache(self, function: Any) -> Iterable[object]:
        misses = function.cache_info().misses
        self._undo.append(lambda: function.cache_info().misses == misses or function.cache_clear())
        return ()

    def _save_generator(self, read: str, write: str, generator: Any) -> Iterable[object]:
        with contextlib.suppress(NotImplementedError):  # SystemRandom
            self._undo.append(functools.partial(getattr(generator, write), getattr(generator, read)()))
        return ()

    def _save_numpy_generator(self, generator: Any) -> Iterable[object]:
        bits = generator.bit_generator
        self._undo.append(functools.partial(setattr, bits, "state", bits.state))
        return ()

    def _save_array(self, array: Any) -> Iterable[object]:
        if not array.flags.writeable:
            return ()
        numpy = sys.modules["numpy"]
        if array.nbytes <= self._left_to_copy and not isinstance(array, numpy.memmap):
            self._left_to_copy -= array.nbytes
            plain = numpy.ndarray.view(array, numpy.ndarray)
            self._undo.append(functools.partial(numpy.copyto, plain, plain.copy()))
        else:
            self._too_large.insert(len(self._too_large) * isinstance(array.base, numpy.ndarray), array)
        return ()


def _linked(names: tuple[str, ...], item: Any) -> Iterable[object]:
    is_librarys = isinstance(item, types.FunctionType) and is_installed(item.__code__.co_filename)
    return [getattr(item, "__wrapped__", None)] if is_librarys else [getattr(item, name) for name in names]


def _is_users(kind: type) -> bool:
    return module_of(kind) == "__main__" or _is_own_module(sys.modules.get(module_of(kind)))


def _is_own_module(module: Any) -> bool:
    fields = vars(module) if type(module) is types.ModuleType else {}
    file, name = fields.get("__file__"), str(fields.get("__name__"))
    is_source = isinstance(file, str) and os.path.isabs(file) and not is_installed(file)
    return is_source and name.partition(".")[0] != "nbgpu"


@functools.lru_cache(maxsize=None)
def _slots_of(kind: type) -> list[Any]:
    fields = (field for base in kind.__mro__ if "__slots__" in vars(base) for field in vars(base).values())
    return [field for field in fields if isinstance(field, types.MemberDescriptorType)]


def _set_class(item: Any, kind: type) -> None:
    if type(item) is not kind:
        object.__setattr__(item, "__class__", kind)


def _base_of(kind: type) -> Any:
    return next((base for base in _CONTAINERS if issubclass(kind, base)), None)


def _items_of(base: Any, container: Any) -> list[Any]:
    """A mapping's are its keys and then its values."""
    items = list(base.__iter__(container))
    return items + list(base.values(container)) if issubclass(base, dict) else items


def _are_same(some: Any, others: Any) -> bool:
    return len(some) == len(others) and all(map(operator.is_, some, others))


def _fill(base: Any, container: Any, items: list[Any]) -> None:
    now = _items_of(base, container)
    if _are_same(now, items):
        return
    if not issubclass(base, dict):
        base.clear(container)
        (base.update if base is set else base.extend)(container, items)
        return
    # Never emptied, since it may be the namespace that other threads are reading.
    keys, values, present = items[: len(items) // 2], items[len(items) // 2 :], now[: len(now) // 2]
    first_moved = next((n for n, pair in enumerate(zip(present, keys)) if pair[0] is not pair[1]), len(keys))
    for key in present[first_moved:]:
        base.__delitem__(container, key)
    for key, value in zip(keys, values):
        base.__setitem__(container, key, value)

"""Modules, the notebook's own functions, and the things that mean nothing in another process.

cloudpickle would give a function a private copy of the globals that it uses: it would drag arrays along, fail on a
lock, and no longer see what later cells assign. Here a function's globals are the restoring kernel's namespace.
"""

from __future__ import annotations

import _thread
import dis
import functools
import importlib
import importlib.util
import io
import linecache
import marshal
import random
import socket
import subprocess
import sys
import threading
import types
from typing import Any, Callable, Iterator

from nbgpu.frameworks.keeping.stand_ins import Call, Cyclic, Handler, Keeper

_FUNCTION_ATTRIBUTES = (
    "__defaults__",
    "__kwdefaults__",
    "__annotations__",
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__dict__",
)
_DISPOSABLE: tuple[tuple[tuple[type, ...], str], ...] = (
    ((types.GeneratorType, types.AsyncGeneratorType), "a generator"),
    ((types.CoroutineType,), "a coroutine"),
    ((_thread.LockType, type(threading.RLock())), "a lock"),
    ((threading.Thread,), "a thread"),
    ((subprocess.Popen,), "a process"),
    ((socket.socket,), "a socket"),
    ((types.FrameType, types.TracebackType), "a traceback"),
    ((io.IOBase,), "a file object"),
)


def _cell(*_: object) -> Any:
    """An empty closure cell, which Python 3.7 has no constructor for."""
    content = None
    del content
    return (lambda: content).__closure__[0]  # type: ignore[index]  # noqa: F821


_CELL, _CACHED_FUNCTION = type(_cell()), type(functools.lru_cache()(print))


class PythonKeeper(Keeper):
    module_name = "builtins"

    def handler_for(self, kind: type) -> Handler | None:
        if kind is types.FunctionType:
            return self._function
        return _module if issubclass(kind, types.ModuleType) else _HANDLERS.get(kind)

    def random_state(self) -> object:
        return random.getstate()

    def set_random_state(self, state: Any) -> None:
        random.setstate((state[0], tuple(state[1]), state[2]))

    def disposable(self, kind: type) -> str | None:
        if issubclass(kind, (io.BytesIO, io.StringIO)):
            return None
        return next((what for kinds, what in _DISPOSABLE if issubclass(kind, kinds)), None)

    def _function(self, function: types.FunctionType) -> Cyclic | None:
        if function.__globals__ is not self.namespace:
            return None
        cell_source = linecache.cache.get(function.__code__.co_filename)
        empty = Call("function", function.__code__, self.namespace, function.__closure__, cell_source)
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        return Cyclic(Call("set_attributes", empty, attributes), empty)


def globals_read_by(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from globals_read_by(constant)


def _module(module: types.ModuleType) -> Call | None:
    name = getattr(module, "__name__", "")
    if sys.modules.get(name) is not module:
        name = next((key for key, other in list(sys.modules.items()) if other is module), name)
    return Call("module", name) if name in sys.modules else None


def _code(code: types.CodeType) -> Call:
    return Call("code", importlib.util.MAGIC_NUMBER, marshal.dumps(code))


def _closure_cell(cell: Any) -> Call | Cyclic:
    empty = Call("cell")
    try:
        return Cyclic(Call("set_attributes", empty, {"cell_contents": cell.cell_contents}), empty)
    except ValueError:
        return empty


def _cached_function(function: Any) -> Call | None:
    """It pickles as its name, which a new kernel does not have."""
    if function.__module__ != "__main__":
        return None
    typed = function.cache_parameters()["typed"] if hasattr(function, "cache_parameters") else False
    return Call("lru_cache", function.__wrapped__, function.cache_info().maxsize, typed)


def _cached_property(descriptor: Any) -> Cyclic:
    """Before Python 3.12 it holds a lock, which would cost the class and all its instances."""
    empty = Call("cached_property")
    attributes = {name: value for name, value in vars(descriptor).items() if name != "lock"}
    return Cyclic(Call("set_attributes", empty, attributes), empty)


_HANDLERS: dict[type, Handler] = {types.CodeType: _code, _CELL: _closure_cell, _CACHED_FUNCTION: _cached_function}
if sys.version_info >= (3, 8):
    _HANDLERS[functools.cached_property] = _cached_property


def _build_code(magic_number: bytes, marshalled: bytes) -> Any:
    if magic_number != importlib.util.MAGIC_NUMBER:
        raise ImportError("its code was compiled by another version of Python")
    return marshal.loads(marshalled)


def _build_function(code: types.CodeType, namespace: dict[str, Any], closure: Any, cell_source: Any) -> Any:
    if cell_source and len(cell_source) > 1:  # tracebacks, torch.jit and AutoGraph read the source
        linecache.cache.setdefault(code.co_filename, cell_source)
    return types.FunctionType(code, namespace, None, None, closure)


def _set_attributes(target: object, attributes: dict[str, object]) -> object:
    for name, value in attributes.items():
        setattr(target, name, value)
    return target


BUILDERS: dict[str, Callable[..., object]] = {
    "module": importlib.import_module,
    "code": _build_code,
    "cell": _cell,
    "function": _build_function,
    "lru_cache": lambda function, maxsize, typed: functools.lru_cache(maxsize, typed)(function),
    "cached_property": lambda: functools.cached_property(print),
    "set_attributes": _set_attributes,
}

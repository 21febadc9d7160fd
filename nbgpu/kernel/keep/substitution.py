"""Decides, for one save, what is pickled in each object's place."""

from __future__ import annotations

import contextlib
import importlib
import json
import sys
from typing import Any, Callable, Sequence

from nbgpu.frameworks.keeping import homes, host_arrays, instances, plain_data
from nbgpu.frameworks.keeping.stand_ins import CannotKeep, Handler, Keeper
from nbgpu.frameworks.registry import ADAPTERS
from nbgpu.kernel.keep import python_objects

_OF_FRAMEWORKS = [importlib.import_module(name) for adapter in ADAPTERS for name in adapter.keeping]
KEEPERS: tuple[type[Keeper], ...] = (
    python_objects.PythonKeeper,
    host_arrays.NumPyKeeper,
    host_arrays.PandasKeeper,
    *(module.KEEPER for module in _OF_FRAMEWORKS),
    instances.InstanceKeeper,
)
#: The names are part of the stash's format: never remove one, nor change what its arguments mean.
BUILDERS: dict[str, Callable[..., object]] = dict(
    item
    for module in (python_objects, instances, plain_data, homes, host_arrays, *_OF_FRAMEWORKS)
    for item in module.BUILDERS.items()
)
MOVERS: dict[str, type[homes.Mover]] = {module.KEEPER.module_name: module.MOVER for module in _OF_FRAMEWORKS}


class Substitution:
    def __init__(self, namespace: dict[str, Any], values: Sequence[object]) -> None:
        self.keepers = [
            keeper(sys.modules[keeper.module_name], namespace, values)
            for keeper in KEEPERS
            if sys.modules.get(keeper.module_name)
        ]
        self._handlers: dict[type, Handler | None] = {}
        #: By id, beside the object itself so that the id is not used again.
        self._chosen: dict[int, tuple[object, object]] = {}

    def stand_in_for(self, item: object) -> object:
        """None leaves the object to pickle. An object gets the same stand-in each time."""
        kind = type(item)
        if kind not in self._handlers:
            self._handlers[kind] = self._handler_for(kind)
        handler = self._handlers[kind]
        if handler is None:
            return None
        if id(item) not in self._chosen:
            # What was restored to the host and is now kept again has not forgotten its device.
            stand_in = homes.away_from(homes.of(item), item, handler(item))
            self._chosen[id(item)] = (item, stand_in)
            if type(stand_in) is kind:
                self._chosen[id(stand_in)] = (stand_in, None)
        return self._chosen[id(item)][1]

    def disposable(self, kind: type) -> str | None:
        if self.is_data(kind):  # variables of TensorFlow and Keras share a base class with a graph's tensors
            return None
        return next(filter(None, (keeper.disposable(kind) for keeper in self.keepers)), None)

    def is_data(self, kind: type) -> bool:
        return any(keeper.is_data(kind) for keeper in self.keepers)

    def remarks(self) -> tuple[str, ...]:
        return tuple(remark for keeper in self.keepers for remark in sorted(keeper.remarks))

    def host_remarks(self) -> tuple[str, ...]:
        return tuple(remark for keeper in self.keepers for remark in sorted(keeper.host_remarks))

    def random_states(self) -> dict[str, str]:
        """Each library's, as JSON."""
        states = {}
        for keeper in self.keepers:
            with contextlib.suppress(Exception):  # a GPU whose context is lost must not stop the rest being kept
                state = keeper.random_state()
                states.update({} if state is None else {keeper.module_name: json.dumps(state)})
        return states

    def set_random_state(self, library: str, state: str) -> None:
        keeper = next((keeper for keeper in self.keepers if keeper.module_name == library), None)
        if keeper is not None:
            keeper.set_random_state(json.loads(state))

    def _handler_for(self, kind: type) -> Handler | None:
        what = self.disposable(kind)

        def refuse(item: object) -> None:
            raise CannotKeep(what)

        return refuse if what else next(filter(None, (keeper.handler_for(kind) for keeper in self.keepers)), None)

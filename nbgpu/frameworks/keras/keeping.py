"""Keeps Keras 3 models, in Keras's own format.

Keras saves a model as a closed archive, so a variable that names its optimiser, a layer or a weight is kept as the
way from the model to that member.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import json
import random
import re
import sys
from typing import Any, Callable, Iterator, Sequence, Tuple, Union

from nbgpu.frameworks.keeping.stand_ins import Call, CannotKeep, Keeper
from nbgpu.frameworks.keras import resuming, subclasses

#: Attribute names and indices.
Route = Tuple[Union[str, int], ...]

_MOST_SEARCHED = 50_000


class KerasKeeper(Keeper):
    module_name = "keras"

    def __init__(self, module: Any, namespace: dict[str, Any], values: Sequence[object]) -> None:
        super().__init__(module, namespace, values)
        self._is_keras_3 = hasattr(module, "KerasTensor") and hasattr(module, "ops")
        self._members: dict[int, tuple[Any, Route]] = {}
        if self._is_keras_3:
            layers = [item for item in _with_contents(values) if issubclass(type(item), module.Layer)]
            for layer in sorted(layers, key=lambda layer: -len(list(_members_of(layer, ())))):
                self._adopt_members(layer)

    def is_data(self, kind: type) -> bool:
        return self._is_keras_3 and issubclass(kind, (self.module.Layer, self.module.Optimizer, self.module.Variable))

    def disposable(self, kind: type) -> str | None:
        return "a symbolic Keras tensor" if self._is_keras_3 and issubclass(kind, self.module.KerasTensor) else None

    def _adopt_members(self, owner: Any) -> None:
        if id(owner) in self._members:
            return
        if subclasses.is_subclassed(self.module, owner):  # it has no archive, and its layers each have their own
            for inner in owner._layers:
                self._adopt_members(inner)
            return
        for member, route in _members_of(owner, ()):
            earlier = self._members.setdefault(id(member), (owner, route))[0]
            if earlier is not owner and isinstance(member, self.module.Variable):
                self.remarks.add(
                    f"The Keras models {self._name(earlier)} and {self._name(owner)} shared layers, "
                    "and each has its own copy of them now."
                )

    def _name(self, layer: Any) -> str:
        return next((name for name, value in self.namespace.items() if value is layer and name[0] != "_"), "model")

    def stand_in(self, item: Any) -> Call:
        if id(item) in self._members:
            return Call("keras.member", *self._members[id(item)])
        return resuming.stand_in(self.module, item, self._on_host(item))

    def random_state(self) -> object:
        shared = sys.modules.get("keras.src.backend.common.global_state")
        generator = shared and shared.get_global_attribute("global_seed_generator")
        if not generator:
            return None
        return [generator.state.numpy().tolist(), resuming.home_of(self.module, generator.state) is None]

    def set_random_state(self, state: list[Any]) -> None:
        values, is_on_host = state
        with self.module.device("cpu:0") if is_on_host else contextlib.nullcontext():
            resuming.set_state(sys.modules["keras.src.random.seed_generator"].global_seed_generator(), values)

    def _on_host(self, item: Any) -> Call:
        if isinstance(item, self.module.Variable):
            variable = Call("keras.variable", item.numpy(), item.dtype, item.name, item.trainable)
            return Call("set_attributes", variable, {"regularizer": item.regularizer, "constraint": item.constraint})
        if isinstance(item, self.module.Layer):
            self._adopt_members(item)
            if subclasses.is_subclassed(self.module, item):
                self._tell_way_back(item, "make and build a new one, and run: new.set_weights({name}.get_weights())")
                return subclasses.stand_in(item)
        config = self.module.saving.serialize_keras_object(item)
        custom = self._custom_objects(item, config)
        if isinstance(item, self.module.Optimizer):  # of a hand-written training loop, so no model's archive has it
            weights = list(item._trainable_variables) if item.built else None
            return Call("keras.optimizer", config, custom, weights, [slot.numpy() for slot in item.variables])
        return self._archive(item, custom)

    def _archive(self, layer: Any, custom: dict[str, object]) -> Call:
        load, (archive,) = layer.__reduce__()
        seeds = random.getstate()  # building a layer draws its initialiser's seed from here
        try:  # Keras saves much that it cannot load, and after the restart it would be too late to learn that
            _build_layer(load, archive, custom, self.namespace)
        except Exception as error:
            cause = type(error).__name__
            raise CannotKeep(f"a Keras model that Keras cannot load again ({cause}); use save_weights") from None
        finally:
            random.setstate(seeds)
        # Keras copies a model through its archive, which needs the notebook's own classes.
        scope = ", ".join(f"{key!r}: {getattr(definition, '__name__', key)}" for key, definition in custom.items())
        within = f"with keras.saving.custom_object_scope({{{scope}}}): " if custom else ""
        self._tell_way_back(layer, f"run: {within}import copy; {{name}} = copy.deepcopy({{name}})")
        return Call("keras.layer", load, archive, custom, self.namespace)

    def _tell_way_back(self, layer: Any, advice: str) -> None:
        devices = " ".join(str(getattr(weight.value, "device", "")) for weight in layer.weights)
        if any(value is layer for value in self.values) and re.search("gpu|cuda", devices, re.IGNORECASE):
            name = self._name(layer)
            self.host_remarks.add(
                f"The weights of {name} are on the CPU now, and Keras cannot move them. "
                f"For a copy on the GPU, {advice.replace('{name}', name)}"
            )

    def _custom_objects(self, item: Any, config: object) -> dict[str, object]:
        """The notebook's classes and functions that the config names."""
        words = set(re.findall(r"\w+", json.dumps(config, default=str)))
        members = [type(member) for member, _ in _members_of(item, ())] if isinstance(item, self.module.Layer) else []
        named = [self.namespace[word] for word in sorted(words) if word in self.namespace]
        own = [
            definition
            for definition in (*named, *members, type(item))
            if getattr(definition, "__module__", None) == "__main__" and hasattr(definition, "__name__")
        ]
        registered = self.module.saving.get_registered_name
        return {name: definition for definition in own for name in (definition.__name__, registered(definition))}


def _with_contents(values: Sequence[object]) -> list[object]:
    """A model in a list or in a trainer must be known before the optimiser that names its weights is met."""
    found = level = list(values)
    for _ in range(2):
        inside = (
            gc.get_referents(item)
            for item in level
            if type(item) in (list, tuple, dict) or type(item).__module__ == "__main__"
        )
        level = list(itertools.islice(itertools.chain.from_iterable(inside), _MOST_SEARCHED))
        found = found + level
    return found


def _members_of(layer: Any, route: Route) -> Iterator[tuple[Any, Route]]:
    for index, inner in enumerate(getattr(layer, "layers", ()) if hasattr(layer, "fit") else ()):
        yield inner, (*route, "layers", index)
        yield from _members_of(inner, (*route, "layers", index))
    for index, weight in enumerate(layer.weights):
        yield weight, (*route, "weights", index)
    if getattr(layer, "compiled", False) and layer.optimizer is not None:
        yield layer.optimizer, (*route, "optimizer")


@contextlib.contextmanager
def _on_host(custom: dict[str, object]) -> Iterator[Any]:
    import keras

    with keras.device("cpu:0"), keras.saving.custom_object_scope(custom):
        yield keras


@contextlib.contextmanager
def _lambdas_seeing(namespace: dict[str, Any]) -> Iterator[None]:
    """Keras gives a loaded lambda the globals of one of its own modules, so it would fail on the notebook's `tf`."""
    loader: Any = sys.modules["keras.src.utils.python_utils"]
    original = loader.func_load
    loader.func_load = functools.partial(original, globs=namespace)
    try:
        yield
    finally:
        loader.func_load = original


def _build_layer(load: Callable[[Any], Any], archive: Any, custom: dict[str, object], namespace: dict[str, Any]) -> Any:
    archive.seek(0)
    with _on_host(custom) as keras, _lambdas_seeing(namespace):
        return _runnable(keras, load(archive))


def _build_subclass(*parts: Any) -> Any:
    with _on_host({}) as keras:
        return _runnable(keras, subclasses.assemble(*parts))


def _runnable(keras: Any, layer: Any) -> Any:
    if keras.backend.backend() == "tensorflow" and isinstance(layer, keras.Model):
        import tensorflow

        if tensorflow.config.get_visible_devices("GPU"):
            layer.jit_compile = False  # XLA on a GPU refuses variables that are on the CPU, so `fit` would fail
    return layer


def _build_member(owner: Any, route: Route) -> Any:
    for step in route:
        owner = owner[step] if isinstance(step, int) else getattr(owner, step)
    return owner


def _build_variable(values: Any, dtype: str, name: str, trainable: bool) -> Any:
    with _on_host({}) as keras:
        return keras.Variable(values, dtype=dtype, name=name, trainable=trainable)


def _build_optimizer(config: Any, custom: dict[str, object], weights: list[Any] | None, state: list[Any]) -> Any:
    with _on_host(custom) as keras:
        optimizer = keras.saving.deserialize_keras_object(config, safe_mode=False)
        if weights is not None:
            optimizer.build(weights)
        for slot, values in zip(optimizer.variables, state):
            slot.assign(values)
    return optimizer


KEEPER, MOVER = KerasKeeper, resuming.KerasMover
BUILDERS: dict[str, Callable[..., object]] = {
    "keras.layer": _build_layer,
    "keras.subclass": _build_subclass,
    "keras.resume": resuming.resume,
    "keras.member": _build_member,
    "keras.variable": _build_variable,
    "keras.optimizer": _build_optimizer,
}

"""What Keras's own format leaves out and training needs: each variable's device, and the layers' random states."""

from __future__ import annotations

import importlib
from typing import Any, Iterable

from nbgpu.frameworks.keeping import homes
from nbgpu.frameworks.keeping.homes import Home, Mover
from nbgpu.frameworks.keeping.stand_ins import Call

_PACKAGES = {"tensorflow": "tensorflow", "torch": "pytorch", "jax": "jax"}


class KerasMover(Mover):
    """The backend's mover moves a model's variables. Its own "device" is the `jit_compile` that it had there."""

    def copy(self, item: Any, device: bool) -> object:
        return device

    def settle(self, item: Any, copy: bool) -> object:
        item.jit_compile = copy
        item.train_function = item.test_function = item.predict_function = None
        return item


def stand_in(keras: Any, owner: Any, on_host: Call) -> Call:
    places = [[home_of(keras, variable) for variable in group] for group in _variables_of(keras, owner)]
    seeds = [generator.state.numpy().tolist() for generator in _seed_generators(owner)]
    was = homes.of(owner)
    jit_compile = was.device if was else getattr(owner, "jit_compile", False)
    plain = [[home and tuple(home) for home in group] for group in places]
    return Call("keras.resume", on_host, plain, seeds, jit_compile)


def resume(owner: Any, places: list[list[Any]], seeds: list[list[int]], jit_compile: bool) -> Any:
    import keras

    with keras.device("cpu:0"):
        for generator, state in zip(_seed_generators(owner), seeds):
            set_state(generator, state)
    usual = next((home for group in places for home in group if home), None)
    if usual is None:
        return owner
    for variables, group in zip(_variables_of(keras, owner), places):
        # Keras builds some, such as those of metrics, only when they are first used.
        for variable, home in zip(variables, group if len(group) == len(variables) else [usual] * len(variables)):
            if home:
                homes.note(variable._value, *home)
    return homes.note(owner, "keras", jit_compile) if isinstance(owner, keras.Model) else owner


def set_state(generator: Any, state: list[int]) -> None:
    import numpy

    generator.state.assign(numpy.array(state, generator.state.dtype))


def home_of(keras: Any, variable: Any) -> Home | None:
    package = _PACKAGES.get(keras.backend.backend())
    if package is None or variable._value is None:
        return None
    backend = importlib.import_module(f"nbgpu.frameworks.{package}.keeping")
    home: Home | None = backend.home_of(variable._value)
    return home or homes.of(variable._value)


def _variables_of(keras: Any, owner: Any) -> list[list[Any]]:
    if isinstance(owner, keras.Variable):
        return [[owner]]
    if isinstance(owner, keras.Optimizer):
        return [owner.variables]
    optimizer = getattr(owner, "optimizer", None)
    states = [generator.state for generator in _seed_generators(owner)]
    return [owner.weights, states, owner.metrics_variables, getattr(optimizer, "variables", [])]


def _seed_generators(owner: Any) -> Iterable[Any]:
    layers = owner._flatten_layers() if hasattr(owner, "_flatten_layers") else ()
    return [generator for layer in layers for generator in layer._seed_generators]

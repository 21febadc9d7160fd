"""Keeps TensorFlow's eager tensors and variables, on the CPU. What belongs to a graph or a session cannot be kept."""

from __future__ import annotations

import sys
from typing import Any, Callable, Iterable

from nbgpu.frameworks.keeping.homes import Home, Mover, away_from
from nbgpu.frameworks.keeping.host_arrays import fetched_array
from nbgpu.frameworks.keeping.stand_ins import Call, CannotKeep, Handler, Keeper

HOST = "/CPU:0"
_FUNCTION_OPTIONS = ("autograph", "jit_compile", "reduce_retracing")

#: By the name of a class, since where TensorFlow exports each differs between releases.
_DISPOSABLE = {
    "BaseSession": "a TensorFlow session, with its variables' values; tf.train.Saver keeps those",
    "Graph": "a TensorFlow graph",
    "Operation": "part of a TensorFlow graph",
    "DatasetV2": "a tf.data pipeline",
    "IteratorBase": "a tf.data iterator",
    "GradientTape": "a gradient tape",
}


class TensorFlowKeeper(Keeper):
    module_name = "tensorflow"

    def handler_for(self, kind: type) -> Handler | None:
        classes = _classes_of(kind)
        if "EagerTensor" in classes:
            return self._tensor
        if _is_function(kind):
            return _function
        return self._variable if "Variable" in classes else None

    def is_data(self, kind: type) -> bool:
        return bool(_classes_of(kind) & {"EagerTensor", "Variable"})

    def disposable(self, kind: type) -> str | None:
        classes = _classes_of(kind)
        if "Tensor" in classes and "EagerTensor" not in classes:
            return _DISPOSABLE["Operation"]
        return next((what for name, what in _DISPOSABLE.items() if name in classes), None)

    def random_state(self) -> object:
        generator = getattr(sys.modules.get("tensorflow.python.ops.stateful_random_ops"), "global_generator", None)
        return None if generator is None else [generator.state.numpy().tolist(), home_of(generator.state) is None]

    def set_random_state(self, state: list[Any]) -> None:
        values, is_on_host = state
        with self.module.device(HOST if is_on_host else None):
            self.module.random.get_global_generator().reset(values)

    def _tensor(self, tensor: Any) -> object:
        return away_from(home_of(tensor), tensor, Call("tensorflow.tensor", self._values(tensor), tensor.dtype.name))

    def _variable(self, variable: Any) -> object:
        if not self.module.executing_eagerly():
            raise CannotKeep("a TensorFlow variable whose value is in a session; tf.train.Saver keeps it")
        name = variable.name.partition(":")[0]
        on_host = Call("tensorflow.variable", self._values(variable), variable.dtype.name, name, variable.trainable)
        return away_from(home_of(variable), variable, on_host)

    def _values(self, tensor: Any) -> object:
        if tensor.dtype.name in ("resource", "variant"):
            raise CannotKeep("a TensorFlow resource")
        if "GPU" in tensor.device:
            self.host_remarks.add(
                "TensorFlow tensors are on the CPU now, and are copied to the GPU when they are used."
            )
        if tensor.dtype.name == "string" or not tensor.shape.is_fully_defined():
            return tensor.numpy()
        import numpy

        dtype = numpy.dtype(tensor.dtype.as_numpy_dtype)
        return fetched_array(dtype, tensor.shape.as_list(), lambda: [numpy.asarray(self._fetch(tensor))])

    def _fetch(self, tensor: Any) -> Any:
        """A tensor keeps the host's copy once it has been read, so another around the same buffer is read instead."""
        with self.module.device(tensor.device):
            return self.module.identity(tensor).numpy()


class TensorFlowMover(Mover):
    """A variable stays the same object, and takes the handle of one that was made on the device."""

    def copy(self, item: Any, device: str) -> object:
        tensorflow = self.module
        with tensorflow.device(HOST):
            values = tensorflow.convert_to_tensor(item)
        with tensorflow.device(device):
            copy = tensorflow.identity(values)
            if isinstance(item, tensorflow.Variable):
                copy = tensorflow.Variable(copy, name=item.name.partition(":")[0])
        if copy.device != device:  # it falls back to another device without a word
            raise LookupError(f"TensorFlow has no {device.partition('device:')[2]}")
        return copy

    def settle(self, item: Any, copy: Any) -> object:
        if not isinstance(item, self.module.Variable):
            return copy
        vars(item).update({name: vars(copy)[name] for name in ("_handle", "_handle_deleter") if name in vars(copy)})
        return item

    def retrace(self, objects: Iterable[Any]) -> None:
        """A trace would go on changing the variable that is left on the host."""
        for item in objects:
            if _is_function(type(item)) and item.experimental_get_tracing_count():
                item.__init__(item.python_function, item._name, item.input_signature, **_options_of(item))


def home_of(tensor: Any) -> Home | None:
    return Home("tensorflow", tensor.device) if "GPU" in tensor.device else None


def _function(function: Any) -> Call:
    """Once it has been called it holds graphs, which it can trace again."""
    return Call("tensorflow.function", function.python_function, function.input_signature, _options_of(function))


def _options_of(function: Any) -> dict[str, object]:
    return {name: getattr(function, f"_{name}") for name in _FUNCTION_OPTIONS if hasattr(function, f"_{name}")}


def _is_function(kind: type) -> bool:
    return hasattr(kind, "python_function") and "Function" in _classes_of(kind)


def _classes_of(kind: type) -> set[str]:
    return {base.__name__ for base in kind.__mro__ if str(base.__module__).startswith("tensorflow")}


def _eager_tensorflow() -> Any:
    import tensorflow

    if not tensorflow.executing_eagerly():
        raise RuntimeError("it needs eager execution; turn that on and restore again")
    return tensorflow


def _build_tensor(values: Any, dtype: str) -> Any:
    tensorflow = _eager_tensorflow()
    with tensorflow.device(HOST):
        return tensorflow.constant(values, dtype)


def _build_variable(values: Any, dtype: str, name: str, trainable: bool) -> Any:
    tensorflow = _eager_tensorflow()
    with tensorflow.device(HOST):
        return tensorflow.Variable(_build_tensor(values, dtype), name=name, trainable=trainable)


def _build_function(python_function: Any, signature: Any, options: dict[str, object]) -> Any:
    import tensorflow

    return tensorflow.function(python_function, input_signature=signature, **options)


KEEPER, MOVER = TensorFlowKeeper, TensorFlowMover
BUILDERS: dict[str, Callable[..., object]] = {
    "tensorflow.function": _build_function,
    "tensorflow.tensor": _build_tensor,
    "tensorflow.variable": _build_variable,
}

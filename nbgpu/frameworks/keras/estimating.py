"""Keras's dry run: the work runs on the CPU, and `fit`, `evaluate` and `predict` only build the graph of a step."""

from __future__ import annotations

import collections
import functools
import inspect
import math
from typing import Any, Callable

import keras
import numpy
import tensorflow as tf
from keras.src.backend.common import global_state
from tensorflow.python.eager import context
from tensorflow.python.ops import resource_variable_ops

from nbgpu.frameworks.dry.best_fit import peak_in
from nbgpu.frameworks.dry.bfc import Bfc
from nbgpu.frameworks.dry.engine import Engine, Setting, Stand
from nbgpu.frameworks.dry.patching import Replacements
from nbgpu.frameworks.dry.run import Rehearsal
from nbgpu.frameworks.dry.trace import Allocation, HighWater
from nbgpu.frameworks.dry.unknown import Unknown
from nbgpu.frameworks.keras import step_graph
from nbgpu.model import Category
from nbgpu.units import MIB

_DEFAULT_BATCH = 32
#: How many arrays an optimiser keeps for each weight, where that does not depend on its settings.
_STATES = {"SGD": 0, "Adafactor": 0, "RMSprop": 1, "Adagrad": 1, "Lion": 1}
_ON_BATCH = ("train", "test", "predict")
_ONLY_THESE = "of TensorFlow, only Keras's `fit`, `evaluate` and `predict` can be dry-run"


class KerasEngine(Engine):
    def __init__(self, stand: Stand) -> None:
        super().__init__(stand)
        self.shared_state = [vars(global_state.GLOBAL_STATE_TRACKER)]

    def perform(self, setting: Setting, work: Callable[[], None]) -> None:
        run, ending = setting.run, setting.replacements
        if keras.backend.backend() != "tensorflow":
            run.problem = "Keras can be dry-run only on TensorFlow."
            return
        _keep_off_the_card(ending)
        _keep_weights(setting)
        calls = _Fitting(setting)
        for name in ("fit", "evaluate", "predict"):
            ending.wrap(keras.Model, name, functools.partial(calls.perform, name))
        for owner, name in ((tf.GradientTape, "__enter__"), *((keras.Model, f"{it}_on_batch") for it in _ON_BATCH)):
            ending.wrap(owner, name, functools.partial(_only_inside_a_model, run))
        setting.rollback.swap_in(lambda it: it)
        run.is_rough = True
        work()
        if run.trace.card is None:
            run.problem = run.problem or f"Nothing was counted: {_ONLY_THESE}."

    def peak(self, run: Rehearsal, room_bytes: int | None) -> HighWater:
        return peak_in(functools.partial(Bfc, "TensorFlow", self.stand, run.trace.found), run.trace, room_bytes)


class _Fitting:
    def __init__(self, setting: Setting) -> None:
        self._run, self._trace, self._variables = setting.run, setting.run.trace, setting.variables
        self._evaluate = keras.Model.evaluate
        self._old = {id(it) for it in setting.rollback.instances_of(keras.Variable)}

    def perform(self, name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        model, trace = given["self"], self._trace
        trace.card = 0
        size = given.get("batch_size") or _DEFAULT_BATCH
        self._run.loader_batch = self._run.loader_batch or size
        data = (given.get("x"), given.get("y"))
        if name == "fit" and "batch_size" not in given and self._run.variation.batches and _are_arrays(data[0]):
            size = self._run.variation.batches[1]
        (x, y), samples = _first_batch(data, size)
        copies = [trace.take(_bytes_on_card(it)) for it in keras.tree.flatten(data) if samples and it is not None]
        trace.depth += 1
        try:
            step = step_graph.build(model, x, None if name == "predict" else y, trains=name == "fit")
        finally:
            trace.depth -= 1
        self._take_weights(model, trains=name == "fit")
        if name == "predict":  # the results of all batches are joined on the card
            results = keras.tree.map_structure(lambda it: _zeros(samples or size, it), step.outputs)
            copies.append(trace.take(sum(it.nbytes for it in keras.tree.flatten(results))))
        step_graph.replay(step, trace, self._name_of(model))
        if name == "predict":
            trace.use_briefly([copies[-1].nbytes], Category.DATA)
        held_out = given.get("validation_data") or (data if given.get("validation_split") else None)
        if held_out is not None:
            arrays = held_out[:2] if isinstance(held_out, (tuple, list)) else (held_out,)
            self.perform(
                "evaluate", self._evaluate, model, *arrays, batch_size=given.get("validation_batch_size") or size
            )
        for copy in copies:
            trace.free(copy)
        self._run.was_cut, unknown = True, Unknown(self._run)
        if name != "fit":
            return results if name == "predict" else [unknown] * 2 if len(model.metrics) > 1 else unknown
        history = keras.callbacks.History()
        history.history = collections.defaultdict(lambda: [unknown], loss=[unknown])
        return history

    def _take_weights(self, model: Any, trains: bool) -> None:
        for weight in model.weights:
            if "_nbgpu_block" not in vars(weight):
                block = Allocation(_bytes_on_card(weight), Category.WEIGHTS)
                if id(weight) in self._old and "GPU" in weight.value.device:
                    self._trace.found.append(block)
                else:
                    block = self._trace.take(block.nbytes, Category.WEIGHTS)
                block.name, weight._nbgpu_block = self._name_of(model), block
        optimiser = getattr(model.optimizer, "inner_optimizer", model.optimizer) if trains else None
        if optimiser is not None and not optimiser.built and "_nbgpu_block" not in vars(optimiser):
            extras = sum(bool(getattr(optimiser, it, 0)) for it in ("momentum", "amsgrad", "centered", "use_ema"))
            count = _STATES.get(type(optimiser).__name__, 2) + extras + bool(optimiser.gradient_accumulation_steps)
            nbytes = count * sum(map(_bytes_on_card, model.trainable_weights))
            optimiser._nbgpu_block = self._trace.take(nbytes, Category.OPTIMIZER)

    def _name_of(self, model: Any) -> str | None:
        return next((name for name, value in self._variables().items() if value is model), None)


def _only_inside_a_model(run: Rehearsal, original: Any, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs) if run.trace.depth else run.stop(_ONLY_THESE)


def _keep_off_the_card(ending: Replacements) -> None:
    """TensorFlow opens a context on every card as it starts, so until it has, the run gets one of its own."""
    own = context.context()
    if own._context_handle is None:
        ending.callback(context._set_context, own)
        ending.callback(context._reset_context)
        context._set_context(context.Context())
        tf.config.set_visible_devices([], "GPU")
    on_cpu = functools.partial(tf.device, "/CPU:0")
    ending.enter_context(on_cpu())
    ending.wrap(tf, "device", lambda *args: on_cpu())


def _keep_weights(setting: Setting) -> None:
    ending = setting.replacements
    for name in ("assign", "assign_add", "assign_sub"):
        ending.wrap(resource_variable_ops.ResourceVariable, name, lambda _, variable, *args, **kwargs: variable)
    for owner, name in (
        *((keras.Model, name) for name in ("save", "save_weights", "export")),
        (keras.saving, "save_model"),
        (keras.models, "save_model"),
        (tf.saved_model, "save"),
        (tf.train.Checkpoint, "write"),
        (tf.train.Checkpoint, "save"),
        (tf.train.CheckpointManager, "save"),
    ):
        ending.wrap(owner, name, setting.files.skip)
    ending.wrap(tf.train.Checkpoint, "restore", lambda *args, **kwargs: setting.run.stop(_ONLY_THESE))
    ending.answer(keras.Variable, "_direct_assign")
    ending.wrap(keras.Variable, "_initialize_with_initializer", _initialise_if_small)


def _initialise_if_small(original: Any, variable: Any, initializer: Any) -> None:
    if _bytes_on_card(variable) < MIB:
        original(variable, initializer)
    else:  # Keras calls the initialiser whenever such a variable is read
        variable._value, variable._initializer = None, initializer


def _are_arrays(data: Any) -> bool:
    return all(hasattr(it, "shape") for it in keras.tree.flatten(data))


def _first_batch(data: Any, size: int) -> tuple[Any, int | None]:
    """The inputs and targets as `TensorSpec`s, and the number of samples where they are whole arrays."""
    samples = keras.tree.flatten(data[0])[0].shape[0] if _are_arrays(data[0]) else None
    if samples is None:
        first = data[0][0] if isinstance(data[0], keras.utils.PyDataset) else next(iter(data[0]))
        data = keras.utils.unpack_x_y_sample_weight(first)[:2]

    def outline(array: Any) -> Any:
        rows = array.shape[0] if samples is None else min(size, samples)
        return tf.TensorSpec((rows, *array.shape[1:]), _dtype_on_card(array))

    return [None if it is None else keras.tree.map_structure(outline, it) for it in data], samples


def _dtype_on_card(array: Any) -> Any:
    dtype = tf.as_dtype(getattr(array, "dtype", "float32"))  # a data frame has none
    return tf.float32 if dtype is tf.float64 else dtype


def _bytes_on_card(array: Any) -> int:
    return int(math.prod(array.shape) * _dtype_on_card(array).size)


def _zeros(rows: int, like: Any) -> Any:
    return numpy.zeros((rows, *like.shape[1:]), like.dtype.as_numpy_dtype)

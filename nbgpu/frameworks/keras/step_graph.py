"""The graph of one step of a Keras model, which is never run, and the memory that running it in order would take."""

from __future__ import annotations

import collections
import math
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from nbgpu.frameworks.dry.trace import Allocation, Trace
from nbgpu.model import Category

#: Their result is their first input's memory.
_ALIASES = str.split("""
    Identity IdentityN Reshape Squeeze ExpandDims StopGradient EnsureShape PreventGradient
""")
#: These write over an input that nothing else needs.
_IN_PLACE = str.split("""
    Add AddN AddV2 BiasAdd Sub Mul RealDiv Neg Relu Relu6 ReluGrad Relu6Grad Tanh TanhGrad Sigmoid SigmoidGrad Exp
    Square Softmax SelectV2 Select Maximum Minimum Erf Erfc
""")
_NOT_ON_THE_CARD = frozenset(("Const", "ReadVariableOp"))


class StepGraph(NamedTuple):
    graph: Any
    outputs: Any
    weights: list[Any]
    gradients: list[Any]


def build(model: Any, x: Any, y: Any, trains: bool) -> StepGraph:
    if not all(layer.built for layer in model._flatten_layers()):
        model(keras.tree.map_structure(lambda it: keras.KerasTensor(it.shape, it.dtype.name), x))
    graph = tf.__internal__.FuncGraph("nbgpu")
    with graph.as_default():
        x, y = (it if it is None else keras.tree.map_structure(_placeholder, it) for it in (x, y))
        weights = {id(it): _placeholder(it) for it in model.weights}
        trained = [weights[id(it)] for it in model.trainable_weights] if trains else []
        with keras.StatelessScope([(it, weights[id(it)]) for it in model.weights], initialize_variables=False):
            outputs = model(x, training=trains)
            loss = None if y is None else model.compute_loss(x, y, outputs)
        if trains and loss is None:
            loss = tf.add_n([tf.reduce_sum(it) for it in keras.tree.flatten(outputs)])
        gradients = [it for it in tf.gradients(loss, trained) if it is not None] if trained else []
    return StepGraph(graph, outputs, list(weights.values()), [getattr(it, "values", it) for it in gradients])


def replay(step: StepGraph, trace: Trace, model_name: str | None) -> None:
    ends = [*keras.tree.flatten(step.outputs), *step.gradients]
    operations = _needed_for(ends, step.graph)
    #: For each tensor the one whose memory it is, and for each of those the uses that are still to come.
    owners: dict[str, str] = {}
    for operation in operations:
        for number, result in enumerate(operation.outputs):
            is_alias = operation.type in _ALIASES
            owners[result.name] = owners[operation.inputs[number].name] if is_alias else result.name
    uses = collections.Counter(owners[it.name] for it in (*ends, *(it for op in operations for it in _read_by(op))))
    blocks: dict[str, Allocation] = {}
    weights, gradients = {it.name for it in step.weights}, {owners[it.name] for it in step.gradients}
    for operation in operations:
        uses.subtract(owners[it.name] for it in _read_by(operation))
        done = [blocks.pop(key) for key in {owners[it.name] for it in operation.inputs} & set(blocks) if not uses[key]]
        for result in operation.outputs:
            if owners[result.name] != result.name or result.name in weights or operation.type in _NOT_ON_THE_CARD:
                continue
            nbytes = _bytes_of(result)
            reused = next((it for it in done if it.nbytes == nbytes and operation.type in _IN_PLACE), None)
            done = [it for it in done if it is not reused]
            block = blocks[result.name] = reused or trace.take(nbytes, Category.ACTIVATIONS)
            if result.name in gradients:
                block.category, block.name = Category.GRADIENTS, model_name
            elif operation.type == "Placeholder":
                block.category = Category.DATA
            done += [] if uses[result.name] else [blocks.pop(result.name)]
        for block in done:
            trace.free(block)
    for block in blocks.values():
        trace.free(block)


def _read_by(operation: Any) -> Any:
    """TensorFlow works out a shape that is known without keeping the tensor."""
    return () if operation.type in ("Shape", "ShapeN", "Size", "Rank") else operation.inputs


def _needed_for(ends: list[Any], graph: Any) -> list[Any]:
    needed, waiting = set(), [it.op for it in ends]
    while waiting:
        operation = waiting.pop()
        if operation.name not in needed:
            needed.add(operation.name)
            waiting += [it.op for it in operation.inputs]
    return [operation for operation in graph.get_operations() if operation.name in needed]


def _placeholder(like: Any) -> Any:
    return tf.compat.v1.placeholder(like.dtype, like.shape)


def _bytes_of(tensor: Any) -> int:
    is_known = tensor.shape.is_fully_defined() and tensor.dtype not in (tf.variant, tf.resource, tf.string)
    return int(math.prod(tensor.shape) * tensor.dtype.size) if is_known else 0

"""JAX's dry run: each operation gives only shapes, and the compiler says what a jitted call needs beside them."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from typing import Any, Callable

import jax
from jax._src import core, xla_bridge
from jax.extend import backend

from nbgpu.frameworks.dry.best_fit import peak_in
from nbgpu.frameworks.dry.bfc import Bfc
from nbgpu.frameworks.dry.engine import Engine, Setting, Stand
from nbgpu.frameworks.dry.run import Rehearsal
from nbgpu.frameworks.dry.trace import Allocation, HighWater
from nbgpu.frameworks.dry.unknown import Unknown
from nbgpu.model import Category
from nbgpu.units import MIB

_OF_A_MODEL = ("dot_general", "conv_general_dilated")


class _Array(core.Tracer):  # type: ignore[misc]
    def __init__(self, trace: _Shapes, outline: Any, block: Allocation) -> None:
        self._trace, self.outline, self.block = trace, outline, block

    @property
    def aval(self) -> Any:
        return self.outline

    def __del__(self) -> None:
        self._trace.run.trace.free(self.block)

    def item(self) -> Unknown:
        return Unknown(self._trace.run)

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __array__(self, *args: object, **kwargs: object) -> Any:
        return sys.modules["numpy"].full(self.shape, int(self.item()) - 1, self.dtype)

    def tolist(self) -> Any:
        return self.__array__().tolist()

    def __format__(self, spec: str) -> str:
        return "?"

    def block_until_ready(self) -> _Array:
        return self

    __int__ = __index__


class _Shapes(core.Trace):  # type: ignore[misc]
    def __init__(self, run: Rehearsal, temporaries: Callable[[Any, Any], int]) -> None:
        super().__init__()
        self.run, self._temporaries = run, temporaries
        self._stand_ins: dict[int, _Array] = {}

    def stand_in(self, array: Any) -> Any:
        if id(array) not in self._stand_ins and not array.is_deleted():
            is_there = all(device.platform == "gpu" for device in array.devices())
            block = Allocation(array.nbytes) if is_there else self.run.trace.take(array.nbytes)
            self.run.trace.found += [block] * is_there
            self._stand_ins[id(array)] = _Array(self, jax.typeof(array), block)
        return self._stand_ins.get(id(array), array)

    def let_go(self) -> None:
        self._stand_ins.clear()

    def stage_value(self, value: Any) -> Any:
        return value if isinstance(value, _Array) else self._new(jax.typeof(value))

    def process_primitive(self, primitive: Any, args: Any, params: dict[str, Any]) -> Any:
        trace = self.run.trace
        self.run.check_time()
        trace.card = 0
        copies = [trace.take(it.nbytes) for it in args if type(it).__module__ == "numpy" and it.ndim]
        outlines, _ = primitive.abstract_eval(*map(jax.typeof, args), **params)
        donated = params.get("donated_invars") or ()
        for array, is_donated in zip(args, donated):
            if is_donated and isinstance(array, _Array):
                trace.free(array.block)
        results = [self._new(it) for it in (outlines if primitive.multiple_results else [outlines])]
        if any(True for _ in core.jaxprs_in_params(params)):
            program = params["jaxpr"] if donated else _program_of(primitive, args, params)
            if any(equation.primitive.name in _OF_A_MODEL for equation in _equations(program.jaxpr)):
                trace.models_called.append(len(program.jaxpr.eqns))
            trace.use_briefly([self._temporaries(program, tuple(donated))], Category.ACTIVATIONS)
        for copy in copies:
            trace.free(copy)
        return results if primitive.multiple_results else results[0]

    def process_call(self, primitive: Any, function: Any, args: Any, params: object) -> Any:
        return self._call(function, args)

    def process_custom_jvp_call(self, primitive: Any, function: Any, jvp: Any, args: Any, **_: object) -> Any:
        return self._call(function, args)

    def process_custom_vjp_call(self, primitive: Any, function: Any, fwd: Any, bwd: Any, args: Any, **_: object) -> Any:
        return self._call(function, args)

    def _call(self, function: Any, args: Any) -> Any:
        with core.set_current_trace(self):
            return function.call_wrapped(*args)

    def _new(self, outline: Any) -> _Array:
        return _Array(self, outline, self.run.trace.take(_bytes_of(outline)))


class JaxEngine(Engine):
    def __init__(self, stand: Stand) -> None:
        super().__init__(stand)
        self.arrays = (sys.modules["jaxlib.xla_client"].ArrayImpl,)
        self._temporaries = functools.lru_cache(maxsize=None)(_temporary_bytes)

    def perform(self, setting: Setting, work: Callable[[], None]) -> None:
        run, ending = setting.run, setting.replacements
        ending.callback(_reset_config, dict(jax.config.values))
        if not xla_bridge.backends_are_initialized():  # starting them all would open a context
            ending.callback(backend.clear_backends)
            jax.config.update("jax_platforms", "cpu")
            ending.wrap(jax, "devices", lambda devices, *args: devices())
        if jax.default_backend() != "gpu":
            run.note("JAX has not started on a card, so this is from its compiler for the CPU.", is_rough=True)
        shapes = _Shapes(run, self._temporaries)
        setting.rollback.swap_in(shapes.stand_in)
        shapes.let_go()
        run.is_inside_framework = lambda: core.trace_ctx.trace is not shapes
        with core.set_current_trace(shapes):
            work()
        for name, value in reversed(list(setting.variables().items())):
            with contextlib.suppress(Exception):  # such as a dict whose keys cannot be sorted
                for leaf in jax.tree.leaves(value):
                    if isinstance(leaf, _Array):
                        leaf.block.name = name
        run.trace.is_over = True

    def peak(self, run: Rehearsal, room_bytes: int | None) -> HighWater:
        return peak_in(functools.partial(Bfc, "JAX", self.stand, run.trace.found), run.trace, room_bytes)


def _reset_config(values: dict[str, Any]) -> None:
    for name, value in jax.config.values.items():
        if values.get(name, value) != value:
            jax.config.update(name, values[name])


def _bytes_of(outline: Any) -> int:
    return int(math.prod(outline.shape) * outline.dtype.itemsize) if hasattr(outline, "shape") else 0


def _equations(jaxpr: Any) -> Any:
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _program_of(primitive: Any, args: Any, params: dict[str, Any]) -> Any:
    """For a loop or a condition that is called outside any jitted function."""
    with core.eval_context():
        outlines = [jax.ShapeDtypeStruct(it.shape, it.dtype) for it in map(jax.typeof, args)]
        return jax.make_jaxpr(lambda *given: primitive.bind(*given, **params))(*outlines)


def _temporary_bytes(program: Any, donated: tuple[bool, ...]) -> int:
    sizes = [_bytes_of(result.aval) for equation in _equations(program.jaxpr) for result in equation.outvars]
    if sum(sizes) - max(sizes, default=0) < MIB:  # most of jax.numpy, which would take long to compile one by one
        return 0
    outlines = [jax.ShapeDtypeStruct(it.shape, it.dtype, weak_type=it.weak_type) for it in program.in_avals]
    # Tuning would try kernels on the card.
    options = {"xla_gpu_autotune_level": 0} if jax.default_backend() == "gpu" else {}
    with core.eval_context():
        function = jax.jit(core.jaxpr_as_fun(program), donate_argnums=[n for n, it in enumerate(donated) if it])
        return int(function.lower(*outlines).compile(options).memory_analysis().temp_size_in_bytes)

"""Runs each of PyTorch's operators on shapes, books what it would allocate, and computes values where that is cheap."""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nbgpu.frameworks.dry.run import Rehearsal
from nbgpu.frameworks.pytorch.dry import twins as tensors
from nbgpu.frameworks.pytorch.dry.scratch import Scratch
from nbgpu.frameworks.pytorch.dry.twins import CPU, HOST, META, NOWHERE, Backing, Twins, memory_of, values_of
from nbgpu.units import MIB

aten, Tensor = torch.ops.aten, torch.Tensor
#: A real tensor up to this size may be written to, since its content can be saved first.
_MOST_SAVED_BYTES = 4 * MIB
#: Numbers are taken to be finite, and arguments to be valid.
_ASSUMED = {aten.isnan.default: False, aten.isinf.default: False, aten._is_all_true.default: True}
_ORS, _ANDS = (aten.bitwise_or.Tensor, aten.logical_or.default), (aten.bitwise_and.Tensor, aten.logical_and.default)
_OF_LAYERS = (aten.mm, aten.addmm, aten.bmm, aten.convolution, aten.embedding, aten.nll_loss_forward)


class _Signature(NamedTuple):
    is_view: bool
    #: The positions and names of the arguments that it writes to.
    written: tuple[tuple[int, str], ...]
    #: It only writes numbers into its arguments, so there is no shape to work out.
    keeps_shapes: bool
    reads_a_value: bool
    has_no_known_values: bool


@functools.lru_cache(maxsize=None)
def _kind_of(op: Any) -> _Signature:
    schema = op._schema
    written = [(n, it) for n, it in enumerate(schema.arguments) if it.alias_info and it.alias_info.is_write]
    resizes = torch.Tag.inplace_view in op.tags or any(it.kwarg_only for _, it in written)
    returns_first = len(schema.returns) < 2 and all(it.alias_info for it in schema.returns)
    return _Signature(
        bool(op.is_view),
        tuple((n, it.name) for n, it in written),
        bool(written) and returns_first and not resizes and op.namespace == "aten",
        torch.Tag.data_dependent_output in op.tags,
        torch.Tag.nondeterministic_seeded in op.tags or "empty" in schema.name,
    )


class Operators(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, run: Rehearsal, twins: Twins, scratch: Scratch, shapes: dict[object, Any]) -> None:
        """`shapes` remembers each operator's results between runs, since most `meta` kernels are slow Python."""
        super().__init__()
        self._run, self._twins, self._scratch, self._shapes = run, twins, scratch, shapes
        #: A temporary that C++ makes from another tensor's options does not say where it is.
        self._last_place = HOST
        #: The real storages that were written to, each with its earlier content, or None if that is lost on the work.
        self._written: dict[int, tuple[Any, Any]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            self._run.check_time()
            return self._perform(op, _kind_of(op), args, kwargs or {})

    def put_back(self) -> None:
        for storage, content in self._written.values():
            vars(storage).pop("_nbgpu", None)
            if content is not None:
                storage.copy_(content)

    def _perform(self, op: Any, kind: _Signature, args: Any, kwargs: dict[str, Any]) -> Any:
        given = _tensors_in((*args, *kwargs.values()))
        if not all(it.is_meta or it.is_cpu for it in given):
            args, kwargs = _mapped(lambda it: it if it.is_meta or it.is_cpu else self._twins.met_late(it), args, kwargs)
            given = _tensors_in((*args, *kwargs.values()))
        if kind.is_view:
            return op(*args, **kwargs)
        if op is aten.index.Tensor and args[0].is_meta:
            args = (args[0], [part for index in args[1] for part in _as_positions(index)])
        place = self._place_for(given, kwargs.get("device"))
        if place >= 0 and op.overloadpacket in _OF_LAYERS and not self._scratch.is_in_backward:
            self._check_together(given)
        if kind.reads_a_value:
            return self._read(op, args, kwargs, given)
        if kind.written:
            return self._write(op, kind, args, kwargs, given, place)
        is_real = place == HOST and all(not it.is_meta and memory_of(it) is None for it in given)
        if is_real and self._twins.destination is None:
            return self._in_ram(op, args, kwargs)
        result = self._shaped(op, args, kwargs)
        made = self._settle(result, given, place)
        if made and place != NOWHERE:
            self._fill_in(op, kind, args, kwargs, given, made)
        if place >= 0:
            self._scratch.use(op, args, result)
        return result

    def _place_for(self, given: list[Any], device: Any) -> int:
        places = [tensors.place_of(it) for it in given if it.is_meta]
        if device is not None and device.type != "meta":
            place = (device.index or 0) if device.type == "cuda" else HOST
        elif device is not None and self._twins.destination is not None:
            place = self._twins.destination
        else:
            place = max(places, default=HOST if device is None else self._last_place)
        if place >= 0:
            self._twins.use_card(place)
            if self._run.variation.all_on_card:
                self._bring_along(given, place)
        if places or place >= 0:
            self._last_place = place
        return place

    def _check_together(self, given: list[Any]) -> None:
        if not self._run.variation.all_on_card and any(it.dim() and tensors.place_of(it) == HOST for it in given):
            raise RuntimeError("Expected all tensors to be on the same device, but some are on the CPU")

    def _bring_along(self, given: list[Any], place: int) -> None:
        """Work that never asks for a card would copy its inputs there."""
        for tensor in given:
            if tensor.dim() and tensors.place_of(tensor) == HOST and "_nbgpu_copy" not in vars(tensor):
                tensor._nbgpu_copy = Backing(place, self._run.trace, self._run.trace.take(tensor.nbytes))

    def _in_ram(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            result = self._shaped(op, args, kwargs)
        except Exception:  # its shape depends on values, which are at hand
            return op(*args, **kwargs)
        if all(map(tensors.is_cheap, _tensors_in((result,)))):
            return op(*args, **kwargs)
        self._settle(result, [], HOST)
        return result

    def _shaped(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is aten._pack_padded_sequence.default and not args[1].is_meta:  # by the lengths' values, which are in RAM
            return op(*args, **kwargs)
        key = (op, _key_of(args), _key_of(tuple(kwargs.items())), torch.get_default_dtype())
        known = self._shapes.get(key)
        if known is not None:
            return _built(known)
        args, kwargs = _mapped(lambda it: it if it.is_meta else tensors.shape_of(it), args, kwargs)
        given = _tensors_in((*args, *kwargs.values()))
        kwargs = {**kwargs, **{name: it for name, it in _ON_META.items() if kwargs.get(name) is not None}}
        try:
            result = op(*args, **kwargs)
        except (NotImplementedError, RuntimeError) as error:
            if any(it.is_meta and memory_of(it) for it in given):
                self._explain(op, error)
            raise
        made = _tensors_in((result,))
        storages = {it.untyped_storage()._cdata for it in (*given, *made)}
        are_new = len(storages) == len(made) + len({it.untyped_storage()._cdata for it in given})
        if made and are_new and not any(it.storage_offset() or it.is_conj() for it in made):
            self._shapes[key] = _outline(result)
            return _built(self._shapes[key])
        return result

    def _explain(self, op: Any, error: Exception) -> None:
        name = op._schema.name.replace("aten::", "")
        if torch.Tag.dynamic_output_shape in op.tags or "data-dependent" in str(error) or "data-indep" in str(error):
            self._run.stop(f"the shape that `{name}` gives depends on the data, which a dry run does not have")
        if isinstance(error, NotImplementedError) or (op.namespace != "aten" and "fake impl" in str(error)):
            self._run.stop(f"the operator `{name}` does not say what shape it gives without being run")

    def _settle(self, result: Any, given: list[Any], place: int) -> list[Any]:
        """Returns those of the results that are new."""
        old = {it.untyped_storage()._cdata for it in given} if place == NOWHERE else ()
        made = []
        for tensor in _tensors_in((result,)):
            if tensor.layout is not torch.strided:
                self._run.stop("sparse tensors cannot be dry-run")
            storage = tensor.untyped_storage()
            if tensor.is_meta and "_nbgpu" not in vars(storage) and storage._cdata not in old:
                self._twins.settle(storage, place)
                made.append(tensor)
        return made

    def _fill_in(self, op: Any, kind: _Signature, args: Any, kwargs: Any, given: list[Any], made: list[Any]) -> None:
        if kind.has_no_known_values or not all(map(tensors.is_cheap, made)):
            return
        if _are_known(given):
            kwargs = {**kwargs, **{name: it for name, it in _ON_CPU.items() if kwargs.get(name) is not None}}
            results = _tensors_in((_on_values(op, args, kwargs),))
        else:
            results = _whatever_the_values(op, given)
        for twin, values in zip(made, results if len(results) == len(made) else ()):
            memory: Any = memory_of(twin)
            memory.values = torch.UntypedStorage(twin.untyped_storage().nbytes())
            values_of(twin).copy_(values)

    def _read(self, op: Any, args: Any, kwargs: dict[str, Any], given: list[Any]) -> Any:
        if _are_known(given):
            return _on_values(op, args, kwargs)
        if op is not aten._local_scalar_dense.default or args[0].dtype is torch.bool:
            return self._run.branch(False)
        return 1.0 if args[0].is_floating_point() else self._run.whole_number()

    def _write(self, op: Any, kind: _Signature, args: Any, kwargs: Any, given: list[Any], place: int) -> Any:
        targets = _tensors_in([args[n] if n < len(args) else kwargs.get(name) for n, name in kind.written])
        is_reshaping = torch.Tag.inplace_view in op.tags
        is_known = _are_known(given) and not (kind.has_no_known_values and targets and targets[0].is_meta)
        if not is_reshaping:
            is_known = all([self.can_write(it) for it in targets if not it.is_meta]) and is_known  # noqa: C419 (all are saved)
        if not any(it.is_meta for it in given) and (is_known or is_reshaping):
            return op(*args, **kwargs)
        if not is_reshaping and not (is_known and kind.keeps_shapes and _on_values(op, args, kwargs) is not None):
            for target in targets:
                self._forget(target)
        if kind.keeps_shapes:
            result = args[0] if op._schema.returns else None
        else:
            args, kwargs = _mapped(lambda it: it if it.is_meta else tensors.shape_of(it), args, kwargs)
            result = op(*args, **kwargs)
            self._resettle(targets)
            self._settle(result, given, place)
        if place >= 0:
            self._scratch.use(op, args, result)
        return result

    def can_write(self, real: Any) -> bool:
        """Saves its content first, if it is small enough."""
        storage = real.untyped_storage()
        if storage._cdata not in self._written:
            self._written[storage._cdata] = storage, storage.clone() if storage.nbytes() <= _MOST_SAVED_BYTES else None
        return self._written[storage._cdata][1] is not None

    def _forget(self, target: Any) -> None:
        memory = memory_of(target)
        if memory is not None:
            memory.values = None
        elif not target.is_meta:
            target.untyped_storage()._nbgpu = Backing(HOST, self._run.trace)

    def _resettle(self, targets: list[Any]) -> None:
        for target in targets:
            memory, storage = memory_of(target), target.untyped_storage()
            had = memory and (memory.block.nbytes if memory.block else memory.values and memory.values.nbytes())
            if memory is not None and target.is_meta and storage.nbytes() != (had or 0):
                self._twins.settle(storage, memory.place)


_ON_META, _ON_CPU = {"device": META, "pin_memory": False, "generator": None}, {"device": CPU, "pin_memory": False}


def _whatever_the_values(op: Any, given: list[Any]) -> list[Any]:
    """The result, where it does not depend on the operand that is unknown. Generation ends by such logic."""
    if op in _ASSUMED:
        return [torch.tensor(_ASSUMED[op])]
    known = [values for values in map(values_of, given) if values is not None] if op in (*_ORS, *_ANDS) else []
    if op in _ORS:
        return [torch.tensor(True)] * any(it.dtype is torch.bool and it.all() for it in known)
    return [torch.tensor(False)] * any(not it.any() for it in known)


def _are_known(given: list[Any]) -> bool:
    for tensor in given:
        memory = memory_of(tensor)
        if tensor.is_meta if memory is None else memory.values is None:
            return False
    return True


def _on_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """None if the CPU cannot do it. An operator that returns nothing gives ()."""
    args, kwargs = _mapped(values_of, args, kwargs)
    try:
        result = op(*args, **kwargs)
    except RuntimeError:
        return None
    return () if result is None else result


def _as_positions(index: Any) -> Any:
    """A mask in RAM has real values, so the shape that it selects is known."""
    is_mask = index is not None and index.dtype is torch.bool and index.dim() and not index.is_meta
    return index.nonzero().unbind(1) if is_mask and values_of(index) is not None else [index]


def _tensors_in(values: Any) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], int):
            found += _tensors_in(value)
    return found


def _mapped(change: Callable[[Any], Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    def apply(value: Any) -> Any:
        if isinstance(value, Tensor):
            return change(value)
        return type(value)(map(apply, value)) if type(value) in (list, tuple) else value

    return apply(args), {name: apply(value) for name, value in kwargs.items()}


def _key_of(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, (list, tuple)):
        return tuple(map(_key_of, value))
    return None if isinstance(value, torch.Generator) else (type(value), value)


class _Outline(NamedTuple):
    shape: object
    strides: object
    dtype: object


def _outline(result: Any) -> Any:
    if isinstance(result, Tensor):
        return _Outline(result.shape, result.stride(), result.dtype)
    return type(result)(map(_outline, result)) if isinstance(result, (list, tuple)) else result


def _built(outline: Any) -> Any:
    if type(outline) is _Outline:
        return torch.empty_strided(outline.shape, outline.strides, dtype=outline.dtype, device=META)
    return type(outline)(map(_built, outline)) if isinstance(outline, (list, tuple)) else outline

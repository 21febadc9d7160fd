"""Tensors with no memory behind them.

A twin is an ordinary tensor on PyTorch's `meta` device, whose storage carries a note of where it is supposed to be.
PyTorch's own fake tensors tell the C++ side that they are on CUDA, which opens a context, and needs a driver.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Iterator

import torch
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor

from nbgpu.frameworks.dry.run import Rehearsal
from nbgpu.frameworks.dry.trace import Allocation, Trace
from nbgpu.model import Category
from nbgpu.units import KIB, MIB

META, CPU = torch.device("meta"), torch.device("cpu")
#: A place is a card's number, or one of these. The second is the user's own use of the `meta` device.
HOST, NOWHERE = -1, -2
#: Up to these sizes values are really computed. Masks, lengths and indices decide what code does; floats seldom do.
_MOST_FLOAT_BYTES, _MOST_OTHER_BYTES = 256 * KIB, 64 * MIB


class Backing:
    """Lives exactly as long as the storage that carries it."""

    __slots__ = ("block", "is_pinned", "place", "trace", "values")

    def __init__(self, place: int, trace: Trace, block: Allocation | None = None, is_pinned: bool = False) -> None:
        self.place, self.trace, self.block, self.is_pinned = place, trace, block, is_pinned
        #: A real storage with the same content, while that is known.
        self.values: Any = None

    def __del__(self) -> None:
        if self.block is not None and not self.is_pinned:
            self.trace.free(self.block)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def memory_of(tensor: Any) -> Backing | None:
    while is_functorch_wrapped_tensor(tensor):  # as inside `vmap`
        tensor = get_unwrapped(tensor)
    found: Backing | None = vars(tensor.untyped_storage()).get("_nbgpu") if tensor.layout is torch.strided else None
    return found


def place_of(tensor: Any) -> int:
    if not tensor.is_meta:
        return HOST
    memory = memory_of(tensor)
    return NOWHERE if memory is None else memory.place


def is_cheap(tensor: Any) -> bool:
    return bool(tensor.nbytes <= (_MOST_FLOAT_BYTES if tensor.is_floating_point() else _MOST_OTHER_BYTES))


def values_of(tensor: Any) -> Any:
    """A real tensor with the same numbers, which can be written through, or None."""
    memory = memory_of(tensor)
    if not tensor.is_meta:
        return tensor if memory is None else None
    if memory is None or memory.values is None or is_functorch_wrapped_tensor(tensor):
        return None
    return view_of(memory.values, tensor)


def view_of(storage: Any, like: Any) -> Any:
    """Past every mode, since it is no part of the work."""
    with torch._C._DisableTorchDispatch():
        empty = torch.empty(0, dtype=like.dtype, device=storage.device)
        return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def shape_of(tensor: Any) -> Any:
    """For a `meta` kernel to work on."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


class Twins:
    def __init__(self, run: Rehearsal, pinned_addresses: frozenset[int]) -> None:
        self._run, self._pinned = run, pinned_addresses
        self._storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._twins: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        #: Real tensors that were met only as arguments, so that nothing else holds their twins.
        self._late: list[object] = []
        #: Where the call under way has asked for its result to be.
        self.destination: int | None = None
        #: What the blocks that are taken now are for.
        self.category = Category.DATA
        #: Where a parameter of the CPU goes.
        self.home = 0 if run.variation.all_on_card else HOST

    @contextlib.contextmanager
    def going_to(self, place: int) -> Iterator[None]:
        earlier, self.destination = self.destination, place
        try:
            yield
        finally:
            self.destination = earlier

    def settle(self, storage: Any, place: int) -> Backing:
        """Notes where a new storage is, and takes its block."""
        trace, nbytes = self._run.trace, storage.nbytes()
        storage._nbgpu = memory = Backing(place, trace)
        if place >= 0:
            self.use_card(place)
            memory.block = trace.take(nbytes, self.category) if nbytes else None
        return memory

    def use_card(self, number: int) -> None:
        trace = self._run.trace
        if trace.card not in (None, number):
            self._run.stop("the work uses several cards, and an estimate is for one")
        trace.card = number

    def stand_in(self, tensor: Any) -> Any:
        """What the work gets in place of a tensor that was there before."""
        twin = self._twins.get(id(tensor))
        if twin is not None or tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            return tensor if twin is None else twin
        if torch.nn.parameter.is_lazy(tensor):
            twin = self._twins[id(tensor)] = self.lazy_like(tensor)
            return twin
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if needs_twin(tensor) or tensor.is_meta:
            data = view_of(self._storage_for(tensor), tensor)
        else:  # data in RAM stays readable
            data = view_of(tensor.untyped_storage(), tensor)
        twin = torch.Tensor._make_subclass(type(tensor), data, tensor.requires_grad)
        vars(twin).update(vars(tensor))
        self._twins[id(tensor)] = twin
        if is_parameter:
            label(twin, Category.WEIGHTS)
        if tensor.is_leaf and tensor.grad is not None and tensor.grad.layout is torch.strided:
            twin.grad = view_of(self._storage_for(tensor.grad), tensor.grad)
            label(twin.grad, Category.GRADIENTS)
        return twin

    def lazy_like(self, tensor: Any) -> Any:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            data = torch.empty(0, dtype=tensor.dtype, device=META)
            self.settle(data.untyped_storage(), tensor.device.index if tensor.is_cuda else self.home)
            return torch.Tensor._make_subclass(type(tensor), data, tensor.requires_grad)

    def met_late(self, tensor: Any) -> Any:
        with torch._C._DisableTorchDispatch():
            twin = self.stand_in(tensor)
        if twin is tensor:
            self._run.stop("sparse, nested and quantised tensors cannot be dry-run")
        self._late += (tensor, twin)
        return twin

    def _storage_for(self, tensor: Any) -> Any:
        real, trace = tensor.untyped_storage(), self._run.trace
        storage = self._storages.get(real._cdata)
        if storage is None:
            storage = self._storages[real._cdata] = torch.UntypedStorage(real.nbytes(), device=META)
            if tensor.is_cuda and real.nbytes():
                block = Allocation(real.nbytes(), address=real.data_ptr())
                trace.found.append(block)
                storage._nbgpu = Backing(tensor.device.index, trace, block, block.address in self._pinned)
            elif not tensor.is_meta:
                self.settle(storage, tensor.device.index if tensor.is_cuda else self.home)
        return storage


def needs_twin(tensor: Any) -> bool:
    """Whether it is a real tensor that the work must not be handed."""
    return not tensor.is_meta and bool(not tensor.is_cpu or tensor.requires_grad or type(tensor) is torch.nn.Parameter)


def label(tensor: Any, category: Category, name: str | None = None) -> None:
    memory = memory_of(tensor)
    if memory is not None and memory.block is not None:
        memory.block.category, memory.block.name = category, name or memory.block.name

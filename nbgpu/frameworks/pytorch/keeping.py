"""Keeps PyTorch tensors. As in `torch.save`, tensors pickle themselves and only their storages are written apart.

So views and tied weights still share memory afterwards, and a tensor comes back wherever its storage does: on the host.
"""

from __future__ import annotations

import copy
import ctypes
from typing import Any, Callable, Hashable, Iterator, Sequence

from nbgpu.frameworks.keeping.homes import Home, Mover, away_from
from nbgpu.frameworks.keeping.instances import by_attributes
from nbgpu.frameworks.keeping.stand_ins import CHUNK_BYTES, Block, Call, CannotKeep, Cyclic, Handler, Keeper
from nbgpu.frameworks.pytorch.parking import content_of

_ON_THE_HOST = (
    "PyTorch tensors are on the CPU now. model.cuda() moves a model back, and "
    "optimizer.load_state_dict(optimizer.state_dict()) then moves its optimiser's state."
)


class TorchKeeper(Keeper):
    module_name = "torch"

    def __init__(self, module: Any, namespace: dict[str, Any], values: Sequence[object]) -> None:
        super().__init__(module, namespace, values)
        #: One Python object for each storage, which before 2.2 PyTorch makes anew for every tensor.
        self._storages: dict[object, Any] = {}

    def handler_for(self, kind: type) -> Handler | None:
        if issubclass(kind, self.module.Tensor):
            return _tensor
        if kind is self.module.Generator:
            return _generator
        if any(parent.__name__ == "GradScaler" and parent.__module__.startswith("torch.") for parent in kind.__mro__):
            return _between_steps
        if issubclass(kind, self.module.utils.data.DataLoader):
            return _without_workers
        if issubclass(kind, self.module.jit.ScriptModule):
            return _refuse_script
        if kind.__module__ == "torch.nn.utils.parametrize" and kind.__name__.startswith("Parametrized"):
            return by_attributes  # it refuses pickle, which cannot find a class made on the fly; cloudpickle can
        if not hasattr(self.module.Tensor, "untyped_storage"):  # before 2.0
            return self._old_storage if kind in self.module._storage_classes else None
        if issubclass(kind, self.module.TypedStorage):
            return self._typed_storage
        return self._storage if issubclass(kind, self.module.UntypedStorage) else None

    def is_data(self, kind: type) -> bool:
        return issubclass(kind, (self.module.Tensor, self.module.nn.Module))

    def disposable(self, kind: type) -> str | None:
        is_iterator = kind.__module__ == "torch.utils.data.dataloader" and hasattr(kind, "__next__")
        return "a DataLoader's iterator" if is_iterator else None

    def random_state(self) -> object:
        cuda = self.module.cuda
        on_cards = cuda.get_rng_state_all() if cuda.is_initialized() else []
        return [bytes(state.tolist()).hex() for state in (self.module.get_rng_state(), *on_cards)]

    def set_random_state(self, state: list[str]) -> None:
        on_host, *on_cards = (_state_tensor(bytes.fromhex(each)) for each in state)
        self.module.set_rng_state(on_host)
        if on_cards:
            self.module.cuda.set_rng_state_all(on_cards[: self.module.cuda.device_count()])

    def _typed_storage(self, typed: Any) -> Call:
        untyped = typed._untyped_storage
        return Call("torch.typed_storage", self._storages.setdefault(untyped._cdata, untyped), typed.dtype)

    def _storage(self, storage: Any) -> Call:
        if storage.device.type != "cpu":
            self.host_remarks.add(_ON_THE_HOST)
        content = content_of(storage)
        return Call("torch.storage", Block(content.nbytes(), lambda: self._chunks(content)))

    def _old_storage(self, storage: Any) -> Any:
        first = self._storages.setdefault((storage._cdata, storage.dtype), storage)
        if first is not storage:
            return Call("torch.same_storage", first)
        if storage.device.type == "cpu":
            return None
        self.host_remarks.add(_ON_THE_HOST)
        return storage.cpu()

    def _chunks(self, storage: Any) -> Iterator[Any]:
        flat = self.module.empty(0, dtype=self.module.uint8, device=storage.device).set_(storage)
        for start in range(0, len(flat), CHUNK_BYTES):
            on_host = flat[start : start + CHUNK_BYTES].cpu()
            yield _memory_of(on_host)


class TorchMover(Mover):
    """Each tensor stays the same object, so whatever refers to it, as an optimiser does, needs no change."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._storages: dict[Hashable, Any] = {}

    def is_on_host(self, item: Any) -> bool:
        return bool(item.device.type == "cpu")

    def memory_of(self, item: Any) -> Hashable:
        return _storage_of(item)._cdata if self._is_plain_view(item) else id(item)

    def copy(self, item: Any, device: str) -> object:
        gradient = _gradient_of(item)
        return self._copy(item, device), None if gradient is None else self._copy(gradient, device)

    def settle(self, item: Any, copy: Any) -> object:
        item.data, gradient = copy
        if gradient is not None:
            item.grad.data = gradient
        return item

    def release(self) -> None:
        self.module.cuda.empty_cache()

    def _is_plain_view(self, tensor: Any) -> bool:
        is_special = tensor.is_quantized or tensor.is_conj() or tensor.is_neg() or getattr(tensor, "is_nested", False)
        return tensor.layout == self.module.strided and not is_special

    def _copy(self, tensor: Any, device: str) -> Any:
        if not self._is_plain_view(tensor) or not self.is_on_host(tensor):
            return tensor.detach().to(device)
        torch, storage = self.module, _storage_of(tensor)
        key = (storage._cdata, device)
        if key not in self._storages:
            flat = torch.empty(0, dtype=getattr(storage, "dtype", torch.uint8), device="cpu").set_(storage)
            self._storages[key] = _storage_of(flat.to(device))
        view = torch.empty(0, dtype=tensor.dtype, device=device)
        return view.set_(self._storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())


def home_of(tensor: Any) -> Home | None:
    return None if tensor.device.type in ("cpu", "meta") else Home("torch", str(tensor.device))


def _storage_of(tensor: Any) -> Any:
    return tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage()


def _gradient_of(tensor: Any) -> Any:
    return tensor.grad if tensor.is_leaf else None


def _tensor(tensor: Any) -> object:
    gradient = _gradient_of(tensor)
    whole = None if gradient is None else Cyclic(Call("set_attributes", tensor, {"grad": gradient}), None)
    return away_from(home_of(tensor), tensor, whole)


def _generator(generator: Any) -> Call:
    """Older releases cannot pickle one."""
    return Call("torch.generator", str(generator.device), bytes(generator.get_state().tolist()))


def _between_steps(scaler: Any) -> Any:
    """Between `step` and `update` it refuses to be pickled, and that is where an OOM or an interrupt can leave it."""
    if not getattr(scaler, "_per_optimizer_states", None):
        return None
    settled = object.__new__(type(scaler))
    vars(settled).update(vars(scaler), _per_optimizer_states=copy.copy(scaler._per_optimizer_states))
    settled._per_optimizer_states.clear()
    return settled


def _without_workers(loader: Any) -> Any:
    """With `persistent_workers` it holds its iterator, and makes another if that is missing."""
    if getattr(loader, "_iterator", None) is None:
        return None
    idle = copy.copy(loader)
    idle._iterator = None
    return idle


def _refuse_script(module: Any) -> None:
    raise CannotKeep("a TorchScript module; torch.jit.save keeps it")


def _memory_of(flat: Any) -> Any:
    """Valid while the tensor lives. `numpy()` would need NumPy, and forbids resizing the storage ever after."""
    return (ctypes.c_ubyte * len(flat)).from_address(flat.data_ptr())


def _build_storage(block: Any) -> Any:
    import torch

    flat = torch.empty(block.nbytes, dtype=torch.uint8, device="cpu")
    block.read_into(_memory_of(flat))
    return flat.untyped_storage()


def _build_typed_storage(untyped: Any, dtype: Any) -> Any:
    import torch

    return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def _state_tensor(state: bytes) -> Any:
    import torch

    return torch.tensor(list(state), dtype=torch.uint8, device="cpu")


def _build_generator(device: str, state: bytes) -> Any:
    import torch

    return torch.Generator(device).set_state(_state_tensor(state))


KEEPER, MOVER = TorchKeeper, TorchMover
BUILDERS: dict[str, Callable[..., object]] = {
    "torch.generator": _build_generator,
    "torch.storage": _build_storage,
    "torch.same_storage": lambda storage: storage,
    "torch.typed_storage": _build_typed_storage,
}

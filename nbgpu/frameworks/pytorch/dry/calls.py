"""Makes twins pass for tensors on a card, in all that Python code can ask of them or do with them."""

from __future__ import annotations

import sys
from typing import Any, Callable

import torch
from torch.nn.parameter import UninitializedTensorMixin
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from nbgpu.frameworks.dry.run import Rehearsal
from nbgpu.frameworks.dry.unknown import Unknown
from nbgpu.frameworks.pytorch.dry.twins import CPU, HOST, META, NOWHERE, Twins, needs_twin, place_of, values_of

Tensor = torch.Tensor
_FROM_PYTHON_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
#: These use an address only to see which tensors are tied.
_COMPARING_ADDRESSES = ("torch", "transformers", "accelerate", "peft", "huggingface_hub")


class Calls(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, run: Rehearsal, twins: Twins, can_write: Callable[[Any], bool]) -> None:
        super().__init__()
        self._run, self._twins, self._can_write = run, twins, can_write
        #: What `torch.cuda.set_device` and `torch.set_default_device` have said.
        self.current_card = 0
        self.default_device: Any = None
        self._special: dict[object, Callable[..., Any]] = {
            Tensor.device.__get__: lambda _, it: _device_at(place_of(it)),
            Tensor.is_cuda.__get__: lambda _, it: place_of(it) >= 0,
            Tensor.is_cpu.__get__: lambda _, it: place_of(it) == HOST,
            Tensor.is_meta.__get__: lambda _, it: place_of(it) == NOWHERE,
            Tensor.get_device: lambda _, it: max(-1, place_of(it)),
            Tensor.data.__set__: lambda call, it, data: call(it, self.as_twin(data) if it.is_meta else data),
            Tensor.to: self._to,
            Tensor.cuda: self._cuda,
            Tensor.cpu: lambda _, it, **options: self._moved(it, HOST, **options),
            Tensor.type_as: lambda call, it, other: self._to(call, it, other),
            Tensor.type: self._type,
            Tensor.pin_memory: lambda _, it, *args, **kwargs: it,
            Tensor.record_stream: lambda *args: None,
            Tensor.data_ptr: self._address,
            Tensor.new_tensor: self._new_tensor,
            Tensor.__reduce_ex__: self._pickled,
            torch.isfinite: self._is_finite,
            Tensor.isfinite: self._is_finite,
            torch._C._nn._parse_to: lambda call, *args, **kwargs: call(*args, **kwargs),
        }
        unknown: dict[object, Callable[..., Any]] = {
            Tensor.item: lambda it: self._run.branch(False) if it.dtype is torch.bool else Unknown(run),
            Tensor.__float__: lambda it: float(Unknown(run)),
            Tensor.__int__: lambda it: run.whole_number(),
            Tensor.__index__: lambda it: run.whole_number(),
            Tensor.__bool__: lambda it: run.branch(False),
            Tensor.tolist: lambda it: _nested(tuple(it.shape), Unknown(run)),
            Tensor.numpy: self._as_array,
            Tensor.__array__: self._as_array,
            Tensor.__repr__: lambda it, **_: f"tensor(?, size={tuple(it.shape)})",
            Tensor.__format__: lambda it, spec: "?",
        }
        self._special.update({call: self._reader(answer) for call, answer in unknown.items()})

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and issubclass(types[0], UninitializedTensorMixin):  # it refuses nearly every question
            with torch._C.DisableTorchFunctionSubclass():
                return self.__torch_function__(call, (), args, kwargs)
        for value in (*args, *kwargs.values()) if kwargs else args:
            if _has_real(value):
                args, kwargs = self._safe(args), kwargs and {name: self._safe(it) for name, it in kwargs.items()}
                break
        special = self._special.get(call)
        if special is not None:
            return special(call, *args, **(kwargs or {}))
        default = _device.CURRENT_DEVICE or self.default_device
        if default is not None and call in _device._device_constructors() and (kwargs or {}).get("device") is None:
            kwargs = {**(kwargs or {}), "device": default}
        if not kwargs:
            return call(*args)
        if kwargs.get("pin_memory"):  # pinning opens a context
            kwargs = {**kwargs, "pin_memory": False}
        return call(*args, **kwargs) if kwargs.get("device") is None else self._made(call, args, kwargs)

    def as_twin(self, tensor: Any) -> Any:
        """For a parameter, which must be able to move to a card and stay the same object."""
        with torch._C.DisableTorchFunction():
            if tensor.is_meta and (place_of(tensor) != HOST or self._twins.home == HOST):
                return tensor
            with self._twins.going_to(self._twins.home):
                return torch.empty_like(tensor, device=META)

    def place_named(self, device: Any) -> int:
        if isinstance(device, int):
            return device
        device = torch.device(device)
        if device.type == "cuda":
            return self.current_card if device.index is None else int(device.index)
        if device.type not in ("cpu", "meta"):
            self._run.stop(f"only CUDA cards can be estimated, and this asks for `{device.type}`")
        return HOST if device.type == "cpu" else NOWHERE

    def _safe(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._twins.met_late(value) if needs_twin(value) and not _is_the_works(value) else value
        return type(value)(map(self._safe, value)) if type(value) in (list, tuple) else value

    def _made(self, call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        place = self.place_named(kwargs["device"])
        if call in _FROM_PYTHON_DATA and args and isinstance(args[0], Tensor):
            return self._moved(args[0], place, kwargs.get("dtype"), copy=call is torch.tensor)
        if call in _FROM_PYTHON_DATA:  # on `meta` the values would be dropped
            plain = {name: value for name, value in kwargs.items() if name != "requires_grad"}
            made = self._moved(call(*args, **{**plain, "device": CPU}), place)
            return made.requires_grad_() if kwargs.get("requires_grad") else made
        if place == HOST:
            return call(*args, **kwargs)
        with self._twins.going_to(place):
            return call(*args, **{**kwargs, "device": META})

    def _new_tensor(self, call: Any, like: Any, data: Any, **options: Any) -> Any:
        device = options.get("device") or _device_at(place_of(like))
        return self._made(torch.tensor, (data,), {"dtype": like.dtype, **options, "device": device})

    def _to(self, call: Any, tensor: Any, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
        args = (kwargs.pop("other"), *args) if "other" in kwargs else args
        if args and isinstance(args[0], Tensor):
            return self._moved(tensor, place_of(args[0]), args[0].dtype, copy=copy)
        device = kwargs.pop("device", None)
        if args and not isinstance(args[0], torch.dtype):
            device, args = args[0], args[1:]
        dtype = kwargs.get("dtype") or next((it for it in args if isinstance(it, torch.dtype)), None)
        place = place_of(tensor) if device is None else self.place_named(device)
        if place == HOST and device is not None:
            place = self._twins.home
        return self._moved(tensor, place, dtype, kwargs.get("memory_format"), copy)

    def _cuda(self, call: Any, tensor: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
        return self._moved(tensor, self.place_named("cuda" if device is None else device), **options)

    def _type(self, call: Any, tensor: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            return call(tensor).replace("meta.", "cuda." if place_of(tensor) >= 0 else "")
        if isinstance(dtype, torch.dtype):
            return self._moved(tensor, place_of(tensor), dtype)
        kind = getattr(torch.cuda if "cuda" in dtype else torch, dtype.split(".")[-1]) if type(dtype) is str else dtype
        return self._moved(tensor, self.current_card if kind.is_cuda else HOST, kind.dtype)

    def _moved(self, tensor: Any, place: int, dtype: Any = None, memory_format: Any = None, copy: bool = False) -> Any:
        if isinstance(tensor, UninitializedTensorMixin):  # it would not tell the operators its shape
            moved = self._moved(tensor.data, place, dtype, memory_format, copy)
            return Tensor._make_subclass(type(tensor), moved, tensor.requires_grad)
        options = {"dtype": dtype or tensor.dtype, "memory_format": memory_format or torch.preserve_format}
        if place == place_of(tensor):
            return tensor.to(copy=copy, **options)
        if place == HOST and not tensor.requires_grad and values_of(tensor) is not None:
            return values_of(tensor).to(copy=True, **options)
        with self._twins.going_to(place):
            return tensor.to(device=META, copy=True, **options)

    def _reader(self, answer: Callable[..., Any]) -> Callable[..., Any]:
        def read(call: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
            values = values_of(tensor)
            if values is None:
                return answer(tensor, *args, **kwargs)
            with torch._C._DisableTorchDispatch():
                found = call(values, *args, **kwargs)
                if call in (Tensor.numpy, Tensor.__array__) and not tensor.is_meta and not self._can_write(tensor):
                    found.flags.writeable = False
                return found

        return read

    def _as_array(self, tensor: Any, dtype: Any = None, **options: Any) -> Any:
        with torch._C._DisableTorchDispatch():
            kind = torch.empty(0, dtype=tensor.dtype).numpy().dtype
        array = sys.modules["numpy"].zeros(tuple(tensor.shape), dtype or kind)
        if self._run.whole_number() > 1:
            array.fill(1)
        return array

    def _is_finite(self, call: Any, tensor: Any) -> Any:
        return call(tensor) if values_of(tensor) is not None else ~torch.isnan(tensor)

    def _address(self, call: Any, tensor: Any) -> Any:
        if not tensor.is_meta:
            return call(tensor)
        if str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0] not in _COMPARING_ADDRESSES:
            self._run.stop("it asks for a tensor's address, as a custom kernel does, and a dry run has no memory")
        # So far apart that no two storages seem to overlap.
        return (tensor.untyped_storage()._cdata << 40) + tensor.storage_offset() * tensor.element_size()

    def _pickled(self, call: Any, tensor: Any, protocol: int) -> Any:
        self._run.on_leak()
        return call(tensor, protocol)


def _has_real(value: Any) -> bool:
    if isinstance(value, Tensor):
        return needs_twin(value)
    return type(value) in (list, tuple) and bool(value) and isinstance(value[0], Tensor) and any(map(_has_real, value))


def _is_the_works(tensor: Any) -> bool:
    """A small result in RAM, whose graph a twin would lose."""
    return bool(tensor.is_cpu and not tensor.is_leaf)


def _device_at(place: int) -> Any:
    return torch.device("cuda", place) if place >= 0 else CPU if place == HOST else META


def _nested(shape: tuple[int, ...], number: Unknown) -> Any:
    return [_nested(shape[1:], number)] * shape[0] if shape else number

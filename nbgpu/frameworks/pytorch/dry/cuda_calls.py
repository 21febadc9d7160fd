"""Answers `torch.cuda`'s functions as a card would, so that none of them reaches one."""

from __future__ import annotations

import contextlib
import functools
import operator
import types
from typing import Any

import torch

from nbgpu.frameworks.dry.engine import Setting, Stand
from nbgpu.frameworks.dry.trace import Event
from nbgpu.frameworks.pytorch.dry.calls import Calls
from nbgpu.model import Device

#: Ampere, the first with flash attention and bfloat16.
_IMAGINED_CAPABILITY = "8.0"
_IGNORED = str.split("""
    init synchronize manual_seed manual_seed_all seed seed_all set_rng_state set_rng_state_all set_stream
    reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached reset_accumulated_memory_stats
    set_per_process_memory_fraction ipc_collect
""")
_COUNTERS = str.split("""
    memory_allocated max_memory_allocated memory_reserved max_memory_reserved
""")


class _Idle(contextlib.nullcontext):  # type: ignore[type-arg]
    """A stream or an event."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()

    def is_capturing(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: 1.0


def capability_of(device: Device) -> tuple[int, int]:
    major, _, minor = (device.compute_capability or _IMAGINED_CAPABILITY).partition(".")
    return int(major), int(minor or 0)


def answer_for_a_card(setting: Setting, stand: Stand, calls: Calls) -> None:
    run, replacements, device = setting.run, setting.replacements, stand.devices[0]
    total, (major, minor) = device.usable_bytes or 0, capability_of(device)
    properties = types.SimpleNamespace(
        name=device.name, total_memory=total, major=major, minor=minor, multi_processor_count=1
    )
    answers = {
        **dict.fromkeys(_IGNORED),
        **dict.fromkeys(_COUNTERS, 0),
        **dict.fromkeys(("current_stream", "default_stream", "stream", "device", "device_of"), _Idle()),
        "is_available": True,
        "device_count": len(stand.devices),
        "get_device_name": device.name,
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "mem_get_info": (device.room_bytes or 0, total),
        "memory_summary": "",
        "memory_stats": {},
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "get_rng_state_all": [],
        "initial_seed": 0,
    }
    for module in (torch.cuda, torch.cuda.random, torch.cuda.memory, torch.accelerator):
        for name, value in answers.items():
            if not isinstance(getattr(module, name, None), type):
                replacements.answer(module, name, value)
        replacements.wrap(module, "empty_cache", lambda _: run.trace.events.append(Event(None)))
    for kind in (torch.cuda.device, torch.cuda.device_of):
        for method in ("__init__", "__enter__", "__exit__"):
            replacements.answer(kind, method)
    for kind in (torch.cuda.Stream, torch.cuda.Event):
        replacements.wrap(kind, "__new__", lambda *args, **kwargs: _Idle())
    replacements.answer(torch.accelerator, "current_accelerator", torch.device("cuda"))
    for module, name in ((torch.cuda, "current_device"), (torch.accelerator, "current_device_index")):
        replacements.wrap(module, name, lambda _: calls.current_card)
    replacements.wrap(torch.cuda, "set_device", lambda _, it: setattr(calls, "current_card", calls.place_named(it)))
    replacements.wrap(torch, "set_default_device", lambda _, it: setattr(calls, "default_device", it))
    replacements.wrap(torch, "set_default_tensor_type", functools.partial(_set_default_type, calls))
    replacements.wrap(torch.cuda, "_lazy_init", lambda _: run.stop("that call cannot be made without starting CUDA"))
    replacements.wrap(torch, "load", functools.partial(_load, calls))


def _set_default_type(calls: Calls, original: Any, kind: Any) -> None:
    kind = operator.attrgetter(kind.partition(".")[2])(torch) if isinstance(kind, str) else kind
    torch.set_default_dtype(kind.dtype)
    calls.default_device = "cuda" if kind.is_cuda else None


def _load(calls: Calls, original: Any, file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """It would put storages on the card without calling any operator."""
    wanted: dict[int, Any] = {}

    def in_ram(storage: Any, saved_on: str) -> Any:
        is_named = isinstance(map_location, (str, torch.device))
        renamed = map_location.get(saved_on, saved_on) if isinstance(map_location, dict) else saved_on
        wanted[storage._cdata] = "cpu" if callable(map_location) else map_location if is_named else renamed
        return storage

    def placed(value: Any) -> Any:
        if isinstance(value, torch.nn.Module):
            return value._apply(lambda it: it.to(next(iter(wanted.values()), "cpu")))
        if isinstance(value, torch.Tensor):
            return value.to(wanted.get(value.untyped_storage()._cdata, "cpu"))
        if isinstance(value, dict):
            value.update({key: placed(item) for key, item in value.items()})
        return type(value)(map(placed, value)) if type(value) in (list, tuple) else value

    return placed(original(file, in_ram, *args, **kwargs))

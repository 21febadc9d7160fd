"""Puts PyTorch's dry run together, and takes it apart again."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import warnings
from typing import Any, Callable

import torch
import torch.utils.checkpoint

from nbgpu.frameworks.dry.best_fit import peak_in
from nbgpu.frameworks.dry.engine import Change, Engine, Setting, Stand
from nbgpu.frameworks.dry.patching import Replacements
from nbgpu.frameworks.dry.run import Rehearsal
from nbgpu.frameworks.dry.trace import HighWater, plain_peak
from nbgpu.frameworks.pytorch.dry import options
from nbgpu.frameworks.pytorch.dry.allocator import CachingAllocator
from nbgpu.frameworks.pytorch.dry.calls import Calls
from nbgpu.frameworks.pytorch.dry.composites import Composites
from nbgpu.frameworks.pytorch.dry.cuda_calls import answer_for_a_card, capability_of
from nbgpu.frameworks.pytorch.dry.operators import Operators
from nbgpu.frameworks.pytorch.dry.scratch import Scratch, workspace_bytes
from nbgpu.frameworks.pytorch.dry.training import Training
from nbgpu.frameworks.pytorch.dry.twins import Twins

_SETTINGS_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_WITH_HOOKS = ("torch.nn.modules.module", "torch.optim.optimizer")
#: Each has a `_get_` and a `_set_` function in `torch._C`.
_SWITCHES = str.split("""
    cudnn_enabled cudnn_benchmark cudnn_deterministic cudnn_allow_tf32 float32_matmul_precision deterministic_algorithms
""")
#: These write tensors to a file from compiled code.
_SAVING = {"torch.serialization": ("save",), "safetensors.torch": ("save_file", "save_model")}


class PyTorchEngine(Engine):
    def __init__(self, stand: Stand) -> None:
        super().__init__(stand)
        self.arrays = (torch.Tensor,)
        hooks = (
            it for module in _WITH_HOOKS for name, it in vars(sys.modules[module]).items() if name[:8] == "_global_"
        )
        self.shared_state = [torch.default_generator, *hooks]
        accelerate: Any = sys.modules.get("accelerate.state")
        if accelerate is not None:
            kinds = (accelerate.PartialState, accelerate.AcceleratorState, accelerate.GradientState)
            self.shared_state += [kind._shared_state for kind in kinds]
        self._shapes: dict[object, Any] = {}
        self._capability = capability_of(stand.devices[0])
        self._half = torch.bfloat16 if self._capability >= (8, 0) else torch.float16
        self._settings = ",".join(filter(None, map(os.environ.get, _SETTINGS_VARIABLES)))
        has_figures = any(pool is not None and pool.held_bytes for pool in stand.pools)
        is_native = has_figures and torch.cuda.get_allocator_backend() == "native"
        self._segments = torch.cuda.memory_snapshot() if is_native else []

    def perform(self, setting: Setting, work: Callable[[], None]) -> None:
        run, ending = setting.run, setting.replacements
        twins, composites = Twins(run, self.stand.pinned_addresses), Composites(run, self._capability)
        workspace = workspace_bytes(self._capability)
        blocks = (block for segment in self._segments for block in segment["blocks"] if block["state"] != "inactive")
        held = sum(block.get("requested_size") == workspace for block in blocks)
        scratch = Scratch(run, workspace, held, is_here=self.stand.devices[0].uuid is not None)
        operators = Operators(run, twins, scratch, self._shapes)
        calls = Calls(run, twins, operators.can_write)
        calls.current_card = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        ending.callback(operators.put_back)
        _keep_switches(ending)
        with torch._C.DisableTorchFunction():
            setting.rollback.swap_in(twins.stand_in)
        answer_for_a_card(setting, self.stand, calls)
        _keep_checkpoints(setting)
        ending.wrap(torch, "clear_autocast_cache", lambda _: composites.casts.clear())
        # A checkpoint compares devices, which it sees from under the mode in one pass and not in the other.
        checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
        ending.callback(checks.update, dict(checks))
        checks["default"] = checks["none"]
        option = options.BY_KEY[run.variation.option](setting, composites, self._half)
        option.begin()
        training = Training(setting, twins, calls, scratch, option)
        training.follow()
        if self._settings:
            run.note(f"The allocator's settings ({self._settings}) are not modelled.", is_rough=True)
        with composites.in_force(), operators, calls:
            work()
        training.name_blocks()
        run.trace.is_over = True

    def peak(self, run: Rehearsal, room_bytes: int | None) -> HighWater:
        card = run.trace.card or 0
        segments = [segment for segment in self._segments if segment["device"] == card]
        pool = self.stand.pools[card] if card < len(self.stand.pools) else None
        if "expandable_segments:True" in self._settings or (pool and pool.held_bytes and not segments):
            return plain_peak(run.trace, (pool and pool.in_use_bytes) or 0, (pool and pool.held_bytes) or 0, "PyTorch")
        return peak_in(functools.partial(CachingAllocator, segments), run.trace, room_bytes)

    def options(self, run: Rehearsal) -> dict[str, Change]:
        return options.that_apply(run, self._half)


def _keep_switches(ending: Replacements) -> None:
    """The work may set these, and an interrupt may land between a mode's coming off and its going back on."""
    overrides, dispatch = torch.overrides, torch.utils._python_dispatch
    for read, pop, push in (
        (overrides._get_current_function_mode_stack, overrides._pop_mode, overrides._push_mode),
        (dispatch._get_current_dispatch_mode_stack, dispatch._pop_mode, dispatch._push_mode),
    ):
        ending.callback(_restack, read, pop, push, read())
    fast_path = torch.backends.mha
    for read, write in (
        (torch.is_grad_enabled, torch._C._set_grad_enabled),
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.is_autocast_enabled, torch.set_autocast_enabled),
        (fast_path.get_fastpath_enabled, fast_path.set_fastpath_enabled),
        *((getattr(torch._C, f"_get_{name}"), getattr(torch._C, f"_set_{name}")) for name in _SWITCHES),
    ):
        with contextlib.suppress(RuntimeError):  # TF32 has been set by the newer interface
            ending.callback(_reset, read, write, read())
    fast_path.set_fastpath_enabled(False)  # it makes nested tensors, whose shapes are data
    ending.enter_context(warnings.catch_warnings())
    warnings.simplefilter("ignore")
    ending.wrap(torch, "compile", lambda _, model=None, **options: (lambda it: it) if model is None else model)
    if "torch._dynamo" in sys.modules:
        ending.enter_context(torch.compiler.set_stance("force_eager"))


def _reset(read: Any, write: Any, value: object) -> None:
    with contextlib.suppress(RuntimeError):
        if read() != value:
            write(value)


def _restack(read: Any, pop: Any, push: Any, modes: list[object]) -> None:
    for _ in read():
        pop()
    for mode in modes:
        push(mode)


def _keep_checkpoints(setting: Setting) -> None:
    def skipped(*args: object, **kwargs: object) -> None:
        __import__("builtins").__nbgpu_skip__()

    replacements = setting.replacements
    replacements.set(sys.modules["builtins"], "__nbgpu_skip__", setting.files.skip)
    for module, names in _SAVING.items():
        for name in names if module in sys.modules else ():
            replacements.recode(getattr(sys.modules[module], name), skipped.__code__)
    for owner, name in (
        (torch.jit, "save"),
        (torch.jit.ScriptModule, "save"),
        (sys.modules.get("torch.onnx"), "export"),
    ):
        replacements.wrap(owner, name, setting.files.skip)

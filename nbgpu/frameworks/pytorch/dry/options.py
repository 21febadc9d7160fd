"""The ways to need less memory, each done to the work from outside so that a dry run can price it."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any, ContextManager, Iterator

import torch
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from nbgpu.frameworks.dry.engine import ACCUMULATION, Change, Setting
from nbgpu.frameworks.dry.run import Rehearsal
from nbgpu.frameworks.pytorch.dry.composites import Composites

nn = torch.nn
_FEWEST_BLOCKS = 2
_BY_TRANSFORMERS, _BY_BLOCK, _BY_SEGMENT = "transformers", "blocks", "segments"
_CHECKPOINTING = {
    _BY_TRANSFORMERS: "`model.gradient_checkpointing_enable()`",
    _BY_BLOCK: "call each of the model's blocks through `torch.utils.checkpoint.checkpoint`",
    _BY_SEGMENT: "call the model through `checkpoint_sequential`, with about √N segments for N layers",
}


class Plain:
    """The work as it is written. It notes which options would apply."""

    #: Whether loaders that the work makes get a smaller batch too.
    resizes = False

    def __init__(self, setting: Setting, composites: Composites, half: Any) -> None:
        self._run, self._setting, self._composites, self._half = setting.run, setting, composites, half

    def begin(self) -> None:
        self._setting.replacements.wrap(torch.utils.checkpoint.CheckpointFunction, "apply", self._checkpointed)
        self._setting.replacements.wrap(torch.utils.checkpoint, "_get_autocast_kwargs", self._checkpointed)

    def call_model(self, original: Any, model: Any, args: Any, kwargs: Any) -> Any:
        first = next(model.parameters(), None)
        if first is not None and first.dtype is torch.float32:
            self._run.traits.add("float32")
        if len(self._run.trace.models_called) < 8 and torch.is_grad_enabled():
            self._run.traits.add(_way_to_checkpoint(model))
        return original(model, *args, **kwargs)

    def call_part(self, original: Any, part: Any, args: Any, kwargs: Any) -> Any:
        return original(part, *args, **kwargs)

    def outside_forward(self) -> ContextManager[None]:
        return contextlib.nullcontext()

    def begin_step(self, optimiser: Any, ending: contextlib.ExitStack) -> None:
        pass

    def note_state(self, optimiser: Any) -> None:
        weight, state = max(optimiser.state.items(), key=lambda it: it[0].numel(), default=(None, {}))
        if weight is not None and any(getattr(it, "shape", None) == weight.shape for it in state.values()):
            self._run.traits.add("heavy state")

    def _checkpointed(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._run.traits.add("checkpoints")
        return original(*args, **kwargs)


class MixedPrecision(Plain):
    def call_model(self, original: Any, model: Any, args: Any, kwargs: Any) -> Any:
        """It stays on afterwards, for the loss."""
        self._composites.imposed = self._half
        return original(model, *args, **kwargs)

    @contextlib.contextmanager
    def outside_forward(self) -> Iterator[None]:
        self._composites.imposed = None
        self._composites.casts.clear()
        yield


class Checkpointing(Plain):
    def begin(self) -> None:
        self._blocks: set[int] = set()
        self._prepared: set[int] = set()

    def call_model(self, original: Any, model: Any, args: Any, kwargs: Any) -> Any:
        way = _way_to_checkpoint(model) if torch.is_grad_enabled() else ""
        if way == _BY_SEGMENT:
            return checkpoint_sequential(model, round(math.sqrt(len(model))), *args, use_reentrant=False)
        if way == _BY_BLOCK:
            self._blocks.update(map(id, _blocks_of(model)))
        elif way and id(model) not in self._prepared:
            self._prepared.add(id(model))
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return original(model, *args, **kwargs)

    def call_part(self, original: Any, part: Any, args: Any, kwargs: Any) -> Any:
        if id(part) not in self._blocks or not torch.is_grad_enabled():
            return original(part, *args, **kwargs)
        return checkpoint(functools.partial(original, part, **kwargs), *args, use_reentrant=False)


class LighterOptimiser(Plain):
    def begin(self) -> None:
        for optimiser in self._setting.rollback.instances_of(torch.optim.Optimizer):
            optimiser.state.clear()

    def begin_step(self, optimiser: Any, ending: contextlib.ExitStack) -> None:
        """Adafactor takes the step, and the user's own then finds no weights."""
        groups = optimiser.param_groups
        if "_nbgpu_lighter" not in vars(optimiser):
            optimiser._nbgpu_lighter = torch.optim.Adafactor([it for group in groups for it in group["params"]])
        torch.optim.Adafactor.step.__wrapped__(optimiser._nbgpu_lighter)
        optimiser.param_groups = []
        ending.callback(setattr, optimiser, "param_groups", groups)


class Accumulation(Plain):
    """The batch is made smaller elsewhere. Gradients then stay on the card during a forward pass."""

    resizes = True

    def begin(self) -> None:
        for kind in (torch.optim.Optimizer, nn.Module):
            self._setting.replacements.answer(kind, "zero_grad")


BY_KEY: dict[str | None, type[Plain]] = {
    None: Plain,
    "mixed precision": MixedPrecision,
    "checkpointing": Checkpointing,
    "lighter optimiser": LighterOptimiser,
    ACCUMULATION: Accumulation,
}


def that_apply(run: Rehearsal, half: Any) -> dict[str, Change]:
    traits, trains, found = run.traits, run.trace.backward_passes > 0, {}
    way = next((way for way in _CHECKPOINTING if way in traits), None)
    if trains and way and "checkpoints" not in traits:
        found["checkpointing"] = Change(f"Gradient checkpointing: {_CHECKPOINTING[way]}", False)
    if run.trace.steps:
        found[ACCUMULATION] = Change("Gradient accumulation", False)
    if "float32" in traits and "autocast" not in traits:
        label = f'Mixed precision: run the model and its loss under `torch.autocast("cuda", {half})`'
        found["mixed precision"] = Change(label, True)
    if "heavy state" in traits:
        found["lighter optimiser"] = Change("A lighter optimiser: `torch.optim.Adafactor`", True)
    return found


def _way_to_checkpoint(model: Any) -> str:
    if getattr(model, "supports_gradient_checkpointing", False):
        return _BY_TRANSFORMERS
    if len(_blocks_of(model)) >= _FEWEST_BLOCKS:
        return _BY_BLOCK
    return _BY_SEGMENT if isinstance(model, nn.Sequential) and len(model) >= 2 * _FEWEST_BLOCKS else ""


def _blocks_of(module: Any) -> list[Any]:
    """The outermost items of lists that are made of several layers, and are no mere list of such items themselves."""
    found = []
    for child in module.children():
        inside = _blocks_of(child)
        is_item = isinstance(module, (nn.Sequential, nn.ModuleList)) and next(child.children(), None) is not None
        is_list = isinstance(child, nn.ModuleList) or (type(child) is nn.Sequential and bool(inside))
        found += [child] if is_item and not is_list else inside
    return found

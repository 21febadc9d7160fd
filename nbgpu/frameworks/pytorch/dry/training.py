"""Follows the work's models, backward passes, optimisers and loaders: to name its blocks, and to end its loops."""

from __future__ import annotations

import contextlib
import copy
import weakref
from typing import Any, Iterator

import torch
from torch.optim import optimizer as optimisers
from torch.utils.data import DataLoader

from nbgpu.frameworks.dry import loops
from nbgpu.frameworks.dry.engine import Setting
from nbgpu.frameworks.pytorch.dry.calls import Calls
from nbgpu.frameworks.pytorch.dry.options import Plain
from nbgpu.frameworks.pytorch.dry.scratch import Scratch
from nbgpu.frameworks.pytorch.dry.twins import Twins, label, memory_of
from nbgpu.model import Category

Module, Optimizer = torch.nn.Module, torch.optim.Optimizer


class Training:
    def __init__(self, setting: Setting, twins: Twins, calls: Calls, scratch: Scratch, option: Plain) -> None:
        self._run, self._trace, self._setting = setting.run, setting.run.trace, setting
        self._twins, self._calls, self._scratch, self._option = twins, calls, scratch, option
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()
        self._old_loaders = {id(it) for it in setting.rollback.instances_of(DataLoader)}
        self._step = contextlib.ExitStack()
        self._peak_at_last_step = 0
        #: A forward or a backward one. An optimiser's step may call a closure that makes both.
        self._is_in_a_pass = False

    def follow(self) -> None:
        replacements = self._setting.replacements
        self._trace.has_optimiser = bool(self._setting.rollback.instances_of(Optimizer))
        replacements.wrap(Module, "__call__", self._call_model)
        replacements.wrap(torch.autograd, "_engine_run_backward", self._backward)
        replacements.wrap(torch.nn.Parameter, "__new__", self._new_parameter)
        for kind in (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer):
            replacements.wrap(kind, "__new__", lambda new, *args, **kwargs: self._twins.lazy_like(new(*args, **kwargs)))
        for name in ("_apply", "train"):
            replacements.wrap(Module, name, self._refuse_script)
        replacements.wrap(Optimizer, "__init__", self._new_optimiser)
        replacements.wrap(DataLoader, "__iter__", self._batches)
        replacements.answer(torch.nn.RNNBase, "flatten_parameters")
        replacements.wrap(torch.nn.DataParallel, "forward", self._in_parallel)
        replacements.callback(optimisers.register_optimizer_step_pre_hook(self._begin_step).remove)
        replacements.callback(optimisers.register_optimizer_step_post_hook(self._end_step).remove)
        self.name_blocks()

    def name_blocks(self) -> None:
        with torch._C.DisableTorchFunction():
            for name, value in reversed(list(self._setting.variables().items())):
                if issubclass(type(value), Module):
                    self._models.add(value)
                    _name_model(value, name)
                elif issubclass(type(value), Optimizer):
                    _name_state(value, name)
                elif issubclass(type(value), torch.Tensor) and value.is_meta:
                    block = getattr(memory_of(value), "block", None)
                    if block is not None and block.category is Category.DATA and name[:1] != "_":
                        block.name = name

    @contextlib.contextmanager
    def _making(self, category: Category) -> Iterator[None]:
        earlier, self._twins.category = self._twins.category, category
        outside = self._is_in_a_pass, self._run.is_sure
        self._is_in_a_pass, self._run.is_sure = category is Category.ACTIVATIONS, category is Category.OPTIMIZER
        self._trace.depth += 1
        try:
            yield
        finally:
            self._is_in_a_pass, self._run.is_sure = outside
            self._trace.depth -= 1
            self._twins.category = earlier

    def _refuse_script(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(model, torch.jit.ScriptModule):
            self._run.stop("a TorchScript module keeps its state where it could not be put back")
        return original and original(model, *args, **kwargs)

    def _call_model(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        self._refuse_script(None, model)
        if self._is_in_a_pass:
            return self._option.call_part(original, model, args, kwargs)
        self._trace.models_called.append(id(model))
        self._run.on_leak()
        if model not in self._models:
            self._models.add(model)
            _name_model(model, None)
            self.name_blocks()
        with self._making(Category.ACTIVATIONS):
            result = self._option.call_model(original, model, args, kwargs)
        if torch.is_grad_enabled() and not self._trace.depth:  # what follows is the loss
            self._twins.category = Category.ACTIVATIONS
        return result

    def _backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """`Tensor.backward` has taken the mode off, and hooks and checkpoints run the user's code again."""
        earlier, self._scratch.is_in_backward = self._scratch.is_in_backward, True
        try:
            with self._making(Category.ACTIVATIONS), self._option.outside_forward(), self._calls:
                return original(*args, **kwargs)
        finally:
            self._scratch.is_in_backward = earlier
            if not earlier:
                self._trace.backward_passes += 1
                self._twins.category = Category.OPTIMIZER if self._trace.depth else Category.DATA
                self._name_gradients()

    def _name_gradients(self) -> None:
        with torch._C.DisableTorchFunction():
            for weight in {it for model in self._models for it in model.parameters() if it.grad is not None}:
                block = getattr(memory_of(weight), "block", None)
                label(weight.grad, Category.GRADIENTS, block and block.name)

    def _new_parameter(self, original: Any, kind: type, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        twin = self._calls.as_twin(torch.empty(0) if data is None else data)
        with torch._C.DisableTorchFunction():
            return original(kind, twin, *args, **kwargs)

    def _new_optimiser(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._trace.has_optimiser = True
        original(*args, **kwargs)

    def _begin_step(self, optimiser: Any, args: Any, kwargs: Any) -> None:
        self._step.close()
        self._step.enter_context(self._making(Category.OPTIMIZER))
        self._step.enter_context(self._option.outside_forward())
        self._option.begin_step(optimiser, self._step)

    def _end_step(self, optimiser: Any, args: Any, kwargs: Any) -> None:
        self._step.close()
        if self._trace.steps < 2:
            _name_state(optimiser, None)
            self.name_blocks()
        self._option.note_state(optimiser)
        peak_before, self._peak_at_last_step = self._peak_at_last_step, self._trace.peak_bytes
        loops.after_step(self._run, peak_before)

    def _batches(self, original: Any, loader: Any) -> Any:
        """Workers would be forked with twins in them, and pinned memory needs a context."""
        plain = copy.copy(loader)
        vars(plain).update(num_workers=0, pin_memory=False, persistent_workers=False, timeout=0)
        old, new = self._run.variation.batches or (None, None)
        if old is not None and loader.batch_size == old and (id(loader) in self._old_loaders or self._option.resizes):
            sampler = copy.copy(loader.batch_sampler)
            sampler.batch_size = new
            vars(plain).update(batch_sampler=sampler, batch_size=new)
            self._run.traits.add("resized loader")
        self._run.loader_batch = self._run.loader_batch or loader.batch_size
        try:
            length = len(plain)
        except TypeError:
            length = None
        return loops.Loop(self._run, original(plain), length, is_users=False)

    def _in_parallel(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if len(model.device_ids) > 1:
            self._run.stop("the work uses several cards, and an estimate is for one")
        args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cuda, (args, kwargs))
        return model.module(*args, **kwargs)


def _name_model(model: Any, name: str | None) -> None:
    with torch._C.DisableTorchFunction():
        for tensor in (*model.parameters(), *model.buffers()):
            label(tensor, Category.WEIGHTS, name)
            if tensor.is_leaf and tensor.grad is not None:
                label(tensor.grad, Category.GRADIENTS, name)


def _name_state(optimiser: Any, name: str | None) -> None:
    with torch._C.DisableTorchFunction():
        for state in optimiser.state.values():
            for value in state.values() if isinstance(state, dict) else ():
                if isinstance(value, torch.Tensor):
                    label(value, Category.OPTIMIZER, name)

"""The steps of a model that has failed, with a batch of another size and a typical loss."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch.utils import _pytree as trees

from nbgpu.frameworks.dry.run import Rehearsal


def take_steps(run: Rehearsal, model: Any, inputs: Any, written: int, optimisers: Sequence[Any]) -> None:
    def is_batch(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.shape[:1] == (written,)

    def resized(like: Any) -> Any:
        return like.new_empty((run.variation.value, *like.shape[1:])) if is_batch(like) else like

    if not any(map(is_batch, trees.tree_leaves(inputs))):
        run.stop("no input has the batch as its first dimension")
    for _ in range(2 if optimisers else 1):
        args, kwargs = trees.tree_map(resized, inputs)
        with torch.set_grad_enabled(bool(optimisers)):
            result = model(*args, **kwargs)
        if optimisers:  # the gradients stay during the next forward pass, as they may in the user's loop
            _loss_of(result).backward()
        for optimiser in optimisers:
            optimiser.step()


def _loss_of(result: Any) -> Any:
    found = [it for it in trees.tree_leaves(result) if isinstance(it, torch.Tensor) and it.requires_grad]
    return found[0] if found[0].dim() == 0 else found[0].float().log_softmax(-1).sum()

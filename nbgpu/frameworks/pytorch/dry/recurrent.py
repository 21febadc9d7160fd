"""Recurrent cells and layers, by what CUDA's fused cells keep for each row. cuDNN's layers keep less."""

from __future__ import annotations

from typing import Any

import torch

#: In widths of the hidden state: the gates, and all that is kept, which is both products and the kernel's workspace.
_WIDTHS = {"lstm": (4, 12), "gru": (3, 11), "rnn": (1, 2)}
CELLS = ("lstm_cell", "gru_cell")
LAYERS = tuple(f"{name}.{form}" for name in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data"))


class _Fused(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, kept: int, passing: int, shapes: list[Any], *inputs: Any) -> Any:
        context.passing = passing
        context.save_for_backward(inputs[0].new_empty(kept), *inputs)
        return tuple(map(inputs[0].new_empty, shapes))

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        kept, *inputs = context.saved_tensors
        of_the_gates = kept.new_empty(context.passing)
        results = [torch.empty_like(it) if wanted else None for it, wanted in zip(inputs, context.needs_input_grad[3:])]
        del of_the_gates
        return (None, None, None, *results)


def cell(name: str, rows: Any, state: Any, *weights: Any) -> Any:
    states = list(state) if name == "lstm_cell" else [state]
    gates, kept = (width * states[0].numel() for width in _WIDTHS[name.partition("_")[0]])
    given = [it for it in weights if it is not None]
    results = _Fused.apply(kept, 2 * gates, [it.shape for it in states], rows, *states, *given)
    return results if name == "lstm_cell" else results[0]


def layers(name: str, rows: Any, *arguments: Any) -> Any:
    state, weights, _, count, _, _, is_two_way = arguments[name.endswith(".data") :][:7]
    states = list(state) if name.startswith("lstm") else [state]
    gates, kept = _WIDTHS[name.partition(".")[0].partition("_")[0]]
    directions = 1 + is_two_way
    each = rows.numel() // rows.shape[-1] * directions * states[-1].shape[-1]
    is_recorded = torch.is_grad_enabled() and any(it.requires_grad for it in (rows, *weights))
    shapes = [(*rows.shape[:-1], directions * states[0].shape[-1]), *(it.shape for it in states)]
    all_kept = each * (count * (kept + len(states) + 1) if is_recorded else gates + 1)
    return _Fused.apply(all_kept, each * 2, shapes, rows, *states, *weights)

"""Picks the kernel that `scaled_dot_product_attention` would use on a card."""

from __future__ import annotations

from typing import Any

import torch

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_WIDEST_FLASH_HEAD = 256
_ALIGNMENT = 8
#: Where the memory-efficient kernel is first known to take fewer heads of keys than of queries.
_EFFICIENT_SHARES_HEADS = torch.__version__ >= (2, 14)


def as_on_a_card(
    capability: tuple[int, int],
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    three, switches, is_ampere = (query, key, value), torch.backends.cuda, capability >= (8, 0)
    mask = attn_mask
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, query.new_zeros(()), query.new_full((), -torch.inf))
    is_dense = all(
        it.dim() == 4 and it.stride(-1) == 1 and it.shape[0] == query.shape[0] and it.numel() for it in three
    )
    has_equal_heads = is_dense and query.shape[1] == key.shape[1] == value.shape[1]
    width = query.shape[-1]
    if (
        switches.flash_sdp_enabled()
        and is_ampere
        and (has_equal_heads or (is_dense and enable_gqa))
        and mask is None
        and query.dtype in _HALVES
        and width == value.shape[-1] <= _WIDEST_FLASH_HEAD
        and (not is_causal or query.shape[2] == key.shape[2])
    ):
        padded = (_padded(it) for it in three)
        return aten._scaled_dot_product_flash_attention(*padded, dropout_p, is_causal, scale=scale)[0][..., :width]
    step = _ALIGNMENT if query.dtype in _HALVES else _ALIGNMENT // 2
    if (
        switches.mem_efficient_sdp_enabled()
        and (has_equal_heads or (is_dense and enable_gqa and _EFFICIENT_SHARES_HEADS))
        and query.dtype in (torch.float32, *_HALVES[: 1 + is_ampere])
        and width % step == value.shape[-1] % step == 0
    ):
        if mask is not None:
            is_aligned = mask.stride(-1) == 1 and not any(it % _ALIGNMENT for it in mask.stride()[:-1])
            mask = (mask if is_aligned else _padded(mask)[..., : mask.shape[-1]]).expand(*query.shape[:3], key.shape[2])
        trains = torch.is_grad_enabled() and any(it.requires_grad for it in three)
        return aten._scaled_dot_product_efficient_attention(*three, mask, trains, dropout_p, is_causal, scale=scale)[0]
    plain = aten._scaled_dot_product_attention_math
    return plain(*three, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def _padded(tensor: Any) -> Any:
    missing = -tensor.shape[-1] % _ALIGNMENT
    return torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor

"""`torch.nn.functional.scaled_dot_product_attention`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..api import attention
from ..errors import UnsupportedError
from .arguments import number


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's function on our kernels. As there, `is_causal` aligns the first query with the first key."""
    return sdpa_through(attention, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def sdpa_through(
    attend: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """`attend` takes the arguments of `attention`."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        if x.is_nested:
            raise UnsupportedError(f"{name} is a nested tensor: give its values and offsets to varlen_attention")
    batch, kv_batch, value_batch = [*query.shape][:-2], [*key.shape][:-2], [*value.shape][:-2]  # Size slices slowly
    if kv_batch != value_batch or (batch != kv_batch and not (enable_gqa and _only_heads_differ(batch, kv_batch))):
        query, key, value = _broadcast(query, key, value, enable_gqa)

    dropout_p, scale = number("dropout_p", dropout_p), None if scale is None else number("scale", scale)
    options: dict[str, Any] = {"causal": is_causal, "q_offset": 0} if is_causal else {}
    if attn_mask is not None:
        options = {**options, **_mask_options(attn_mask, is_causal)}
    if dropout_p == 1:
        return attend(query, key, value, scale=scale, **options) * 0
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be between 0 and 1, got {dropout_p!r}")
    return attend(query, key, value, scale=scale, dropout=dropout_p, **options)


def _only_heads_differ(batch: list[int], kv_batch: list[int]) -> bool:
    return len(batch) == len(kv_batch) and batch[:-1] == kv_batch[:-1]


def _broadcast(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Views with the same batch axes. Heads that key and value share among queries stay shared."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.ndim < 2:
            raise ValueError(f"{name} must be [..., T, D], got shape {tuple(x.shape)}")
    query, key, value = (x if x.ndim > 2 else x.unsqueeze(0) for x in (query, key, value))
    counts = [x.shape[-3] for x in (query, key, value)]
    heads = counts[0] if enable_gqa or counts[0] != 1 else max(counts)
    for name, count in (("key", counts[1]), ("value", counts[2])):
        if count not in (1, heads) and not (enable_gqa and count and heads % count == 0):
            expected = f"a divisor of {heads}" if enable_gqa else f"1 or {heads} without enable_gqa"
            raise ValueError(f"the heads of {name} must be {expected}, got {count}")
    kv_heads = counts[1] if counts[1] == counts[2] else math.lcm(*counts[1:])
    leads = [tuple(x.shape[:-3]) for x in (query, key, value)]
    try:
        lead = torch.broadcast_shapes(*leads)
    except RuntimeError:
        raise ValueError(f"the batch axes of query, key and value must broadcast, got {leads}") from None

    def expanded(x: Tensor, count: int) -> Tensor:
        if x.shape[-3] not in (1, count):
            x = x.repeat_interleave(count // x.shape[-3], -3)
        return x.expand(*lead, count, -1, -1)

    return expanded(query, heads), expanded(key, kv_heads), expanded(value, kv_heads)


def _mask_options(attn_mask: Any, is_causal: bool) -> dict[str, Any]:
    if not isinstance(attn_mask, Tensor):
        raise TypeError(f"attn_mask must be a tensor, got {type(attn_mask).__name__}")
    if type(attn_mask).__name__ == "CausalBias":  # it holds no values; importing its module would import Dynamo
        if is_causal:
            raise ValueError("is_causal cannot be given with a CausalBias as attn_mask")
        return {"causal": True, "q_offset": 0 if attn_mask.variant.name == "UPPER_LEFT" else None}
    if attn_mask.dtype == torch.bool:
        return {"mask": attn_mask}
    if not attn_mask.is_floating_point():
        raise TypeError(f"attn_mask must be boolean or float, got {attn_mask.dtype}")
    return {"bias": attn_mask}

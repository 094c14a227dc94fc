"""FlashAttention-2's `flash_attn_func` and `flash_attn_varlen_func`."""

import math
from typing import Any

from torch import Tensor

from ..api import attention, varlen_attention
from ..errors import UnsupportedError
from .arguments import number


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """FlashAttention-2's function on our kernels. Tensors are `[B, T, H, D]`; -1 is an open side of the window.

    The fourth argument is dropout. FlashAttention-3 has the scale there: pass that as `softmax_scale=`.
    """
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    result = attention(q, k, v, layout="bthd", **options)
    return _with_probs(*result) if return_attn_probs else result


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on packed `[total, H, D]` tensors. Our kernels need no bound, so any `max_seqlen_*` holds."""
    if block_table is not None:
        raise UnsupportedError("block_table is not supported: gather the pages into packed k and v")
    options = _options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    result = varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    return _with_probs(*result) if return_attn_probs else result


def _options(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
) -> dict[str, Any]:
    if return_attn_probs and dropout_p:
        raise UnsupportedError("return_attn_probs is not supported with dropout: the dropped weights are never stored")
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {window_size!r}")
    left, right = number("window_size[0]", window_size[0]), number("window_size[1]", window_size[1])
    softcap = number("softcap", softcap)
    return {
        "dropout": number("dropout_p", dropout_p),
        "scale": None if softmax_scale is None else number("softmax_scale", softmax_scale),
        "causal": causal,
        "window": (None if left < 0 else left, None if right < 0 else right),
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": alibi_slopes,
        "deterministic": deterministic,
        "return_lse": return_attn_probs,
    }


def _with_probs(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """FlashAttention marks a row without keys by +inf, and without dropout its third result is empty."""
    return out, lse.masked_fill(lse == -math.inf, math.inf), out.new_empty(0)

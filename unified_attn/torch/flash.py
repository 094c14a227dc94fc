"""FlashAttention-2's `flash_attn_func`, `flash_attn_varlen_func` and `flash_attn_with_kvcache`."""

import math
from typing import Any

from torch import Tensor

from ..api import attention, varlen_attention
from ..errors import UnsupportedError
from . import kvcache
from .arguments import integers, number
from .counted import counted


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
    options = flash_options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    result = counted(attention, q, k, v, layout="bthd", **options)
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
    options = flash_options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    if block_table is None:
        result = counted(varlen_attention, q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    else:
        batch = kvcache.batch_of(q, cu_seqlens_q)
        cache = kvcache.Cache.of(k, v, batch, "block_table", block_table)
        result = cache.attend(q, cu_seqlens_q, integers("cu_seqlens_k", cu_seqlens_k, q, batch + 1).diff(), options)
    return _with_probs(*result) if return_attn_probs else result


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the caches at `cache_seqlens`, and attends to the caches. There is no gradient.

    `num_splits` is a hint that our kernels do not need.
    """
    options = flash_options(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, False, return_softmax_lse)
    cache = kvcache.Cache.of(k_cache, v_cache, kvcache.batch_of(q), "block_table", block_table, cache_batch_idx)
    rotary = kvcache.Rotary(rotary_cos, rotary_sin, rotary_interleaved)
    result = kvcache.step(q, cache, k, v, cache_seqlens, cache_leftpad, rotary, options)
    return _with_probs(*result)[:2] if return_softmax_lse else result


def flash_options(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
) -> dict[str, Any]:
    """FlashAttention's arguments as those of `attention`."""
    if return_attn_probs and dropout_p:
        raise UnsupportedError("return_attn_probs is not supported with dropout: the dropped weights are never stored")
    if isinstance(window_size, Tensor) and window_size.shape == (2,):
        window_size = window_size.tolist()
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

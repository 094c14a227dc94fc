"""FlashAttention-3's `flash_attn_interface`, on any backend. It has no dropout, so the fourth argument is the scale.

`num_splits`, `pack_gqa`, `sm_margin`, `max_seqlen_*` and the scheduler's metadata are hints that we do not need.
"""

from typing import Any

import torch
from torch import Tensor

from ..api import attention, merge_attention, varlen_attention
from ..errors import UnsupportedError
from ..torch import kvcache
from ..torch.arguments import heads_of_qkv, integers, tensor, unstacked
from ..torch.counted import counted
from ..torch.flash import flash_options
from ..torch.spans import Spans, attend_to_spans

__version__ = "3.0.0"  # the release whose interface this is

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on `[B, T, H, D]`. With `return_attn_probs` the result is `(out, lse)`."""
    _refuse(q_descale, k_descale, v_descale, attention_chunk)
    options = flash_options(0.0, softmax_scale, causal, window_size, softcap, None, deterministic, return_attn_probs)
    q, k = kvcache.with_value_queries(q, k, v, qv)
    return counted(attention, q, k, v, layout="bthd", **options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `[B, T, 3, H, D]`, or with `num_heads_q` on `[B, T, H + 2 * Hkv, D]`."""
    _refuse(q_descale, k_descale, v_descale, attention_chunk)
    options = flash_options(0.0, softmax_scale, causal, window_size, softcap, None, deterministic, return_attn_probs)
    if getattr(qkv, "ndim", 5) == 5:
        parts = unstacked("qkv", qkv, 5, 3)
    else:
        heads, kv_heads = heads_of_qkv(qkv, num_heads_q)
        parts = qkv.split([heads, kv_heads, kv_heads], 2)
    return counted(attention, *parts, layout="bthd", **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """On packed `[total, H, D]`. `seqused_*` say how many of each sequence's tokens count; other queries give zeros."""
    _refuse(q_descale, k_descale, v_descale, attention_chunk)
    options = flash_options(0.0, softmax_scale, causal, window_size, softcap, None, deterministic, return_attn_probs)
    q, k = kvcache.with_value_queries(q, k, v, qv)
    if seqused_q is None and seqused_k is None:
        return counted(varlen_attention, q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    batch = kvcache.batch_of(q, cu_seqlens_q)

    def spans(side: str, cu_seqlens: Any, used: Any) -> Spans:
        used = None if used is None else integers(f"seqused_{side}", used, q, batch)
        return Spans.packed(integers(f"cu_seqlens_{side}", cu_seqlens, q, batch + 1), used)

    return attend_to_spans(q, k, v, spans("q", cu_seqlens_q, seqused_q), spans("k", cu_seqlens_k, seqused_k), options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """As in FlashAttention-2, and queries and new keys may be packed.

    With `return_softmax_lse`, two empty tensors follow `out` and `lse`, where FlashAttention has its partial sums.
    """
    _refuse(q_descale, k_descale, v_descale, attention_chunk)
    options = flash_options(0.0, softmax_scale, causal, window_size, softcap, None, False, return_softmax_lse)
    batch = kvcache.batch_of(q, cu_seqlens_q)
    cache = kvcache.Cache.of(k_cache, v_cache, batch, "page_table", page_table, cache_batch_idx)
    rotary = kvcache.Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens)
    packing = cu_seqlens_q, cu_seqlens_k_new
    result = kvcache.step(q, cache, k, v, cache_seqlens, cache_leftpad, rotary, options, qv, *packing)
    return (*result, result[1].new_empty(0), result[1].new_empty(0)) if return_softmax_lse else result


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges `[parts, B, T, H, D]` by `[parts, B, T, H]`. The result's `lse` is `[B, T, H]`."""
    outs, lses = tensor("out_partial", out_partial, 5), tensor("lse_partial", lse_partial, 4)
    if out is not None and tensor("out", out, 4).shape != outs.shape[1:]:
        raise ValueError(f"out must have the shape of one part, {tuple(outs.shape[1:])}, got {tuple(out.shape)}")
    merged, lse = merge_attention(outs, lses.transpose(2, 3), layout="bthd")
    return merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged), lse.transpose(1, 2)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty tensor: our kernels share out their work themselves."""
    return tensor("cache_seqlens", cache_seqlens, 1).new_empty(0, dtype=torch.int32)


def _refuse(q_descale: Any, k_descale: Any, v_descale: Any, attention_chunk: int) -> None:
    for name, descale in (("q_descale", q_descale), ("k_descale", k_descale), ("v_descale", v_descale)):
        if descale is not None:
            raise UnsupportedError(f"{name} is not supported, as there are no fp8 kernels: pass dequantized tensors")
    if attention_chunk:
        raise UnsupportedError(
            "attention_chunk is not supported: give the chunks to flash_attn_varlen_func as sequences"
        )

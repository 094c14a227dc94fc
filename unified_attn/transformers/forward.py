"""The function that a model's attention layers call."""

from typing import Any

import torch
from torch import Tensor

from ..api import attention, varlen_attention
from ..errors import UnsupportedError
from . import batching
from .masks import CompiledMask, LazyMask
from .patterns import Pattern, has_room_for_blocks

_REFUSED = ("output_attentions", "head_mask", "indices", "block_indices")


def attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, H, T, D]` tensors and returns `[B, T, H, Dv]`. `kwargs` also holds much that is meant for others."""
    for name in _REFUSED:
        if kwargs.get(name) is not None and kwargs[name] is not False:
            raise UnsupportedError(f"{name} is not supported by unified_attn: use attn_implementation='eager'")
    sinks = kwargs.get("s_aux") if kwargs.get("sinks") is None else kwargs["sinks"]
    shared: dict[str, Any] = {"scale": scaling, "dropout": dropout, "softcap": kwargs.get("softcap"), "sinks": sinks}
    if kwargs.get("read_index") is not None or kwargs.get("block_table") is not None:
        return batching.attend(module, query, key, value, kwargs, **shared), None
    if query.shape[0] == 1 != key.shape[0]:  # learned queries, shared by the batch
        query = query.expand(key.shape[0], -1, -1, -1)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    cu_seqlens_q, cu_seqlens_k = kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k")
    pattern = _visible_keys(module, attention_mask, q.shape[1], k.shape[1], kwargs)
    if pattern.cu_seqlens is not None:
        cu_seqlens_q = cu_seqlens_k = pattern.cu_seqlens
    elif pattern.within_sequences is not None and cu_seqlens_q is not None and cu_seqlens_k is not None:
        pattern = Pattern(pattern.within_sequences)
    options = dict(pattern.options)
    if (bias := kwargs.get("position_bias")) is not None:
        options["bias"] = bias + options["bias"] if "bias" in options else bias

    if cu_seqlens_q is not None and cu_seqlens_k is not None:
        if "mask" not in options and "bias" not in options and "kv_lengths" not in options:
            options.pop("q_offset", None)  # each sequence's last query meets its last key
            q, k, v = (x.flatten(0, 1) for x in (q, k, v))
            out = varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **shared, **options)
            return out.unflatten(0, (query.shape[0], -1)), None
        options["mask"] = _kept_apart(pattern, _sequence_of(q, cu_seqlens_q), _sequence_of(k, cu_seqlens_k))
    return attention(q, k, v, layout="bthd", **shared, **options).contiguous(), None


def _visible_keys(module: Any, mask: Tensor | None, q_len: int, kv_len: int, kwargs: dict[str, Any]) -> Pattern:
    """A mask says all there is to say. Without one, the layer's own flags do."""
    if isinstance(mask, (LazyMask, CompiledMask)):
        if mask.pattern is not None and mask.shape[-2:] == (q_len, kv_len):
            return mask.pattern
        mask = mask.build() if isinstance(mask, LazyMask) else mask.dense
    if mask is not None:
        if mask.ndim == 2:
            raise ValueError(f"attention_mask must broadcast against [B, H, Tq, Tk], got shape {tuple(mask.shape)}")
        return Pattern({"bias" if mask.is_floating_point() else "mask": mask})

    options: dict[str, Any] = {}
    causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    if causal and q_len > 1:
        options = {"causal": True, "q_offset": 0}  # more keys than queries are the empty end of a static cache
    if (window := kwargs.get("sliding_window")) is not None and kv_len > window:
        options["window"] = (window - 1, window - 1)
    return Pattern(options)


def _kept_apart(pattern: Pattern, of_queries: Tensor, of_keys: Tensor) -> Any:
    """The pattern's mask, less the keys of other sequences. It is dense if that one is."""
    mask, keep = pattern.options.get("mask"), pattern.keep
    is_dense = isinstance(mask, Tensor) and (mask.ndim != 4 or mask.shape[1:3] != (1, 1))
    if keep is None and (
        is_dense or not has_room_for_blocks(of_queries.shape[0], of_queries.shape[1], of_keys.shape[1])
    ):
        together = of_queries[:, None, :, None] == of_keys[:, None, None, :]
        return together if mask is None else together & mask

    def apart(b: Any, h: Any, i: Any, j: Any) -> Any:
        together = of_queries[b, i] == of_keys[b, j]
        if keep is not None:
            return together & keep(b, h, i, j)
        return together if mask is None else together & (mask[b, 0, 0, j] != 0)

    return apart


def _sequence_of(x: Tensor, cu_seqlens: Tensor) -> Tensor:
    """`[B, T]`: the sequence that each token of `x` belongs to."""
    tokens = torch.arange(x.shape[0] * x.shape[1], device=x.device)
    return torch.bucketize(tokens, cu_seqlens.to(x.device), right=True).view(x.shape[:2])

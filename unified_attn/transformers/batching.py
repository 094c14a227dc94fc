"""Continuous batching (`generate_batch`): packed queries over transformers' paged cache."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..api import attention, varlen_attention
from ..errors import UnsupportedError
from ..torch.kvcache import Cache


@functools.cache
def admit(name: str) -> None:
    """transformers has no hook here: it lists the implementations that it batches with, and switches from others."""
    manager = _found("continuous_api", "ContinuousBatchingManager")
    _skip_for(name, manager, "switch_to_cb_friendly_attn", lambda self, model, *_, **__: model.config)

    # Only a cache that takes the layer's keywords as one argument puts its pages among them.
    update = getattr(_found("cache", "PagedAttentionCache"), "update", None)
    keywords = update and inspect.signature(update).parameters.get("kwargs")
    if keywords and keywords.kind != keywords.VAR_KEYWORD:
        _skip_for(name, _found("initialization"), "ensure_block_table_is_available", lambda config, *_, **__: config)


def _found(module: str, name: str | None = None) -> Any:
    """None in a release that lacks it."""
    try:
        found = importlib.import_module(f"transformers.generation.continuous_batching.{module}")
    except ImportError:
        return None
    return found if name is None else getattr(found, name, None)


def _skip_for(implementation: str, owner: Any, name: str, config_of: Callable[..., Any]) -> None:
    """The function does nothing for a model with this implementation, and what it did for any other."""
    if original := getattr(owner, name, None):

        @functools.wraps(original)
        def unless_ours(*args: Any, **kwargs: Any) -> None:
            if config_of(*args, **kwargs)._attn_implementation != implementation:
                original(*args, **kwargs)

        setattr(owner, name, unless_ours)


def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, kwargs: dict[str, Any], **options: Any) -> Tensor:
    """From `[1, H, T, D]` tensors to `[1, T, H, Dv]`. Any mask only repeats what the lengths say."""
    if kwargs.get("position_bias") is not None:
        raise UnsupportedError("position_bias is not supported by unified_attn in continuous batching")
    window = kwargs.get("sliding_window") or getattr(module, "sliding_window", None)
    if window and module.config._attn_implementation.startswith("paged|"):
        raise UnsupportedError(
            "this release of transformers stores a sliding window wrongly in continuous batching: use 5.17 or later"
        )
    options |= {"causal": True, "window": (window - 1, 0) if window else None}
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    cu_seqlens_q, cu_seqlens_k, table = kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"], kwargs.get("block_table")

    if (cache := kwargs.get("cache")) is not None:  # older releases leave the update to the attention function
        indices = {name: kwargs[name] for name in ("read_index", "write_index")}
        k, v = cache.update(key_states=key, value_states=value, layer_idx=module.layer_idx, **indices)
        if isinstance(cu_seqlens_k, dict):
            cu_seqlens_k = cu_seqlens_k["sliding_attention" if window else "full_attention"]
    elif table is not None:  # one query for each sequence, whose key is not in the pages yet
        pages, lengths = Cache(kwargs["k_cache"], kwargs["v_cache"], table), cu_seqlens_k.diff()
        pages.write(k.to(pages.k.dtype), v.to(pages.v.dtype), torch.arange(len(q), device=q.device), lengths - 1)
        out = attention(q[:, None], pages.k, pages.v, layout="bthd", block_table=table, kv_lengths=lengths, **options)
        return out.transpose(0, 1)
    return varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)[None]

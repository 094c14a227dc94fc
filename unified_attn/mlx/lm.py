"""mlx-lm's models on our attention."""

import sys
from typing import Any

from .fast import scaled_dot_product_attention

_HOOK = "scaled_dot_product_attention"


def patch_mlx_lm() -> None:
    """Route the attention of mlx-lm's models through unified_attn, whether they are loaded already or later.

    Quantized KV caches stay with mlx-lm, and so do models that spell their attention out, such as Gemma 2.
    """
    from mlx_lm.models import base

    original = getattr(base, _HOOK)
    if original.__module__ == __name__:
        return

    def attend(queries: Any, keys: Any, values: Any, cache: Any, scale: float, mask: Any, sinks: Any = None) -> Any:
        if hasattr(cache, "bits"):
            return original(queries, keys, values, cache, scale, mask, sinks)
        return scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask, sinks=sinks)

    for name, module in list(sys.modules.items()):  # each model imported the function by name
        if name.startswith("mlx_lm.") and getattr(module, _HOOK, None) is original:
            setattr(module, _HOOK, attend)

"""Hugging Face transformers' models on our attention, RoPE and loss."""

from typing import Any as _Any

import transformers as _transformers

from ..switching.report import Report as _Report

__all__ = ["patch", "register"]

_OLDEST = (4, 57)


def register() -> None:
    """Make `attn_implementation="unified_attn"` available to `from_pretrained` and `set_attn_implementation`."""
    version = _transformers.__version__
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        raise ImportError(f"unified_attn works with transformers {_OLDEST[0]}.{_OLDEST[1]} and later, got {version}")
    from . import batching
    from .forward import attention_forward
    from .masks import make_mask

    _transformers.AttentionInterface.register("unified_attn", attention_forward)
    _transformers.AttentionInterface.register("paged|unified_attn", attention_forward)  # older `generate_batch`
    batching.admit("unified_attn")
    _transformers.AttentionMaskInterface.register("unified_attn", make_mask)


def patch(model: _Any, *, keep_logits: bool = False) -> _Report:
    """Give this model our attention, RoPE and loss, and PyTorch's fused RMS norm, until the report's `undo`.

    In training with `labels`, its logits are computed only if they are read, unless `keep_logits` is set.
    """
    register()
    from .models import patch_model

    return _Report(lambda: patch_model(model, keep_logits))

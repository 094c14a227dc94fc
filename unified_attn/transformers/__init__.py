"""Hugging Face transformers' models on our attention."""

import transformers as _transformers

from .forward import attention_forward as _attention_forward
from .masks import make_mask as _make_mask

__all__ = ["register"]


def register() -> None:
    """Make `attn_implementation="unified_attn"` available to `from_pretrained` and `set_attn_implementation`."""
    _transformers.AttentionInterface.register("unified_attn", _attention_forward)
    _transformers.AttentionMaskInterface.register("unified_attn", _make_mask)

"""Hugging Face transformers' models on our attention."""

import transformers as _transformers

__all__ = ["register"]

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

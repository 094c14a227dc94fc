"""The attention backend `"unified_attn"` of Hugging Face diffusers."""

from typing import Any

from torch import Tensor

from .api import attention
from .errors import UnsupportedError
from .torch.counted import counted
from .torch.sdpa import sdpa_through

__all__ = ["register"]

_NAME = "unified_attn"


def register() -> None:
    """Make `"unified_attn"` available to `model.set_attention_backend` and `diffusers.attention_backend`."""
    from diffusers.models import attention_dispatch as dispatch

    # diffusers takes only the members of its enum, and Python has no public way to add one.
    names = dispatch.AttentionBackendName
    if _NAME.upper() not in names.__members__:
        member: Any = str.__new__(names, _NAME)
        member._name_, member._value_ = _NAME.upper(), _NAME
        names._member_map_[member.name] = names._value2member_map_[_NAME] = member
        names._member_names_.append(member.name)
    dispatch._AttentionBackendRegistry.register(names(_NAME))(_attention)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Tensor:
    """The backend `"native"` on our kernels. Tensors are `[B, T, H, D]`."""
    if return_lse or getattr(_parallel_config, "context_parallel_config", None) is not None:
        raise UnsupportedError('the backend "unified_attn" supports neither return_lse nor context parallelism')
    if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):  # of padding
        attn_mask = attn_mask[:, None, None]
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    return sdpa_through(_attend, q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa).transpose(1, 2)


def _attend(*arrays: Tensor, **options: Any) -> Tensor:
    return counted(attention, *arrays, **options)

"""What the drop-ins' originals accept and the facade does not."""

from numbers import Real
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor
from torch.autograd import forward_ad

from ..errors import UnsupportedArgumentError
from ..torch_private import is_differentiated_or_mapped, is_recording_a_graph, unseen_by_dynamo


def number(name: str, value: Any) -> Any:
    """PyTorch reads a 0-d tensor as a number, unless that would lose its derivative or its examples."""
    if isinstance(value, (float, int, Real, SymInt, SymFloat)):
        return value
    if not isinstance(value, Tensor) or value.ndim:
        raise TypeError(f"{name} must be a number, got {value!r}")
    if value.requires_grad or _is_more_than_its_value(value):
        raise UnsupportedArgumentError(
            f"{name} must be a number, got a tensor that is differentiated, mapped or traced"
        )
    return value.item()


def tensor(name: str, x: Any, ndim: int) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} axes, got shape {tuple(x.shape)}")
    return x


def unstacked(name: str, x: Any, ndim: int, count: int) -> tuple[Tensor, ...]:
    """The parts of `[..., count, H, D]`."""
    if tensor(name, x, ndim).shape[-3] != count:
        raise ValueError(f"{name} must be [..., {count}, H, D], got shape {tuple(x.shape)}")
    return x.unbind(-3)


def heads_of_qkv(qkv: Any, num_heads_q: int | None) -> tuple[int, int]:
    """The heads of queries and of keys in `[B, T, H + 2 * Hkv, D]`."""
    total = tensor("qkv", qkv, 4).shape[2]
    if num_heads_q is None or not 0 < num_heads_q < total or (total - num_heads_q) % 2:
        raise ValueError(f"num_heads_q must leave as many of qkv's {total} heads to k as to v, got {num_heads_q}")
    return num_heads_q, (total - num_heads_q) // 2


def integers(name: str, x: Any, like: Tensor, count: int | None, ndim: int = 1) -> Tensor:
    """Indices or lengths, on the device of `like`. `count` is the size of their first axis, if that is known."""
    x = tensor(name, torch.tensor(x) if isinstance(x, (list, tuple)) else x, ndim)
    if x.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, got {x.dtype}")
    if count is not None and len(x) != count:
        raise ValueError(f"{name} must have {count} entries on its first axis, got shape {tuple(x.shape)}")
    return x.to(like.device)


@unseen_by_dynamo
def _is_more_than_its_value(x: Tensor) -> bool:
    return is_differentiated_or_mapped(x) or is_recording_a_graph() or forward_ad.unpack_dual(x).tangent is not None

"""The patch of `F.scaled_dot_product_attention`."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..api import attention
from ..switching.changes import Changes
from ..torch.counted import counted
from ..torch.sdpa import sdpa_through
from ..torch_private import script_as
from . import torch_repeats
from .torch_calls import describe, obstacle, reason_to_leave

_NAME = "scaled_dot_product_attention"


def install(changes: Changes) -> None:
    functional = torch.nn.functional
    original = getattr(functional, _NAME)
    torch.overrides.get_overridable_functions()  # Dynamo reads this list, which is made once and must name the original

    def mend_causal_bias(changes: Changes, module: Any) -> None:
        """It knows the function by comparing it with `functional`'s, and would otherwise pass for a bias of garbage."""
        handler = module.CausalBias.__torch_function__.__func__

        def handle(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return handler(cls, getattr(functional, _NAME) if func is original else func, types, args, kwargs)

        changes.swap(module.CausalBias, "__torch_function__", classmethod(handle))

    changes.on_undo(torch_repeats.known.clear)
    changes.when_imported("torch.nn.attention.bias", mend_causal_bias)
    script_as(changes.replace(functional, _NAME, _serve), f"aten::{_NAME}")


def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """As in PyTorch, gradients repeat bit for bit only if the program asks for that."""
    return counted(attention, q, k, v, deterministic=torch.are_deterministic_algorithms_enabled(), **options)


def _attend_and_remember(layout: Hashable, given: tuple[Tensor, ...], *arrays: Tensor, **options: Any) -> Tensor:
    out = attend(*arrays, **options)
    options["deterministic"] = torch.are_deterministic_algorithms_enabled()
    torch_repeats.remember(layout, given, arrays, options)
    return out


def _serve(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | str:
    through: Callable[..., Tensor] = attend
    if not torch.compiler.is_dynamo_compiling() and type(dropout_p) in (float, int) and dropout_p == 0:
        tensors = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
        layout = torch_repeats.key_of(tensors, is_causal, scale, enable_gqa)
        if repeat := torch_repeats.known.get(layout):
            return repeat(tensors)
        if layout is not None and layout not in torch_repeats.known:
            through = functools.partial(_attend_and_remember, layout, tensors)
    if reason := obstacle(query, key, value, attn_mask):
        return reason
    if key is None or value is None or min(query.ndim, key.ndim, value.ndim) < 2:
        return "not [..., T, D] tensors"
    q, k = [1, *query.shape], [1, *key.shape]
    sizes = math.prod(q[:-3]), q[-3], k[-3], q[-2], k[-2], q[-1], value.shape[-1]
    if reason := reason_to_leave(describe(sizes, attn_mask, dropout_p, query, key, value), query):
        return reason
    return sdpa_through(through, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)

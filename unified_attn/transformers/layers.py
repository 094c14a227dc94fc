"""What `patch` gives a model's norms and attention layers as their `forward`."""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor

from ..api import rope
from ..switching import report
from ..torch_private import has_own_dispatch

_ROTATION = "apply_rotary_pos_emb"
_NORM = "PyTorch's rms_norm"


def _is_plain(*tensors: Tensor) -> bool:
    return torch.compiler.is_dynamo_compiling() or not any(has_own_dispatch(type(x)) for x in tensors)


def _left(reason: str, result: Any) -> Any:
    report.count_left(reason, report.calls_so_far())
    return result


def norm_forward(original: Callable[..., Tensor], is_gemma: bool) -> Callable[..., Tensor]:
    """Gemma's weight is the difference from 1, and stays wide until the product has been taken."""

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        x, weight = hidden_states, self.weight
        if not _is_plain(x, weight):
            return _left("a norm of tensors of a subclass", original(self, x))
        report.count_served(_NORM)
        if is_gemma:
            return torch.rms_norm(x.float(), weight.shape, 1 + weight.float(), self.eps).to(x.dtype)
        dtype = torch.promote_types(x.dtype, weight.dtype)
        return torch.rms_norm(x.to(dtype), weight.shape, weight.to(dtype), self.variance_epsilon).to(dtype)

    return forward


def rotates(forward: Callable[..., Any]) -> bool:
    return _ROTATION in inspect.unwrap(forward).__code__.co_names


def _rotation(original: Callable[..., Any]) -> Callable[..., Any]:
    def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The models' tables are `[B, T, rotary_dim]`, with each angle twice."""
        if args or kwargs or cos.ndim != 3 or not _is_plain(q, k, cos, sin):
            return _left(
                "RoPE of another layout, or of tensors of a subclass", original(q, k, cos, sin, *args, **kwargs)
            )
        report.count_served("rope")
        width = cos.shape[-1]
        options = {"cos": cos[..., : width // 2], "sin": sin[..., : width // 2], "rotary_dim": width}
        return rope(q, interleaved=False, **options), rope(k, interleaved=False, **options)

    return rotate


def _with_our_rotation(function: Any) -> Any:
    """A copy of the function and of its decorators. Replacing the module's global would change every model."""
    namespace, closure = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        closure = tuple(CellType(_with_our_rotation(inner)) if x.cell_contents is inner else x for x in closure)
    else:  # torch.compile would look the globals up in the module that `__name__` names
        namespace = {name: x for name, x in namespace.items() if name != "__name__"}
        namespace[_ROTATION] = _rotation(namespace[_ROTATION])
    copy = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@functools.cache
def attention_forward(original: Callable[..., Any]) -> Callable[..., Any]:
    rotating = _with_our_rotation(original)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config._attn_implementation.endswith("unified_attn"):
            report.count_served("attention")
        return rotating(self, *args, **kwargs)

    signed: Any = forward
    signed.__signature__ = inspect.signature(original)
    return forward

"""What `patch` gives a model's norms and attention layers as their `forward`."""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..api import rope
from ..switching import report
from ..torch_private import has_hooks, has_own_dispatch
from .families import is_gemma

_ROTATION = "apply_rotary_pos_emb"
_NORM = "PyTorch's rms_norm"


def _is_plain(*tensors: Tensor) -> bool:
    return torch.compiler.is_dynamo_compiling() or not any(has_own_dispatch(type(x)) for x in tensors)


def _left(reason: str, result: Any) -> Any:
    report.count_left(reason, report.calls_so_far())
    return result


@functools.cache
def norm_forward(original: Callable[..., Tensor], adds_one: bool) -> Callable[..., Tensor]:
    """Gemma's weight is the difference from 1, and stays wide until the product has been taken."""

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        x, weight = hidden_states, self.weight
        if not _is_plain(x, weight):
            return _left("a norm of tensors of a subclass", original(self, x))
        report.count_served(_NORM)
        if adds_one:
            return torch.rms_norm(x.float(), weight.shape, 1 + weight.float(), self.eps).to(x.dtype)
        dtype = torch.promote_types(x.dtype, weight.dtype)
        return torch.rms_norm(x.to(dtype), weight.shape, weight.to(dtype), self.variance_epsilon).to(dtype)

    return forward


def rotates(forward: Callable[..., Any]) -> bool:
    return _ROTATION in inspect.unwrap(forward).__code__.co_names


class _WithNorms(NamedTuple):
    """In place of `cos`, it tells the rotation that the heads of its queries and keys are not yet normalised."""

    cos: Tensor
    norms: tuple[Any, Any]


def _can_fuse(norm: Any) -> bool:
    """It runs our `norm_forward`, and nothing watches it."""
    function = getattr(vars(norm).get("forward"), "__func__", None) if isinstance(norm, torch.nn.Module) else None
    return getattr(function, "__module__", None) == __name__ and not has_hooks(norm) and _is_plain(norm.weight)


def _norm_options(norm: Any) -> dict[str, Any]:
    if norm is None:
        return {}
    report.count_served("rms_norm of the heads, within rope")
    if is_gemma(norm):
        return {"norm_eps": norm.eps, "norm_weight": 1 + norm.weight.float()}
    return {"norm_eps": norm.variance_epsilon, "norm_weight": norm.weight}


def _unchanged(x: Tensor) -> Tensor:
    return x


def _leaving_norms_to_rope(layer: Any, kwargs: dict[str, Any]) -> Any:
    """A shallow copy of the layer that skips `q_norm` and `k_norm`, if they can go into `kwargs` instead."""
    norms = getattr(layer, "q_norm", None), getattr(layer, "k_norm", None)
    if kwargs.get("position_embeddings") is None or not all(map(_can_fuse, norms)):
        return layer
    cos, sin = kwargs["position_embeddings"]
    kwargs["position_embeddings"] = _WithNorms(cos, norms), sin
    copy = object.__new__(type(layer))
    vars(copy).update(vars(layer), q_norm=_unchanged, k_norm=_unchanged)
    return copy


def _rotation(original: Callable[..., Any]) -> Callable[..., Any]:
    def rotate(q: Tensor, k: Tensor, cos: Any, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The models' tables are `[B, T, rotary_dim]`, with each angle twice."""
        cos, (q_norm, k_norm) = cos if isinstance(cos, _WithNorms) else (cos, (None, None))
        if args or kwargs or cos.ndim != 3 or not _is_plain(q, k, cos, sin):
            q, k = (q, k) if q_norm is None or k_norm is None else (q_norm(q), k_norm(k))
            return _left(
                "RoPE of another layout, or of tensors of a subclass", original(q, k, cos, sin, *args, **kwargs)
            )
        report.count_served("rope")
        options = {"cos": cos, "sin": sin, "rotary_dim": cos.shape[-1], "interleaved": False}
        return rope(q, **options, **_norm_options(q_norm)), rope(k, **options, **_norm_options(k_norm))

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
        if not torch.compiler.is_dynamo_compiling():  # which cannot trace the copy
            self = _leaving_norms_to_rope(self, kwargs)
        return rotating(self, *args, **kwargs)

    signed: Any = forward
    signed.__signature__ = inspect.signature(original)
    return forward

"""A tensor of logits that is computed when it is first read, so that a loss can do without it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..torch_private import make_wrapper_subclass, tree_map_only, version_of, without_torch_function

_PROPERTIES = ("shape", "dtype", "device", "layout", "ndim", "requires_grad", "grad_fn", "is_cuda", "is_cpu", "is_meta")
_NEEDS_NO_VALUES = {getattr(Tensor, name).__get__ for name in _PROPERTIES}
_NEEDS_NO_VALUES |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.register_hook}
# What a model does to cap its logits, and a trainer to widen them.
_STEPS: dict[Any, str] = {Tensor.div: "div", Tensor.__truediv__: "div", Tensor.mul: "mul", Tensor.__mul__: "mul"}
_STEPS |= {torch.tanh: "tanh", Tensor.float: "float"}


class Head(NamedTuple):
    """The arguments of `linear_cross_entropy`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    softcap: float | None


def _is_unchanged(x: Tensor, version: int, column: Tensor) -> bool:
    """A fused optimizer leaves the version as it is, and FSDP frees a weight's memory."""
    if version_of(x) != version or (x.numel() and not x.untyped_storage().size()):
        return False
    return torch.allclose(x.detach()[..., 0], column, rtol=0, atol=0, equal_nan=True)


class _Recipe:
    def __init__(self, compute: Callable[..., Tensor], inputs: tuple[Any, ...]) -> None:
        self.compute, self.inputs = compute, inputs
        plain = [x for x in inputs if not isinstance(x, LazyLogits)]
        self._marks = [(x, version_of(x), x.detach()[..., 0].clone()) for x in plain]

    def values(self) -> list[Tensor]:
        """Of the inputs, outside any graph."""
        if not all(_is_unchanged(*mark) for mark in self._marks):
            raise RuntimeError(
                "these logits are computed when they are first read, and the weights have been changed or freed since "
                "the forward pass: read them before the optimizer's step, or patch the model with keep_logits=True"
            )
        return [x.values_now() if isinstance(x, LazyLogits) else x.detach() for x in self.inputs]

    def run(self, values: list[Tensor]) -> Tensor:
        with torch.autocast(values[0].device.type, enabled=False):
            return self.compute(*values)


class LazyLogits(Tensor):
    """It has a node in the graph like any result, so hooks and custom functions see the gradient of what reads it."""

    recipe: _Recipe
    arrays: tuple[Tensor, ...]  # hidden, weight and any bias
    steps: tuple[tuple[Any, ...], ...]  # since the product
    computed: Tensor | None = None  # outside the graph
    tracked: Tensor | None = None  # the same, inside it

    def head(self) -> Head | None:
        """None if the values exist already, or are more than a capped product."""
        hidden, weight, bias = (*self.arrays, None)[:3]
        cap = self.steps[0][-1] if self.steps else None
        is_known = not self.steps or self.steps == (("div", cap), ("tanh",), ("mul", cap))
        assert hidden is not None and weight is not None
        return Head(hidden, weight, bias, cap) if is_known and self.computed is None else None

    def values_now(self) -> Tensor:
        return self.recipe.run(self.recipe.values()) if self.computed is None else self.computed.detach()

    def _kept(self) -> Tensor:
        if self.computed is None:
            with torch.inference_mode(False):
                self.computed = self.values_now()
        return self.computed

    def read(self) -> Tensor:
        if self.tracked is None:
            with torch.inference_mode(False), torch.enable_grad():
                self.tracked = _Read.apply(self)
        return self.tracked

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEEDS_NO_VALUES:
            with without_torch_function():
                return func(*args, **kwargs or {})
        if (
            func in _STEPS
            and not kwargs
            and all(type(x) in (int, float) for x in args[1:])
            and args[0].computed is None
        ):
            x, numbers = args[0], args[1:]
            dtype = torch.float32 if func is Tensor.float else x.dtype
            steps = (*x.steps, (_STEPS[func], *numbers))
            return _lazy(lambda x: func(x, *numbers), (x,), x.shape, dtype, x.arrays, steps)
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls._kept, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: _Recipe, shape: Any, dtype: torch.dtype, *inputs: Tensor) -> Any:
        ctx.recipe = recipe
        ctx.set_materialize_grads(False)
        return make_wrapper_subclass(LazyLogits, shape, dtype=dtype, device=inputs[0].device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        needed = ctx.needs_input_grad[3:]
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        values = [x.requires_grad_(is_needed) for x, is_needed in zip(ctx.recipe.values(), needed, strict=True)]
        with torch.enable_grad():
            found = iter(torch.autograd.grad(ctx.recipe.run(values), [x for x in values if x.requires_grad], gradient))
        return None, None, None, *[next(found) if is_needed else None for is_needed in needed]


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: LazyLogits) -> Tensor:
        return logits._kept().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _lazy(compute: Any, inputs: tuple[Tensor, ...], shape: Any, dtype: torch.dtype, arrays: Any, steps: Any) -> Tensor:
    recipe = _Recipe(compute, inputs)
    logits = _Defer.apply(recipe, shape, dtype, *inputs)
    logits.recipe, logits.arrays, logits.steps = recipe, arrays, steps
    return logits


def lazy_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    arrays = (hidden, weight) if bias is None else (hidden, weight, bias)
    return _lazy(torch.nn.functional.linear, arrays, (*hidden.shape[:-1], len(weight)), hidden.dtype, arrays, ())

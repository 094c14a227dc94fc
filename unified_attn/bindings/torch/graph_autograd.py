"""A graph op's node of autograd, in reverse and forward mode.

It is recorded inside the op, as PyTorch's own nodes are, so each level of `torch.func` gets one of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ... import torch_private
from ...dispatch import Results
from ...errors import UnsupportedError
from ...ops.definition import Apply, Op, Saved
from .autograd import Recipe, refuse_constant


def record(
    apply: Apply, below: Callable[[], Results], op: Op, operands: Sequence[Any], options: Any, backend: str | None
) -> Results:
    """The results of `below()`, which runs the op below autograd."""
    recipe = Recipe(op, operands, options, backend)
    for slot in recipe.needed if torch.is_grad_enabled() else ():
        refuse_constant(op, slot)
    modes = torch.is_grad_enabled(), torch_private.is_forward_mode_enabled()
    tensors = [x if isinstance(x, Tensor) else None for x in operands]
    with torch_private.enable_single_level_autograd_function():
        return _Node.apply((apply, below, recipe, operands, modes), *tensors)


class _Node(torch_private.SingleLevelFunction):
    """Autograd is turned off in a node's methods, but the levels of `torch.func` further down need it as it was."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor | None) -> Results:
        ctx.apply_op, below, recipe, operands, (reverse_mode, forward_mode) = call
        with torch.set_grad_enabled(reverse_mode), torch_private.forward_mode(forward_mode):
            results = torch_private.without_views(below())
        ctx.call = recipe, recipe.operands(recipe.save(ctx, operands, results))
        ctx.save_for_forward(*tensors, *results)
        ctx.outlines = {slot: (operands[slot].shape, operands[slot].device) for slot in recipe.needed}
        ctx.inputs = tensors if torch_private.count_dispatch_modes() and torch_private.is_in_torch_func() else ()
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Results:
        recipe, others = ctx.call
        try:
            found = recipe.gradients(ctx.apply_op, ctx.saved_tensors, others, cotangents)
        except UnsupportedError as error:
            cotangent = next((x for x in cotangents if x is not None), None)
            if cotangent is None or not torch_private.count_dispatch_modes():
                raise
            # A compiler traces the backward pass of a program that may never run it.
            refusal = torch.ops.unified_attn.refuse.default(cotangent.detach(), str(error))
            if ctx.inputs:  # an outer derivative must reach the refusal, and not find a constant
                terms = [x.sum().to(refusal) for x in (*ctx.inputs, *cotangents) if x is not None]
                refusal = refusal * sum(terms[1:], terms[0]).exp()
            found = {slot: refusal.to(device).expand(shape) for slot, (shape, device) in ctx.outlines.items()}
        return None, *[found.get(slot) if slot in recipe.needed else None for slot in range(len(others))]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Results:
        recipe, others = ctx.call
        op, moving = recipe.op, {slot: x for slot, x in enumerate(tangents) if x is not None}
        if op.derivative is None or op.derivative.forward is None or not set(moving) <= set(op.derivative.slots):
            op.refuse_tangent()
        with torch_private.forward_mode(True):
            saved = [x if x is None else forward_ad.unpack_dual(x, level=0).primal for x in ctx.saved_tensors]
            operands = [other if x is None else x for x, other in zip(saved, others, strict=False)]
            call = Saved(operands, recipe.options, recipe.backend, saved[len(others) :])
            return op.derivative.forward(ctx.apply_op, call, moving)


@torch.library.custom_op("unified_attn::refuse", mutates_args=())
def _refuse(cotangent: Tensor, message: str) -> Tensor:
    """Stands in a graph for a gradient that we do not have."""
    raise UnsupportedError(message)


_refuse.register_fake(lambda cotangent, message: cotangent.new_empty(()))
_refuse.register_vmap(lambda info, axes, cotangent, message: (_refuse(cotangent, message), None))

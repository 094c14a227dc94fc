"""Our ops as nodes of PyTorch's autograd."""

from typing import Any

import torch

from ..errors import UnsupportedError
from .base import Library, Operation, Saved


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Library, Operation, tuple[Any, ...], Any], *operands: Any) -> tuple[Any, ...]:
        library, op, options, backend = call
        gradient = op.gradient
        options = gradient.options(options) if gradient else options
        # A view made in here could not be written to in place later, hence the detach.
        results = tuple(x if x is None else x.detach() for x in op.execute(library, operands, options, backend))
        ctx.call = op, options, backend
        ctx.set_materialize_grads(False)
        if gradient:
            kept = [None if slot in gradient.forgets else x for slot, x in enumerate(operands)]
            ctx.others = [None if isinstance(x, torch.Tensor) else x for x in kept]
            tensors = [x if isinstance(x, torch.Tensor) else None for x in kept]
            ctx.save_for_backward(*tensors, *(results if gradient.keeps_results else ()))
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        op, options, backend = ctx.call
        if op.gradient is None:
            raise UnsupportedError(f"{op.name} has no derivative: second derivatives are not supported")
        tensors, count = ctx.saved_tensors, len(ctx.others)
        operands = [other if x is None else x for x, other in zip(tensors, ctx.others, strict=False)]
        needed = [slot for slot in range(count) if ctx.needs_input_grad[slot + 1]]
        gradients = op.gradient.backward(Saved(operands, options, backend, tensors[count:]), cotangents, needed)
        return None, *(gradients.get(slot) if slot in needed else None for slot in range(count))


def call(
    library: Library, op: Operation, operands: tuple[Any, ...], options: tuple[Any, ...], backend: Any
) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        for x in operands:
            if x is not None and getattr(x, "requires_grad", False):
                return _Node.apply((library, op, options, backend), *operands)
    return op.execute(library, operands, options, backend)

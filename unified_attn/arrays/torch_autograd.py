"""Our ops as nodes of PyTorch's autograd, in eager mode. A `torch.library` op would add 15 µs to every call."""

import copy
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..errors import UnsupportedError
from ..problems import AttentionOperands, RopeOperands, SoftmaxOperands
from .base import Library, Operation, Saved

_OPERANDS = {"attention": AttentionOperands._fields, "rope": RopeOperands._fields, "softmax": SoftmaxOperands._fields}


def refuse_constants(op: Operation, operands: Sequence[Any]) -> None:
    """An operand that wants a gradient and would silently get none is an error."""
    if op.gradient is None:
        return
    for slot, x in enumerate(operands):
        if x is not None and slot not in op.gradient.slots and isinstance(x, Tensor) and x.requires_grad:
            name = _OPERANDS[op.name][slot]
            if name != "out":  # which the facade refuses in its own words
                raise UnsupportedError(
                    f"{name} requires a gradient, but {op.name} has none for it: pass {name}.detach()"
                )


def refuse_second_derivative(op: Operation) -> NoReturn:
    raise UnsupportedError(f"{op.name} has no derivative: second derivatives are not supported")


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Library, Operation, tuple[Any, ...], Any], *operands: Any) -> tuple[Any, ...]:
        library, op, options, backend = call
        gradient = op.gradient
        options = gradient.options(options) if gradient else options
        results = op.execute(library, operands, options, backend)
        # Autograd would forbid writing in place to a view that was made in here.
        results = tuple([x if x is None or x._base is None else x.detach() for x in results])
        others = {}
        if gradient:
            tensors = list(operands)
            for slot in gradient.forgets:
                tensors[slot] = None
            for slot, x in enumerate(tensors):
                if x is not None and not isinstance(x, Tensor):
                    tensors[slot], others[slot] = None, copy.deepcopy(x)  # a list has no version for autograd to check
            ctx.save_for_backward(*tensors, *(results if gradient.keeps_results else ()))
        ctx.call = op, options, backend, others
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        op, options, backend, others = ctx.call
        if op.gradient is None:
            refuse_second_derivative(op)
        saved, wanted = list(ctx.saved_tensors), ctx.needs_input_grad
        for slot, x in others.items():
            saved[slot] = x
        return None, *gradients_of(op, saved, options, backend, cotangents, wanted[1:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise UnsupportedError(f"{ctx.call[0].name} has no forward-mode derivative: use backward()")


def gradients_of(
    op: Operation,
    saved: Sequence[Any],
    options: tuple[Any, ...],
    backend: Any,
    cotangents: Sequence[Any],
    wanted: Sequence[bool],
) -> list[Any]:
    """A gradient or None for each operand. `saved` has the operands, then the results that were kept."""
    assert op.gradient
    count = len(wanted)
    gradients = [None] * count
    if cotangents[0] is not None or cotangents[-1] is not None:
        needed = [slot for slot in op.gradient.slots if wanted[slot]]
        found = op.gradient.backward(Saved(saved[:count], options, backend, saved[count:]), cotangents, needed)
        for slot in needed:
            gradient, operand = found[slot], saved[slot]
            gradients[slot] = gradient if operand is None or not operand.is_cpu else gradient.cpu()
    return gradients


def call(
    library: Library, op: Operation, operands: tuple[Any, ...], options: tuple[Any, ...], backend: Any
) -> tuple[Any, ...]:
    differentiated = forward_ad._current_level >= 0  # a tangent must not vanish without an error
    if torch.is_grad_enabled():
        for x in operands:
            if x is not None and getattr(x, "requires_grad", False):
                refuse_constants(op, operands)
                differentiated = True
                break
    if differentiated:
        return _Node.apply((library, op, options, backend), *operands)
    return op.execute(library, operands, options, backend)

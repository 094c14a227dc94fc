"""Our ops as nodes of PyTorch's autograd, in eager mode. A `torch.library` op would add 15 µs to every call."""

import copy
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..errors import UnsupportedError
from ..problems import AttentionOperands, RopeOperands, SoftmaxOperands
from .base import Library, Operation, Saved
from .numpy import NUMPY

_OPERANDS = {"attention": AttentionOperands._fields, "rope": RopeOperands._fields, "softmax": SoftmaxOperands._fields}


def refuse_constant(op: Operation, slot: int) -> None:
    """An operand that requires a gradient and would silently get none is an error."""
    if op.gradient is not None and slot not in op.gradient.slots:
        name = _OPERANDS[op.name][slot]
        if name != "out":  # which the facade refuses in its own words
            raise UnsupportedError(f"{name} requires a gradient, but {op.name} has none for it: pass {name}.detach()")


def refuse_second_derivative(op: Operation) -> NoReturn:
    raise UnsupportedError(f"{op.name} has no derivative: second derivatives are not supported")


class _Node(torch.autograd.Function):
    """Its inputs are the operands that are tensors, which lie in `slots`: autograd takes time for each input."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Any) -> tuple[Any, ...]:
        library, op, operands, options, backend, slots, others = call
        gradient = op.gradient
        options = gradient.options(options) if gradient else options
        results = op.execute(library, operands, options, backend)
        # Autograd would forbid writing in place to a view that was made in here.
        results = tuple([x if x is None or x._base is None else x.detach() for x in results])
        if gradient:
            if gradient.forgets:
                tensors = tuple([None if slot in gradient.forgets else operands[slot] for slot in slots])
            ctx.save_for_backward(*(tensors + results if gradient.keeps_results else tensors))
        ctx.call = op, options, backend, slots, others
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        op, options, backend, slots, others = ctx.call
        if op.gradient is None:
            refuse_second_derivative(op)
        saved, operands, needed = ctx.saved_tensors, others.copy(), []
        for slot, x, is_needed in zip(slots, saved, ctx.needs_input_grad[1:], strict=False):
            operands[slot] = x
            if is_needed:
                needed.append(slot)
        gradients = gradients_of(op, Saved(operands, options, backend, saved[len(slots) :]), cotangents, needed)
        return None, *map(gradients.get, slots)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise UnsupportedError(f"{ctx.call[0].name} has no forward-mode derivative: use backward()")


_apply = super(torch.autograd.Function, _Node).apply  # `_Node.apply` first takes 4 µs to prepare for torch.func


def gradients_of(op: Operation, saved: Saved, cotangents: Sequence[Any], needed: Sequence[int]) -> dict[int, Any]:
    """The gradients of the `needed` slots, each on its operand's device."""
    if op.gradient is None or (cotangents[0] is None and cotangents[-1] is None):
        return {}
    found, operands = op.gradient.backward(saved, cotangents, needed), saved.operands
    return {
        slot: found[slot].cpu() if operands[slot] is not None and operands[slot].is_cpu else found[slot]
        for slot in needed
    }


def call(
    library: Library, op: Operation, operands: tuple[Any, ...], options: tuple[Any, ...], backend: Any
) -> tuple[Any, ...]:
    if forward_ad._current_level >= 0:  # a tangent must not vanish without an error
        return _record(library, op, operands, options, backend)
    if torch.is_grad_enabled():
        for x in operands:
            if x is not None and getattr(x, "requires_grad", False):
                return _record(library, op, operands, options, backend)
    return op.execute(library, operands, options, backend)


def _snapshot(x: Any) -> Any:
    """Only a tensor has a version by which autograd could tell that it was changed. A broadcast mask stays small."""
    if isinstance(x, np.ndarray) and 0 in x.strides:
        return np.broadcast_to(NUMPY.unbroadcast(x).copy(), x.shape)
    return copy.deepcopy(x)


def _record(
    library: Library, op: Operation, operands: tuple[Any, ...], options: tuple[Any, ...], backend: Any
) -> tuple[Any, ...]:
    slots, tensors = [], []
    others: list[Any] = [None] * len(operands)
    differentiable = op.gradient.slots if op.gradient else ()
    for slot, x in enumerate(operands):
        if x is None:
            continue
        if isinstance(x, Tensor):
            if slot not in differentiable and x.requires_grad:
                refuse_constant(op, slot)
            slots.append(slot)
            tensors.append(x)
        else:
            others[slot] = x if type(x) is int else _snapshot(x)
    return _apply((library, op, operands, options, backend, slots, others), *tensors)

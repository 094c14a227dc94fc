"""Our ops in eager mode: a look-up, a node of autograd, a launch. A graph op would add 15 µs to every call."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import dispatch
from ...arrays import signature_of
from ...arrays.torch import library_of, signature_of_tensor
from ...backends.base import Run
from ...dispatch import Results, plans
from ...ops.definition import Op
from ...torch_private import (
    has_no_memory,
    has_own_dispatch,
    is_transformed,
    quick_apply,
    unseen_by_dynamo,
    without_views,
)
from . import graphs
from .autocast import cast
from .autograd import Recipe, refuse_constant

_is_grad_enabled, _is_dynamo_compiling = torch.is_grad_enabled, torch.compiler.is_dynamo_compiling


def apply(op: Op, operands: tuple[Any, ...], options: Any, backend: str | None) -> Results:
    if _is_dynamo_compiling():  # Dynamo gave up on the caller, and tries each function below it
        return _untraced(op, operands, options, backend)
    if op.autocast:
        operands = cast(op, operands)
    if is_transformed():
        return graphs.apply(op, operands, options, backend)
    key: Hashable | None
    try:
        signature = [signature_of_tensor(x) if type(x) is Tensor else _other(x) for x in operands]
        key = (op, _is_grad_enabled(), backend or dispatch.default_backend(), *signature, options, *map(type, options))
        run = plans.get(key)
    except (TypeError, ValueError, RuntimeError):  # an unhashable option, a tensor without strides or an address
        key = run = None
    if run is None:
        if operands[0].is_meta or any(map(_needs_the_dispatcher, operands)):
            return graphs.apply(op, operands, options, backend)
        run = _plan(op, operands, options, backend)
        dispatch.remember(key, run)
    return run(operands)


_untraced = unseen_by_dynamo(apply)


def _other(x: Any) -> object:
    if x is None:
        return None
    if not isinstance(x, Tensor):
        return signature_of(x)
    return type(x) if has_own_dispatch(type(x)) else signature_of_tensor(x)


def _needs_the_dispatcher(x: Any) -> bool:
    return isinstance(x, Tensor) and (has_own_dispatch(type(x)) or has_no_memory(x))


def _plan(op: Op, operands: Sequence[Any], options: Any, backend: str | None) -> Run:
    library = library_of(operands[0])
    if not (_is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in operands)):
        return dispatch.prepare(op, library, operands, options, backend).run
    if op.derivative and op.derivative.options:
        options = op.derivative.options(options)
    recipe = Recipe(op, operands, options, backend)
    needed = recipe.needed
    for slot in needed:
        refuse_constant(op, slot)
    run = dispatch.prepare(op, library, operands, options, backend).run
    return lambda operands: _record((recipe, run, operands), *[operands[slot] for slot in needed])


class _Node(torch.autograd.Function):
    """Its inputs are only the tensors that need a gradient: autograd takes time for each input."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Recipe, Run, Sequence[Any]], *inputs: Tensor) -> Results:
        recipe, run, operands = call
        results = without_views(run(operands))
        recipe.save(ctx, operands, results)
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Results:
        recipe, others = ctx.call
        return None, *map(recipe.gradients(apply, ctx, others, cotangents).get, recipe.needed)


_record = quick_apply(_Node)

"""Our ops in eager mode: a look-up, a node of autograd, a launch. A graph op would add 15 µs to every call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import dispatch
from ...arrays import signature_of
from ...arrays.torch import library_of, signature_of_tensor
from ...backends.base import Run
from ...dispatch import Key, Prepared, Results, backend_setting, plans
from ...ops.definition import Op
from ...torch_private import (
    add_to_flop_counters,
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
        add_to_flop_counters(graphs.FLOP_FORMULAS)
        return graphs.apply(op, operands, options, backend)
    key: Key | None
    try:
        signature = [x if x is None else signature_of_tensor(x) if type(x) is Tensor else _other(x) for x in operands]
        settings = (op, _is_grad_enabled(), backend or backend_setting(), options, *map(type, options))
        run = plans.get(key := (settings, tuple(signature)))
    except (TypeError, ValueError, RuntimeError):  # an unhashable option, a tensor without strides or an address
        key = run = None
    if run is None and (run := dispatch.resized(op, key, operands)) is None:
        if operands[0].is_meta or any(map(_needs_the_dispatcher, operands)):
            return graphs.apply(op, operands, options, backend)
        run = dispatch.remember(op, key, _plan(op, operands, options, backend))
    return run(operands)


_untraced = unseen_by_dynamo(apply)


def _other(x: Any) -> object:
    if not isinstance(x, Tensor):
        return signature_of(x)
    return type(x) if has_own_dispatch(type(x)) else signature_of_tensor(x)


def _needs_the_dispatcher(x: Any) -> bool:
    return isinstance(x, Tensor) and (has_own_dispatch(type(x)) or has_no_memory(x))


def _plan(op: Op, operands: Sequence[Any], options: Any, backend: str | None) -> Prepared:
    library = library_of(operands[0])
    if not (_is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in operands)):
        return dispatch.prepare(op, library, operands, options, backend)
    if op.derivative and op.derivative.options:
        options = op.derivative.options(options)
    recipe = Recipe(op, operands, options, backend)
    for slot in recipe.needed:
        refuse_constant(op, slot)
    inputs = recipe.needed_of

    def recorded(run: Run) -> Run:
        return lambda operands: _record((recipe, run, operands), *inputs(operands))

    return dispatch.prepare(op, library, operands, options, backend).within(recorded)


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

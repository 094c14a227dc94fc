"""Our ops in eager mode: a look-up, a node of autograd, a launch. A graph op would add 15 µs to every call."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import dispatch
from ...arrays import signature_of
from ...arrays.torch import library_of, signature_of_tensor
from ...backends.base import Run
from ...dispatch import Key, Prepared, Results, backend_setting, plans
from ...ops.definition import Apply, Op
from ...torch_private import (
    add_to_flop_counters,
    has_no_memory,
    has_own_dispatch,
    is_in_autocast,
    is_transformed,
    quick_apply,
    unseen_by_dynamo,
    without_views,
)
from . import graphs, shortcuts
from .autocast import cast
from .autograd import Recipe, refuse_constant

_MOST_SHORTCUTS = 4
_is_grad_enabled, _is_dynamo_compiling = torch.is_grad_enabled, torch.compiler.is_dynamo_compiling


def apply(op: Op, operands: tuple[Any, ...], options: Any, backend: str | None) -> Results:
    if _is_dynamo_compiling():  # Dynamo gave up on the caller, and tries each function below it
        return _untraced(op, operands, options, backend)
    if op.autocast and (is_in_autocast() or operands[0].is_mps):
        operands = cast(op, operands)
    if is_transformed():
        add_to_flop_counters(graphs.FLOP_FORMULAS)
        return graphs.apply(op, operands, options, backend)
    return run_for(op, operands, options, backend)(operands)


def run_for(op: Op, operands: tuple[Any, ...], options: Any, backend: str | None) -> Run:
    key: Key | None
    try:
        signature = [x if x is None else signature_of_tensor(x) if type(x) is Tensor else _other(x) for x in operands]
        settings = (op, _is_grad_enabled(), backend or backend_setting(), options, *map(type, options))
        run = plans.get(key := (settings, tuple(signature)))
    except (TypeError, ValueError, RuntimeError):  # an unhashable option, a tensor without strides or an address
        key = run = None
    if run or (run := dispatch.resized(op, key, operands)):
        return run
    if operands[0].is_meta or any(map(_needs_the_dispatcher, operands)):
        return functools.partial(graphs.apply, op, options=options, backend=backend)
    return dispatch.remember(op, key, _plan(op, operands, options, backend))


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
    saving = op.derivative.options(options) if op.derivative and op.derivative.options else options
    recipe = Recipe(op, operands, saving, backend)
    for slot in recipe.needed:
        refuse_constant(op, slot)
    if op.derivative and op.derivative.ahead:
        saving, recipe.keeps_gradients = op.derivative.ahead(saving, recipe.needed), True
    prepared = dispatch.prepare(op, library, operands, saving, backend)
    # A result that only the backward pass wants is saved, but is no output of the node: each output takes time.
    # So no rule may give it a gradient.
    unasked = [] if saving == options else [x is None for x in op.layouts(library, operands, options)]
    count = unasked.index(True) if unasked[-1:] == [True] and sorted(unasked) == unasked else len(op.results)
    is_direct, inputs_of = prepared.follows_layouts, recipe.needed_of
    absent = (None,) * (len(op.results) - count)

    def recorded(run: Run) -> Run:
        plan = _NodePlan(recipe, run if is_direct else lambda x: without_views(run(x)), count, absent, [])
        return lambda operands: _record((plan, operands), *inputs_of(operands)) + absent

    return prepared.within(recorded)


class _NodePlan(NamedTuple):
    recipe: Recipe
    run: Run
    outputs: int  # how many of the results, from the first
    absent: tuple[None, ...]  # one for each of the others
    shortcuts: list[shortcuts.Shortcut | None]  # one for each layout of the cotangents that was watched


class _Node(torch.autograd.Function):
    """Its inputs are only the tensors that need a gradient: autograd takes time for each input."""

    @staticmethod
    def forward(ctx: Any, call: tuple[_NodePlan, Sequence[Any]], *inputs: Tensor) -> Results:
        plan, operands = call
        recipe, run, outputs, _, _ = plan
        results = run(operands)
        ctx.call = plan, recipe.save(ctx, operands, results)
        return results[:outputs]

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Results:
        (recipe, _, _, absent, known), others = ctx.call
        saved = ctx.saved_tensors
        if not (_is_dynamo_compiling() or _is_grad_enabled() or is_transformed()):
            values = saved + cotangents + others
            for shortcut in known:
                if shortcut and (gradients := shortcut(values)):
                    return gradients
            if len(known) < _MOST_SHORTCUTS and shortcuts.can_watch(values):
                return _watch(ctx.call[0], saved, cotangents, others)
        return None, *map(recipe.gradients(apply, saved, others, cotangents + absent).get, recipe.needed)


def _watch(plan: _NodePlan, saved: Results, cotangents: Results, others: Results) -> Results:
    start, stop = len(saved), len(saved) + len(cotangents)

    def rule(apply: Apply, values: Sequence[Any]) -> Any:
        return plan.recipe.gradients(apply, values[:start], others, (*values[start:stop], *plan.absent))

    gradients, shortcut = shortcuts.watched(rule, run_for, saved + cotangents + others, stop, plan.recipe.needed)
    plan.shortcuts.append(shortcut)
    return gradients


_record = quick_apply(_Node)

"""Our ops under MLX's function transformations: `mx.grad`, `mx.jvp`, `mx.vmap`, and any nesting in `mx.compile`."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from .. import dispatch
from ..arrays import signature_of
from ..arrays.mlx import MLX, device_for
from ..backends.base import Run
from ..dispatch import Key, Prepared, Results, backend_setting, plans
from ..ops import batching
from ..ops.definition import Op, Saved


def apply(op: Op, operands: tuple[Any, ...], options: Any, backend: str | None) -> Results:
    key: Key | None
    try:
        settings = (op, _Call, backend or backend_setting(), options, *map(type, options))
        run = plans.get(key := (settings, MLX.signature(operands, signature_of)))
    except (TypeError, ValueError, RuntimeError):  # an unhashable option, a ragged list: the op will name it
        key = run = None
    run = (
        run or dispatch.resized(op, key, operands) or dispatch.remember(op, key, _plan(op, operands, options, backend))
    )
    return run(operands)


def _plan(op: Op, operands: Sequence[Any], options: Any, backend: str | None) -> Prepared:
    """MLX does not tell whether a derivative will be asked for, so every call is made ready for one."""
    derivative = op.derivative
    if derivative and derivative.options:
        options = derivative.options(options)
    slots = [slot for slot, x in enumerate(operands) if isinstance(x, mx.array)]
    dtypes = [operands[slot].dtype for slot in slots]
    seldom = [slot for slot in slots if derivative and slot in derivative.seldom and _is_float(operands[slot])]
    own = [slot for slot, x in enumerate(operands) if x is not None and slot not in slots]  # such as ints and lists
    nothing = [None] * len(operands)
    arrays_of = operator.itemgetter(*slots) if len(slots) > 1 else operator.itemgetter(slice(1))

    @functools.lru_cache(maxsize=1)  # each length of a growing cache brings the same `run`
    def recorded(run: Run) -> Run:
        def call_with(others: list[Any]) -> _Call:
            return _Call(op, run, slots, others, dtypes, options, backend, seldom)

        def with_own_rules(operands: Sequence[Any]) -> Results:
            others = nothing.copy()
            for slot in own:
                others[slot] = operands[slot]
            call, arrays = call_with(others), [*arrays_of(operands)]
            for slot in seldom:
                arrays[slots.index(slot)] = _on_demand(operands[slot], slot, call.postponed)
            return call.with_gaps(call.function()(arrays))

        def on_the_cpu(operands: Sequence[Any]) -> Results:
            with device_for(mx.float64):
                return with_own_rules(operands)

        if mx.float64 in dtypes:
            return on_the_cpu
        if own or seldom:
            return with_own_rules
        shared = call_with(nothing)
        function = shared.function()
        return lambda operands: shared.with_gaps(function([*arrays_of(operands)]))

    with device_for(*dtypes):
        return dispatch.prepare(op, MLX, operands, options, backend).within(recorded)


class _Call:
    """The rules of a custom function. They are given its arrays, so it keeps only the other operands."""

    def __init__(
        self,
        op: Op,
        planned: Run,
        slots: list[int],
        others: list[Any],
        dtypes: list[Any],
        options: Any,
        backend: str | None,
        seldom: list[int],
    ) -> None:
        self.op, self.planned, self.slots, self.others, self.dtypes = op, planned, slots, others, dtypes
        self.options, self.backend, self.seldom = options, backend, seldom
        self.postponed: dict[int, Callable[[], Any]] = {}  # by slot: what computes a `seldom` gradient
        self.present: list[bool] = []  # which results are arrays: a custom function may return nothing else

    def function(self) -> Any:
        function = mx.custom_function(self.run)
        function.vjp(self.vjp)
        function.jvp(self.jvp)
        function.vmap(self.vmap)
        return function

    def operands(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        if self.slots[-1] < len(arrays):  # they come first
            return *arrays, *self.others[len(arrays) :]
        operands = self.others.copy()
        for index, slot in enumerate(self.slots):
            operands[slot] = arrays[index]
        return tuple(operands)

    def with_gaps(self, arrays: Sequence[Any]) -> Results:
        """From one for each result that is an array."""
        if len(arrays) == len(self.present):
            return tuple(arrays)
        remaining = iter(arrays)
        return tuple([next(remaining) if is_array else None for is_array in self.present])

    def run(self, arrays: list[Any]) -> list[Any]:
        results = self.planned(self.operands(arrays))
        if not self.present:
            self.present = [x is not None for x in results]
        return [x for x in results if x is not None]

    def vjp(self, arrays: list[Any], cotangents: list[Any], results: list[Any]) -> list[Any]:
        derivative, slots, dtypes = self.op.derivative, self.slots, self.dtypes
        if derivative is None:
            self.op.refuse_gradient()
        saved = Saved(self.operands(arrays), self.options, self.backend, results if derivative.keeps_results else ())

        def gradients(needed: list[int]) -> Any:
            with device_for(*dtypes):
                return derivative.backward(apply, saved, self.with_gaps(cotangents), needed)

        self.postponed.update({slot: functools.partial(gradients, [slot]) for slot in self.seldom})
        needed = [slot for slot in derivative.slots if slot in slots and slot not in derivative.seldom]
        found = gradients(needed)
        with device_for(*dtypes):
            return [
                mx.zeros_like(x) if slot not in needed or found.get(slot) is None else found[slot]
                for slot, x in zip(slots, arrays, strict=True)
            ]

    def jvp(self, arrays: list[Any], tangents: list[Any]) -> list[Any]:
        op, derivative = self.op, self.op.derivative
        if derivative is None or derivative.forward is None:
            op.refuse_tangent()
        given, forward = self.operands(arrays), derivative.forward
        moving = {
            slot: t for slot, t in zip(self.slots, tangents, strict=True) if t is not None and slot in derivative.slots
        }

        def tangents_of_results() -> list[Any]:
            with device_for(*self.dtypes):
                results = apply(op, given, self.options, self.backend) if derivative.moves_with_results else ()
                found = forward(apply, Saved(given, self.options, self.backend, results), moving)
                return [x for x, is_array in zip(found, self.present, strict=True) if is_array]

        return _keeping_the_graph(tangents_of_results)

    def vmap(self, arrays: list[Any], axes: list[int | None]) -> tuple[list[Any], list[int]]:
        moved = [x if axis is None else mx.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
        mapped = [slot for slot, axis in zip(self.slots, axes, strict=True) if axis is not None]
        results = batching.vmap(apply, self.op, self.operands(moved), self.options, self.backend, mapped)
        return [x for x in results if x is not None], [0] * sum(self.present)


def _is_float(x: Any) -> bool:
    return mx.issubdtype(x.dtype, mx.floating)


def _keeping_the_graph(compute: Callable[[], list[Any]]) -> list[Any]:
    """`compute()`, called from a vjp rule, where MLX keeps the graph of what is evaluated.

    In a jvp rule it does not. The cpu backend evaluates its operands, so an outer derivative would silently be zero.
    """
    results: list[Any] = []
    carrier = mx.custom_function(lambda x: x)

    @carrier.vjp
    def _(x: Any, cotangent: Any, result: Any) -> Any:
        results.extend(compute())
        return cotangent

    mx.grad(carrier)(mx.zeros(()))
    return results


def _on_demand(x: Any, slot: int, postponed: dict[int, Callable[[], Any]]) -> Any:
    """`x`, which computes its postponed gradient if that is asked for.

    A custom function is not told which gradients are wanted, but one with a single input is called only for that one,
    and after the function that uses its result. Under `mx.vmap` that function is replaced, and postpones nothing.
    """
    identity = mx.custom_function(lambda x: x)

    @identity.vjp
    def _(x: Any, cotangent: Any, result: Any) -> Any:
        return cotangent + postponed.pop(slot)()[slot] if slot in postponed else cotangent

    return identity(x)

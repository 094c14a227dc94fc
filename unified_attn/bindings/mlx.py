"""Our ops under MLX's function transformations: `mx.grad`, `mx.jvp`, `mx.vmap`, and any nesting in `mx.compile`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from ..arrays.mlx import MLX, device_for
from ..dispatch import Results, execute
from ..ops import batching
from ..ops.definition import Op, Saved


def apply(op: Op, operands: tuple[Any, ...], options: Any, backend: str | None) -> Results:
    """MLX does not tell whether a derivative will be asked for, so every call is made ready for one."""
    derivative = op.derivative
    if derivative and derivative.options:
        options = derivative.options(options)
    slots = [slot for slot, x in enumerate(operands) if isinstance(x, mx.array)]
    dtypes = [operands[slot].dtype for slot in slots]
    others = [None if slot in slots else x for slot, x in enumerate(operands)]
    seldom = [slot for slot in derivative.seldom if slot in slots and _is_float(operands[slot])] if derivative else []
    postponed: dict[int, Callable[[], Any]] = {}  # by slot: what computes a `seldom` gradient
    present: list[bool] = []  # which results are arrays: a custom function may return nothing else

    def with_arrays(arrays: Sequence[Any]) -> tuple[Any, ...]:
        given = dict(zip(slots, arrays, strict=True))
        return tuple(given.get(slot, x) for slot, x in enumerate(others))

    @mx.custom_function
    def function(arrays: list[Any]) -> list[Any]:
        results = execute(op, MLX, with_arrays(arrays), options, backend)
        present[:] = [x is not None for x in results]
        return [x for x in results if x is not None]

    @function.vjp
    def _(arrays: list[Any], cotangents: list[Any], results: list[Any]) -> list[Any]:
        if derivative is None:
            op.refuse_gradient()
        saved = Saved(with_arrays(arrays), options, backend, results if derivative.keeps_results else ())

        def gradients(needed: list[int]) -> Any:
            with device_for(*dtypes):
                return derivative.backward(apply, saved, cotangents, needed)

        postponed.update({slot: functools.partial(gradients, [slot]) for slot in seldom})
        needed = [slot for slot in derivative.slots if slot in slots and slot not in derivative.seldom]
        found = gradients(needed)
        with device_for(*dtypes):
            return [found[slot] if slot in needed else mx.zeros_like(x) for slot, x in zip(slots, arrays, strict=True)]

    @function.jvp
    def _(arrays: list[Any], tangents: list[Any]) -> list[Any]:
        if derivative is None or derivative.forward is None:
            op.refuse_tangent()
        given = with_arrays(arrays)
        moving = {
            slot: t for slot, t in zip(slots, tangents, strict=True) if t is not None and slot in derivative.slots
        }
        forward = derivative.forward

        def tangents_of_results() -> list[Any]:
            with device_for(*dtypes):
                results = apply(op, given, options, backend) if derivative.keeps_results else ()
                return list(forward(apply, Saved(given, options, backend, results), moving))

        return _keeping_the_graph(tangents_of_results)

    @function.vmap
    def _(arrays: list[Any], axes: list[int | None]) -> tuple[list[Any], list[int]]:
        moved = [x if axis is None else mx.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
        mapped = [slot for slot, axis in zip(slots, axes, strict=True) if axis is not None]
        results = batching.vmap(apply, op, with_arrays(moved), options, backend, mapped)
        return [x for x in results if x is not None], [0] * sum(present)

    with device_for(*dtypes):
        arrays = [_on_demand(operands[slot], slot, postponed) if slot in seldom else operands[slot] for slot in slots]
        results = iter(function(arrays))
    return tuple(next(results) if is_array else None for is_array in present)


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

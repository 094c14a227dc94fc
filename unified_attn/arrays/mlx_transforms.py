"""Our ops under MLX's function transformations: `mx.grad`, `mx.vmap`, and any nesting of them in `mx.compile`."""

import functools
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ..errors import UnsupportedError
from . import mlx_vmap
from .base import Library, Operation, Saved


def call(
    library: Library, op: Operation, operands: tuple[Any, ...], options: tuple[Any, ...], backend: Any
) -> tuple[Any, ...]:
    """MLX does not tell whether a gradient will be asked for, so every call is made ready for one."""
    gradient = op.gradient
    options = gradient.options(options) if gradient else options
    slots = [slot for slot, x in enumerate(operands) if isinstance(x, mx.array)]
    others = [None if slot in slots else x for slot, x in enumerate(operands)]
    present: list[bool] = []  # which results are arrays: a custom function may return nothing else

    def with_arrays(arrays: Sequence[Any]) -> list[Any]:
        given = dict(zip(slots, arrays, strict=True))
        return [given.get(slot, x) for slot, x in enumerate(others)]

    @mx.custom_function
    def function(arrays: list[Any]) -> list[Any]:
        results = op.execute(library, with_arrays(arrays), options, backend)
        present[:] = [x is not None for x in results]
        return [x for x in results if x is not None]

    @function.vjp
    def _(arrays: list[Any], cotangents: list[Any], results: list[Any]) -> list[Any]:
        if gradient is None:
            raise UnsupportedError(f"{op.name} has no derivative: second derivatives are not supported")
        needed = [slot for slot in gradient.slots if slot in slots]
        gradients = gradient.backward(Saved(with_arrays(arrays), options, backend, results), cotangents, needed)
        return [
            gradients[slot] if slot in gradients else mx.zeros_like(x) for slot, x in zip(slots, arrays, strict=True)
        ]

    @function.jvp
    def _(arrays: list[Any], tangents: list[Any]) -> list[Any]:
        raise UnsupportedError(f"{op.name} has no forward-mode derivative: use mx.grad or mx.vjp")

    @function.vmap
    def _(arrays: list[Any], axes: list[int | None]) -> tuple[list[Any], list[int]]:
        mapped = {slot: axis for slot, axis in zip(slots, axes, strict=True) if axis is not None}
        again = functools.partial(call, library, op, backend=backend)
        results = mlx_vmap.vmap(op.name, again, with_arrays(arrays), options, mapped)
        return [x for x in results if x is not None], [0] * sum(present)

    results = iter(function([operands[slot] for slot in slots]))
    return tuple(next(results) if is_array else None for is_array in present)

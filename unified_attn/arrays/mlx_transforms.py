"""Our ops under MLX's function transformations: `mx.grad`, `mx.vmap`, and any nesting of them in `mx.compile`."""

import contextlib
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ..errors import UnsupportedError
from ..problems import AttentionOperands, RopeOperands
from . import mlx_vmap
from .base import Library, Operation, Saved

# Operands that hold real numbers, and have no gradient.
_CONSTANTS = {
    "attention": {AttentionOperands._fields.index("alibi_slopes"): "alibi_slopes"},
    "rope": {RopeOperands._fields.index(name): name for name in ("positions", "freqs", "cos", "sin")},
}


def call(
    library: Library, op: Operation, operands: tuple[Any, ...], options: tuple[Any, ...], backend: Any
) -> tuple[Any, ...]:
    """MLX does not tell whether a gradient will be asked for, so every call is made ready for one."""
    gradient = op.gradient
    options = gradient.options(options) if gradient else options
    slots = [slot for slot, x in enumerate(operands) if isinstance(x, mx.array)]
    dtypes = [operands[slot].dtype for slot in slots]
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
        with device_for(*dtypes):
            found = gradient.backward(Saved(with_arrays(arrays), options, backend, results), cotangents, needed)
            return [found[slot] if slot in found else mx.zeros_like(x) for slot, x in zip(slots, arrays, strict=True)]

    @function.jvp
    def _(arrays: list[Any], tangents: list[Any]) -> list[Any]:
        raise UnsupportedError(f"{op.name} has no forward-mode derivative: use mx.grad or mx.vjp")

    @function.vmap
    def _(arrays: list[Any], axes: list[int | None]) -> tuple[list[Any], list[int]]:
        mapped = {slot: axis for slot, axis in zip(slots, axes, strict=True) if axis is not None}
        again = functools.partial(call, library, op, backend=backend)
        results = mlx_vmap.vmap(op.name, again, with_arrays(arrays), options, mapped)
        return [x for x in results if x is not None], [0] * sum(present)

    with device_for(*dtypes):
        results = iter(function([_watched(op.name, slot, operands[slot]) for slot in slots]))
    return tuple(next(results) if is_array else None for is_array in present)


def device_for(*dtypes: Any) -> contextlib.AbstractContextManager[Any]:
    """MLX refuses even to reshape float64 on the GPU, its default on a Mac. Metal kernels go there all the same."""
    return mx.stream(mx.cpu) if mx.float64 in dtypes else contextlib.nullcontext()


def _watched(op: str, slot: int, x: Any) -> Any:
    """`x`, which warns if it is a constant and its gradient is asked for.

    A custom function is not told which gradients are wanted, but one with a single input is called only for that one.
    It cannot be an error: `mx.checkpoint` asks for every gradient, and so does a module with a public table.
    """
    name = _CONSTANTS.get(op, {}).get(slot)
    if name is None or not mx.issubdtype(x.dtype, mx.floating):
        return x

    identity = mx.custom_function(lambda x: x)

    @identity.vjp
    def _(x: Any, zeros: Any, result: Any) -> Any:
        warnings.warn(f"{op} has no gradient for {name}, which gets zeros: pass mx.stop_gradient({name})", stacklevel=2)
        return zeros

    return identity(x)

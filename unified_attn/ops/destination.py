"""`out=`: a result written into the caller's own array."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import Library, library_of
from ..dispatch import Results, Step
from ..problems import Spec
from .operands import Operands

Finish = Callable[[Results, Sequence[Any], Any], Results]


def destination(
    operands: Operands, x: Spec, view: Step | None, unview: Step
) -> tuple[Finish, Callable[[Sequence[Any]], None] | None]:
    """The `finish` and `check` of an op whose first operand is `x` and whose last is `out`."""
    library = operands.library
    if not operands.has("out"):
        return (lambda results, given, canonical: (unview(results[0]),)), None

    out = operands.given.out
    if library_of(out) is library and not hasattr(out, "shape"):
        raise TypeError(f"out must be {library}, got {type(out).__name__}")
    operands.array_like("out", x.shape, x.dtype, "x")
    _check(library, operands.given)
    if 0 not in x.shape:
        footprint = library.footprint(out)
        if _overlaps_itself(footprint):
            raise ValueError("out must have memory of its own for each element, got a broadcast or overlapping view")
        in_place = view is None or np.may_share_memory(footprint, library.footprint(view(out)))
        operands.then("out", view if in_place else lambda out: None)

    def finish(results: Results, given: Sequence[Any], canonical: Any) -> Results:
        if results[0] is canonical.out:
            library.mark_written(given[-1])
        else:
            library.assign(given[-1], unview(results[0]))
        return (given[-1],)

    return finish, lambda given: _check(library, given)


def _overlaps_itself(x: NDArray[Any]) -> bool:
    """Two elements that share memory differ first along some axis, and can be shifted to index 0 of those before it."""
    rests = (x[(0,) * axis] for axis in range(x.ndim))
    return any(np.shares_memory(rest[:1], rest[1:]) for rest in rests)


def _check(library: Library, given: Sequence[Any]) -> None:
    x, out = given[0], given[-1]
    if reason := library.refuses_out(out):
        raise ValueError(f"out cannot be written to: {reason}")
    if x is out or 0 in out.shape:
        return
    if getattr(x, "requires_grad", False):
        raise ValueError("out cannot be given when x requires a gradient")
    source, target = library.footprint(x), library.footprint(out)
    same = source.ctypes.data == target.ctypes.data and all(
        size == 1 or a == b for size, a, b in zip(source.shape, source.strides, target.strides, strict=True)
    )
    if not same and np.shares_memory(source, target):
        raise ValueError("out must be x itself or lie apart from it, got an array that partly overlaps x")

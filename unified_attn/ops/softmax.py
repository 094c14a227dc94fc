"""`softmax` and its backward pass."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..arrays import Library, library_of
from ..dispatch import Form, Layout, Results
from ..dtypes import accumulator
from ..problems import SoftmaxOperands, SoftmaxProblem
from . import scalars
from .definition import Apply, Autocast, Call, Derivative, Fold, Op, Saved, first
from .destination import destination
from .operands import Operands, chain, reshaper


class SoftmaxOptions(NamedTuple):
    axis: int
    backward: bool


def describe_softmax(x: Any, axis: int = -1, *, out: Any = None, backend: str | None = None) -> Call:
    """`exp(x) / sum(exp(x))` along `axis`, stable at any magnitude. A row of only `-inf` gives zeros."""
    return SOFTMAX, (x, None, out), SoftmaxOptions(axis, False), backend, first


def describe_softmax_backward(dy: Any, y: Any, axis: int = -1, *, backend: str | None = None) -> Call:
    """The gradient of `x`, given `y = softmax(x, axis)` and the gradient of `y`."""
    return SOFTMAX_BACKWARD, (y, dy, None), SoftmaxOptions(axis, True), backend, first


def _analyse(library: Library, given: Sequence[Any], options: SoftmaxOptions) -> Form:
    axis, backward = options
    operands = Operands(library, SoftmaxOperands(*given))
    x = operands.array("x", "y" if backward else "x")
    if backward:
        operands.array_like("dy", x.shape, x.dtype, "y")
    shape, axis = x.shape or (1,), scalars.integer("axis", axis)
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis must be between {-len(shape)} and {len(shape) - 1} for shape {x.shape}, got {axis}")
    axis %= len(shape)
    canonical = (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))

    view = reshaper(library, x.shape, canonical)
    operands.then("x", view)
    operands.then("dy", view if backward else None)
    finish, check = destination(operands, x, view, chain(reshaper(library, canonical, x.shape)))
    trivial = (lambda _: (library.full(canonical, 0, x.dtype),)) if 0 in canonical else None
    only_views = not operands.has("out")
    return operands.form(lambda specs: SoftmaxProblem(specs, backward, x.dtype), finish, trivial, check, only_views)


def _layouts(library: Library, operands: Sequence[Any], options: SoftmaxOptions) -> list[Layout]:
    return [(tuple(operands[0].shape), library.dtype(operands[0]), False)]


def _fold(operands: Sequence[Any], options: SoftmaxOptions) -> Fold | None:
    axis = scalars.integer("axis", options.axis)
    return Fold(("x", "dy"), SoftmaxOptions(axis + (axis >= 0), options.backward)) if operands[0].ndim else None


def _times_jacobian(apply: Apply, saved: Saved, y: Any, vector: Any) -> Any:
    """The Jacobian is symmetric, so the backward kernel gives tangents too."""
    return apply(SOFTMAX_BACKWARD, (y, vector, None), SoftmaxOptions(saved.options.axis, True), saved.backend)[0]


def _gradient(apply: Apply, saved: Saved, cotangents: Sequence[Any], needed: Collection[int]) -> dict[int, Any]:
    return {0: _times_jacobian(apply, saved, saved.results[0], cotangents[0])}


def _tangent(apply: Apply, saved: Saved, tangents: Mapping[int, Any]) -> Results:
    return (_times_jacobian(apply, saved, saved.results[0], tangents[0]),)


def _along_y(saved: Saved, vector: Any, transposed: bool) -> Any:
    """`vector` times the Jacobian of `dx = y * (dy - sum(y * dy))` with respect to `y`, or times its transpose."""
    library = library_of(vector)
    dtype = library.dtype(vector)
    y, dy, vector = (library.astype(x, accumulator(dtype)) for x in (*saved.operands[:2], vector))

    def total(x: Any) -> Any:
        return x.sum(int(saved.options.axis), keepdims=True) if x.ndim else x

    outer, inner = (dy, y) if transposed else (y, dy)
    return library.astype(vector * (dy - total(y * dy)) - outer * total(vector * inner), dtype)


def _gradient_of_backward(
    apply: Apply, saved: Saved, cotangents: Sequence[Any], needed: Collection[int]
) -> dict[int, Any]:
    y, ddx = saved.operands[0], cotangents[0]
    return {slot: _times_jacobian(apply, saved, y, ddx) if slot else _along_y(saved, ddx, True) for slot in needed}


def _tangent_of_backward(apply: Apply, saved: Saved, tangents: Mapping[int, Any]) -> Results:
    y = saved.operands[0]
    terms = [_times_jacobian(apply, saved, y, t) if slot else _along_y(saved, t, False) for slot, t in tangents.items()]
    return (sum(terms[1:], terms[0]),)


SOFTMAX = Op(
    "softmax",
    SoftmaxOperands._fields,
    SoftmaxOptions,
    ("y",),
    _analyse,
    _layouts,
    Derivative((0,), _gradient, _tangent, forgets=(0,), keeps_results=True, moves_with_results=True),
    _fold,
    Autocast((0,), to_float32=True),
)
SOFTMAX_BACKWARD = Op(
    "softmax_backward",
    SoftmaxOperands._fields,
    SoftmaxOptions,
    ("dx",),
    _analyse,
    _layouts,
    Derivative((0, 1), _gradient_of_backward, _tangent_of_backward),
    _fold,
)

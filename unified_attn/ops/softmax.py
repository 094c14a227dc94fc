"""`softmax` and its backward pass."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from ..arrays import Gradient, Library
from ..arrays.base import Saved
from ..dispatch import Form, Op
from ..problems import SoftmaxOperands, SoftmaxProblem
from . import scalars
from .destination import destination
from .operands import Operands, chain, reshaper


def softmax(x: Any, axis: int = -1, *, out: Any = None, backend: str | None = None) -> Any:
    """`exp(x) / sum(exp(x))` along `axis`, stable at any magnitude. A row of only `-inf` gives zeros."""
    return SOFTMAX((x, None, out), (axis, False), backend)[0]


def softmax_backward(dy: Any, y: Any, axis: int = -1, *, backend: str | None = None) -> Any:
    """The gradient of `x`, given `y = softmax(x, axis)` and the gradient of `y`."""
    return SOFTMAX_BACKWARD((y, dy, None), (axis, True), backend)[0]


def _analyse(library: Library, given: Sequence[Any], options: Sequence[Any]) -> Form:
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
    layouts = None if operands.has("out") else [(x.shape, x.dtype, False)]
    return operands.form(lambda specs: SoftmaxProblem(specs, backward, x.dtype), finish, trivial, check, layouts)


def _backward(saved: Saved, cotangents: Sequence[Any], needed: Collection[int]) -> dict[int, Any]:
    return {0: softmax_backward(cotangents[0], saved.results[0], saved.options[0], backend=saved.backend)}


SOFTMAX = Op("softmax", _analyse, Gradient(_backward, slots=(0,), forgets=(0,), keeps_results=True))
SOFTMAX_BACKWARD = Op("softmax_backward", _analyse)

"""`mse_loss` and its backward pass."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from ..arrays import Gradient, Library
from ..arrays.base import Saved
from ..dispatch import Form, Op, Results
from ..dtypes import FLOATS, accumulator, promote
from ..problems import MseOperands, MseProblem, Shape
from . import scalars
from .operands import Operands, chain, narrowed, reshaper


def mse_loss(pred: Any, target: Any, *, reduction: str = "mean", backend: str | None = None) -> Any:
    """The mean, the sum or the array of `(pred - target) ** 2`. A reduced loss is 0-d and at least float32."""
    return MSE((pred, target, None), (reduction, False), backend)[0]


def mse_loss_backward(
    dloss: Any, pred: Any, target: Any, *, reduction: str = "mean", backend: str | None = None
) -> Any:
    """The gradient of `pred`, given the gradient of the loss: a number, or an array of the loss's shape."""
    return MSE_BACKWARD((pred, target, dloss), (reduction, True), backend)[0]


def _analyse(library: Library, given: Sequence[Any], options: Sequence[Any]) -> Form:
    reduction, backward = scalars.choice("reduction", options[0], ("mean", "sum", "none")), options[1]
    operands = Operands(library, MseOperands(*given))
    pred, target = operands.array("pred"), operands.array("target")
    if pred.shape != target.shape:
        raise ValueError(f"target must have the shape of pred, {pred.shape}, got {target.shape}")
    dtype, flat = promote(pred.dtype, target.dtype), (math.prod(pred.shape),)
    for name in ("pred", "target"):
        operands.then(name, reshaper(library, pred.shape, flat))
    if backward:
        _read_dloss(operands, pred.shape if reduction == "none" else None, accumulator(dtype))

    reduced = reduction != "none" and not backward
    unview = chain(None if reduced else reshaper(library, flat, pred.shape))
    result_dtype = accumulator(dtype) if reduced else pred.dtype if backward else dtype

    def trivial(_: Any) -> Results:
        if reduced:
            return (library.full((), math.nan if reduction == "mean" else 0, result_dtype),)
        return (library.full(flat, 0, result_dtype),)

    return operands.form(
        lambda specs: MseProblem(specs, backward, dtype, reduction),
        lambda results, given, canonical: (unview(results[0]),),
        trivial if flat == (0,) else None,
        layouts=[(() if reduced else pred.shape, result_dtype, False)],
    )


def _read_dloss(operands: Operands, shape: Shape | None, wide: str) -> None:
    """`shape` is the loss's, unless it is reduced."""
    library, flat = operands.library, (1 if shape is None else math.prod(shape),)
    spec, on_host = operands.numbers("dloss", [(), (1,) if shape is None else shape])
    if on_host and not spec.shape:
        operands.then("dloss", lambda x: library.full((), _held_by(wide, x), wide))  # CUDA graphs allow no upload
    else:
        as_it_is = shape is not None and spec.dtype in FLOATS and spec.dtype != "float64"
        operands.convert("dloss", spec, on_host, spec.dtype if as_it_is else wide)
    operands.then(
        "dloss", reshaper(library, spec.shape, flat) if spec.shape else lambda x: library.broadcast_to(x, flat)
    )


def _held_by(dtype: str, x: Any) -> float:
    return float(x) if abs(float(x)) < 1e38 else float(narrowed(x, dtype))  # the first is ten times as quick


def _backward(saved: Saved, cotangents: Sequence[Any], needed: Collection[int]) -> dict[int, Any]:
    arrays, options = saved.operands, {"reduction": saved.options[0], "backend": saved.backend}
    return {slot: mse_loss_backward(cotangents[0], arrays[slot], arrays[1 - slot], **options) for slot in needed}


MSE = Op("mse_loss", _analyse, Gradient(_backward, slots=(0, 1)))
MSE_BACKWARD = Op("mse_loss_backward", _analyse)

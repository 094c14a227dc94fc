"""`mse_loss` and its backward pass."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..arrays import Library, library_of
from ..dispatch import Form, Layout, Results
from ..dtypes import FLOATS, accumulator, promote
from ..problems import MseOperands, MseProblem, Shape
from . import scalars
from .arithmetic import as_gradient_of, zeros_like
from .batching import ndim
from .definition import Apply, Autocast, Call, Derivative, Fold, Op, Saved, first
from .operands import Operands, chain, narrowed, reshaper


class MseOptions(NamedTuple):
    reduction: str
    backward: bool


def describe_mse_loss(pred: Any, target: Any, *, reduction: str = "mean", backend: str | None = None) -> Call:
    """The mean, the sum or the array of `(pred - target) ** 2`. A reduced loss is 0-d and at least float32."""
    return MSE, (pred, target, None), MseOptions(reduction, False), backend, first


def describe_mse_loss_backward(
    dloss: Any, pred: Any, target: Any, *, reduction: str = "mean", backend: str | None = None
) -> Call:
    """The gradient of `pred`, given the gradient of the loss: a number, or an array of the loss's shape."""
    return MSE_BACKWARD, (pred, target, dloss), MseOptions(reduction, True), backend, first


def _analyse(library: Library, given: Sequence[Any], options: MseOptions) -> Form:
    reduction, backward = scalars.choice("reduction", options.reduction, ("mean", "sum", "none")), options.backward
    operands = Operands(library, MseOperands(*given))
    pred, target = operands.array("pred"), operands.array("target")
    if pred.shape != target.shape:
        raise ValueError(f"target must have the shape of pred, {pred.shape}, got {target.shape}")
    dtype, flat = promote(pred.dtype, target.dtype), (math.prod(pred.shape),)
    for name in ("pred", "target"):
        operands.then(name, reshaper(library, pred.shape, flat))
    if backward:
        read_dloss(operands, pred.shape if reduction == "none" else None, accumulator(dtype))

    reduced = reduction != "none" and not backward
    unview = chain(None if reduced else reshaper(library, flat, pred.shape))
    result_dtype = _result_dtype(pred.dtype, target.dtype, options)

    def trivial(_: Any) -> Results:
        if reduced:
            return (library.full((), math.nan if reduction == "mean" else 0, result_dtype),)
        return (library.full(flat, 0, result_dtype),)

    return operands.form(
        lambda specs: MseProblem(specs, backward, dtype, reduction),
        lambda results, given, canonical: (unview(results[0]),),
        trivial if flat == (0,) else None,
        only_views=True,
    )


def read_dloss(operands: Operands, shape: Shape | None, wide: str) -> None:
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


def _result_dtype(pred: str, target: str, options: MseOptions) -> str:
    dtype = promote(pred, target)
    return pred if options.backward else dtype if options.reduction == "none" else accumulator(dtype)


def _layouts(library: Library, operands: Sequence[Any], options: MseOptions) -> list[Layout]:
    pred, target = operands[:2]
    shape = tuple(pred.shape) if options.backward or options.reduction == "none" else ()
    return [(shape, _result_dtype(library.dtype(pred), library.dtype(target), options), False)]


def _fold(operands: Sequence[Any], options: MseOptions) -> Fold | None:
    pred, _, dloss = operands
    elementwise = options.reduction == "none" and (dloss is None or ndim(dloss) == pred.ndim > 0)
    return Fold(MseOperands._fields, options) if elementwise else None


def _dpred(apply: Apply, saved: Saved, pred: Any, target: Any, dloss: Any) -> Any:
    """It is linear in `pred - target` and in `dloss`, so it gives its own derivatives too."""
    return apply(MSE_BACKWARD, (pred, target, dloss), MseOptions(saved.options.reduction, True), saved.backend)[0]


def _change_of_loss(apply: Apply, saved: Saved, dpred: Any, dtarget: Any) -> Any:
    """In the accumulator's dtype."""
    library = library_of(dpred)
    wide = accumulator(promote(library.dtype(dpred), library.dtype(dtarget)))
    pred, target, dpred, dtarget = (library.astype(x, wide) for x in (*saved.operands[:2], dpred, dtarget))
    terms = _dpred(apply, saved, pred, target, 1) * (dpred - dtarget)
    return terms if saved.options.reduction == "none" else terms.sum()


def _tangents_or_zeros(saved: Saved, tangents: Mapping[int, Any]) -> tuple[Any, Any]:
    pred, target = (tangents[slot] if slot in tangents else zeros_like(saved.operands[slot]) for slot in (0, 1))
    return pred, target


def _gradient(apply: Apply, saved: Saved, cotangents: Sequence[Any], needed: Collection[int]) -> dict[int, Any]:
    arrays = saved.operands
    return {slot: _dpred(apply, saved, arrays[slot], arrays[1 - slot], cotangents[0]) for slot in needed}


def _tangent(apply: Apply, saved: Saved, tangents: Mapping[int, Any]) -> Results:
    library = library_of(saved.operands[0])
    dtype = _layouts(library, saved.operands, saved.options)[0][1]
    return (library.astype(_change_of_loss(apply, saved, *_tangents_or_zeros(saved, tangents)), dtype),)


def _gradient_of_backward(
    apply: Apply, saved: Saved, cotangents: Sequence[Any], needed: Collection[int]
) -> dict[int, Any]:
    (_, target, dloss), (cotangent,) = saved.operands, cotangents
    library, zeros = library_of(cotangent), zeros_like(cotangent)
    found = {0: _dpred(apply, saved, cotangent, zeros, dloss)}
    if 1 in needed:
        found[1] = library.astype(-found[0], library.dtype(target))
    if 2 in needed:
        found[2] = as_gradient_of(dloss, library, _change_of_loss(apply, saved, cotangent, zeros).reshape(-1))
    return found


def _tangent_of_backward(apply: Apply, saved: Saved, tangents: Mapping[int, Any]) -> Results:
    pred, target, dloss = saved.operands
    tangent = _dpred(apply, saved, *_tangents_or_zeros(saved, tangents), dloss)
    return (tangent + _dpred(apply, saved, pred, target, tangents[2]) if 2 in tangents else tangent,)


MSE = Op(
    "mse_loss",
    MseOperands._fields,
    MseOptions,
    ("loss",),
    _analyse,
    _layouts,
    Derivative((0, 1), _gradient, _tangent),
    _fold,
    Autocast((0, 1), to_float32=True),
)
MSE_BACKWARD = Op(
    "mse_loss_backward",
    MseOperands._fields,
    MseOptions,
    ("dpred",),
    _analyse,
    _layouts,
    Derivative((0, 1, 2), _gradient_of_backward, _tangent_of_backward),
    _fold,
)

"""`cross_entropy` and its backward pass."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..arrays import Library, library_of
from ..dispatch import Form, Layout, Results
from ..dtypes import accumulator
from ..problems import CrossEntropyOperands, CrossEntropyProblem
from .arithmetic import as_gradient_of, brought
from .batching import ndim
from .definition import Apply, Call, Derivative, Fold, Op, Saved, first, replaced
from .loss_terms import read_rows, read_terms
from .operands import Operands, chain, reshaper
from .softmax import SOFTMAX, SoftmaxOptions


class LossOptions(NamedTuple):
    reduction: str
    ignore_index: int
    label_smoothing: float
    softcap: float | None
    z_loss: float
    backward: bool


def describe_cross_entropy(
    logits: Any,
    target: Any,
    *,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    backend: str | None = None,
) -> Call:
    """`-log(softmax(logits))[target]` for `[..., V]` logits and `[...]` integers. The loss is at least float32."""
    options = LossOptions(reduction, ignore_index, label_smoothing, softcap, z_loss, False)
    return CROSS_ENTROPY, (logits, target, None), options, backend, first


def describe_cross_entropy_backward(
    dloss: Any,
    logits: Any,
    target: Any,
    *,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    backend: str | None = None,
) -> Call:
    """The gradient of `logits`, given the gradient of the loss: a number, or an array of the loss's shape."""
    options = LossOptions(reduction, ignore_index, label_smoothing, softcap, z_loss, True)
    return CROSS_ENTROPY_BACKWARD, (logits, target, dloss), options, backend, first


def _analyse(library: Library, given: Sequence[Any], options: LossOptions) -> Form:
    operands, backward = Operands(library, CrossEntropyOperands(*given)), options.backward
    logits = operands.array("logits")
    if not logits.shape:
        raise ValueError("logits must have a last axis of classes, got shape ()")
    terms, lead = read_terms(options, logits.dtype), logits.shape[:-1]
    flat = (math.prod(lead), logits.shape[-1])
    operands.then("logits", reshaper(library, logits.shape, flat))
    read_rows(operands, lead, flat[1], terms, logits.dtype, backward)

    made, shape = (flat, logits.shape) if backward else (flat[:1], lead) if terms.reduction == "none" else ((), ())
    unview, dtype = chain(reshaper(library, made, shape)), logits.dtype if backward else accumulator(logits.dtype)
    return operands.form(
        lambda specs: CrossEntropyProblem(specs, backward, logits.dtype, terms),
        lambda results, given, canonical: (unview(results[0]),),
        (lambda _: (library.full(made, 0, dtype),)) if 0 in flat else None,
        only_views=True,
    )


def _layouts(library: Library, operands: Sequence[Any], options: LossOptions) -> list[Layout]:
    shape, dtype = tuple(operands[0].shape), library.dtype(operands[0])
    if options.backward:
        return [(shape, dtype, False)]
    return [(shape[:-1] if options.reduction == "none" else (), accumulator(dtype), False)]


def _fold(operands: Sequence[Any], options: LossOptions) -> Fold | None:
    logits, _, dloss = operands
    by_row = options.reduction == "none" and (dloss is None or ndim(dloss) == logits.ndim - 1 > 0)
    return Fold(CrossEntropyOperands._fields, options) if by_row else None


def dlogits_of(apply: Apply, saved: Saved, dloss: Any, **changes: Any) -> Any:
    options = replaced(saved.options, backward=True, **changes)
    return apply(CROSS_ENTROPY_BACKWARD, (*saved.operands[:2], dloss), options, saved.backend)[0]


def _widened(saved: Saved, vector: Any) -> tuple[Saved, Any]:
    library = library_of(saved.operands[0])
    wide = accumulator(library.dtype(saved.operands[0]))
    operands = (library.astype(saved.operands[0], wide), *saved.operands[1:])
    return saved._replace(operands=operands), library.astype(vector, wide)


def change_of_loss(apply: Apply, saved: Saved, vector: Any) -> Any:
    """Along `vector`, in the accumulator's dtype."""
    saved, vector = _widened(saved, vector)
    terms = dlogits_of(apply, saved, 1) * vector
    return terms.sum(-1) if saved.options.reduction == "none" else terms.sum()


def row_weights(library: Library, options: Any, target: Any, dloss: Any, dtype: str) -> Any:
    """The gradient of each row's own loss."""
    counted = library.astype(brought(library, target, "int64") != options.ignore_index, dtype)
    dloss = brought(library, dloss, dtype)
    weights = counted * (dloss if options.reduction == "none" else dloss.sum())
    return weights / library.clip(counted.sum(), 1, math.inf) if options.reduction == "mean" else weights


def times_hessian(apply: Apply, saved: Saved, vector: Any) -> Any:
    """Of `dloss` times the loss. It is symmetric, so it serves both modes."""
    library, options = library_of(saved.operands[0]), saved.options
    dtype, xp = library.dtype(saved.operands[0]), library.xp
    saved, vector = _widened(saved, vector)
    logits, target, dloss = saved.operands
    weights = row_weights(library, options, target, dloss, accumulator(dtype))[..., None]
    counted = brought(library, target, "int64")[..., None] != options.ignore_index
    logits = xp.where(counted, logits, 0)  # a row that is not counted may hold anything
    if options.softcap is not None:
        ratio = xp.tanh(logits / options.softcap)
        logits, slope = ratio * options.softcap, 1 - ratio * ratio
        vector = vector * slope

    p = apply(SOFTMAX, (logits, None, None), SoftmaxOptions(-1, False), saved.backend)[0]
    mean = (p * vector).sum(-1)[..., None]
    product = p * (vector - mean)
    if options.z_loss:
        product = product + 2 * options.z_loss * (xp.logsumexp(logits, -1)[..., None] * product + p * mean)
    product = product * weights
    if options.softcap is not None:
        of_capped = dlogits_of(apply, saved._replace(operands=(logits, target)), dloss, softcap=None)
        product = product * slope - of_capped * ratio * vector * (2 / options.softcap)
    return library.astype(product, dtype)


def _gradient(apply: Apply, saved: Saved, cotangents: Sequence[Any], needed: Collection[int]) -> dict[int, Any]:
    return {0: dlogits_of(apply, saved, cotangents[0])}


def _tangent(apply: Apply, saved: Saved, tangents: Mapping[int, Any]) -> Results:
    return (change_of_loss(apply, saved, tangents[0]),)


def _gradient_of_backward(
    apply: Apply, saved: Saved, cotangents: Sequence[Any], needed: Collection[int]
) -> dict[int, Any]:
    found = {0: times_hessian(apply, saved, cotangents[0])} if 0 in needed else {}
    if 2 in needed:
        change = change_of_loss(apply, saved, cotangents[0])
        found[2] = as_gradient_of(saved.operands[2], library_of(change), change.reshape(-1))
    return found


def _tangent_of_backward(apply: Apply, saved: Saved, tangents: Mapping[int, Any]) -> Results:
    terms = [dlogits_of(apply, saved, t) if slot else times_hessian(apply, saved, t) for slot, t in tangents.items()]
    return (sum(terms[1:], terms[0]),)


# Autocast leaves the logits as they are: the kernels compute in float32, and a wide copy would be most of the memory.
CROSS_ENTROPY = Op(
    "cross_entropy",
    CrossEntropyOperands._fields,
    LossOptions,
    ("loss",),
    _analyse,
    _layouts,
    Derivative((0,), _gradient, _tangent),
    _fold,
)
CROSS_ENTROPY_BACKWARD = Op(
    "cross_entropy_backward",
    CrossEntropyOperands._fields,
    LossOptions,
    ("dlogits",),
    _analyse,
    _layouts,
    Derivative((0, 2), _gradient_of_backward, _tangent_of_backward),
    _fold,
)

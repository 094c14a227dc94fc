"""`linear_cross_entropy` and its backward pass."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..arrays import Library, library_of
from ..backends.linear_loss import chunks, prepare
from ..dispatch import Form, Layout, Results
from ..dtypes import accumulator
from ..problems import LinearLossOperands, LinearLossProblem
from . import scalars
from .arithmetic import as_gradient_of, brought
from .cross_entropy import LossOptions, change_of_loss, dlogits_of, row_weights, times_hessian
from .definition import Apply, Autocast, Call, Derivative, Op, Saved, first, replaced
from .loss_terms import read_rows, read_terms
from .operands import Operands, reshaper

_DLOSS = LinearLossOperands._fields.index("dloss")


class LinearLossOptions(NamedTuple):
    reduction: str
    ignore_index: int
    label_smoothing: float
    softcap: float | None
    z_loss: float
    backward: bool = False
    hidden_grad: bool = False
    weight_grad: bool = False
    bias_grad: bool = False


class LinearGradients(NamedTuple):
    dhidden: Any
    dweight: Any  # None without `weight_grad`
    dbias: Any  # None without a bias


def describe_linear_cross_entropy(
    hidden: Any,
    weight: Any,
    target: Any,
    *,
    bias: Any = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    backend: str | None = None,
) -> Call:
    """`cross_entropy(hidden @ weight.T + bias, target)`, with only a chunk of the logits in memory at a time."""
    options = LinearLossOptions(reduction, ignore_index, label_smoothing, softcap, z_loss, False, False, False, False)
    return LINEAR_LOSS, (hidden, weight, bias, target, None), options, backend, first


def describe_linear_cross_entropy_backward(
    dloss: Any,
    hidden: Any,
    weight: Any,
    target: Any,
    *,
    bias: Any = None,
    weight_grad: bool = True,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    backend: str | None = None,
) -> Call:
    """`(dhidden, dweight, dbias)`. For a frozen weight, `weight_grad=False` saves that gradient's time and memory."""
    wanted = True, weight_grad, bias is not None
    options = LinearLossOptions(reduction, ignore_index, label_smoothing, softcap, z_loss, True, *wanted)
    return LINEAR_LOSS_BACKWARD, (hidden, weight, bias, target, dloss), options, backend, _named


def _named(results: Results) -> LinearGradients:
    return LinearGradients(*results)


def _analyse(library: Library, given: Sequence[Any], options: LinearLossOptions) -> Form:
    operands, backward = Operands(library, LinearLossOperands(*given)), options.backward
    hidden, weight = operands.array("hidden"), operands.array("weight")
    if len(weight.shape) != 2 or hidden.shape[-1:] != weight.shape[1:] or not weight.shape[1]:
        raise ValueError(f"hidden must be [..., D] and weight [V, D] with D > 0, got {hidden.shape} and {weight.shape}")
    if weight.dtype != hidden.dtype:
        raise TypeError(f"weight must have the dtype of hidden, {hidden.dtype}, got {weight.dtype}")
    if operands.has("bias"):
        operands.array_like("bias", weight.shape[:1], weight.dtype, "a column of weight")
    terms, lead, dtype = read_terms(options, hidden.dtype), hidden.shape[:-1], hidden.dtype
    scalars.flag("weight_grad", options.weight_grad)
    wanted, flat = _wanted(dtype, options), (math.prod(lead), hidden.shape[-1])
    operands.then("hidden", reshaper(library, hidden.shape, flat))
    read_rows(operands, lead, weight.shape[0], terms, dtype, backward)

    rows, shape = (flat[:1], lead) if terms.reduction == "none" else ((), ())
    views = [reshaper(library, rows, shape), reshaper(library, flat, hidden.shape), None, None][backward:]

    def finish(results: Results, given: Sequence[Any], canonical: Any) -> Results:
        return tuple(x if x is None or view is None else view(x) for x, view in zip(results, views, strict=True))

    def zeros(_: Any) -> Results:
        shapes = zip((flat, weight.shape, weight.shape[:1]), wanted, strict=True)
        gradients = (library.full(shape, 0, dtype) if is_wanted else None for shape, is_wanted in shapes)
        return (library.full(rows, 0, accumulator(dtype)), *gradients)[backward:]

    return operands.form(
        lambda specs: LinearLossProblem(specs, backward, dtype, terms, wanted), finish, zeros if 0 in flat else None
    )._replace(composed=prepare)


def _wanted(dtype: str, options: LinearLossOptions) -> tuple[bool, bool, bool]:
    """Gradients in float16 wait for `dloss`, whose scale keeps them from underflowing."""
    if not options.backward and dtype == "float16":
        return False, False, False
    return options.hidden_grad, bool(options.weight_grad), options.bias_grad


def _layouts(library: Library, operands: Sequence[Any], options: LinearLossOptions) -> list[Layout | None]:
    dtype = library.dtype(operands[0])
    loss = (tuple(operands[0].shape[:-1]) if options.reduction == "none" else (), accumulator(dtype), False)
    wanted = enumerate(_wanted(dtype, options))
    gradients = [(tuple(operands[slot].shape), dtype, False) if is_wanted else None for slot, is_wanted in wanted]
    return [*gradients] if options.backward else [loss, *gradients]


def _flops(operands: Sequence[Any], options: LinearLossOptions) -> int:
    products = 1 + options.hidden_grad + options.weight_grad
    return int(2 * products * math.prod(operands[0].shape) * operands[1].shape[0])


def _asking_for(options: LinearLossOptions, needed: Collection[int]) -> Any:
    return replaced(options, hidden_grad=0 in needed, weight_grad=1 in needed, bias_grad=2 in needed)


def _ahead(options: LinearLossOptions, needed: Collection[int]) -> Any:
    """Only a reduced loss has a single number as its `dloss`."""
    return options if options.reduction == "none" else _asking_for(options, needed)


def _gradients(apply: Apply, saved: Saved, dloss: Any, needed: Collection[int]) -> dict[int, Any]:
    options = replaced(_asking_for(saved.options, needed), backward=True)
    results = apply(LINEAR_LOSS_BACKWARD, (*saved.operands[:_DLOSS], dloss), options, saved.backend)
    return {slot: results[slot] for slot in needed}


class _Chunk(NamedTuple):
    """Some rows, in the accumulator's dtype. `hidden` and `weight` each come with their tangent, or None."""

    loss: Saved  # of the rows' `cross_entropy`, not reduced, with each row's share of `dloss`
    hidden: tuple[Any, Any]
    weight: tuple[Any, Any]
    tlogits: Any


def _chunks_along(saved: Saved, dloss: Any, tangents: Mapping[int, Any]) -> Iterator[_Chunk]:
    library = library_of(saved.operands[0])
    wide, (classes, width) = accumulator(library.dtype(saved.operands[0])), saved.operands[1].shape
    arrays = (*saved.operands[:3], *map(tangents.get, range(3)))
    widened: list[Any] = [x if x is None else library.astype(x, wide) for x in arrays]
    hidden, weight, bias, thidden, tweight, tbias = widened
    hidden, thidden = hidden.reshape(-1, width), None if thidden is None else thidden.reshape(-1, width)
    target = brought(library, saved.operands[3], "int64")
    weights, target = row_weights(library, saved.options, target, dloss, wide).reshape(-1), target.reshape(-1)
    options = LossOptions._make(("none", *saved.options[1:5], True))

    def part(x: Any, span: slice) -> Any:
        return x if x is None or span == slice(0, x.shape[0]) else x[span]

    for span in chunks(library, int(hidden.shape[0]), 2 * int(classes)):  # the logits and their tangent
        rows, trows = part(hidden, span), part(thidden, span)
        logits = library.matmul(rows, weight.T)
        logits = logits if bias is None else logits + bias
        terms = [library.matmul(a, b.T) for a, b in ((trows, weight), (rows, tweight)) if not (a is None or b is None)]
        terms += [] if tbias is None else [library.broadcast_to(tbias, tuple(logits.shape))]
        loss = Saved((logits, part(target, span), part(weights, span)), options, saved.backend, ())
        yield _Chunk(loss, (rows, trows), (weight, tweight), sum(terms[1:], terms[0]))


def _joined(parts: list[Any]) -> Any:
    return library_of(parts[0]).xp.concatenate(parts) if len(parts) > 1 else parts[0]


def _change_of_loss(apply: Apply, saved: Saved, tangents: Mapping[int, Any]) -> Any:
    chunked = _chunks_along(saved, 1, tangents)
    rows = _joined([change_of_loss(apply, x.loss, x.tlogits) * x.loss.operands[2] for x in chunked])
    return rows.reshape(tuple(saved.operands[0].shape[:-1])) if saved.options.reduction == "none" else rows.sum()


def _times_hessian(apply: Apply, saved: Saved, vectors: Mapping[int, Any], needed: Collection[int]) -> dict[int, Any]:
    """Of `dloss` times the loss, with respect to `hidden`, `weight` and `bias`. It serves both modes."""
    library, parts = library_of(saved.operands[0]), []
    found: dict[int, Any] = {1: 0, 2: 0}
    for chunk in _chunks_along(saved, saved.operands[_DLOSS], vectors):
        (hidden, thidden), (weight, tweight) = chunk.hidden, chunk.weight
        slope = dlogits_of(apply, chunk.loss, chunk.loss.operands[2])
        second = times_hessian(apply, chunk.loss, chunk.tlogits)
        if 0 in needed:
            parts.append(library.matmul(second, weight) + (0 if tweight is None else library.matmul(slope, tweight)))
        if 1 in needed:
            found[1] = found[1] + library.matmul(second.T, hidden)
            found[1] = found[1] + (0 if thidden is None else library.matmul(slope.T, thidden))
        if 2 in needed:
            found[2] = found[2] + second.sum(0)
    if parts:
        found[0] = _joined(parts).reshape(tuple(saved.operands[0].shape))
    return {slot: library.astype(found[slot], library.dtype(saved.operands[0])) for slot in needed}


def _gradient(apply: Apply, saved: Saved, cotangents: Sequence[Any], needed: Collection[int]) -> dict[int, Any]:
    ready = {slot: x for slot, x in enumerate(saved.results[1:]) if x is not None}
    if ready and not library_of(cotangents[0]).is_differentiating():
        return {slot: x * cotangents[0] for slot, x in ready.items()}
    return _gradients(apply, saved, cotangents[0], needed)


def _tangent(apply: Apply, saved: Saved, tangents: Mapping[int, Any]) -> Results:
    return _change_of_loss(apply, saved, tangents), None, None, None


def _gradient_of_backward(
    apply: Apply, saved: Saved, cotangents: Sequence[Any], needed: Collection[int]
) -> dict[int, Any]:
    vectors = {slot: x for slot, x in enumerate(cotangents) if x is not None}
    slots = [slot for slot in needed if slot != _DLOSS]
    found = _times_hessian(apply, saved, vectors, slots) if slots else {}
    if _DLOSS in needed:
        change = _change_of_loss(apply, saved, vectors)
        found[_DLOSS] = as_gradient_of(saved.operands[_DLOSS], library_of(change), change.reshape(-1))
    return found


def _tangent_of_backward(apply: Apply, saved: Saved, tangents: Mapping[int, Any]) -> Results:
    slots = [slot for slot, is_wanted in enumerate(saved.options[-3:]) if is_wanted]
    terms = [_gradients(apply, saved, tangents[_DLOSS], slots)] if _DLOSS in tangents else []
    terms += [_times_hessian(apply, saved, tangents, slots)] if set(tangents) - {_DLOSS} else []
    return tuple(sum((x[slot] for x in terms[1:]), terms[0][slot]) if slot in slots else None for slot in range(3))


LINEAR_LOSS = Op(
    "linear_cross_entropy",
    LinearLossOperands._fields,
    LinearLossOptions,
    ("loss", *LinearGradients._fields),
    _analyse,
    _layouts,
    Derivative((0, 1, 2), _gradient, _tangent, seldom=(1, 2), ahead=_ahead),
    autocast=Autocast((0, 1, 2), to_float32=False),
    flops=_flops,
)
LINEAR_LOSS_BACKWARD = Op(
    "linear_cross_entropy_backward",
    LinearLossOperands._fields,
    LinearLossOptions,
    LinearGradients._fields,
    _analyse,
    _layouts,
    Derivative((0, 1, 2, _DLOSS), _gradient_of_backward, _tangent_of_backward),
    flops=_flops,
)

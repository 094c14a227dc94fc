"""The definitions of attention, its backward pass and their tangents, with the rules that tie them together.

The backward pass is the gradient of `dout·out + dlse·lse`, whose Hessian is symmetric. So cotangents of the gradients
act as tangents of the arrays, and one op, the backward pass's tangent, gives second derivatives in either order. These
rules take `out` and `lse` to follow from the other operands, and give them no derivative of their own.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..arrays import library_of
from ..dispatch import Resizing, Results
from ..errors import UnsupportedError
from ..problems import CAPTURED, TANGENTS, AttentionOperands, TangentOperands, without_tangents
from . import attention_lengths
from . import attention_outlines as outlines
from .arithmetic import brought, zeros_like
from .attention_form import AttentionOptions, FlexOptions, Options, analyse
from .definition import Apply, Autocast, Derivative, Op, Saved, replaced
from .tangent_form import analyse_slopes, analyse_tangent

_FIELDS = AttentionOperands._fields
FORWARD_OPERANDS, BACKWARD_OPERANDS = _FIELDS[: _FIELDS.index("dout")], _FIELDS[: _FIELDS.index("mask_blocks")]
_BIAS, _SLOPES, _SINKS = map(_FIELDS.index, ("bias", "alibi_slopes", "sinks"))
_DOUT, _OUT, _LSE, _DLSE = map(_FIELDS.index, ("dout", "out", "lse", "dlse"))
_CAPTURED = tuple(map(_FIELDS.index, CAPTURED))
_FROM_KERNELS: tuple[int, ...] = (0, 1, 2, _BIAS, _SINKS)  # in the order of the backward pass's results
_MOVING = (0, 1, 2, _BIAS, _SLOPES, _SINKS)  # those that have a tangent, in the order of `TANGENTS`
_TANGENTS = tuple(map(TangentOperands._fields.index, TANGENTS))


def tangent_call(
    operands: Sequence[Any], options: Options, tangents: Mapping[int, Any], dout: Any = None, dlse: Any = None
) -> tuple[tuple[Any, ...], FlexOptions]:
    """The operands and options of a tangent op, from those of any op here."""
    if isinstance(options, FlexOptions):
        flex, tables, captured = options, operands[_DLSE + 1 : _CAPTURED[0]], _captured(operands, options)
    else:
        flex = FlexOptions(*options, (), "", (), (), (), False, "", False, ())
        tables, captured = (None,) * (_CAPTURED[0] - _DLSE - 1), []
    moving = tuple([n for n in range(len(captured)) if tangents.get(_CAPTURED[n]) is not None])
    if len(captured) + len(moving) > len(_CAPTURED):
        raise UnsupportedError(
            f"score_mod reads {len(captured)} arrays, of which {len(moving)} have tangents, and the two numbers may "
            f"add up to {len(_CAPTURED)}: stack some of them in one array"
        )
    captured += [tangents[_CAPTURED[n]] for n in moving]
    captured += [None] * (len(_CAPTURED) - len(captured))
    moved = [tangents.get(slot) for slot in _MOVING]
    flex = replaced(flex, bias_grad=False, captured_grad=(), captured_moving=moving)
    return (*operands[:_DOUT], dout, None, None, dlse, *tables, *captured, *moved), flex


def _captured(operands: Sequence[Any], options: Any) -> list[Any]:
    """The arrays that `score_mod` reads, without their tangents."""
    used = [operands[slot] for slot in _CAPTURED if operands[slot] is not None]
    return used[: len(used) - len(options.captured_moving)]


def _tangent_slots(saved: Saved) -> dict[int, int]:
    """Of a call of a tangent op: where each of its tangents is, by the slot that moves."""
    first = len(_captured(saved.operands, saved.options))
    slots = {slot: own for slot, own in zip(_MOVING, _TANGENTS, strict=True) if saved.operands[own] is not None}
    return slots | {_CAPTURED[n]: _CAPTURED[first + index] for index, n in enumerate(saved.options.captured_moving)}


def _gradient(apply: Apply, saved: Saved, cotangents: Sequence[Any], needed: Collection[int]) -> dict[int, Any]:
    operands, options, backend, (out, lse) = saved
    dout, dlse = cotangents
    dout = zeros_like(out) if dout is None else dout
    operands = (*operands[:_DOUT], dout, out, lse, dlse, *operands[len(BACKWARD_OPERANDS) :])
    backward, slots = ATTENTION_BACKWARD, _FROM_KERNELS
    if type(options) is FlexOptions:
        backward, slots = FLEX_ATTENTION_BACKWARD, _FROM_KERNELS + _CAPTURED
    found = {}
    if _SLOPES in needed:
        (found[_SLOPES],) = apply(SLOPES_GRADIENT, *tangent_call(operands, options, {}, dout, dlse), backend)
        if len(needed) == 1:
            return found
    if _BIAS in needed:
        options = options._replace(bias_grad=True)
    if backward is FLEX_ATTENTION_BACKWARD:
        options = options._replace(captured_grad=tuple([n for n, slot in enumerate(_CAPTURED) if slot in needed]))
    found.update(zip(slots, apply(backward, operands, options, backend), strict=True))
    return found


def _tangent(apply: Apply, saved: Saved, tangents: Mapping[int, Any]) -> Results:
    return apply(ATTENTION_TANGENT, *tangent_call(saved.operands, saved.options, tangents), saved.backend)


def _moved_gradients(
    apply: Apply, saved: Saved, tangents: Mapping[int, Any], dout: Any, dlse: Any, needed: Collection[int]
) -> dict[int, Any]:
    """By slot, the tangent of each gradient. `dout` and `dlse` have those of `out` and `lse`."""
    operands, options = tangent_call(saved.operands, saved.options, tangents, dout, dlse)
    captured = tuple([n for n, slot in enumerate(_CAPTURED) if slot in needed])
    options = replaced(options, bias_grad=_BIAS in needed, captured_grad=captured)
    results = apply(BACKWARD_TANGENT, operands, options, saved.backend)
    return dict(zip((_DOUT, _DLSE, *_MOVING, *_CAPTURED), results, strict=True))


def _gradient_of_gradients(
    slots: Sequence[int], apply: Apply, saved: Saved, cotangents: Sequence[Any], needed: Collection[int]
) -> dict[int, Any]:
    """Of an op that returns the gradients of `slots`."""
    given = without_tangents(saved.operands)
    tangents = {slot: x for slot, x in zip(slots, cotangents, strict=False) if x is not None}
    if any(slot in needed for slot in _MOVING + _CAPTURED):
        found = _moved_gradients(apply, saved, tangents, given.dout, given.dlse, needed)
    else:
        found = dict(zip((_DOUT, _DLSE), _tangent(apply, saved, tangents), strict=True))
    if _DLSE in needed:
        found[_DLSE] = _as_dlse(found[_DLSE], given)
    return found


def _as_dlse(tlse: Any, given: Any) -> Any:
    """Past `q_lengths`, `lse` moves with the sinks, but the backward pass does not read `dlse`."""
    library = library_of(tlse)
    if given.q_lengths is not None and given.sinks is not None:
        lengths = brought(library, given.q_lengths, "int32").reshape((*tlse.shape[:-2], *(1, 1)[: tlse.ndim]))
        tlse = tlse * (library.arange(tlse.shape[-1]) < lengths)
    return library.astype(tlse, library_of(given.dlse).dtype(given.dlse))


def _tangent_of_gradients(
    op: Op, slots: Sequence[int], apply: Apply, saved: Saved, tangents: Mapping[int, Any]
) -> Results:
    """Of an `op` that returns the gradients of `slots`. It is linear in `dout` and `dlse`."""
    operands, options, terms = list(saved.operands), saved.options, []
    if any(slot not in (_DOUT, _OUT, _LSE, _DLSE) for slot in tangents):
        needed = [_BIAS] * options.bias_grad + [_CAPTURED[n] for n in getattr(options, "captured_grad", ())]
        found = _moved_gradients(apply, saved, tangents, operands[_DOUT], operands[_DLSE], needed)
        terms.append([found.get(slot) for slot in slots[: len(op.results)]])
    if _DOUT in tangents or _DLSE in tangents or not terms:
        operands[_DOUT] = tangents[_DOUT] if _DOUT in tangents else zeros_like(operands[_DOUT])
        operands[_DLSE] = tangents.get(_DLSE)
        terms.append(list(apply(op, tuple(operands), options, saved.backend)))
    return tuple([None if first is None else sum(others, first) for first, *others in zip(*terms, strict=True)])


def _tangent_of_backward(apply: Apply, saved: Saved, tangents: Mapping[int, Any]) -> Results:
    op = FLEX_ATTENTION_BACKWARD if isinstance(saved.options, FlexOptions) else ATTENTION_BACKWARD
    return _tangent_of_gradients(op, _FROM_KERNELS + _CAPTURED, apply, saved, tangents)


def _tangent_of_slopes(apply: Apply, saved: Saved, tangents: Mapping[int, Any]) -> Results:
    return _tangent_of_gradients(SLOPES_GRADIENT, (_SLOPES,), apply, saved, tangents)


def _gradient_of_tangent(
    apply: Apply, saved: Saved, cotangents: Sequence[Any], needed: Collection[int]
) -> dict[int, Any]:
    """The op is linear in the tangents, so their gradients are those of attention itself."""
    operands, options, backend, (tout, _) = saved
    dout, dlse = zeros_like(tout) if cotangents[0] is None else cotangents[0], cotangents[1]
    moved, found = _tangent_slots(saved), {}
    if curved := [slot for slot in needed if slot not in moved.values()]:
        tangents = {slot: operands[own] for slot, own in moved.items()}
        found = _moved_gradients(apply, saved, tangents, dout, dlse, curved)
    if linear := [slot for slot, own in moved.items() if own in needed]:
        operands, options = tangent_call(operands, options, {})
        op, options = FLEX_ATTENTION, _with_lse(options)
        if not (options.mask_sizes or options.structure):
            op, options = ATTENTION, AttentionOptions(*options[: len(AttentionOptions._fields)])
        arrays = tuple(operands[: len(op.operands)])
        call = Saved(arrays, options, backend, apply(op, arrays, options, backend))
        gradients = _gradient(apply, call, (dout, dlse), linear)
        found.update({moved[slot]: gradients[slot] for slot in linear})
    return found


def _tangent_of_tangent(apply: Apply, saved: Saved, tangents: Mapping[int, Any]) -> Results:
    moved = _tangent_slots(saved)
    if not set(tangents) <= set(moved.values()):
        raise UnsupportedError(
            "attention has no tangent of a tangent: take one of the two derivatives in reverse mode, as hessian does"
        )
    return _tangent(apply, saved, {slot: tangents.get(own) for slot, own in moved.items()})


def _with_lse(options: Any) -> Any:
    return replaced(options, return_lse=True)


def _of_forward(captured: tuple[int, ...]) -> Derivative:
    slots, seldom = (*_MOVING, *captured), (_SLOPES, *captured)
    return Derivative(slots, _gradient, _tangent, seldom=seldom, keeps_results=True, options=_with_lse)


def _of_backward(captured: tuple[int, ...]) -> Derivative:
    gradient = functools.partial(_gradient_of_gradients, _FROM_KERNELS + captured)
    return Derivative((*_MOVING, _DOUT, _OUT, _LSE, _DLSE, *captured), gradient, _tangent_of_backward, seldom=captured)


ATTENTION = Op(
    "attention",
    FORWARD_OPERANDS,
    AttentionOptions,
    ("out", "lse"),
    analyse,
    outlines.layouts,
    _of_forward(()),
    outlines.fold,
    Autocast((0, 1, 2), to_float32=False),
    outlines.flops,
    Resizing(attention_lengths.FORWARD_SLOTS, attention_lengths.resizer, attention_lengths.stretcher),
    outlines.split,
)
ATTENTION_BACKWARD = Op(
    "attention_backward",
    BACKWARD_OPERANDS,
    AttentionOptions,
    ("dq", "dk", "dv", "dbias", "dsinks"),
    functools.partial(analyse, backward=True),
    outlines.layouts_of_backward,
    _of_backward(()),
    fold=outlines.fold,
    flops=outlines.flops,
    resizing=Resizing(attention_lengths.SLOTS, attention_lengths.resizer),
)

# With a sparse mask, a score function or `invariant`. As ops of their own, they give other calls no more operands to
# look at. Both take every slot. Their functions see the batch index, so `vmap` loops.
FLEX_ATTENTION = Op(
    "flex_attention",
    AttentionOperands._fields,
    FlexOptions,
    ATTENTION.results,
    analyse,
    outlines.layouts,
    _of_forward(_CAPTURED),
    autocast=ATTENTION.autocast,
    flops=outlines.flops,
)
FLEX_ATTENTION_BACKWARD = Op(
    "flex_attention_backward",
    AttentionOperands._fields,
    FlexOptions,
    (*ATTENTION_BACKWARD.results, *(f"d{name}" for name in CAPTURED)),
    ATTENTION_BACKWARD.analyse,
    outlines.layouts_of_backward,
    _of_backward(_CAPTURED),
    flops=outlines.flops,
)

# With paged or quantized keys and values, and anything else. Autocast leaves the cache alone: a cast would copy it.
CACHED_ATTENTION = Op(
    "cached_attention",
    AttentionOperands._fields,
    FlexOptions,
    ATTENTION.results,
    analyse,
    outlines.layouts_with_cache,
    autocast=Autocast((0,), to_float32=False, follows=1),
    flops=outlines.flops,
    no_derivative="attention over paged or quantized keys and values has no derivative: train on plain arrays",
)

# These three serve plain and flex calls alike, and take neither `out` nor `lse`.
ATTENTION_TANGENT = Op(
    "attention_tangent",
    TangentOperands._fields,
    FlexOptions,
    ("tout", "tlse"),
    analyse_tangent,
    outlines.layouts_of_tangent,
    Derivative(
        (*_MOVING, *_CAPTURED, *_TANGENTS),
        _gradient_of_tangent,
        _tangent_of_tangent,
        seldom=(*_CAPTURED, _TANGENTS[_MOVING.index(_SLOPES)]),
        keeps_results=True,
    ),
    outlines.fold_of_tangent,
    flops=outlines.flops_of_tangent,
)
BACKWARD_TANGENT = Op(
    "attention_backward_tangent",
    TangentOperands._fields,
    FlexOptions,
    ("tout", "tlse", "tdq", "tdk", "tdv", "tdbias", "tdslopes", "tdsinks", *(f"td{name}" for name in CAPTURED)),
    functools.partial(analyse_tangent, backward=True),
    outlines.layouts_of_backward_tangent,
    fold=outlines.fold_of_tangent,
    flops=outlines.flops_of_tangent,
    no_derivative="attention has no third derivative. PyTorch's functional.hvp takes one: use functional.vhp",
)
SLOPES_GRADIENT = Op(
    "attention_slopes_gradient",
    TangentOperands._fields,
    FlexOptions,
    ("dslopes",),
    analyse_slopes,
    outlines.layouts_of_slopes,
    Derivative(
        (*_MOVING, _DOUT, _DLSE, *_CAPTURED),
        functools.partial(_gradient_of_gradients, (_SLOPES,)),
        _tangent_of_slopes,
        seldom=_CAPTURED,
    ),
)

"""The definitions of attention and its backward pass."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

from ..arrays import Library, library_of
from ..dispatch import Layout, Resizing
from ..dtypes import FLOATS, accumulator
from ..problems import CAPTURED, AttentionOperands
from . import attention_lengths
from .arithmetic import zeros_like
from .attention_form import AttentionOptions, FlexOptions, Options, analyse, token_axis
from .batching import ndim
from .definition import Apply, Autocast, Derivative, Fold, Op, Saved, replaced
from .heads import Heads, layout_of
from .operands import gradient_dtype
from .quantized import elements_in
from .score_gradients import gradient_of_slopes

FORWARD_OPERANDS = AttentionOperands._fields[: AttentionOperands._fields.index("dout")]
BACKWARD_OPERANDS = AttentionOperands._fields[: AttentionOperands._fields.index("mask_blocks")]
_BIAS, _SINKS, _SLOPES = map(FORWARD_OPERANDS.index, ("bias", "sinks", "alibi_slopes"))
_FROM_KERNELS: tuple[int, ...] = (
    0,
    1,
    2,
    _BIAS,
    _SINKS,
)  # the slots whose gradients the backward pass returns, in its order
_CAPTURED = tuple(map(AttentionOperands._fields.index, CAPTURED))
_DOUT = len(FORWARD_OPERANDS)


def _layouts(library: Library, operands: Sequence[Any], options: AttentionOptions) -> list[Layout | None]:
    q, k, v = operands[:3]
    if options.num_heads is None:
        shape, dtype, token_major = layout_of(library, q, options.layout)
        width, rows = v.shape[-1], Heads.of("q", shape, options.layout).rows
    else:
        shape, dtype, token_major = tuple(q.shape), library.dtype(q), False
        width, rows = v.shape[-1] * shape[-1] // k.shape[-1], (*shape[:-2], int(options.num_heads), shape[-2])
    return [
        ((*shape[:-1], width), dtype, token_major),
        (rows, accumulator(dtype), False) if options.return_lse else None,
    ]


def _layouts_with_cache(library: Library, operands: Sequence[Any], options: Any) -> list[Layout | None]:
    out, lse = _layouts(library, operands, options)
    if out and options.kv_format and options.num_heads is None:  # else the width is a ratio, in which words cancel
        out = ((*out[0][:-1], elements_in(options.kv_format, out[0][-1])), *out[1:])
    return [out, lse]


def _layouts_of_backward(library: Library, operands: Sequence[Any], options: Options) -> list[Layout | None]:
    dtype = library.dtype(operands[0])
    token_major = options.num_heads is None and layout_of(library, operands[0], options.layout)[2]

    def gradient(x: Any) -> Layout | None:
        if x is None:
            return None
        return tuple(x.shape), gradient_dtype(library, library_of(x).dtype(x), accumulator(dtype)), False

    dbias = gradient(operands[_BIAS]) if options.bias_grad else None
    layouts = [*[(tuple(x.shape), dtype, token_major) for x in operands[:3]], dbias, gradient(operands[_SINKS])]
    if isinstance(options, FlexOptions):
        for index, x in enumerate(operands[_CAPTURED[0] :]):
            is_wanted = index in options.captured_grad and library_of(x).dtype(x) in FLOATS
            layouts.append(gradient(x) if is_wanted else None)
    return layouts


def _fold(operands: Sequence[Any], options: AttentionOptions) -> Fold | None:
    """Dropout depends on the batch index, and the gradients of bias and sinks are sums over it."""
    given = AttentionOperands(*operands)
    per_batch = [given.q_lengths, given.kv_lengths, given.cu_seqlens_q, given.seed]
    summed = [given.bias, given.sinks] if given.dout is not None else []
    if any(x is not None for x in per_batch + summed) or ndim(given.q_offset) or ndim(given.alibi_slopes) > 1:
        return None
    has_heads = given.q.ndim > 2  # or else the new axis would be taken for them
    return Fold(("q", "k", "v", "dout", "out", "lse", "dlse"), options) if has_heads else None


def _flops(operands: Sequence[Any], options: AttentionOptions) -> int:
    """Hidden keys count, as they do in PyTorch's figure for its own attention. Packed sequences count as equal."""
    given = AttentionOperands(*operands)
    queries = math.prod(given.q.shape)  # times the head dim
    outputs = queries * given.v.shape[-1] // given.k.shape[-1]
    sequences = 1 if given.cu_seqlens_q is None else max(len(given.cu_seqlens_q) - 1, 1)
    # The backward pass computes the scores again, and then two gradients of each product.
    terms = queries + outputs if given.dout is None else 3 * queries + 2 * outputs
    if given.block_table is not None:
        return 2 * terms * given.k.shape[token_axis(options)] * given.block_table.shape[-1]
    return 2 * terms * given.k.shape[token_axis(options)] // sequences


def _gradient(apply: Apply, saved: Saved, cotangents: Sequence[Any], needed: Collection[int]) -> dict[int, Any]:
    operands, options, backend, (out, lse) = saved
    dout, dlse = cotangents
    given = zeros_like(out) if dout is None else dout, out, lse, dlse
    operands = (*operands[:_DOUT], *given, *operands[len(BACKWARD_OPERANDS) :])
    backward, slots = ATTENTION_BACKWARD, _FROM_KERNELS
    if type(options) is FlexOptions:
        backward, slots = FLEX_ATTENTION_BACKWARD, _FROM_KERNELS + _CAPTURED
    found = {}
    if _SLOPES in needed:
        found[_SLOPES] = gradient_of_slopes(apply, backward, AttentionOperands(*operands), options, backend)
        if len(needed) == 1:
            return found
    if _BIAS in needed:
        options = options._replace(bias_grad=True)
    if backward is FLEX_ATTENTION_BACKWARD:
        options = options._replace(captured_grad=tuple([n for n, slot in enumerate(_CAPTURED) if slot in needed]))
    found.update(zip(slots, apply(backward, operands, options, backend), strict=True))
    return found


def _with_lse(options: AttentionOptions) -> AttentionOptions:
    return replaced(options, return_lse=True)


ATTENTION = Op(
    "attention",
    FORWARD_OPERANDS,
    AttentionOptions,
    ("out", "lse"),
    analyse,
    _layouts,
    Derivative((*_FROM_KERNELS, _SLOPES), _gradient, seldom=(_SLOPES,), keeps_results=True, options=_with_lse),
    _fold,
    Autocast((0, 1, 2), to_float32=False),
    _flops,
    Resizing(attention_lengths.FORWARD_SLOTS, attention_lengths.resizer),
)
ATTENTION_BACKWARD = Op(
    "attention_backward",
    BACKWARD_OPERANDS,
    AttentionOptions,
    ("dq", "dk", "dv", "dbias", "dsinks"),
    functools.partial(analyse, backward=True),
    _layouts_of_backward,
    fold=_fold,
    flops=_flops,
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
    _layouts,
    Derivative(
        (*_FROM_KERNELS, _SLOPES, *_CAPTURED),
        _gradient,
        seldom=(_SLOPES, *_CAPTURED),
        keeps_results=True,
        options=_with_lse,
    ),
    autocast=ATTENTION.autocast,
    flops=_flops,
)
FLEX_ATTENTION_BACKWARD = Op(
    "flex_attention_backward",
    AttentionOperands._fields,
    FlexOptions,
    (*ATTENTION_BACKWARD.results, *(f"d{name}" for name in CAPTURED)),
    ATTENTION_BACKWARD.analyse,
    _layouts_of_backward,
    flops=_flops,
)

# With paged or quantized keys and values, and anything else. Autocast leaves the cache alone: a cast would copy it.
CACHED_ATTENTION = Op(
    "cached_attention",
    AttentionOperands._fields,
    FlexOptions,
    ATTENTION.results,
    analyse,
    _layouts_with_cache,
    autocast=Autocast((0,), to_float32=False, follows=1),
    flops=_flops,
    no_derivative="attention over paged or quantized keys and values has no derivative: train on plain arrays",
)

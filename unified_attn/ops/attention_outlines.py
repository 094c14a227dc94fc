"""What follows from the shapes of attention's operands alone: layouts of results, `vmap`, sharding and FLOPs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..arrays import Library, library_of
from ..dispatch import Layout
from ..dtypes import FLOATS, accumulator
from ..expressions import MAX_CAPTURED
from ..problems import AttentionOperands, TangentOperands, without_tangents
from .attention_form import AttentionOptions, FlexOptions, Options, token_axis
from .batching import ndim
from .definition import Fold, Split, replaced
from .heads import Heads, layout_of
from .operands import gradient_dtype
from .quantized import elements_in


def layouts(library: Library, operands: Sequence[Any], options: AttentionOptions) -> list[Layout | None]:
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


def layouts_with_cache(library: Library, operands: Sequence[Any], options: Any) -> list[Layout | None]:
    out, lse = layouts(library, operands, options)
    if out and options.kv_format and options.num_heads is None:  # else the width is a ratio, in which words cancel
        out = ((*out[0][:-1], elements_in(options.kv_format, out[0][-1])), *out[1:])
    return [out, lse]


def layouts_of_backward(library: Library, operands: Sequence[Any], options: Options) -> list[Layout | None]:
    given, dtype = AttentionOperands(*operands), library.dtype(operands[0])
    token_major = options.num_heads is None and layout_of(library, operands[0], options.layout)[2]
    found: list[Layout | None] = [(tuple(x.shape), dtype, token_major) for x in operands[:3]]
    arrays = [given.bias if options.bias_grad else None, given.sinks]
    if isinstance(options, FlexOptions):
        for index, x in enumerate(operands[-MAX_CAPTURED:]):
            arrays.append(x if index in options.captured_grad and library_of(x).dtype(x) in FLOATS else None)
    return found + [_of_gradient(library, x, dtype) for x in arrays]


def _of_gradient(library: Library, x: Any, dtype: str) -> Layout | None:
    if x is None:
        return None
    return tuple(x.shape), gradient_dtype(library, library_of(x).dtype(x), accumulator(dtype)), False


def layouts_of_tangent(library: Library, operands: Sequence[Any], options: Any) -> list[Layout | None]:
    return layouts(library, operands, replaced(options, return_lse=True))


def layouts_of_backward_tangent(library: Library, operands: Sequence[Any], options: Any) -> list[Layout | None]:
    tdq, tdk, tdv, tdbias, tdsinks, *tdcaptured = layouts_of_backward(library, without_tangents(operands), options)
    tdslopes = layouts_of_slopes(library, operands, options)
    return [*layouts_of_tangent(library, operands, options), tdq, tdk, tdv, tdbias, *tdslopes, tdsinks, *tdcaptured]


def layouts_of_slopes(library: Library, operands: Sequence[Any], options: Any) -> list[Layout | None]:
    return [_of_gradient(library, without_tangents(operands).alibi_slopes, library.dtype(operands[0]))]


def fold(operands: Sequence[Any], options: AttentionOptions) -> Fold | None:
    """Dropout depends on the batch index, and the gradient of the sinks is a sum over it."""
    given = AttentionOperands(*operands)
    if given.cu_seqlens_q is not None or given.seed is not None or (given.dout is not None and given.sinks is not None):
        return None
    if given.q.ndim < 3:  # the new axis would be taken for the heads
        return None
    lead = given.q.ndim - (3 if options.num_heads is None else 2)
    per_batch = {name: ndim(getattr(given, name)) for name in ("q_lengths", "kv_lengths", "q_offset")}
    per_batch["alibi_slopes"] = ndim(given.alibi_slopes) - 1
    names = [name for name, axes in per_batch.items() if axes > 0]
    names += [name for name in ("q_lengths", "kv_lengths") if getattr(given, name) is not None]
    if any(per_batch[name] != lead for name in names) or max(ndim(given.mask), ndim(given.bias)) > lead + 3:
        return None
    names += ["q", "k", "v", "dout", "out", "lse", "dlse", *["bias"] * options.bias_grad]
    broadcast = tuple((name, lead + 3) for name in ("mask", "bias", "tbias"))
    return Fold(tuple(names), options, broadcast, (("dbias", "bias"), ("tdbias", "bias")))


def fold_of_tangent(operands: Sequence[Any], options: Any) -> Fold | None:
    """A mask or score function sees the batch index, and the slopes' gradient is a sum over it."""
    given = without_tangents(operands)
    if options.mask_sizes or options.structure or (given.dout is not None and given.alibi_slopes is not None):
        return None
    if (found := fold(given, options)) is None:
        return None
    names = ["tq", "tk", "tv", *["tslopes"] * ("alibi_slopes" in found.operands)]  # a tangent has its array's shape
    names += [] if TangentOperands(*operands).tbias is None else ["bias", "tbias"]
    return found._replace(operands=(*found.operands, *names))


def split(operands: Sequence[Any], options: AttentionOptions, axis: int, parts: int) -> Split | None:
    """Along a batch axis or the heads. Each part needs whole groups of heads."""
    given = AttentionOperands(*operands)
    lead = given.q.ndim - (3 if options.num_heads is None else 2)
    is_heads = options.num_heads is None and axis == lead + (options.layout == "bthd")
    if lead < 0 or not (axis < lead or is_heads) or given.k.ndim != given.q.ndim:
        return None
    if is_heads and given.k.shape[axis] != given.q.shape[axis] and given.k.shape[axis] % parts:
        return None
    axes, of_scores = dict.fromkeys(("q", "k", "v"), axis), lead if is_heads else axis
    for name, x in (("mask", given.mask), ("bias", given.bias)):
        if (own := of_scores + ndim(x) - lead - 3) >= 0 and np.shape(x)[own] != 1:
            axes[name] = own
    if is_heads:
        return Split({**axes, "sinks": 0, "alibi_slopes": ndim(given.alibi_slopes) - 1}, (axis, of_scores))
    for name in ("q_lengths", "kv_lengths", "q_offset", "alibi_slopes"):
        batch_axes = ndim(getattr(given, name)) - (name == "alibi_slopes")
        if batch_axes == lead:
            axes[name] = axis
        elif batch_axes > 0:  # flattened
            return None
    return Split(axes, (axis, of_scores))


def flops(operands: Sequence[Any], options: AttentionOptions) -> int:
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


def flops_of_tangent(operands: Sequence[Any], options: Any) -> int:
    """Each product of a pass is done again, and once more for the tangent of each of its factors."""
    return 3 * flops(without_tangents(operands), options)

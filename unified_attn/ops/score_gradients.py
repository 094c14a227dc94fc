"""The gradient of every score, in quadratic memory, and that of ALiBi's slopes, which is a weighted sum of them."""

import math
from typing import Any

from ..arrays import Library, library_of
from ..errors import UnsupportedError
from ..problems import AttentionOperands
from .arithmetic import as_gradient_of, brought
from .attention_form import FlexOptions, Options, token_axis
from .definition import Apply, Op, replaced


def gradient_of_scores(
    apply: Apply, backward: Op, given: AttentionOperands, options: Options, backend: str | None
) -> Any:
    """`[..., H, Tq, Tk]`: the gradient of a bias that has an element for each score."""
    library, rows = library_of(given.lse), tuple(given.lse.shape)
    wide = library.dtype(given.lse)
    bias = library.full((), 0, wide) if given.bias is None else brought(library, given.bias, wide)
    bias = library.reshape(bias, tuple(bias.shape)[-len(rows) - 1 :])
    bias = library.broadcast_to(bias, (*rows, given.k.shape[token_axis(options)]))
    operands = tuple(replaced(given, bias=bias))[: len(backward.operands)]
    return apply(backward, operands, replaced(options, bias_grad=True), backend)[3]


def gradient_of_slopes(
    apply: Apply, backward: Op, given: AttentionOperands, options: Options, backend: str | None
) -> Any:
    if given.cu_seqlens_q is not None:
        return _gradient_of_packed_slopes(apply, backward, given, options, backend)
    library, rows = library_of(given.lse), tuple(given.lse.shape)
    batch, heads, queries = math.prod(rows[:-2]), math.prod(rows[-2:-1]), rows[-1]
    keys = given.k.shape[token_axis(options)]

    def length(lengths: Any, most: int) -> Any:
        return most if lengths is None else library.clip(_column(library, lengths), 0, most)

    if given.q_offset is None:
        offset = length(given.kv_lengths, keys) - length(given.q_lengths, queries)
    else:
        offset = _column(library, given.q_offset)
    positions = library.arange(queries)[None] + offset
    distances = abs(positions[:, None, :, None] - library.arange(keys))
    dscores = gradient_of_scores(apply, backward, given, options, backend).reshape(batch, heads, queries, keys)
    return as_gradient_of(given.alibi_slopes, library, -(dscores * distances).sum((2, 3)))


def _gradient_of_packed_slopes(
    apply: Apply, backward: Op, given: AttentionOperands, options: Options, backend: str | None
) -> Any:
    """Packed sequences take no bias, so they are made one sequence under a mask, with ALiBi as its bias."""
    if options.dropout or isinstance(options, FlexOptions):
        raise UnsupportedError(
            "alibi_slopes has no gradient for packed sequences with dropout or score_mod: "
            "pass alibi_slopes.detach(), or mx.stop_gradient(alibi_slopes)"
        )
    library = library_of(given.lse)
    wide, heads = library.dtype(given.lse), given.lse.shape[0]
    q_sums, k_sums = _column(library, given.cu_seqlens_q), _column(library, given.cu_seqlens_k)
    queries, keys = library.arange(given.q.shape[0]), library.arange(given.k.shape[0])
    owns = (q_sums[:-1] <= queries) & (queries < q_sums[1:])  # [B, Tq]

    def by_query(column: Any) -> Any:
        return (owns * column).sum(0)[:, None]

    if given.q_offset is None:
        shift = k_sums[1:] - q_sums[1:]
    else:
        shift = k_sums[:-1] - q_sums[:-1] + _column(library, given.q_offset)
    ahead = keys - queries[:, None] - by_query(shift)
    mask = (by_query(k_sums[:-1]) <= keys) & (keys < by_query(k_sums[1:]))
    left, right = options.window or (None, None)
    for side, distance in ((left, -ahead), (0 if options.causal else right, ahead)):
        if side is not None:
            mask = mask & (distance <= min(int(side), 2**31 - 1))

    slopes = brought(library, given.alibi_slopes, wide).reshape(-1, heads, 1)
    bias = -(owns[:, None] * slopes).sum(0)[:, :, None] * abs(ahead)
    dense = given._replace(mask=mask, bias=bias, alibi_slopes=None, q_offset=None, cu_seqlens_q=None, cu_seqlens_k=None)
    dscores = gradient_of_scores(apply, backward, dense, options._replace(causal=False, window=None), backend)
    return as_gradient_of(given.alibi_slopes, library, -(owns[:, None] * (dscores * abs(ahead)).sum(2)).sum(2))


def _column(library: Library, integers: Any) -> Any:
    """One integer for each sequence, or one for all, as `[B|1, 1]`."""
    return brought(library, integers, "int32").reshape(-1, 1)

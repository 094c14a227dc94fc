"""Attention with an online softmax over tiles of keys, so that memory is linear in the sequence length.

Tiles are `[sequences, heads, tokens, ...]`. For a matrix product, the query heads that share a KV head are stacked
into one tall matrix.
"""

from typing import Any

import numpy as np

from ...problems import AttentionOperands, AttentionProblem
from .blocks import BLOCK_ELEMENTS, Array, divisor, shift, wide_dtype, zeros
from .scores import ScoreOptions
from .slabs import Index, Slab, query_tiles, slabs, tile_elements, visible_key_tiles

LARGE_LSE = 1024


def _load(problem: AttentionProblem, x: Array, index: Index) -> Array:
    """Dense, so that BLAS takes it and the bits of a result do not depend on strides."""
    return np.ascontiguousarray(x[index], wide_dtype(problem.dtype))


def _stacked(problem: AttentionProblem, x: Array) -> Array:
    sequences, heads, queries, columns = x.shape
    return x.reshape(sequences, heads // problem.group, problem.group * queries, columns)


def _per_query(problem: AttentionProblem, x: Array, of_keys: Array) -> Array:
    """`x @ of_keys`, where each query head meets its KV head."""
    return (_stacked(problem, x) @ of_keys).reshape(*x.shape[:3], -1)


def _per_key(problem: AttentionProblem, weights: Array, of_queries: Array) -> Array:
    """`weightsᵀ @ of_queries`, summed over the query heads of each KV head."""
    return _stacked(problem, weights).swapaxes(2, 3) @ _stacked(problem, of_queries)


def _large_score(problem: AttentionProblem, rows: int) -> int | None:
    """The size from which a score is worth summing in float64, which takes twice the time.

    A float32 sum takes a weight past float32's tolerance from about 8. Other libraries' products of many rows and a
    narrow head round alike, so there it is left until the error is ten times that.
    """
    if problem.dtype == "float32":
        return 64 if rows >= 16 and problem.head_dim <= 128 else 8
    return {"float16": 512, "bfloat16": 4096}.get(problem.dtype)


def _scores(problem: AttentionProblem, q: Array, k: Array) -> Array:
    """`scale * q @ kᵀ`. Each large score is summed again in float64, so no score's bits depend on another's size."""
    scores = _per_query(problem, q, k.swapaxes(2, 3))
    scores *= problem.scale  # scaling q instead would round each of its elements
    limit = _large_score(problem, problem.group * q.shape[2])
    if limit and not -limit <= scores.min() <= scores.max() <= limit:
        exact = _per_query(problem, q.astype(np.float64) * problem.scale, k.astype(np.float64).swapaxes(2, 3))
        np.putmask(scores, ~(np.abs(scores) <= limit), exact.astype(np.float32))
    return scores


def attention_forward(problem: AttentionProblem, operands: AttentionOperands) -> tuple[Array, Array]:
    rows, wide = operands.q.shape[:3], wide_dtype(problem.dtype)
    sinks = np.full(problem.heads, -np.inf, wide) if operands.sinks is None else operands.sinks
    out, lse = zeros((*rows, problem.value_dim), problem.dtype, problem.token_major), np.full(rows, -np.inf, wide)
    if not problem.packed:
        lse[...] = sinks[:, None]  # stays in the rows past a length

    for slab in slabs(problem, operands):
        options = ScoreOptions(problem, operands, slab)
        for queries in query_tiles(problem, slab):
            index = slab.of_queries(queries)
            q = _load(problem, operands.q, index)
            peak = np.broadcast_to(sinks[slab.heads, None, None], (*q.shape[:3], 1))
            total = np.ones_like(peak)  # the sink's weight, which the first rescaling removes if there is no sink
            weighted = np.zeros((*q.shape[:3], problem.value_dim), wide)

            for keys in visible_key_tiles(problem, slab, queries):
                if options.masks_all(queries, keys):
                    continue
                k, v = (_load(problem, x, slab.of_keys(keys)) for x in (operands.k, operands.v))
                scores = _scores(problem, q, k)
                options.cap(scores)
                options.shift_and_hide(scores, queries, keys)

                previous, peak = peak, np.maximum(peak, scores.max(-1, keepdims=True))
                origin = shift(peak)
                rescale = np.exp(previous - origin)
                scores -= origin
                weights = np.exp(scores, out=scores)
                total = total * rescale + weights.sum(-1, keepdims=True)
                if problem.dropout:
                    weights *= options.kept(queries, keys)
                weighted = weighted * rescale + _per_query(problem, weights, v)

            out[index] = weighted / (divisor(total) * (1 - problem.dropout))
            lse[index] = (peak + np.log(total))[..., 0]
    return out, lse


def _lse_residual(
    problem: AttentionProblem, operands: AttentionOperands, slab: Slab, queries: slice, q: Array, lse: Array
) -> Array | None:
    """What rounding took from the large entries of `lse`, found from the rows' maximum and sum. None if none is large.

    More than rounding can explain is not kept: such an `lse` also counts keys that are not in this call.
    """
    is_large = np.abs(lse) > LARGE_LSE
    if not is_large.any():
        return None
    options = ScoreOptions(problem, operands, slab)
    peak = np.full_like(lse, -np.inf if operands.sinks is None else operands.sinks[slab.heads, None, None])
    total = np.ones_like(peak)
    for keys in visible_key_tiles(problem, slab, queries):
        scores = _scores(problem, q, _load(problem, operands.k, slab.of_keys(keys)))
        options.cap(scores)
        options.shift_and_hide(scores, queries, keys)
        previous, peak = peak, np.maximum(peak, scores.max(-1, keepdims=True))
        total = total * np.exp(previous - shift(peak)) + np.exp(scores - shift(peak)).sum(-1, keepdims=True)
    residual = (peak - lse) + np.log(total)
    return np.where(is_large & (np.abs(residual) < np.finfo(lse.dtype).epsneg * np.abs(lse)), residual, 0)


def attention_backward(problem: AttentionProblem, operands: AttentionOperands) -> tuple[Any, ...]:
    wide = wide_dtype(problem.dtype)
    dq, dk, dv = (zeros(x.shape, problem.dtype, problem.token_major) for x in (operands.q, operands.k, operands.v))
    dbias = np.zeros(operands.bias.shape, wide) if problem.wants_dbias else None
    dsinks = None if operands.sinks is None else np.zeros(problem.heads, np.float64)

    for slab in slabs(problem, operands):
        options = ScoreOptions(problem, operands, slab)
        all_keys = (len(slab.sequences), slab.kv_heads.stop - slab.kv_heads.start, slab.kv_len)
        slab_dk, slab_dv = (np.zeros((*all_keys, dim), wide) for dim in (problem.head_dim, problem.value_dim))
        for queries in query_tiles(problem, slab):
            index = slab.of_queries(queries)
            q = _load(problem, operands.q, index)
            dout, lse = _load(problem, operands.dout, index), shift(operands.lse[index][..., None])
            out = _load(problem, operands.out, index)
            delta = (dout * out).sum(-1, keepdims=True)
            dlse = None if operands.dlse is None else operands.dlse[index]
            if dlse is not None:
                delta -= dlse[..., None]
            residual = _lse_residual(problem, operands, slab, queries, q, lse)
            if dsinks is not None:
                sink_logits = operands.sinks[slab.heads, None, None] - lse
                sink_weights = np.exp(sink_logits if residual is None else sink_logits - residual)
                dsinks[slab.heads] -= (sink_weights * delta).sum((0, 2, 3), dtype=np.float64)
            if problem.dropout:
                dout = dout / (1 - problem.dropout)
            tile_dq = np.zeros_like(q)

            for keys in visible_key_tiles(problem, slab, queries):
                if options.masks_all(queries, keys):
                    continue
                k, v = (_load(problem, x, slab.of_keys(keys)) for x in (operands.k, operands.v))
                scores = _scores(problem, q, k)
                tanh = options.cap(scores)
                options.shift_and_hide(scores, queries, keys)
                scores -= lse
                if residual is not None:
                    scores -= residual
                weights = kept_weights = np.exp(scores, out=scores)

                dscores = _per_query(problem, dout, v.swapaxes(2, 3))
                if problem.dropout:
                    kept = options.kept(queries, keys)
                    kept_weights = weights * kept
                    dscores *= kept
                dscores -= delta
                # Where one key has nearly all the weight, out is nearly its v. Subtracting those first leaves no noise.
                if len(dominant := np.flatnonzero(kept_weights > 0.9)):
                    b, h, i, j = np.unravel_index(dominant, weights.shape)
                    differences = v[b, h // problem.group, j] - out[b, h, i] * (1 - problem.dropout)
                    products = (dout[b, h, i] * differences).sum(-1)
                    dscores[b, h, i, j] = products if dlse is None else products + dlse[b, h, i]
                dscores *= weights
                if dbias is not None:
                    options.add_to_dbias(dbias, dscores, queries, keys)
                if tanh is not None:
                    dscores *= 1 - tanh * tanh

                tile_dq += _per_query(problem, dscores, k)
                slab_dk[:, :, keys] += _per_key(problem, dscores, q)
                slab_dv[:, :, keys] += _per_key(problem, kept_weights, dout)
            dq[index] = tile_dq * problem.scale

        index = slab.of_keys(slice(0, slab.kv_len))
        dk[index], dv[index] = slab_dk * problem.scale, slab_dv
    return dq, dk, dv, dbias, None if dsinks is None else dsinks.astype(wide)


def workspace_bytes(problem: AttentionProblem) -> int:
    """The tiles of one slab and, in the backward pass, its sums for dk and dv. NumPy's temporaries are not counted."""
    elements = tile_elements(problem, problem.q_len, problem.kv_len)
    kv_heads = min(max(BLOCK_ELEMENTS // elements, 1), problem.batch * problem.kv_heads)
    if problem.backward:
        elements = 2 * elements + problem.kv_len * (problem.head_dim + problem.value_dim)
    return kv_heads * elements * wide_dtype(problem.dtype).itemsize

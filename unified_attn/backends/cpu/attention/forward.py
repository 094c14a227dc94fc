"""The forward pass: out = softmax(logits) v, and lse."""

from typing import Any

import numpy as np

from ....problems import AttentionOperands, AttentionProblem
from ..blocks import Array, divisor, wide_dtype, zeros
from . import invariant
from .online_softmax import OnlineSoftmax
from .products import Scratch, per_query
from .query_tile import Logits, QueryTile, query_tiles
from .sequence_group import sequence_groups
from .tile_walk import Tile


def attention_forward(problem: AttentionProblem, operands: AttentionOperands) -> tuple[Array, Array]:
    shape, wide = operands.q.shape[:3], wide_dtype(problem.dtype)
    out, lse = zeros((*shape, problem.value_dim), problem.dtype, problem.token_major), np.full(shape, -np.inf, wide)
    if not problem.packed and operands.sinks is not None:
        lse[...] = operands.sinks[:, None]  # stays in the rows past a length
    scratch = Scratch()
    for group in sequence_groups(problem, operands):
        for rows in query_tiles(problem, operands, group):
            out[rows.index], lse[rows.index] = attend(rows, wide, scratch)
    return out, lse


def attend(rows: QueryTile, dtype: np.dtype[Any], scratch: Scratch | None = None) -> tuple[Array, Array]:
    """The rows' out and lse, summed in `dtype`."""
    kv, dropout = rows.seams.kv, rows.seams.dropout
    step = _invariant_step if rows.problem.invariant else _step
    softmax = OnlineSoftmax(rows.sinks, dtype)
    out = np.zeros((*rows.q.shape[:3], rows.problem.value_dim), dtype)
    for tile in rows.key_tiles():
        terms, rescale = step(rows, tile, softmax, rows.logits(tile, kv.keys(tile), scratch))
        out *= rescale
        out += terms
    lse = softmax.row_max + softmax.lse_above_max()
    out /= divisor(softmax.row_sum) * dropout.keep_probability
    if rows.problem.invariant:
        out += 0  # the sign of a zero depends on the tiles that the row could not see
    return out, lse[..., 0]


def _step(rows: QueryTile, tile: Tile, softmax: OnlineSoftmax, logits: Logits) -> tuple[Array, Array]:
    """The tile's share of `out`, and the factor for that of the earlier ones."""
    weights, rescale = softmax.update(logits)
    rows.seams.dropout.apply(weights, tile)
    return per_query(rows.problem, weights, rows.seams.kv.values(tile)), rescale


def _invariant_step(rows: QueryTile, tile: Tile, softmax: OnlineSoftmax, logits: Logits) -> tuple[Array, Array]:
    rounded, remainders, saved = logits
    remainders = None if remainders is None else invariant.whole(remainders, tile.keys, 3)
    weights, rescale = softmax.update(Logits(invariant.whole(rounded, tile.keys, 3, -np.inf), remainders, saved))
    rows.seams.dropout.apply(weights[..., invariant.places(tile.keys)], tile)
    values = invariant.whole(rows.seams.kv.values(tile), tile.keys, 2)
    return invariant.query_by_query(rows.problem, weights, values), rescale

"""The forward pass: out = softmax(logits) v, and lse."""

from typing import Any

import numpy as np

from ....problems import AttentionOperands, AttentionProblem
from ..blocks import Array, divisor, wide_dtype, zeros
from .online_softmax import OnlineSoftmax
from .products import Scratch, per_query
from .query_tile import QueryTile, query_tiles
from .sequence_group import sequence_groups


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
    softmax = OnlineSoftmax(rows.sinks, dtype)
    out = np.zeros((*rows.q.shape[:3], rows.problem.value_dim), dtype)
    for tile in rows.key_tiles():
        weights, rescale = softmax.update(rows.logits(tile, kv.keys(tile), scratch))
        dropout.apply(weights, tile)
        out *= rescale
        out += per_query(rows.problem, weights, kv.values(tile))
    lse = softmax.row_max + softmax.lse_above_max()
    out /= divisor(softmax.row_sum) * dropout.keep_probability
    return out, lse[..., 0]

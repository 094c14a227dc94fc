"""The backward pass, with the weights recomputed from lse."""

from typing import Any

import numpy as np

from ....problems import AttentionOperands, AttentionProblem
from ..blocks import Array, wide_dtype, zeros
from .products import Scratch, per_key, per_query
from .query_tile import QueryTile, query_tiles
from .row_terms import RowTerms
from .sequence_group import sequence_groups


def attention_backward(problem: AttentionProblem, operands: AttentionOperands) -> tuple[Any, ...]:
    wide = wide_dtype(problem.dtype)
    dq, dk, dv = (zeros(x.shape, problem.dtype, problem.token_major) for x in (operands.q, operands.k, operands.v))
    dbias = np.zeros(operands.bias.shape, wide) if problem.wants_dbias else None
    dsinks = None if operands.sinks is None else np.zeros(problem.heads, np.float64)
    dcaptured = {slot: np.zeros(operands.captured[slot].shape, np.float64) for slot in problem.wants_dcaptured}
    scratch = Scratch(), Scratch()

    for group in sequence_groups(problem, operands):
        all_keys = (len(group.sequences), group.kv_heads.stop - group.kv_heads.start, group.kv_len)
        group_dk, group_dv = (np.zeros((*all_keys, dim), wide) for dim in (problem.head_dim, problem.value_dim))
        for rows in query_tiles(problem, operands, group):
            terms = RowTerms(operands, rows)
            dq[rows.index] = _walk_keys(rows, terms, scratch, group_dk, group_dv, dbias, dcaptured) * problem.scale
            if dsinks is not None:
                dsinks[group.heads] -= (terms.weights(rows.sinks.copy()) * terms.delta).sum((0, 2, 3), np.float64)
        index = group.of_keys(slice(0, group.kv_len))
        group_dk *= problem.scale
        dk[index], dv[index] = group_dk, group_dv
    return (
        dq,
        dk,
        dv,
        dbias,
        None if dsinks is None else dsinks.astype(wide),
        *(x.astype(wide) for x in dcaptured.values()),
    )


def _walk_keys(
    rows: QueryTile,
    terms: RowTerms,
    scratch: tuple[Scratch, Scratch],
    dk: Array,
    dv: Array,
    dbias: Array | None,
    dcaptured: dict[int, Array],
) -> Array:
    """Returns the rows' dq, and adds their share to the other gradients. dq and dk still lack the scale."""
    problem, seams = rows.problem, rows.seams
    dq = np.zeros_like(rows.q)
    for tile in rows.key_tiles():
        k, v = seams.kv.keys(tile), seams.kv.values(tile)
        logits = rows.logits(tile, k, scratch[0])
        weights = terms.weights(logits.rounded, logits.remainders)
        dscores = per_query(problem, terms.dout, v.swapaxes(2, 3), scratch[1])
        kept_weights = seams.dropout.backward(dscores, tile, weights)
        terms.subtract_delta(dscores, kept_weights, v)
        dscores *= weights
        seams.score_function.backward(dscores, tile, logits.saved, dbias, dcaptured)
        dq += per_query(problem, dscores, k)
        dk[:, :, tile.keys] += per_key(problem, dscores, rows.q)
        dv[:, :, tile.keys] += per_key(problem, kept_weights, terms.dout)
    return dq

"""Matrix products of `[sequences, heads, tokens, ...]` tiles, on BLAS.

The query heads that share a KV head are stacked into one tall matrix.
"""

import numpy as np

from ....problems import AttentionProblem
from ..blocks import Array


def per_query(problem: AttentionProblem, x: Array, of_keys: Array) -> Array:
    """`x @ of_keys`, where each query head meets its KV head."""
    return (_stacked(problem, x) @ of_keys).reshape(*x.shape[:3], -1)


def per_key(problem: AttentionProblem, weights: Array, of_queries: Array) -> Array:
    """`weightsᵀ @ of_queries`, summed over the query heads of each KV head."""
    return _stacked(problem, weights).swapaxes(2, 3) @ _stacked(problem, of_queries)


def scaled_scores(problem: AttentionProblem, q: Array, k: Array) -> Array:
    """`scale * q @ kᵀ`. Each large score is summed again in float64, so no score's bits depend on another's size."""
    scores = per_query(problem, q, k.swapaxes(2, 3))
    scores *= problem.scale  # scaling q instead would round each of its elements
    limit = _large_score(problem, problem.group * q.shape[2])
    if limit and not -limit <= scores.min() <= scores.max() <= limit:
        exact = per_query(problem, q.astype(np.float64) * problem.scale, k.astype(np.float64).swapaxes(2, 3))
        np.putmask(scores, ~(np.abs(scores) <= limit), exact.astype(np.float32))
    return scores


def _large_score(problem: AttentionProblem, rows: int) -> int | None:
    """The size from which a score is worth summing in float64, which takes twice the time.

    A float32 sum takes a weight past float32's tolerance from about 8. Other libraries' products of many rows and a
    narrow head round alike, so there it is left until the error is ten times that.
    """
    if problem.dtype == "float32":
        return 64 if rows >= 16 and problem.head_dim <= 128 else 8
    return {"float16": 512, "bfloat16": 4096}.get(problem.dtype)


def _stacked(problem: AttentionProblem, x: Array) -> Array:
    sequences, heads, queries, columns = x.shape
    return x.reshape(sequences, heads // problem.group, problem.group * queries, columns)

"""Matrix products of `[sequences, heads, tokens, ...]` tiles, on BLAS.

The query heads that share a KV head are stacked into one tall matrix.
"""

import math

import numpy as np

from ....problems import AttentionProblem
from ..blocks import Array
from . import invariant

_EXACT_SCALES = frozenset(2.0**-n for n in range(6))  # they round no element, and overflow none


class Scratch:
    """Memory for one product after another. A fresh tile costs a page fault for every 4 KB of it."""

    def __init__(self) -> None:
        self._memory: Array = np.empty(0)

    def product(self, a: Array, b: Array) -> Array:
        """`a @ b`, which lasts until the next one."""
        shape = *a.shape[:-1], b.shape[-1]
        size = math.prod(shape)
        if self._memory.size < size:
            self._memory = np.empty(size, a.dtype)
        return np.matmul(a, b, out=self._memory[:size].reshape(shape))


def per_query(problem: AttentionProblem, x: Array, of_keys: Array, into: Scratch | None = None) -> Array:
    """`x @ of_keys`, where each query head meets its KV head."""
    stacked = _stacked(problem, x)
    return (stacked @ of_keys if into is None else into.product(stacked, of_keys)).reshape(*x.shape[:3], -1)


def per_key(problem: AttentionProblem, weights: Array, of_queries: Array) -> Array:
    """`weightsᵀ @ of_queries`, summed over the query heads of each KV head."""
    return _stacked(problem, weights).swapaxes(2, 3) @ _stacked(problem, of_queries)


def scaled_scores(
    problem: AttentionProblem, q: Array, k: Array, keys: slice, into: Scratch | None
) -> tuple[Array, Array | None]:
    """`scale * q @ kᵀ`, and the remainders that rounding the large float32 ones left, if there are any.

    Each large score is summed again in float64, so no score's bits depend on another's size.
    """
    if problem.scale in _EXACT_SCALES:
        scores = _scores(problem, q * problem.scale, k, keys, into)
    else:
        scores = _scores(problem, q, k, keys, into)
        scores *= problem.scale  # scaling q instead would round each of its elements
    limit = _large_score(problem, q)
    if not limit or _is_within(scores, limit):
        return scores, None
    exact = _scores(problem, q.astype(np.float64) * problem.scale, k.astype(np.float64), keys, None)
    is_large = ~(np.abs(scores) <= limit)
    np.putmask(scores, is_large, exact.astype(np.float32))
    if problem.dtype != "float32":
        return scores, None
    return scores, np.where(is_large & has_remainder(scores), (exact - scores).astype(np.float32), 0)


def _scores(problem: AttentionProblem, q: Array, k: Array, keys: slice, into: Scratch | None) -> Array:
    if not problem.invariant:
        return per_query(problem, q, k.swapaxes(2, 3), into)
    scores = invariant.query_by_query(problem, q, invariant.whole(k, keys, 2).swapaxes(2, 3))
    return np.ascontiguousarray(scores[..., invariant.places(keys)])


def has_remainder(logits: Array) -> Array:
    """Beyond 2^20 the exponential of a remainder could overflow."""
    return np.abs(logits) < 2**20


def has_few_rows(problem: AttentionProblem, q: Array) -> bool:
    """With few rows, other libraries take more exact products, and the errors of single rows do not average out."""
    return bool(problem.group * q.shape[2] < 16)


def _is_within(scores: Array, limit: int) -> bool:
    """In a small tile the calls take the time, and in a large one the copy."""
    if scores.size <= 2**13:
        return bool(np.abs(scores).max() <= limit)
    return bool(-limit <= scores.min() and scores.max() <= limit)


def _large_score(problem: AttentionProblem, q: Array) -> int | None:
    """The size from which a score is worth summing in float64, which takes twice the time.

    A float32 sum takes a weight past float32's tolerance from about 6. Other libraries' products of many rows and a
    narrow head round alike, so there it is left until the error is ten times that.
    """
    if problem.dtype == "float32":
        return 6 if problem.invariant or has_few_rows(problem, q) or problem.head_dim > 128 else 64
    return {"float16": 512, "bfloat16": 4096}.get(problem.dtype)


def _stacked(problem: AttentionProblem, x: Array) -> Array:
    sequences, _, queries, columns = x.shape
    return x.reshape(sequences, -1, problem.group * queries, columns)

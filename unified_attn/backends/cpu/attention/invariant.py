"""Sums whose order is the same in every call, for `invariant`.

BLAS chooses its order of summation by the shape of a product, and by a row's place in it. So each query gets products
of its own, over whole tiles in which key j always has place `j % INVARIANT_KEYS`. A tile that a row cannot see changes
nothing in that row.
"""

import numpy as np

from ....problems import AttentionProblem
from ..blocks import Array
from .tiling import INVARIANT_KEYS


def places(keys: slice) -> slice:
    """Of some keys in their tile."""
    first = keys.start % INVARIANT_KEYS
    return slice(first, first + keys.stop - keys.start)


def whole(x: Array, keys: slice, axis: int, fill: float = 0) -> Array:
    """`x`, which has `keys` along `axis`, with the rest of their tile."""
    if x.shape[axis] == INVARIANT_KEYS:
        return x
    padded = np.full((*x.shape[:axis], INVARIANT_KEYS, *x.shape[axis + 1 :]), fill, x.dtype)
    padded[(*[slice(None)] * axis, places(keys))] = x
    return padded


def query_by_query(problem: AttentionProblem, x: Array, of_keys: Array) -> Array:
    """`x @ of_keys`, with one product for the heads of each query that share a KV head."""
    sequences, heads, queries, columns = x.shape
    rows = x.reshape(sequences, -1, problem.group, queries, columns).swapaxes(2, 3).copy()
    products: Array = rows @ of_keys[:, :, None]
    return products.swapaxes(2, 3).reshape(sequences, heads, queries, -1)

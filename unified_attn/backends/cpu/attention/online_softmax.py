"""Softmax over keys that arrive a tile at a time."""

from typing import Any

import numpy as np

from ..blocks import Array, shift


class OnlineSoftmax:
    """`row_max` and `row_sum` are `[sequences, heads, queries, 1]`. Weights and their sum are of `dtype`."""

    def __init__(self, sinks: Array, dtype: np.dtype[Any]) -> None:
        self.row_max = sinks
        self.row_sum = np.ones(sinks.shape, dtype)  # the sink's weight, which the first rescaling removes if it is -inf

    def update(self, logits: Array) -> tuple[Array, Array]:
        """Returns the weights, which may overwrite `logits`, and the factor for what was summed with earlier ones."""
        previous, self.row_max = self.row_max, np.maximum(self.row_max, logits.max(-1, keepdims=True))
        origin = shift(self.row_max)
        rescale = np.exp(previous - origin)
        logits -= origin
        weights = np.exp(logits, out=logits).astype(self.row_sum.dtype, copy=False)
        self.row_sum = self.row_sum * rescale + weights.sum(-1, keepdims=True)
        return weights, rescale

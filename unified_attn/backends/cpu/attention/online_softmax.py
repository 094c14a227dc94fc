"""Softmax over keys that arrive a tile at a time."""

from typing import Any

import numpy as np

from ..blocks import Array, shift
from .query_tile import Logits


class OnlineSoftmax:
    """`row_max` and `row_sum` are `[sequences, heads, queries, 1]`. Weights and their sum are of `dtype`."""

    def __init__(self, sinks: Array, dtype: np.dtype[Any]) -> None:
        self.row_max = sinks
        self.row_sum = np.ones(sinks.shape, dtype)  # the sink's weight, which the first rescaling removes if it is -inf
        self._max_remainder: Array | None = None  # it is subtracted too, so that the largest weight is exactly 1

    def update(self, logits: Logits) -> tuple[Array, Array]:
        """Returns the weights, which may overwrite `logits`, and the factor for what was summed with earlier ones."""
        previous, self.row_max = self.row_max, np.maximum(self.row_max, logits.rounded.max(-1, keepdims=True))
        origin = shift(self.row_max)
        exponents, step = np.subtract(logits.rounded, origin, out=logits.rounded), previous - origin
        if logits.remainders is not None or self._max_remainder is not None:
            self._add_remainders(exponents, step, logits.remainders)
        rescale = np.exp(step)
        weights = np.exp(exponents, out=exponents).astype(self.row_sum.dtype, copy=False)
        self.row_sum *= rescale
        self.row_sum += weights.sum(-1, keepdims=True)
        return weights, rescale

    def lse_above_max(self) -> Array:
        log: Array = np.log(self.row_sum)
        return log if self._max_remainder is None else log + self._max_remainder

    def _add_remainders(self, exponents: Array, step: Array, remainders: Array | None) -> None:
        """In place. Both are differences from `row_max`: of the tile's logits, and of the maximum before it."""
        previous = np.zeros_like(step) if self._max_remainder is None else self._max_remainder
        remainders = np.zeros_like(exponents) if remainders is None else remainders
        largest = np.maximum((exponents + remainders).max(-1, keepdims=True), step + previous)
        self._max_remainder = shift(largest)
        exponents += remainders - self._max_remainder
        step += previous - self._max_remainder

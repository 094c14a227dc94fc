"""Cutting work into blocks, and the few things that every op does with one."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...dtypes import accumulator, numpy_dtype
from ...problems import Shape

Array = NDArray[Any]

# Half a megabyte of float32: a block and its temporaries stay in L2, and NumPy's cost per call is a few percent.
BLOCK_ELEMENTS = 2**17


def spans(start: int, stop: int, step: int) -> Iterator[slice]:
    step = max(step, 1)
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def spans_of(count: int, elements_each: int) -> Iterator[slice]:
    """Spans of `count` items that each fill a block, or hold one item."""
    return spans(0, count, BLOCK_ELEMENTS // elements_each)


def wide_dtype(dtype: str) -> np.dtype[Any]:
    return numpy_dtype(accumulator(dtype))


def widened(x: Array, dtype: str) -> Array:
    """In the accumulator type and dense, so that BLAS takes it and the bits of a result do not depend on strides."""
    return np.ascontiguousarray(x, wide_dtype(dtype))


def zeros(shape: Shape, dtype: str, token_major: bool) -> Array:
    """A `[B, H, T, D]` result."""
    if not token_major:
        return np.zeros(shape, numpy_dtype(dtype))
    batch, heads, tokens, dim = shape
    return np.zeros((batch, tokens, heads, dim), numpy_dtype(dtype)).swapaxes(1, 2)


def shift(row_max: Array) -> Array:
    """What to subtract before `exp`. A row of only -inf is shifted by 0, since -inf - -inf is NaN."""
    origin = row_max.copy()
    origin[row_max == -np.inf] = 0
    return origin


def divisor(row_sum: Array) -> Array:
    """A row with nothing in it is divided by 1, and stays zero."""
    return np.where(row_sum == 0, 1, row_sum)

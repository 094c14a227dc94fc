"""Helpers for the rules of derivatives, on the arrays of any library that differentiates."""

import math
from typing import Any

import numpy as np

from ..arrays import NUMPY, Library, library_of
from ..dtypes import accumulator
from .operands import gradient_dtype, narrowed


def brought(library: Library, x: Any, dtype: str) -> Any:
    """Any operand (a number, a list, an array on the host) as an array on the library's device."""
    source = library_of(x)
    if source is not NUMPY and source.name == library.name:
        return library.astype(x, dtype)
    if not hasattr(x, "shape") and not isinstance(x, (list, tuple, range)):  # a number, which may be symbolic
        return library.full((), x, dtype)
    return library.from_numpy(narrowed(np.asarray(x) if source is NUMPY else source.to_numpy(x), dtype))


def zeros_like(x: Any) -> Any:
    library = library_of(x)
    return library.full(tuple(x.shape), 0, library.dtype(x))


def as_gradient_of(x: Any, library: Library, rows: Any) -> Any:
    """`rows` has the batch as its first axis. If the batch shares `x`, its gradient is their sum."""
    shape = tuple(x.shape)
    total = rows if math.prod(rows.shape) == math.prod(shape) else rows.sum(0)
    dtype = gradient_dtype(library, library_of(x).dtype(x), accumulator(library.dtype(rows)))
    return library.astype(library.reshape(total, shape), dtype)

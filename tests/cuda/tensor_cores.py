"""How NVIDIA's tensor cores add, in NumPy.

One step adds a few exact products to a float32 sum. It aligns all of them to the largest exponent, cuts each to a
fixed number of fractional bits, adds them exactly, and rounds the total towards zero. The parameters are those of the
`mmasim` package, which were measured on the hardware.
"""

from typing import NamedTuple

import numpy as np

_OF_ZERO = -1000  # an exponent that never is the largest


def _exponents(x, lowest):
    return np.where(x == 0, _OF_ZERO, np.maximum(np.frexp(x)[1] - 1, lowest)).astype(np.int16)


def _towards_zero(x):
    """float64 to float32, by clearing the 29 bits that float32 lacks."""
    return (x.view(np.int64) & -(1 << 29)).view(np.float64).astype(np.float32)


def tf32(x):
    """What the tensor cores read of a float32."""
    return (x.view(np.int32) & -(1 << 13)).view(np.float32)


class TensorCores(NamedTuple):
    bits: int  # kept below the largest term's leading bit
    step_bytes: int  # of each operand in one step

    def multiply_add(self, sums, left, right):
        """`sums + left @ right.T`, for `[..., rows, depth]` operands of float16, or of float32 taken as tf32."""
        terms, lowest = self.step_bytes // left.itemsize, np.finfo(left.dtype).minexp
        left, right = (np.moveaxis(tf32(x.astype(np.float32)), -1, 0).copy() for x in (left, right))
        left, right = left[..., :, None], right[..., None, :]
        for first in range(0, len(left), terms):
            a, b = left[first : first + terms], right[first : first + terms]
            largest = np.maximum((_exponents(a, lowest) + _exponents(b, lowest)).max(0), _exponents(sums, -126))
            scale = np.ldexp(np.float32(1), self.bits - np.maximum(largest, -100))
            total = (a * b * scale).astype(np.int32).sum(0, np.int64) + (sums * scale).astype(np.int32)
            sums = _towards_zero(total / scale.astype(np.float64))
        return sums


AMPERE = TensorCores(24, 16)  # and Ada
HOPPER = TensorCores(25, 32)  # and Blackwell

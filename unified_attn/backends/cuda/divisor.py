"""The host's side of `cuda/core/divisor.cuh`."""

import ctypes


class Divisor(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint32) for name in ("value", "multiplier", "shift"))

    @classmethod
    def of(cls, value: int) -> "Divisor":
        shift = (value - 1).bit_length()
        return cls(value, 2**32 * (2**shift - value) // value + 1, shift)

"""The host's side of `cuda/core/divisor.cuh`."""

from .structs import Struct

DIVISOR = Struct("Divisor", value="u32", multiplier="u32", shift="u32")


def divisor(value: int) -> tuple[int, int, int]:
    shift = (value - 1).bit_length()
    return value, (((1 << shift) - value) << 32) // value + 1, shift

"""RoPE's frequencies as fixed-point fractions of a turn.

`position * turns` wraps around in integer arithmetic exactly as the angle wraps around the circle, so an angle is as
accurate at position 10^7 as at 10. A table is `[pairs, 2]` int64: the high and the low word of a 128-bit fraction.
The high word alone is enough for float32.

A fractional position is a whole number and a count of `2^-FRACTION_BITS`. A table then has as many rows again, for
that count.
"""

import functools
from decimal import Decimal, localcontext

import numpy as np
from numpy.typing import NDArray

FRACTION_BITS = 52

_TURN = Decimal("6.28318530717958647692528676655900576839433879875021164194988918461563")
_DIGITS = 64


def _table(radians: list[Decimal], is_fractional: bool) -> NDArray[np.int64]:
    if is_fractional:
        radians = radians + [angle / 2**FRACTION_BITS for angle in radians]
    fractions = [int(angle / _TURN * 2**128) % 2**128 for angle in radians]
    table = np.array([divmod(fraction, 2**64) for fraction in fractions], np.uint64).reshape(-1, 2).view(np.int64)
    table.flags.writeable = False
    return table


@functools.lru_cache(maxsize=64)
def turns_of_base(base: float, rotary_dim: int, is_fractional: bool = False) -> NDArray[np.int64]:
    """Turns per position of each pair, for the frequencies `base ** (-2i / rotary_dim)`."""
    with localcontext() as context:
        context.prec = _DIGITS
        ratio = Decimal(base) ** (Decimal(-2) / rotary_dim)
        return _table([ratio**pair for pair in range(rotary_dim // 2)], is_fractional)


@functools.lru_cache(maxsize=64)
def turns_of_freqs(freqs: tuple[float, ...], is_fractional: bool = False) -> NDArray[np.int64]:
    """Turns per position of each pair, for frequencies in radians per position."""
    with localcontext() as context:
        context.prec = _DIGITS
        return _table([*map(Decimal, freqs)], is_fractional)

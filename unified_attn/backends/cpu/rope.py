"""RoPE, a block of tokens at a time. Each angle is computed once and used for all heads."""

import math

import numpy as np

from ...angles import turns_of_base, turns_of_freqs
from ...problems import RopeOperands, RopeProblem
from .blocks import Array, spans_of, wide_dtype, zeros


def _angles(problem: RopeProblem, freqs: Array | None, positions: Array) -> Array:
    """`[..., pairs]` radians in float64, with whole turns dropped by the wrap-around of int64."""
    undefined = None
    if freqs is None:
        turns = turns_of_base(problem.base, problem.rotary_dim)
    elif freqs.dtype == np.int64:
        turns = freqs
    else:  # from a device, so not yet known to be finite
        undefined = ~np.isfinite(freqs)
        turns = turns_of_freqs(tuple(np.where(undefined, 0, freqs).tolist()))
    high, low, positions = turns[:, 0], turns[:, 1].astype(np.uint64), positions[..., None]
    angles = (positions * high * 2.0**-64 + positions * (low * 2.0**-128)) * math.tau
    return angles if undefined is None else np.where(undefined, np.nan, angles)


def _cos_and_sin(problem: RopeProblem, operands: RopeOperands, sequences: slice, tokens: slice) -> tuple[Array, Array]:
    """Both are `[sequences or 1, tokens, pairs]`."""

    def of_block(x: Array) -> Array:
        return x[sequences if len(x) > 1 else slice(None), tokens]

    if operands.cos is not None:
        return of_block(operands.cos), of_block(operands.sin)
    given, offset = operands.positions, operands.offset
    positions = np.arange(tokens.start, tokens.stop, dtype=np.int64)[None] if given is None else of_block(given)
    positions = positions + (offset if isinstance(offset, int) else offset[sequences, None])
    angles = _angles(problem, operands.freqs, positions)
    return np.cos(angles), np.sin(angles)


def rope(problem: RopeProblem, operands: RopeOperands) -> tuple[Array]:
    x, wide, end = operands.x, wide_dtype(problem.dtype), problem.rotary_dim
    y = zeros(x.shape, problem.dtype, problem.token_major) if operands.out is None else operands.out
    first, second = np.s_[0:end:2, 1:end:2] if problem.interleaved else np.s_[: end // 2, end // 2 : end]
    batch, heads, length, dim = x.shape
    for sequences in spans_of(batch, heads * length * dim):
        for tokens in spans_of(length, heads * dim):
            cos, sin = (table[:, None].astype(wide) for table in _cos_and_sin(problem, operands, sequences, tokens))
            sin = -sin if problem.backward else sin
            source, destination = x[sequences, :, tokens], y[sequences, :, tokens]
            a, b = source[..., first].astype(wide), source[..., second].astype(wide)  # copies, since y may be x
            destination[..., first] = a * cos - b * sin
            destination[..., second] = a * sin + b * cos
            destination[..., end:] = source[..., end:]
    return (y,)

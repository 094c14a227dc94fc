"""RoPE, with or without a norm, a block of tokens at a time. Each angle is computed once and used for all heads."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...angles import turns_of_base, turns_of_freqs
from ...problems import NormedRopeOperands, NormedRopeProblem, RopeOperands, RopeProblem
from .blocks import Array, spans_of, wide_dtype, widened, zeros

AnyProblem = RopeProblem | NormedRopeProblem


def _turns(problem: AnyProblem, freqs: Array | None) -> tuple[Array, Any]:
    """And which pairs have no angle: frequencies from a device are not yet known to be finite."""
    if freqs is None:
        return turns_of_base(problem.base, problem.rotary_dim, problem.is_fractional), False
    if freqs.dtype == np.int64:
        return freqs, False
    undefined = ~np.isfinite(freqs)
    return turns_of_freqs(tuple(np.where(undefined, 0, freqs).tolist()), problem.is_fractional), undefined


def _angles(turns: Array, positions: Array) -> Array:
    """`[..., pairs]` radians in float64, with whole turns dropped by the wrap-around of int64."""
    high, low, positions = turns[:, 0], turns[:, 1].astype(np.uint64), positions[..., None]
    return (positions * high * 2.0**-64 + positions * (low * 2.0**-128)) * math.tau


def _cos_and_sin(problem: AnyProblem, operands: Any, sequences: slice, tokens: slice) -> tuple[Array, Array]:
    """Both are `[sequences or 1, heads or 1, tokens, pairs]`."""

    def of_block(x: Array) -> Array:
        return x[sequences] if len(x) > 1 else x

    given, offset = operands.positions, operands.offset
    if offset is None:
        return of_block(operands.cos)[:, :, tokens], of_block(operands.sin)[:, :, tokens]
    given, fractions = given if problem.is_fractional else (given, None)
    counted = np.arange(tokens.start, tokens.stop, dtype=np.int64)[None]
    positions = counted if given is None else of_block(given)[:, tokens]
    positions = positions + (offset if isinstance(offset, int) else offset[sequences, None])
    if operands.cos is not None:
        rows = positions[:, None, :, None]
        present = rows.clip(0, operands.cos.shape[2] - 1)
        cos, sin = (np.take_along_axis(of_block(x), present, 2) for x in (operands.cos, operands.sin))
        return np.where(rows == present, cos, np.nan), np.where(rows == present, sin, np.nan)
    turns, undefined = _turns(problem, operands.freqs)
    angles = _angles(turns[: problem.rotary_dim // 2], positions)
    if fractions is not None:
        angles = angles + _angles(turns[problem.rotary_dim // 2 :], of_block(fractions)[:, tokens])
    angles = np.where(undefined, np.nan, angles)[:, None]
    return np.cos(angles), np.sin(angles)


def _blocks(problem: AnyProblem, operands: Any) -> Iterator[tuple[Any, Callable[[Array, Array], None]]]:
    """The index of each block, and what writes the rotation of one array of its shape into another, or into itself."""
    wide, end = wide_dtype(problem.dtype), problem.rotary_dim
    first, second = np.s_[0:end:2, 1:end:2] if problem.interleaved else np.s_[: end // 2, end // 2 : end]

    def turn(cos: Array, sin: Array, source: Array, destination: Array) -> None:
        a, b = source[..., first].astype(wide), source[..., second].astype(wide)
        destination[..., first] = a * cos - b * sin
        destination[..., second] = a * sin + b * cos
        destination[..., end:] = source[..., end:]

    batch, heads, length, dim = operands.x.shape
    for sequences in spans_of(batch, heads * length * dim):
        for tokens in spans_of(length, heads * dim):
            cos, sin = (table.astype(wide) for table in _cos_and_sin(problem, operands, sequences, tokens))
            yield np.s_[sequences, :, tokens], functools.partial(turn, cos, -sin if problem.backward else sin)


def _destination(problem: AnyProblem, operands: Any) -> Array:
    return zeros(operands.x.shape, problem.dtype, problem.token_major) if operands.out is None else operands.out


def rope(problem: RopeProblem, operands: RopeOperands) -> tuple[Array]:
    y = _destination(problem, operands)
    for block, turn in _blocks(problem, operands):
        turn(operands.x[block], y[block])
    return (y,)


def _normalised(problem: NormedRopeProblem, x: Array) -> tuple[Array, Array]:
    """And the factor that took it there."""
    x = widened(x, problem.dtype)
    scale = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + x.dtype.type(problem.eps))
    return x * scale, scale


def _weight(problem: NormedRopeProblem, operands: NormedRopeOperands) -> Any:
    return 1 if operands.norm_weight is None else widened(operands.norm_weight, problem.dtype)


def normed_rope(problem: NormedRopeProblem, operands: NormedRopeOperands) -> tuple[Array]:
    y, weight = _destination(problem, operands), _weight(problem, operands)
    for block, turn in _blocks(problem, operands):
        turn(_normalised(problem, operands.x[block])[0] * weight, y[block])
    return (y,)


def normed_rope_backward(problem: NormedRopeProblem, operands: NormedRopeOperands) -> tuple[Array, Array | None]:
    dx, weight, dweight = _destination(problem, operands), _weight(problem, operands), np.zeros(operands.x.shape[-1])
    for block, turn in _blocks(problem, operands):
        unit, scale = _normalised(problem, operands.x[block])
        turn(operands.dy[block], unturned := np.empty_like(unit))
        if problem.weight_grad:
            dweight += (unturned * unit).sum((0, 1, 2), np.float64)
        dunit = unturned * weight
        dx[block] = scale * (dunit - unit * (dunit * unit).mean(-1, keepdims=True))
    return dx, dweight.astype(operands.norm_weight.dtype) if problem.weight_grad else None

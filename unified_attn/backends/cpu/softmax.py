"""Softmax along the middle axis of `[outer, length, inner]`, a block of whole rows at a time."""

from collections.abc import Iterator

import numpy as np

from ...problems import Shape, SoftmaxOperands, SoftmaxProblem
from .blocks import Array, divisor, shift, spans_of, wide_dtype, widened


def _blocks(shape: Shape) -> Iterator[tuple[slice, slice, slice]]:
    outer, length, inner = shape
    for rows in spans_of(outer, length * inner):
        for columns in spans_of(inner, min(length, 2048)):  # at least 64 columns, so that cache lines are used whole
            yield rows, slice(None), columns


def _row_sums(x: Array) -> Array:
    """NumPy sums pairwise only along the last axis. Along another, float32 would lose digits in a long row."""
    return x.sum(1, dtype=None if x.shape[2] == 1 else np.float64, keepdims=True).astype(x.dtype, copy=False)


def softmax_forward(problem: SoftmaxProblem, operands: SoftmaxOperands) -> tuple[Array]:
    x = operands.x
    y = np.empty(x.shape, problem.dtype) if operands.out is None else operands.out
    for block in _blocks(x.shape):
        exps = x[block].astype(wide_dtype(problem.dtype), order="C")
        exps -= shift(exps.max(1, keepdims=True))
        np.exp(exps, out=exps)
        exps /= divisor(_row_sums(exps))
        y[block] = exps
    return (y,)


def softmax_backward(problem: SoftmaxProblem, operands: SoftmaxOperands) -> tuple[Array]:
    dx = np.empty(operands.x.shape, problem.dtype)
    for block in _blocks(dx.shape):
        y, dy = (widened(x[block], problem.dtype) for x in (operands.x, operands.dy))
        dx[block] = y * (dy - _row_sums(y * dy))
    return (dx,)

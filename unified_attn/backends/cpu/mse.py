"""Mean squared error, a block at a time, with the blocks' sums added in float64."""

from collections.abc import Iterator

import numpy as np

from ...problems import MseOperands, MseProblem
from .blocks import Array, spans_of, wide_dtype


def _differences(problem: MseProblem, operands: MseOperands) -> Iterator[tuple[slice, Array]]:
    wide = wide_dtype(problem.dtype)
    for block in spans_of(len(operands.pred), 1):
        yield block, operands.pred[block].astype(wide, copy=False) - operands.target[block].astype(wide, copy=False)


def _count(problem: MseProblem, operands: MseOperands) -> int:
    return len(operands.pred) if problem.reduction == "mean" else 1


def mse_forward(problem: MseProblem, operands: MseOperands) -> tuple[Array]:
    if problem.reduction != "none":
        total = np.sum([np.square(x, out=x).sum(dtype=np.float64) for _, x in _differences(problem, operands)])
        return (np.asarray(total / _count(problem, operands), wide_dtype(problem.dtype)),)
    squares = np.empty(len(operands.pred), problem.dtype)
    for block, difference in _differences(problem, operands):
        squares[block] = difference * difference
    return (squares,)


def mse_backward(problem: MseProblem, operands: MseOperands) -> tuple[Array]:
    dpred = np.empty(len(operands.pred), operands.pred.dtype.name)
    for block, difference in _differences(problem, operands):
        dloss = operands.dloss[block] if problem.reduction == "none" else operands.dloss
        if problem.reduction == "mean":
            difference *= 1 / len(dpred)
        difference *= dloss.astype(difference.dtype, copy=False)
        np.multiply(difference, 2, out=dpred[block], casting="unsafe")  # last, so that only the result can overflow
    return (dpred,)

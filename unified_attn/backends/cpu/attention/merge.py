"""Merging attention over KV splits: each split counts by its share of the row's sum of exponentials."""

import numpy as np

from ....problems import MergeOperands, MergeProblem
from ..blocks import Array, divisor, shift, zeros


def _shares_and_lse(lses: Array) -> tuple[Array, Array]:
    row_max = lses.max(0)
    exps = np.exp(lses - shift(row_max))
    row_sum = exps.sum(0)
    return exps / divisor(row_sum), row_max + np.log(row_sum)


def _split_out(operands: MergeOperands, index: int) -> Array:
    """A split's output in the accumulator type. Rows that saw no key may hold anything, and read as zeros."""
    lse = operands.lses[index]
    return np.where(lse[..., None] == -np.inf, 0, operands.outs[index].astype(lse.dtype, copy=False))


def merge_forward(problem: MergeProblem, operands: MergeOperands) -> tuple[Array, Array]:
    shares, lse = _shares_and_lse(operands.lses)
    out = zeros(operands.outs.shape[1:], problem.dtype, problem.token_major)
    out[...] = sum(share[..., None] * _split_out(operands, index) for index, share in enumerate(shares))
    return out, lse


def merge_backward(problem: MergeProblem, operands: MergeOperands) -> tuple[Array, Array]:
    shares, _ = _shares_and_lse(operands.lses)
    dout = operands.dout.astype(shares.dtype, copy=False)
    douts, dshares = np.empty(operands.outs.shape, problem.dtype), np.empty_like(shares)
    for index, share in enumerate(shares):
        douts[index] = share[..., None] * dout
        dshares[index] = (dout * _split_out(operands, index)).sum(-1)
    dshares -= (shares * dshares).sum(0)
    return douts, shares * (dshares if operands.dlse is None else dshares + operands.dlse)

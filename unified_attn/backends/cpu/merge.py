"""Merging attention over parts of the keys: each part counts by its share of the row's sum of exponentials."""

import numpy as np

from ...problems import MergeOperands, MergeProblem
from .blocks import Array, divisor, shift, zeros


def _shares_and_lse(lses: Array) -> tuple[Array, Array]:
    peak = lses.max(0)
    exps = np.exp(lses - shift(peak))
    total = exps.sum(0)
    return exps / divisor(total), peak + np.log(total)


def _part(operands: MergeOperands, index: int) -> Array:
    """A part's output in the accumulator type. Rows that saw no key may hold anything, and read as zeros."""
    lse = operands.lses[index]
    return np.where(lse[..., None] == -np.inf, 0, operands.outs[index].astype(lse.dtype, copy=False))


def merge_forward(problem: MergeProblem, operands: MergeOperands) -> tuple[Array, Array]:
    shares, lse = _shares_and_lse(operands.lses)
    out = zeros(operands.outs.shape[1:], problem.dtype, problem.token_major)
    out[...] = sum(share[..., None] * _part(operands, index) for index, share in enumerate(shares))
    return out, lse


def merge_backward(problem: MergeProblem, operands: MergeOperands) -> tuple[Array, Array]:
    shares, _ = _shares_and_lse(operands.lses)
    dout = operands.dout.astype(shares.dtype, copy=False)
    douts, dshares = np.empty(operands.outs.shape, problem.dtype), np.empty_like(shares)
    for index, share in enumerate(shares):
        douts[index] = share[..., None] * dout
        dshares[index] = (dout * _part(operands, index)).sum(-1)
    delta = (shares * dshares).sum(0) - (0 if operands.dlse is None else operands.dlse)
    return douts, shares * (dshares - delta)

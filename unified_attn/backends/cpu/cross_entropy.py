"""Cross-entropy, a block of whole rows at a time. Rows that are not counted are not read."""

from collections.abc import Iterator

import numpy as np

from ...dtypes import numpy_dtype
from ...problems import CrossEntropyOperands, CrossEntropyProblem
from .blocks import Array, shift, spans_of, wide_dtype, widened


def _rows(problem: CrossEntropyProblem, operands: CrossEntropyOperands) -> tuple[Array, Array]:
    """The indices of the counted rows whose target is in range, and of those whose target is not."""
    target = operands.target
    counted, in_range = target != problem.terms.ignore_index, (target >= 0) & (target < operands.logits.shape[1])
    return np.flatnonzero(counted & in_range), np.flatnonzero(counted & ~in_range)


def _blocks(problem: CrossEntropyProblem, logits: Array, rows: Array) -> Iterator[tuple[Array, Array]]:
    """Indices, and a copy of those rows' logits, capped."""
    for span in spans_of(len(rows), logits.shape[1]):
        block = widened(logits[rows[span]], problem.dtype)
        if softcap := problem.terms.softcap:
            block = softcap * np.tanh(block / softcap)
        yield rows[span], block


def _exponentiate(block: Array) -> tuple[Array, Array]:
    """In place, after a shift. Returns each row's shift and its sum."""
    origin = shift(block.max(1))
    block -= origin[:, None]
    return origin, np.exp(block, out=block).sum(1)


def cross_entropy_forward(problem: CrossEntropyProblem, operands: CrossEntropyOperands) -> tuple[Array]:
    terms, (valid, invalid), wide = problem.terms, _rows(problem, operands), wide_dtype(problem.dtype)
    losses = np.zeros(len(operands.target))
    losses[invalid] = np.nan
    for rows, block in _blocks(problem, operands.logits, valid):
        chosen = block[np.arange(len(rows)), operands.target[rows]].astype(np.float64)
        if terms.label_smoothing:
            distance = chosen.clip(np.finfo(wide).min) - block.mean(1, dtype=np.float64)
            losses[rows] = terms.label_smoothing * distance
        origin, total = _exponentiate(block)
        log_total = np.log(total, dtype=np.float64)
        losses[rows] += origin - chosen + log_total
        if terms.z_loss:
            losses[rows] += terms.z_loss * (origin + log_total) ** 2
    if terms.reduction == "none":
        return (losses.astype(wide),)
    return (np.asarray(losses.sum() / (max(len(valid) + len(invalid), 1) if terms.reduction == "mean" else 1), wide),)


def cross_entropy_backward(problem: CrossEntropyProblem, operands: CrossEntropyOperands) -> tuple[Array]:
    terms, (valid, invalid), (count, length) = problem.terms, _rows(problem, operands), operands.logits.shape
    divisor = max(len(valid) + len(invalid), 1) if terms.reduction == "mean" else 1
    weights = np.broadcast_to(operands.dloss / divisor, count)
    dlogits = np.zeros((count, length), numpy_dtype(problem.dtype))
    dlogits[invalid] = np.nan
    for rows, block in _blocks(problem, operands.logits, valid):
        slope = 1 - (block / terms.softcap) ** 2 if terms.softcap else 1
        origin, total = _exponentiate(block)
        block *= ((1 + 2 * terms.z_loss * (origin + np.log(total)) if terms.z_loss else 1) / total)[:, None]
        block[np.arange(len(rows)), operands.target[rows]] -= 1 - terms.label_smoothing
        if terms.label_smoothing:
            block -= terms.label_smoothing / length
        block *= weights[rows, None] * slope
        dlogits[rows] = block
    return (dlogits,)

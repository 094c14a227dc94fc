"""What the backward pass keeps of each row's softmax, and how it makes up for the rounding of `lse` and `out`."""

import functools

import numpy as np

from ....problems import AttentionOperands
from ..blocks import Array, shift
from .forward import attend
from .online_softmax import OnlineSoftmax
from .query_tile import QueryTile

LARGE_LSE = 1024  # up to here its rounding to float32 moves a weight by less than 1e-4
DOMINANT_WEIGHT = 0.9


class RowTerms:
    def __init__(self, operands: AttentionOperands, rows: QueryTile) -> None:
        self._rows, self._out_dtype = rows, operands.out.dtype
        self._out, dout = rows.load(operands.out), rows.load(operands.dout)
        self._lse = shift(operands.lse[rows.index][..., None])
        self._lse_residual = _lse_residual(rows, self._lse)
        self._dlse = None if operands.dlse is None else operands.dlse[rows.index]
        #: What the gradient of a softmax subtracts from every weight's gradient.
        self.delta = (dout * self._out).sum(-1, keepdims=True)
        if self._dlse is not None:
            self.delta -= self._dlse[..., None]
        #: The gradient of the values' weighted sum, before dropout scales that up.
        self.dout = dout / rows.seams.dropout.keep_probability

    def weights(self, logits: Array) -> Array:
        """It overwrites `logits`."""
        logits -= self._lse
        if self._lse_residual is not None:
            logits -= self._lse_residual
        return np.exp(logits, out=logits)

    def subtract_delta(self, dweights: Array, kept_weights: Array, v: Array) -> None:
        """Where one key has nearly all the weight, dout·v and delta nearly cancel: there it takes dout·(v - out)."""
        dweights -= self.delta
        if len(dominant := np.flatnonzero(kept_weights > DOMINANT_WEIGHT)):
            b, h, i, j = np.unravel_index(dominant, dweights.shape)
            out = self._unrounded_out[b, h, i] * self._rows.seams.dropout.keep_probability
            products = (self.dout[b, h, i] * (v[b, h // self._rows.problem.group, j] - out)).sum(-1)
            dweights[b, h, i, j] = products if self._dlse is None else products + self._dlse[b, h, i]

    @functools.cached_property
    def _unrounded_out(self) -> Array:
        """Rounding to 16 bits can be all of v - out, so such an `out` is computed again.

        A row that then differs by more than rounding keeps what it was given, which counts keys of other calls too.
        """
        if self._out_dtype.itemsize > 2:
            return self._out
        exact, _ = attend(self._rows, np.dtype(np.float64))
        rounding = np.abs(exact.astype(self._out_dtype).astype(np.float64) - exact).sum(-1, keepdims=True)
        return np.where(np.abs(self._out - exact).sum(-1, keepdims=True) <= 2 * rounding, exact, self._out)


def _lse_residual(rows: QueryTile, lse: Array) -> Array | None:
    """What rounding took from the large entries of `lse`, found from the rows' maximum and sum. None if none is large.

    Under a bias of -1e9 at every key that is all of log(row_sum), and without it each key would get weight 1. More than
    rounding can explain is not kept: such an `lse` also counts keys that are not in this call.
    """
    is_large = np.abs(lse) > LARGE_LSE
    if not is_large.any():
        return None
    softmax = OnlineSoftmax(rows.sinks, lse.dtype)
    for tile in rows.key_tiles():
        softmax.update(rows.logits(tile, rows.seams.kv.keys(tile))[0])
    residual = (softmax.row_max - lse) + np.log(softmax.row_sum)
    return np.where(is_large & (np.abs(residual) < np.finfo(lse.dtype).epsneg * np.abs(lse)), residual, 0)

"""What the backward pass keeps of each row's softmax, and how it makes up for the rounding of `lse` and `out`."""

import functools

import numpy as np

from ....problems import AttentionOperands
from ..blocks import Array, shift
from .forward import attend
from .online_softmax import OnlineSoftmax
from .products import has_few_rows, per_query
from .query_tile import QueryTile

DOMINANT_WEIGHT = 0.9
FLOAT32_DOMINANT_WEIGHT = 0.98  # from here the rounding of a float32 `out` takes the key's gradient past the tolerance
LOST_IN_FLOAT64 = 2.0**-40  # a smaller share of v leaves too few digits of v - out


class RowTerms:
    def __init__(self, operands: AttentionOperands, rows: QueryTile) -> None:
        self._rows, self._out_dtype = rows, operands.out.dtype
        self._out, dout = rows.load(operands.out), rows.load(operands.dout)
        self._lse = shift(operands.lse[rows.index][..., None])
        self._lse_residual = _lse_residual(rows, self._lse)
        self._dlse = None if operands.dlse is None else operands.dlse[rows.index]
        # The rounding of `out` reaches dq times the mean of the keys, which is large where they share a component.
        out = self._unrounded_out if has_few_rows(rows.problem, rows.q) else self._out
        #: What the gradient of a softmax subtracts from every weight's gradient.
        self.delta = (dout * out).sum(-1, keepdims=True).astype(dout.dtype, copy=False)
        if self._dlse is not None:
            self.delta -= self._dlse[..., None]
        #: The gradient of the values' weighted sum, before dropout scales that up.
        self.dout = dout / rows.seams.dropout.keep_probability

    def weights(self, logits: Array, remainders: Array | None = None) -> Array:
        """It overwrites `logits`."""
        logits -= self._lse
        if remainders is not None:
            logits += remainders if self._lse_residual is None else remainders - self._lse_residual
        elif self._lse_residual is not None:
            logits -= self._lse_residual
        return np.exp(logits, out=logits)

    def subtract_delta(self, dweights: Array, kept_weights: Array, v: Array) -> None:
        """Where one key has nearly all the weight, dout·v and delta nearly cancel: there it takes dout·(v - out)."""
        dweights -= self.delta
        if kept_weights.max() <= DOMINANT_WEIGHT:
            return
        b, h, i, j = np.unravel_index(np.flatnonzero(kept_weights > DOMINANT_WEIGHT), dweights.shape)
        out = self._out[b, h, i]
        if self._out_dtype.itemsize == 2:
            out = self._unrounded_out[b, h, i]
        elif (is_close := (kept_weights[b, h, i, j] > FLOAT32_DOMINANT_WEIGHT) & ~self._rows.is_alone(i)).any():
            out = np.where(is_close[:, None], self._unrounded_out[b, h, i], out)
        value = v[b, h // self._rows.problem.group, j]
        difference = value - out.astype(np.float64) * self._rows.seams.dropout.keep_probability
        is_lost = (np.abs(difference) <= LOST_IN_FLOAT64 * np.abs(value)).all(-1) & ~self._rows.is_alone(i)
        if is_lost.any():
            weight, weighted_values = (x[b, h, i] for x in self._light_keys)
            difference = np.where(is_lost[:, None], weight * value - weighted_values, difference)
        products = (self.dout[b, h, i] * difference).sum(-1)
        dweights[b, h, i, j] = products if self._dlse is None else products + self._dlse[b, h, i]

    @functools.cached_property
    def _light_keys(self) -> tuple[Array, Array]:
        """Each row's sum of weights and of weighted values, without its dominant key."""
        rows, kv = self._rows, self._rows.seams.kv
        weight, weighted_values = self.weights(rows.sinks.copy()), np.zeros_like(self._out)
        for tile in rows.key_tiles():
            logits = rows.logits(tile, kv.keys(tile))
            weights = self.weights(logits.rounded, logits.remainders)
            weights *= weights <= DOMINANT_WEIGHT
            weight += weights.sum(-1, keepdims=True)
            rows.seams.dropout.apply(weights, tile)
            weighted_values += per_query(rows.problem, weights, kv.values(tile))
        return weight, weighted_values

    @functools.cached_property
    def _unrounded_out(self) -> Array:
        """Rounding can be all of v - out, so `out` is computed again in float64.

        A row that then differs by more than rounding keeps what it was given, which counts keys of other calls too.
        """
        if self._out_dtype == np.float64:
            return self._out
        exact, _ = attend(self._rows, np.dtype(np.float64))
        if self._out_dtype == np.float32:
            rounding = 2.0**-19 * np.abs(exact)  # of its sums too
        else:
            rounding = 2 * np.abs(exact.astype(self._out_dtype).astype(np.float64) - exact)
        is_same = np.abs(self._out - exact).sum(-1, keepdims=True) <= rounding.sum(-1, keepdims=True)
        return np.where(is_same, exact, self._out)


def _lse_residual(rows: QueryTile, lse: Array) -> Array | None:
    """What rounding took from the large entries of `lse`, found from the rows' maximum and sum. None if none is large.

    Under a bias of -1e9 at every key that is all of log(row_sum), and without it each key would get weight 1. More than
    rounding can explain is not kept: such an `lse` also counts keys that are not in this call.
    """
    # Up to these sizes, rounding moves a weight by less than 1e-6 and 1e-4.
    is_large = np.abs(lse) > (32 if rows.problem.dtype == "float32" else 1024)
    if not is_large.any():
        return None
    softmax = OnlineSoftmax(rows.sinks, lse.dtype)
    for tile in rows.key_tiles():
        softmax.update(rows.logits(tile, rows.seams.kv.keys(tile)))
    residual = (softmax.row_max - lse) + softmax.lse_above_max()
    return np.where(is_large & (np.abs(residual) < np.finfo(lse.dtype).epsneg * np.abs(lse)), residual, 0)

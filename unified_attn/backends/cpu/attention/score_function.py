"""The score function: how a scaled product q·k becomes a logit, and what that does to its gradient."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ....problems import AttentionOperands, AttentionProblem, entries
from ..blocks import Array
from .sequence_group import SequenceGroup
from .tile_walk import Tile
from .traced_function import TracedFunction


class Saved(NamedTuple):
    """What `ScoreFunction.backward` needs."""

    tanh: Array | None
    scores: Array | None  # as the user's function got them


class Slopes(NamedTuple):
    """First and second derivatives at a tile's scores: of the softcap, and of the user's function."""

    cap: Array | float
    cap_curvature: Array | float
    function: Array | float
    function_curvature: Array | float
    drift: Array | float  # this and the next are those of the function's `Graph`
    slope_drift: Array | float


class ScoreFunction:
    """Softcap, then ALiBi, then the bias, then the user's function."""

    def __init__(self, problem: AttentionProblem, operands: AttentionOperands, group: SequenceGroup) -> None:
        self._softcap, self._bias, self._group = problem.softcap, operands.bias, group
        score_mod = problem.score_mod
        self.traced = score_mod and TracedFunction(score_mod, operands.captured, problem.dtype, group)
        #: Whether a change to a score is the same change to its logit.
        self.only_adds = problem.softcap is None and (score_mod is None or score_mod.graph.keeps_slope)
        self._bias_entries = entries(group.sequences, problem.bias_repeats) if problem.bias_repeats else None
        self._slopes = None if operands.alibi_slopes is None else self._of_heads(operands.alibi_slopes)

    def _of_heads(self, slopes: Array) -> Array:
        return slopes[self._group.sequences if len(slopes) > 1 else slice(None), self._group.heads, None, None]

    def _tile_of(self, bias: Array, tile: Tile) -> Array:
        return bias[self._group.of_scores(bias, self._bias_entries, tile.queries, tile.keys)]

    def distances(self, tile: Tile, dtype: DTypeLike) -> Array:
        return self._group.by_distance(tile.queries, tile.keys, lambda x: np.abs(x).astype(dtype))

    def apply(self, scores: Array, tile: Tile) -> Saved:
        """Scores become logits, in place."""
        tanh = given = bias = None
        if self._softcap is not None:
            tanh = np.tanh(scores / self._softcap)
            np.multiply(tanh, self._softcap, out=scores)
        if self._slopes is not None:
            scores -= self._slopes * self.distances(tile, scores.dtype)
        if self._bias is not None:
            bias = self._tile_of(self._bias, tile).astype(scores.dtype, copy=False)
            scores += bias
        if self.traced:
            given = scores.copy()
            scores[...] = self.traced.logits(given, tile)
        if bias is not None:
            np.copyto(scores, -np.inf, where=bias == -np.inf)  # it hides a score that is NaN or inf too
        return Saved(tanh, given)

    def backward(
        self, dlogits: Array, tile: Tile, saved: Saved, dbias: Array | None, dcaptured: Mapping[int, Array]
    ) -> None:
        """The gradients of logits become those of scores, in place. Adds the tile's share to the last two."""
        tanh, scores = saved
        if self.traced and scores is not None:
            self.traced.backward(dlogits, scores, tile, dcaptured)
        if dbias is not None:
            self.add_to_dbias(dbias, dlogits, tile)
        if tanh is not None:
            dlogits *= 1 - tanh * tanh

    def slopes(self, tile: Tile, saved: Saved) -> Slopes:
        """Those of a hidden key may be NaN."""
        tanh, scores = saved
        function = self.traced.slopes(scores, tile) if self.traced and scores is not None else (1.0, 0.0, 0.0, 0.0)
        if tanh is None or self._softcap is None:
            return Slopes(1.0, 0.0, *function)
        slope = 1 - tanh * tanh
        return Slopes(slope, -2 / self._softcap * tanh * slope, *function)

    def added_tangent(self, tile: Tile, tbias: Array | None, tslopes: Array | None) -> Array | float:
        """Of the bias and ALiBi's term together, in float64."""
        total = 0.0 if tbias is None else self._tile_of(tbias, tile).astype(np.float64)
        return total if tslopes is None else total - self._of_heads(tslopes) * self.distances(tile, np.float64)

    def add_to_dbias(self, dbias: Array, dlogits: Array, tile: Tile) -> None:
        shared = tuple(axis for axis, size in enumerate(dbias.shape) if size == 1)
        if self._bias_entries is None:
            total = dlogits.sum(shared, np.float64, keepdims=True)
            dbias[self._group.of_scores(dbias, None, tile.queries, tile.keys)] += total
            return
        for entry in np.unique(self._bias_entries)[:, None]:
            total = dlogits[self._bias_entries == entry].sum((0, *shared), np.float64, keepdims=True)
            dbias[self._group.of_scores(dbias, entry, tile.queries, tile.keys)] += total

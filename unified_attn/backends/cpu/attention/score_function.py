"""The score function: how a scaled product q·k becomes a logit, and what that does to its gradient."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ....problems import AttentionOperands, AttentionProblem, entries
from ..blocks import Array
from .sequence_group import SequenceGroup
from .tile_walk import Tile
from .traced_function import TracedFunction


class Saved(NamedTuple):
    """What `ScoreFunction.backward` needs."""

    tanh: Array | None
    scores: Array | None  # as the user's function got them


class ScoreFunction:
    """Softcap, then ALiBi, then the bias, then the user's function."""

    def __init__(self, problem: AttentionProblem, operands: AttentionOperands, group: SequenceGroup) -> None:
        self._softcap, self._bias, self._group = problem.softcap, operands.bias, group
        score_mod = problem.score_mod
        self._traced = score_mod and TracedFunction(score_mod, operands.captured, problem.dtype, group)
        #: Whether a change to a score is the same change to its logit.
        self.only_adds = problem.softcap is None and (score_mod is None or score_mod.graph.keeps_slope)
        self._bias_entries = entries(group.sequences, problem.bias_repeats) if problem.bias_repeats else None
        self._slopes = slopes = operands.alibi_slopes
        if slopes is not None:
            self._slopes = slopes[group.sequences if len(slopes) > 1 else slice(None), group.heads, None, None]

    def apply(self, scores: Array, tile: Tile) -> Saved:
        """Scores become logits, in place."""
        tanh = given = bias = None
        if self._softcap is not None:
            tanh = np.tanh(scores / self._softcap)
            np.multiply(tanh, self._softcap, out=scores)
        if self._slopes is not None:
            distances = self._group.by_distance(tile.queries, tile.keys, lambda x: np.abs(x).astype(scores.dtype))
            scores -= self._slopes * distances
        if self._bias is not None:
            index = self._group.of_scores(self._bias, self._bias_entries, tile.queries, tile.keys)
            bias = self._bias[index].astype(scores.dtype, copy=False)
            scores += bias
        if self._traced:
            given = scores.copy()
            scores[...] = self._traced.logits(given, tile)
        if bias is not None:
            np.copyto(scores, -np.inf, where=bias == -np.inf)  # it hides a score that is NaN or inf too
        return Saved(tanh, given)

    def backward(
        self, dlogits: Array, tile: Tile, saved: Saved, dbias: Array | None, dcaptured: Mapping[int, Array]
    ) -> None:
        """The gradients of logits become those of scores, in place. Adds the tile's share to the last two."""
        tanh, scores = saved
        if self._traced and scores is not None:
            self._traced.backward(dlogits, scores, tile, dcaptured)
        if dbias is not None:
            self._add_to_dbias(dbias, dlogits, tile)
        if tanh is not None:
            dlogits *= 1 - tanh * tanh

    def _add_to_dbias(self, dbias: Array, dlogits: Array, tile: Tile) -> None:
        shared = tuple(axis for axis, size in enumerate(dbias.shape) if size == 1)
        if self._bias_entries is None:
            total = dlogits.sum(shared, np.float64, keepdims=True)
            dbias[self._group.of_scores(dbias, None, tile.queries, tile.keys)] += total
            return
        for entry in np.unique(self._bias_entries)[:, None]:
            total = dlogits[self._bias_entries == entry].sum((0, *shared), np.float64, keepdims=True)
            dbias[self._group.of_scores(dbias, entry, tile.queries, tile.keys)] += total

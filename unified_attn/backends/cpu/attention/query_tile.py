"""A tile of queries with all that its walk over the keys needs. Both passes get their logits here, with equal bits."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....problems import AttentionOperands, AttentionProblem
from ..blocks import Array, widened
from .dropout import Dropout
from .kv_source import KvSource
from .mask import Mask
from .products import Scratch, has_remainder, scaled_scores
from .score_function import Saved, ScoreFunction
from .sequence_group import SequenceGroup
from .tile_walk import Tile, TileWalk


class Logits(NamedTuple):
    rounded: Array  # -inf where hidden
    remainders: Array | None  # a weight's relative error is its logit's absolute one, so large logits need more digits
    saved: Saved


class Seams:
    """How one `SequenceGroup` walks over its keys, reads them and treats their scores."""

    def __init__(self, problem: AttentionProblem, operands: AttentionOperands, group: SequenceGroup) -> None:
        self.mask = Mask(problem, operands, group)
        self.walk = TileWalk(problem, group, self.mask)
        self.kv = KvSource(problem, operands, group)
        self.score_function = ScoreFunction(problem, operands, group)
        self.dropout = Dropout(problem, operands, group)


class QueryTile:
    def __init__(
        self, problem: AttentionProblem, operands: AttentionOperands, group: SequenceGroup, seams: Seams, queries: slice
    ) -> None:
        self.problem, self.seams, self._queries = problem, seams, queries
        self.index = group.of_queries(queries)
        self.q = self.load(operands.q)
        sinks = -np.inf if operands.sinks is None else operands.sinks[group.heads, None, None]
        #: The logit of each row's sink, or -inf.
        self.sinks = np.full((*self.q.shape[:3], 1), sinks, self.q.dtype)

    def load(self, x: Array) -> Array:
        """Its rows of q, out or dout."""
        return widened(x[self.index], self.problem.dtype)

    def key_tiles(self) -> Iterator[Tile]:
        return self.seams.walk.key_tiles(self._queries)

    def logits(self, tile: Tile, k: Array, into: Scratch | None = None) -> Logits:
        scores, remainders = scaled_scores(self.problem, self.q, k, tile.keys, into)
        saved = self.seams.score_function.apply(scores, tile)
        if tile.is_partial:
            self.seams.mask.hide(scores, tile.queries, tile.keys)
        if remainders is None or not self.seams.score_function.only_adds:
            return Logits(scores, None, saved)
        remainders *= has_remainder(scores)  # a huge bias absorbs them with the scores
        return Logits(scores, remainders, saved)

    def is_alone(self, rows: Array) -> Array:
        """Whether each of these rows has at most one key in its window."""
        windows = (self.seams.mask.window_of(self._queries.start + row) for row in rows.tolist())
        return np.array([len(window) <= 1 for window in windows], bool)


def query_tiles(problem: AttentionProblem, operands: AttentionOperands, group: SequenceGroup) -> Iterator[QueryTile]:
    seams = Seams(problem, operands, group)
    return (QueryTile(problem, operands, group, seams, queries) for queries in seams.walk.query_tiles())

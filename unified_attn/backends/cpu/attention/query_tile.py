"""A tile of queries with all that its walk over the keys needs. Both passes get their logits here, with equal bits."""

from collections.abc import Iterator

import numpy as np

from ....problems import AttentionOperands, AttentionProblem
from ..blocks import Array, wide_dtype, widened
from .dropout import Dropout
from .kv_source import KvSource
from .mask import Mask
from .products import scaled_scores
from .score_function import ScoreFunction
from .sequence_group import SequenceGroup
from .tile_walk import Tile, TileWalk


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
        #: The logit of each row's sink, or -inf.
        self.sinks = np.broadcast_to(sinks_of(problem, operands)[group.heads, None, None], (*self.q.shape[:3], 1))

    def load(self, x: Array) -> Array:
        """Its rows of q, out or dout."""
        return widened(x[self.index], self.problem.dtype)

    def key_tiles(self) -> Iterator[Tile]:
        return self.seams.walk.key_tiles(self._queries)

    def logits(self, tile: Tile, k: Array) -> tuple[Array, Array | None]:
        """They are -inf where hidden. Also returns what `ScoreFunction.backward` needs."""
        scores = scaled_scores(self.problem, self.q, k)
        saved = self.seams.score_function.apply(scores, tile)
        if tile.is_partial:
            self.seams.mask.hide(scores, tile.queries, tile.keys)
        return scores, saved


def query_tiles(problem: AttentionProblem, operands: AttentionOperands, group: SequenceGroup) -> Iterator[QueryTile]:
    seams = Seams(problem, operands, group)
    return (QueryTile(problem, operands, group, seams, queries) for queries in seams.walk.query_tiles())


def sinks_of(problem: AttentionProblem, operands: AttentionOperands) -> Array:
    return np.full(problem.heads, -np.inf, wide_dtype(problem.dtype)) if operands.sinks is None else operands.sinks

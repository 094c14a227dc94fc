"""The tile walk: which tiles of keys a tile of queries visits, and which of them need masking."""

from collections.abc import Iterator
from typing import NamedTuple

from ....problems import AttentionProblem
from ..blocks import spans
from .mask import Mask
from .sequence_group import SequenceGroup
from .tiling import tile_shape


class Tile(NamedTuple):
    """Its scores are `[sequences, heads, queries, keys]`."""

    queries: slice
    keys: slice
    is_partial: bool  # some of its scores may be hidden


class TileWalk:
    """Over the interval of keys that the window leaves, less the tiles that the mask hides whole.

    The backward pass takes the same walk: one thread adds to dk and dv, so they need no transposed one.
    """

    def __init__(self, problem: AttentionProblem, group: SequenceGroup, mask: Mask) -> None:
        self._group, self._mask = group, mask
        self._tile_queries, self._tile_keys = tile_shape(problem)
        self._alignment = self._tile_keys if problem.invariant else 1

    def query_tiles(self) -> Iterator[slice]:
        return spans(0, self._group.q_len, self._tile_queries)

    def key_tiles(self, queries: slice) -> Iterator[Tile]:
        first, last = self._mask.window_of(queries.start), self._mask.window_of(queries.stop - 1)
        if first.start >= last.stop:
            return
        for span in spans(first.start - first.start % self._alignment, last.stop, self._tile_keys):
            keys = slice(max(span.start, first.start), span.stop)
            shows, hides = self._mask.coverage(queries, keys)
            if shows:
                yield Tile(queries, keys, hides or keys.start < last.start or keys.stop > first.stop)

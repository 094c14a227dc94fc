"""The KV source: where a sequence's keys and values are, and how they become operands of a product."""

import numpy as np

from ....problems import AttentionOperands, AttentionProblem
from ..blocks import Array, wide_dtype
from .sequence_group import SequenceGroup
from .tile_walk import Tile


class KvSource:
    """Over dense arrays of any strides. It gives `[sequences, KV heads, keys, dim]` as `widened` would."""

    def __init__(self, problem: AttentionProblem, operands: AttentionOperands, group: SequenceGroup) -> None:
        self._k, self._v, self._dtype, self._group = operands.k, operands.v, wide_dtype(problem.dtype), group

    def keys(self, tile: Tile) -> Array:
        return np.ascontiguousarray(self._k[self._group.of_keys(tile.keys)], self._dtype)

    def values(self, tile: Tile) -> Array:
        return np.ascontiguousarray(self._v[self._group.of_keys(tile.keys)], self._dtype)

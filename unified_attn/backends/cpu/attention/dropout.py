"""Dropout of weights. Its random bits are a function of the seed and a weight's place, the same on every backend."""

import numpy as np

from ....problems import AttentionOperands, AttentionProblem
from ..blocks import Array
from .sequence_group import SequenceGroup
from .tile_walk import Tile

_SALTS = 0x243F6A88, 0xB7E15162  # of queries and of keys


class Dropout:
    def __init__(self, problem: AttentionProblem, operands: AttentionOperands, group: SequenceGroup) -> None:
        self.keep_probability = 1 - problem.dropout
        self._drop_below = np.uint32(problem.drop_below)
        self._streams = [_stream(salt, operands.seed, group) for salt in _SALTS] if problem.dropout else []

    def apply(self, weights: Array, tile: Tile) -> None:
        """Zeroes the dropped weights in place. The rest have yet to be divided by `keep_probability`."""
        if self._streams:
            weights *= self._kept(tile)

    def backward(self, dweights: Array, tile: Tile, weights: Array) -> Array:
        """Zeroes the dropped weights' gradients in place. Returns the kept weights, and leaves `weights` as it is."""
        if not self._streams:
            return weights
        kept = self._kept(tile)
        dweights *= kept
        return weights * kept

    def factors(self, tile: Tile) -> Array | float:
        """What each weight is multiplied by."""
        return self._kept(tile) / self.keep_probability if self._streams else 1.0

    def _kept(self, tile: Tile) -> Array:
        of_queries, of_keys = map(_spread, self._streams, (tile.queries, tile.keys))
        return of_queries[..., :, None] * of_keys[..., None, :] >= self._drop_below


def _stream(salt: int, seed: int | Array, group: SequenceGroup) -> Array:
    """A word for each of `[sequences, heads]`."""
    high, low = divmod((seed if isinstance(seed, int) else seed.item()) % 2**64, 2**32)
    stream = np.array([salt], np.uint32)
    for word in (low, high, group.sequences[:, None], np.r_[group.heads]):
        stream = _mix(stream + np.asarray(word, np.uint32))
    return stream


def _mix(x: Array) -> Array:
    for bits, multiplier in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        x = (x ^ (x >> bits)) * np.uint32(multiplier)
    return x ^ (x >> 16)


def _spread(stream: Array, tokens: slice) -> Array:
    word = stream[..., None] + np.arange(tokens.start, tokens.stop, dtype=np.uint32) * np.uint32(0x9E3779B9)
    return (word ^ (word >> 15)) | 1

"""Attention's options on one tile of scores, `[sequences, heads, queries, keys]`, for the forward and backward pass."""

import numpy as np

from ...problems import AttentionOperands, AttentionProblem, entries
from .blocks import Array
from .slabs import Slab

_ROW_SALT, _COLUMN_SALT = 0x243F6A88, 0xB7E15162


def _mix(x: Array) -> Array:
    for bits, multiplier in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        x = (x ^ (x >> bits)) * np.uint32(multiplier)
    return x ^ (x >> 16)


def _spread(key: Array, tokens: slice) -> Array:
    word = key[..., None] + np.arange(tokens.start, tokens.stop, dtype=np.uint32) * np.uint32(0x9E3779B9)
    return (word ^ (word >> 15)) | 1


class ScoreOptions:
    """The options of one slab."""

    def __init__(self, problem: AttentionProblem, operands: AttentionOperands, slab: Slab) -> None:
        self._problem, self._operands, self._slab = problem, operands, slab
        self._mask_entries, self._bias_entries = (
            entries(slab.sequences, repeats) if repeats else None
            for repeats in (problem.mask_repeats, problem.bias_repeats)
        )
        if problem.dropout:
            self._row_key, self._column_key = self._dropout_key(_ROW_SALT), self._dropout_key(_COLUMN_SALT)

    def cap(self, scores: Array) -> Array | None:
        """Applies softcap in place. Returns the tanh that it took, which is what its derivative needs."""
        if self._problem.softcap is None:
            return None
        tanh = np.tanh(scores / self._problem.softcap)
        np.multiply(tanh, self._problem.softcap, out=scores)
        return tanh

    def shift_and_hide(self, scores: Array, queries: slice, keys: slice) -> None:
        """Adds bias and ALiBi in place, then sets hidden scores to -inf, whatever they were."""
        bias, slopes, mask = self._operands.bias, self._operands.alibi_slopes, self._operands.mask
        if slopes is not None:
            slopes = slopes[self._slab.sequences if len(slopes) > 1 else slice(None), self._slab.heads, None, None]
            scores -= slopes * np.abs(self._distances(queries, keys)).astype(scores.dtype)
        if bias is not None:
            bias = bias[self._slab.of_scores(bias, self._bias_entries, queries, keys)].astype(scores.dtype, copy=False)
            scores += bias
            np.copyto(scores, -np.inf, where=bias == -np.inf)
        if mask is not None:
            np.copyto(scores, -np.inf, where=~mask[self._slab.of_scores(mask, self._mask_entries, queries, keys)])
        left, right = self._problem.window
        if left is not None and keys.start < queries.stop - 1 + self._slab.q_offset - left:
            np.copyto(scores, -np.inf, where=self._distances(queries, keys) < -left)
        if right is not None and keys.stop - 1 > queries.start + self._slab.q_offset + right:
            np.copyto(scores, -np.inf, where=self._distances(queries, keys) > right)

    def masks_all(self, queries: slice, keys: slice) -> bool:
        mask = self._operands.mask
        return mask is not None and not mask[self._slab.of_scores(mask, self._mask_entries, queries, keys)].any()

    def add_to_dbias(self, dbias: Array, dscores: Array, queries: slice, keys: slice) -> None:
        shared = tuple(axis for axis, size in enumerate(dbias.shape) if size == 1)
        if self._bias_entries is None:
            dbias[self._slab.of_scores(dbias, None, queries, keys)] += dscores.sum(shared, np.float64, keepdims=True)
            return
        for entry in np.unique(self._bias_entries)[:, None]:
            total = dscores[self._bias_entries == entry].sum((0, *shared), np.float64, keepdims=True)
            dbias[self._slab.of_scores(dbias, entry, queries, keys)] += total

    def kept(self, queries: slice, keys: slice) -> Array:
        """The weights that dropout keeps."""
        bits = _spread(self._row_key, queries)[..., :, None] * _spread(self._column_key, keys)[..., None, :]
        return bits >= np.uint32(self._problem.drop_below)

    def _distances(self, queries: slice, keys: slice) -> Array:
        """How far each key lies to the right of each query. It is constant along diagonals, so this is a view."""
        nearest = keys.start - (queries.stop - 1) - self._slab.q_offset
        diagonals = np.arange(nearest, keys.stop - queries.start - self._slab.q_offset, dtype=np.int64)
        return np.lib.stride_tricks.sliding_window_view(diagonals, keys.stop - keys.start)[::-1]

    def _dropout_key(self, salt: int) -> Array:
        """`[sequences, heads]`."""
        seed = self._operands.seed
        high, low = divmod((seed if isinstance(seed, int) else seed.item()) % 2**64, 2**32)
        key = np.array([salt], np.uint32)
        for word in (low, high, self._slab.sequences[:, None], np.r_[self._slab.heads]):
            key = _mix(key + np.asarray(word, np.uint32))
        return key

"""The KV source: where a sequence's keys and values are, and how they become operands of a product."""

import numpy as np

from ....problems import AttentionOperands, AttentionProblem
from ..blocks import Array, wide_dtype
from ..quantize import dequantized
from .sequence_group import Index, SequenceGroup
from .tile_walk import Tile


class KvSource:
    """Over arrays or pages of any strides. It gives `[sequences, KV heads, keys, dim]` as `widened` would."""

    def __init__(self, problem: AttentionProblem, operands: AttentionOperands, group: SequenceGroup) -> None:
        self._operands, self._format, self._group = operands, problem.kv_format, group
        self._dtype = wide_dtype(problem.dtype)

    def keys(self, tile: Tile) -> Array:
        return self._read(tile.keys, self._operands.k, self._operands.k_scales, self._operands.k_biases)

    def values(self, tile: Tile) -> Array:
        return self._read(tile.keys, self._operands.v, self._operands.v_scales, self._operands.v_biases)

    def _read(self, keys: slice, data: Array, scales: Array, biases: Array | None) -> Array:
        index = self._group.of_keys(keys) if self._operands.block_table is None else self._in_pages(keys)
        if self._format is None:
            return np.ascontiguousarray(data[index], self._dtype)

        def beside(x: Array) -> Array:
            return np.broadcast_to(x, (*data.shape[:3], x.shape[3]))[index].astype(self._dtype, copy=False)

        return dequantized(self._format, data[index], beside(scales), None if biases is None else beside(biases))

    def _in_pages(self, keys: slice) -> Index:
        count, _, page_size, _ = self._operands.k.shape
        entries, rows = np.divmod(np.arange(keys.start, keys.stop), page_size)
        pages = self._operands.block_table[self._group.sequences[:, None, None], entries].clip(0, count - 1)
        heads = self._group.kv_heads
        return pages, np.arange(heads.start, heads.stop)[:, None], rows

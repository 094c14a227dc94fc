"""Which sequences and heads go through attention together.

A `SequenceGroup` is some KV heads of sequences that have the same lengths and offset. So it is a plain batch: NumPy
loops over it in C, nothing past a length is ever read, and a sequence's result does not depend on those around it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....problems import AttentionOperands, AttentionProblem
from ..blocks import Array, spans_of
from .tiling import tile_elements

Index = tuple[Any, Any, Any]


@dataclass(frozen=True)
class SequenceGroup:
    sequences: Array
    heads: slice
    kv_heads: slice
    q_len: int
    kv_len: int
    q_offset: int
    q_starts: Array | None  # of packed sequences
    kv_starts: Array | None

    def of_queries(self, queries: slice) -> Index:
        """Picks `[sequences, heads, queries]` from q, out, lse or a gradient of one."""
        return self._index(self.q_starts, self.heads, queries)

    def of_keys(self, keys: slice) -> Index:
        return self._index(self.kv_starts, self.kv_heads, keys)

    def of_scores(self, array: Array, entries: Array | None, queries: slice, keys: slice) -> tuple[Any, ...]:
        """Picks a tile from a mask or bias. `entries` are those that the sequences read, if it has repeats."""
        sequences, heads, tokens = self.of_queries(queries)
        index = (sequences if entries is None else entries, heads, tokens, keys)
        return tuple(part if size > 1 else slice(None) for part, size in zip(index, array.shape, strict=True))

    def by_distance(self, queries: slice, keys: slice, function: Callable[[Array], Array]) -> Array:
        """A `function` of how far each key lies to the right of each query, as a view of one value per diagonal."""
        nearest = keys.start - (queries.stop - 1) - self.q_offset
        diagonals = function(np.arange(nearest, keys.stop - queries.start - self.q_offset, dtype=np.int64))
        rows, step = queries.stop - queries.start, diagonals.itemsize
        return np.ndarray((rows, keys.stop - keys.start), diagonals.dtype, diagonals, (rows - 1) * step, (-step, step))

    def _index(self, starts: Array | None, heads: slice, tokens: slice) -> Index:
        if starts is None:
            first, last = self.sequences[0], self.sequences[-1]
            return slice(first, last + 1) if last - first < len(self.sequences) else self.sequences, heads, tokens
        if len(starts) == 1:
            return slice(None), heads, slice(starts[0] + tokens.start, starts[0] + tokens.stop)
        return 0, np.r_[heads][:, None], starts[:, None, None] + np.r_[tokens]


def _extents(cu_seqlens: Array | None, lengths: Array | None, batch: int, tokens: int) -> tuple[Array | None, Array]:
    """Each sequence's first token, if they are packed, and its length, both clamped to the array."""
    if cu_seqlens is not None:
        bounds = cu_seqlens.astype(np.int64).clip(0, tokens)
        return bounds[:-1], np.diff(bounds).clip(0, None)
    return None, np.full(batch, tokens) if lengths is None else lengths.astype(np.int64).clip(0, tokens)


def sequence_groups(problem: AttentionProblem, operands: AttentionOperands) -> Iterator[SequenceGroup]:
    q_starts, q_lens = _extents(operands.cu_seqlens_q, operands.q_lengths, problem.batch, problem.q_len)
    kv_starts, kv_lens = _extents(operands.cu_seqlens_k, operands.kv_lengths, problem.batch, problem.kv_len)
    q_offsets = kv_lens - q_lens if operands.q_offset is None else np.full(problem.batch, operands.q_offset)
    alike: dict[tuple[int, int, int], list[int]] = {}
    for sequence, sizes in enumerate(zip(q_lens.tolist(), kv_lens.tolist(), q_offsets.tolist(), strict=True)):
        if sizes[0]:
            alike.setdefault(sizes, []).append(sequence)

    for (q_len, kv_len, q_offset), members in alike.items():
        elements = tile_elements(problem, q_len, kv_len)
        for span in spans_of(len(members), elements * problem.kv_heads):
            sequences = np.array(members[span])
            own_q_starts, own_kv_starts = (None if x is None else x[sequences] for x in (q_starts, kv_starts))
            for kv_heads in spans_of(problem.kv_heads, elements):
                heads = slice(kv_heads.start * problem.group, kv_heads.stop * problem.group)
                yield SequenceGroup(sequences, heads, kv_heads, q_len, kv_len, q_offset, own_q_starts, own_kv_starts)

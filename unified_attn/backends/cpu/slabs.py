"""Which sequences and heads go through attention together.

A slab is some KV heads of sequences that have the same lengths and offset. So it is a plain batch: NumPy loops over
it in C, nothing past a length is ever read, and a sequence's result does not depend on the others around it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...problems import AttentionOperands, AttentionProblem
from .blocks import BLOCK_ELEMENTS, Array, spans, spans_of

# A tile of scores fills one block. It is wider than tall because a row's maximum, sum and rescaling are paid per tile.
TILE_KEYS = 512
TILE_ROWS = BLOCK_ELEMENTS // TILE_KEYS  # a row is one query of one of the heads that share a KV head

Index = tuple[Any, Any, Any]


@dataclass(frozen=True)
class Slab:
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

    def _index(self, starts: Array | None, heads: slice, tokens: slice) -> Index:
        if starts is None:
            first, last = self.sequences[0], self.sequences[-1]
            return slice(first, last + 1) if last - first < len(self.sequences) else self.sequences, heads, tokens
        if len(starts) == 1:
            return slice(None), heads, slice(starts[0] + tokens.start, starts[0] + tokens.stop)
        return 0, np.r_[heads][:, None], starts[:, None, None] + np.r_[tokens]


def _tile(problem: AttentionProblem) -> tuple[int, int]:
    """Queries and keys."""
    if problem.tiles and not problem.backward:
        return problem.tiles.block_q, problem.tiles.block_kv
    return max(TILE_ROWS // problem.group, 1), TILE_KEYS


def query_tiles(problem: AttentionProblem, slab: Slab) -> Iterator[slice]:
    return spans(0, slab.q_len, _tile(problem)[0])


def visible_key_tiles(problem: AttentionProblem, slab: Slab, queries: slice) -> Iterator[slice]:
    left, right = problem.window
    start = 0 if left is None else max(queries.start + slab.q_offset - left, 0)
    stop = slab.kv_len if right is None else min(queries.stop + slab.q_offset + right, slab.kv_len)
    return spans(start, stop, _tile(problem)[1])


def tile_elements(problem: AttentionProblem, q_len: int, kv_len: int) -> int:
    """Scores, queries, keys, values and outputs of one KV head's tile."""
    rows, keys = problem.group * min(q_len, _tile(problem)[0]), min(kv_len, _tile(problem)[1])
    return rows * keys + (rows + keys) * (problem.head_dim + problem.value_dim)


def _extents(cu_seqlens: Array | None, lengths: Array | None, batch: int, tokens: int) -> tuple[Array | None, Array]:
    """Each sequence's first token, if they are packed, and its length, both clamped to the array."""
    if cu_seqlens is not None:
        bounds = cu_seqlens.astype(np.int64).clip(0, tokens)
        return bounds[:-1], np.diff(bounds).clip(0, None)
    return None, np.full(batch, tokens) if lengths is None else lengths.astype(np.int64).clip(0, tokens)


def slabs(problem: AttentionProblem, operands: AttentionOperands) -> Iterator[Slab]:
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
                yield Slab(sequences, heads, kv_heads, q_len, kv_len, q_offset, own_q_starts, own_kv_starts)

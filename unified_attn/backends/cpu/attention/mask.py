"""Which scores are hidden by `causal`, `window`, a boolean mask or a sparse one."""

import numpy as np

from ....problems import BIT_BLOCK, AttentionOperands, AttentionProblem, entries
from ..blocks import Array
from .sequence_group import SequenceGroup


class Mask:
    def __init__(self, problem: AttentionProblem, operands: AttentionOperands, group: SequenceGroup) -> None:
        self._left, self._right = problem.window
        self._mask, self._group = operands.mask, group
        self._blocks, self._bits, self._block = operands.mask_blocks, operands.mask_bits, problem.mask_block or (1, 1)
        self._entries = entries(group.sequences, problem.mask_repeats) if problem.mask_repeats else None

    def window_of(self, query: int) -> range:
        """The keys that it may see by position."""
        position, kv_len = query + self._group.q_offset, self._group.kv_len
        start = 0 if self._left is None else max(position - self._left, 0)
        return range(start, kv_len if self._right is None else min(position + self._right + 1, kv_len))

    def coverage(self, queries: slice, keys: slice) -> tuple[bool, bool]:
        """Whether the mask may leave some of a tile visible, and whether it may hide some."""
        if self._blocks is not None:
            blocks = self._blocks_over(queries, keys)
            return bool((blocks > 0).any()), bool((blocks != 1).any())
        allowed = self._allowed(queries, keys)
        return allowed is None or bool(allowed.any()), allowed is not None

    def _blocks_over(self, queries: slice, keys: slice) -> Array:
        rows, columns = (
            slice(x.start // n, -(-x.stop // n)) for x, n in zip((queries, keys), self._block, strict=True)
        )
        blocks: Array = self._blocks[self._group.of_scores(self._blocks, None, rows, columns)]
        return blocks

    def _allowed(self, queries: slice, keys: slice) -> Array | None:
        """A tile of the mask, if there is one."""
        if self._blocks is None:
            return (
                self._mask
                if self._mask is None
                else self._mask[self._group.of_scores(self._mask, self._entries, queries, keys)]
            )
        blocks = self._blocks_over(queries, keys)
        i, j = (
            np.arange(x.start, x.stop) - x.start // n * n for x, n in zip((queries, keys), self._block, strict=True)
        )
        entries = blocks[:, :, i // self._block[0]]
        if self._bits is None:
            return np.take(entries > 0, j // self._block[1], -1)
        own = self._bits[(entries - 2).clip(0, len(self._bits) - 1), (i % BIT_BLOCK)[:, None]]
        words = np.where((entries > 1)[..., None], own, -(entries > 0).astype(np.int32)[..., None])
        octets = np.ascontiguousarray(words).reshape(*entries.shape[:3], -1).view(np.uint8)
        return np.unpackbits(octets, -1, bitorder="little").view(bool)[..., j[0] : j[-1] + 1]

    def hide(self, logits: Array, queries: slice, keys: slice) -> None:
        """Sets hidden logits to -inf, whatever they were."""
        if (allowed := self._allowed(queries, keys)) is not None:
            np.copyto(logits, -np.inf, where=~allowed)
        left, right = self._left, self._right
        if left is not None and keys.start < self.window_of(queries.stop - 1).start:
            np.copyto(logits, -np.inf, where=self._group.by_distance(queries, keys, lambda x: x < -left))
        if right is not None and keys.stop > self.window_of(queries.start).stop:
            seen = max(self.window_of(queries.start).stop - keys.start, 0)  # the keys that no row has past its window
            is_past = self._group.by_distance(queries, keys, lambda x: x > right)
            np.copyto(logits[..., seen:], -np.inf, where=is_past[:, seen:])

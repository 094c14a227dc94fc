"""Which scores are hidden by `causal`, `window` or a boolean mask."""

import numpy as np

from ....problems import AttentionOperands, AttentionProblem, entries
from ..blocks import Array
from .sequence_group import SequenceGroup


class Mask:
    def __init__(self, problem: AttentionProblem, operands: AttentionOperands, group: SequenceGroup) -> None:
        self._left, self._right = problem.window
        self._mask, self._group = operands.mask, group
        self._entries = entries(group.sequences, problem.mask_repeats) if problem.mask_repeats else None

    def window_of(self, query: int) -> range:
        """The keys that it may see by position."""
        position, kv_len = query + self._group.q_offset, self._group.kv_len
        start = 0 if self._left is None else max(position - self._left, 0)
        return range(start, kv_len if self._right is None else min(position + self._right + 1, kv_len))

    def allowed(self, queries: slice, keys: slice) -> Array | None:
        """A tile of the boolean mask, if there is one."""
        if self._mask is None:
            return None
        return self._mask[self._group.of_scores(self._mask, self._entries, queries, keys)]

    def hide(self, logits: Array, queries: slice, keys: slice) -> None:
        """Sets hidden logits to -inf, whatever they were."""
        if (allowed := self.allowed(queries, keys)) is not None:
            np.copyto(logits, -np.inf, where=~allowed)
        left, right = self._left, self._right
        if left is not None and keys.start < self.window_of(queries.stop - 1).start:
            np.copyto(logits, -np.inf, where=self._group.by_distance(queries, keys, lambda x: x < -left))
        if right is not None and keys.stop > self.window_of(queries.start).stop:
            seen = max(self.window_of(queries.start).stop - keys.start, 0)  # the keys that no row has past its window
            is_past = self._group.by_distance(queries, keys, lambda x: x > right)
            np.copyto(logits[..., seen:], -np.inf, where=is_past[:, seen:])

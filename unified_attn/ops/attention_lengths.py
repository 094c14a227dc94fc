"""An attention call that is like a planned one but for its lengths: what depends on them, and nothing else.

Whatever is in doubt here gives None. The call is then analysed in full, which also names its mistakes.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ..arrays import Library
from ..backends.base import Allocators
from ..dispatch import Layout, Resize
from ..problems import MAX_POSITION, AttentionOperands, AttentionProblem, Shape, Spec
from .attention_form import AttentionOptions, token_axis
from .heads import is_token_major


def _slots(*names: str) -> tuple[int, ...]:
    return tuple(map(AttentionOperands._fields.index, names))


_OF_QUERIES, _OF_KEYS = _slots("q", "dout", "out"), _slots("k", "v")
_OF_ROWS, _OF_SCORES = _slots("lse", "dlse"), _slots("mask", "bias")
_BOUNDED = _slots("q_lengths", "kv_lengths", "cu_seqlens_q", "cu_seqlens_k")  # their steps hold the planned lengths
SLOTS = (*_OF_QUERIES, *_OF_KEYS, *_OF_ROWS, *_OF_SCORES)
FORWARD_SLOTS = _slots("q", "k", "v", "mask", "bias")

_Reader = Callable[[Spec, int, int], Spec | None]  # (the caller's array, q_len, kv_len) -> its canonical spec
_new = tuple.__new__  # takes half the time of a NamedTuple's constructor


def resizer(
    library: Library,
    operands: Sequence[Any],
    options: AttentionOptions,
    problem: AttentionProblem,
    layouts: Sequence[Layout | None],
    stepped: Collection[int],
) -> Resize | None:
    axis, ndim = token_axis(options), operands[0].ndim
    batch_axes = ndim - (3 if options.num_heads is None and ndim > 2 else 2)
    if batch_axes > 1 or not set(stepped).isdisjoint(SLOTS + _BOUNDED):  # a copy may be needed
        return None
    spec_of, planned = library.spec_from, problem.operands

    def reader(slot: int) -> _Reader:
        shape = tuple(operands[slot].shape)
        if slot in _OF_SCORES:
            return _scores(planned[slot], (problem.batch, problem.heads), batch_axes + 3)
        if slot in _OF_ROWS:
            return _rows(planned[slot], shape)
        return _heads(planned[slot], shape, axis, options.num_heads is not None, of_keys=slot in _OF_KEYS)

    readers = [(slot, reader(slot)) for slot in SLOTS if planned[slot]]
    follows_strides = axis == -2 and options.num_heads is None and ndim > 2
    allocators = _allocators(library, problem, layouts, axis)

    def resize(operands: Sequence[Any], signature: Sequence[Any]) -> tuple[AttentionProblem, Allocators] | None:
        q_shape, k_shape = signature[0][0], signature[1][0]
        if len(q_shape) != ndim or len(k_shape) != ndim:
            return None
        q_len, kv_len = q_shape[axis], k_shape[axis]
        if not (0 < q_len <= MAX_POSITION and 0 < kv_len <= MAX_POSITION):
            return None
        specs = list(planned)
        for slot, read in readers:
            specs[slot] = spec = read(spec_of(operands[slot], signature[slot]), q_len, kv_len)
            if spec is None:
                return None
        if follows_strides and is_token_major(specs[0]) != problem.token_major:
            return None
        return problem.with_lengths(_new(AttentionOperands, specs), q_len, kv_len), allocators(q_len, kv_len)

    return resize


def _heads(planned: Spec, shape: Shape, axis: int, is_packed: bool, of_keys: bool) -> _Reader:
    before, after, (batch, heads, _, dim) = shape[:axis], shape[axis + 1 :], planned.shape
    is_canonical = shape == planned.shape and axis == -2 and not is_packed
    # An axis that the caller leaves out has one element, so any stride serves it.
    head_axis = -2 if axis == -3 else max(-3, -len(shape))
    reordered = operator.itemgetter(0, head_axis, axis, -1)

    def read(spec: Any, q_len: int, kv_len: int) -> Spec | None:
        given, dtype, strides, aligned = spec
        tokens = kv_len if of_keys else q_len
        if given != (*before, tokens, *after):
            return None
        if is_canonical:
            return spec
        strides = (strides[0], strides[-1] * dim, *strides[-2:]) if is_packed else reordered(strides)
        return _new(Spec, ((batch, heads, tokens, dim), dtype, strides, aligned))

    return read


def _rows(planned: Spec, shape: Shape) -> _Reader:
    before, (batch, heads, _) = shape[:-1], planned.shape

    def read(spec: Spec, q_len: int, kv_len: int) -> Spec | None:
        strides = (heads * q_len, q_len, 1)
        if spec.shape != (*before, q_len) or spec.strides != strides[-len(shape) :]:
            return None
        return _new(Spec, ((batch, heads, q_len), spec.dtype, strides, spec.aligned))

    return read


def _scores(planned: Spec, outer: Shape, most_axes: int) -> _Reader:
    """A mask or bias must be broadcast along the axes that the planned one was."""
    is_broadcast = [size == 1 for size in planned.shape]

    def read(spec: Any, q_len: int, kv_len: int) -> Spec | None:
        given, dtype, strides, aligned = spec
        if len(given) > most_axes:
            return None
        padding, shape = (1,) * (4 - len(given)), []
        strides = padding + strides
        for size, stride, full, was in zip(
            padding + given, strides, (*outer, q_len, kv_len), is_broadcast, strict=True
        ):
            if size not in (1, full) or (size == 1 or stride == 0) != was:
                return None
            shape.append(1 if was else size)
        return _new(Spec, (tuple(shape), dtype, strides, aligned))

    return read


def _allocators(
    library: Library, problem: AttentionProblem, layouts: Sequence[Layout | None], axis: int
) -> Callable[[int, int], Allocators]:
    """The results are `(out, lse)` or `(dq, dk, dv, None, None)`. One whose length is the planned one is as planned."""
    planned = [layout and library.allocator(*layout) for layout in layouts]
    results = []
    for slot, layout in enumerate(layouts):
        if layout:
            shape, at = layout[0], len(layout[0]) + (axis if problem.backward or slot == 0 else -1)
            results.append((slot, problem.backward and slot > 0, shape[:at], shape[at], shape[at + 1 :], *layout[1:]))

    def allocators(q_len: int, kv_len: int) -> Allocators:
        made = planned.copy()
        for slot, of_keys, before, planned_tokens, after, dtype, token_major in results:
            if (tokens := kv_len if of_keys else q_len) != planned_tokens:
                made[slot] = library.allocator((*before, tokens, *after), dtype, token_major)
        return made

    return allocators

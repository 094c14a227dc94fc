"""An attention call that is like a planned one but for its lengths: what depends on them, and nothing else.

Whatever is in doubt here gives None. The call is then analysed in full, which also names its mistakes.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ..arrays import Library
from ..backends.base import Allocators, Launch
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

_Reader = Callable[[Shape, Shape, int, int], Spec | None]  # (the caller's shape, strides, q_len, kv_len) -> canonical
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
    planned, is_packed, in_elements = problem.operands, options.num_heads is not None, library.in_elements
    follows_strides, token_major = axis == -2 and not is_packed and ndim > 2, problem.token_major
    shapes = {slot: tuple(operands[slot].shape) for slot in SLOTS if planned[slot]}

    # The arrays of heads are read in one loop without calls, as every new length has them.
    of_heads, others = [], []
    for slot, shape in shapes.items():
        if slot in _OF_SCORES:
            others.append((slot, _scores(planned[slot], (problem.batch, problem.heads), batch_axes + 3)))
        elif slot in _OF_ROWS:
            others.append((slot, _rows(planned[slot], shape)))
        else:
            (batch, heads, _, dim), dtype, _, aligned = planned[slot]
            convert = None if follows_strides and ndim == 4 else _canonical_strides(shape, axis, dim, is_packed)
            of_heads.append((slot, slot in _OF_KEYS, batch, heads, dim, dtype, aligned, convert))
    allocator, planned_allocators = library.allocator, [layout and library.allocator(*layout) for layout in layouts]
    results = _results(problem, layouts, axis)

    def resize(operands: Sequence[Any], signature: Sequence[Any]) -> tuple[AttentionProblem, Allocators] | None:
        given = in_elements(operands, signature)
        q_shape, k_shape = given[0][0], given[1][0]
        if len(q_shape) != ndim or len(k_shape) != ndim:
            return None
        q_len, kv_len = q_shape[axis], k_shape[axis]
        if not (0 < q_len <= MAX_POSITION and 0 < kv_len <= MAX_POSITION):
            return None
        specs = list(planned)
        for slot, of_keys, batch, heads, dim, dtype, aligned, convert in of_heads:
            array, shape = given[slot], (batch, heads, kv_len if of_keys else q_len, dim)
            strides = convert(array[0], array[1], shape[2]) if convert else array[0] == shape and array[1]
            if not strides:
                return None
            specs[slot] = _new(Spec, (shape, dtype, strides, aligned))
        for slot, read in others:
            specs[slot] = spec = read(given[slot][0], given[slot][1], q_len, kv_len)
            if spec is None:
                return None
        if follows_strides and is_token_major(specs[0]) != token_major:
            return None
        allocators = planned_allocators.copy()
        for slot, of_keys, before, planned_tokens, after, dtype, order in results:
            if (tokens := kv_len if of_keys else q_len) != planned_tokens:
                allocators[slot] = allocator((*before, tokens, *after), dtype, order)
        return problem.with_lengths(_new(AttentionOperands, specs), q_len, kv_len), allocators

    return resize


def stretcher(
    library: Library, operands: Sequence[Any], options: AttentionOptions, launch: Launch
) -> Callable[[Sequence[Any]], bool] | None:
    """For a launch that reads the number of keys from `k`. No step of the planned call may hold that number."""
    kv_lens, axis = launch.kv_lens, token_axis(options)
    if not kv_lens or operands[0].ndim != 4 or options.num_heads is not None:
        return None
    if any(operands[slot] is not None for slot in _OF_SCORES + _BOUNDED):
        return None
    q, k, v = (library.spec(x) for x in operands[:3])
    before, k_after, v_after = k.shape[:axis], k.shape[axis + 1 :], v.shape[axis + 1 :]

    def serves(signature: Sequence[Any]) -> bool:
        new_q, new_k, new_v = signature[:3]
        if new_q[:2] != (q.shape, q.strides) or len(new_k[0]) != 4 or (kv_len := new_k[0][axis]) not in kv_lens:
            return False
        if new_k[0] != (*before, kv_len, *k_after) or new_v[0] != (*before, kv_len, *v_after):
            return False
        return not (k.strides and v.strides) or (new_k[1][3], new_v[1][3]) == (k.strides[3], v.strides[3])

    return serves


def _canonical_strides(planned: Shape, axis: int, dim: int, is_packed: bool) -> Callable[..., Shape | None]:
    """From the caller's shape and strides, if the shape is the planned one at that many tokens."""
    before, after = planned[:axis], planned[axis + 1 :]
    # An axis that the caller leaves out has one element, so any stride serves it.
    head_axis = -2 if axis == -3 else max(-3, -len(planned))
    reordered = operator.itemgetter(0, head_axis, axis, -1)

    def convert(shape: Shape, strides: Shape, tokens: int) -> Shape | None:
        if shape != (*before, tokens, *after):
            return None
        return (strides[0], strides[-1] * dim, *strides[-2:]) if is_packed else reordered(strides)

    return convert


def _rows(planned: Spec, planned_shape: Shape) -> _Reader:
    before, (batch, heads, _) = planned_shape[:-1], planned.shape

    def read(shape: Shape, strides: Shape, q_len: int, kv_len: int) -> Spec | None:
        dense = (heads * q_len, q_len, 1)
        if shape != (*before, q_len) or strides != dense[-len(shape) :]:
            return None
        return _new(Spec, ((batch, heads, q_len), planned.dtype, dense, planned.aligned))

    return read


def _scores(planned: Spec, outer: Shape, most_axes: int) -> _Reader:
    """A mask or bias must be broadcast along the axes that the planned one was."""
    is_broadcast = [size == 1 for size in planned.shape]

    def read(given: Shape, strides: Shape, q_len: int, kv_len: int) -> Spec | None:
        if len(given) > most_axes:
            return None
        padding, shape = (1,) * (4 - len(given)), []
        given, strides = (*padding, *given), padding + strides
        for size, stride, full, was in zip(given, strides, (*outer, q_len, kv_len), is_broadcast, strict=True):
            if size not in (1, full) or (size == 1 or stride == 0) != was:
                return None
            shape.append(1 if was else size)
        return _new(Spec, (tuple(shape), planned.dtype, strides, planned.aligned))

    return read


def _results(problem: AttentionProblem, layouts: Sequence[Layout | None], axis: int) -> list[tuple[Any, ...]]:
    """Of out and lse, or dq, dk and dv: the slot, whether it follows the keys, and the layout cut at the tokens."""
    results = []
    for slot, layout in enumerate(layouts):
        if layout:
            shape, at = layout[0], len(layout[0]) + (axis if problem.backward or slot == 0 else -1)
            results.append((slot, problem.backward and slot > 0, shape[:at], shape[at], shape[at + 1 :], *layout[1:]))
    return results

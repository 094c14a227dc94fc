"""`mx.vmap` of our ops: one call with the mapped axis as one more batch axis where that means the same, else a loop."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from ..problems import AttentionOperands, MergeOperands, MseOperands, RopeOperands, SoftmaxOperands

Call = Callable[[tuple[Any, ...], tuple[Any, ...]], tuple[Any, ...]]

# The operands that take the new axis, and the options of the folded call.
Fold = tuple[tuple[str, ...], tuple[Any, ...]]


def _fold_softmax(operands: SoftmaxOperands, options: tuple[Any, ...]) -> Fold | None:
    axis, *rest = options
    return (("x", "dy"), (axis + (axis >= 0), *rest)) if operands.x.ndim else None


def _fold_rope(operands: RopeOperands, options: tuple[Any, ...]) -> Fold | None:
    per_batch = _ndim(operands.positions) > 1 or _ndim(operands.offset) > 0 or _ndim(operands.cos) > 2
    return None if per_batch else (("x",), options)


def _fold_mse(operands: MseOperands, options: tuple[Any, ...]) -> Fold | None:
    elementwise = options[0] == "none" and (operands.dloss is None or _ndim(operands.dloss) == operands.pred.ndim > 0)
    return (("pred", "target", "dloss"), options) if elementwise else None


def _fold_attention(operands: AttentionOperands, options: tuple[Any, ...]) -> Fold | None:
    """Dropout depends on the batch index, and the gradients of bias and sinks are sums over it."""
    per_batch = [operands.q_lengths, operands.kv_lengths, operands.cu_seqlens_q, operands.seed]
    summed = [operands.bias, operands.sinks] if operands.dout is not None else []
    if any(x is not None for x in per_batch + summed) or _ndim(operands.q_offset) or _ndim(operands.alibi_slopes) > 1:
        return None
    has_heads = operands.q.ndim > 2  # or else the new axis would be taken for them
    return (("q", "k", "v", "dout", "out", "lse", "dlse"), options) if has_heads else None


_FOLDS: dict[str, tuple[Any, Callable[[Any, tuple[Any, ...]], Fold | None]]] = {
    "softmax": (SoftmaxOperands, _fold_softmax),
    "rope": (RopeOperands, _fold_rope),
    "mse_loss": (MseOperands, _fold_mse),
    "attention": (AttentionOperands, _fold_attention),
    "merge_attention": (MergeOperands, lambda operands, options: None),  # its first axis counts the parts
}


def vmap(
    name: str, call: Call, operands: Sequence[Any], options: tuple[Any, ...], axes: dict[int, int]
) -> tuple[Any, ...]:
    """The results of `call` along the `axes` of the mapped slots, stacked on a new first axis."""
    mapped = {slot: mx.moveaxis(operands[slot], axis, 0) for slot, axis in axes.items()}
    size = len(next(iter(mapped.values())))

    if size == 0:  # one example of zeros gives the results' shapes
        zeros = [mx.zeros(mapped[slot].shape[1:], x.dtype) if slot in mapped else x for slot, x in enumerate(operands)]
        return tuple(x if x is None else x[None][:0] for x in call(tuple(zeros), options))

    def each(index: int) -> tuple[Any, ...]:
        return tuple(mapped[slot][index] if slot in mapped else x for slot, x in enumerate(operands))

    kind, rule = _FOLDS[name.removesuffix("_backward")]
    if fold := rule(kind(*each(0)), options):
        names, folded_options = fold
        slots = [slot for slot, x in enumerate(operands) if x is not None and kind._fields[slot] in names]
        if set(mapped) <= set(slots) and all(isinstance(operands[slot], mx.array) for slot in slots):
            unmapped = (slot for slot in slots if slot not in axes)
            mapped |= {slot: mx.broadcast_to(operands[slot], (size, *operands[slot].shape)) for slot in unmapped}
            return call(tuple(mapped.get(slot, x) for slot, x in enumerate(operands)), folded_options)
    results = zip(*(call(each(index), options) for index in range(size)), strict=True)
    return tuple(None if parts[0] is None else mx.stack(parts) for parts in results)


def _ndim(x: Any) -> int:
    return 1 + _ndim(x[0]) if isinstance(x, list | tuple | range) and len(x) else getattr(x, "ndim", 0)

"""`vmap` of an op: one call with the mapped axis as one more batch axis where that means the same, else a loop."""

from collections.abc import Collection, Sequence
from typing import Any

from ..arrays import library_of
from ..dispatch import Results
from .definition import Apply, Fold, Op


def vmap(
    apply: Apply, op: Op, operands: Sequence[Any], options: Any, backend: str | None, mapped: Collection[int]
) -> Results:
    """The `mapped` operands have their examples along the first axis, and so do the results."""
    library, size = library_of(operands[0]), operands[min(mapped)].shape[0]

    def example(index: int) -> tuple[Any, ...]:
        return tuple(x[index] if slot in mapped else x for slot, x in enumerate(operands))

    if size == 0:  # one example of zeros gives the results' shapes
        zeros = tuple(_zeros(x) if slot in mapped else x for slot, x in enumerate(operands))
        return tuple(x if x is None else x[None][:0] for x in apply(op, zeros, options, backend))

    if op.fold and (fold := op.fold(one := example(0), options)) and (folded := _folded(op, fold, operands, mapped)):
        found = dict(zip(op.results, apply(op, folded, fold.options, backend), strict=True))
        for result, operand in fold.gradients:
            if found.get(result) is not None:
                found[result] = library.reshape(found[result], (size, *one[op.operands.index(operand)].shape))
        return tuple(found.values())
    results = zip(*(apply(op, example(index), options, backend) for index in range(size)), strict=True)
    return tuple(None if parts[0] is None else library.stack(parts) for parts in results)


def _folded(op: Op, fold: Fold, operands: Sequence[Any], mapped: Collection[int]) -> tuple[Any, ...] | None:
    """The operands of the one call, unless an operand cannot take the axis."""
    library, size = library_of(operands[0]), operands[min(mapped)].shape[0]
    folded, ranks = list(operands), dict(fold.broadcast)
    for slot, (name, x) in enumerate(zip(op.operands, operands, strict=False)):
        if x is None or not (slot in mapped or name in fold.operands):
            continue
        if library_of(x).name != library.name or not (name in fold.operands or name in ranks):
            return None
        shape = tuple(x.shape[1:] if slot in mapped else x.shape)
        shape = (1,) * (ranks.get(name, 0) - len(shape)) + shape
        if name in ranks:
            x = library.reshape(x, (size, *shape) if slot in mapped else shape)
        folded[slot] = x if slot in mapped else library.broadcast_to(x, (size, *shape))
    return tuple(folded)


def _zeros(x: Any) -> Any:
    library = library_of(x)
    return library.full(tuple(x.shape[1:]), 0, library.dtype(x))


def ndim(x: Any) -> int:
    """Of any operand: an array, a list, a number or None."""
    return 1 + ndim(x[0]) if isinstance(x, list | tuple | range) and len(x) else getattr(x, "ndim", 0)

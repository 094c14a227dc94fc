"""`vmap` of an op: one call with the mapped axis as one more batch axis where that means the same, else a loop."""

from collections.abc import Collection, Sequence
from typing import Any

from ..arrays import Library, library_of
from ..dispatch import Results
from .definition import Apply, Op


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

    if op.fold and (fold := op.fold(example(0), options)):
        slots = [slot for slot, x in enumerate(operands) if x is not None and op.operands[slot] in fold.operands]
        if set(mapped) <= set(slots) and all(library_of(operands[slot]).name == library.name for slot in slots):
            shared = [slot for slot in slots if slot not in mapped]
            folded = tuple(_repeated(library, x, size) if slot in shared else x for slot, x in enumerate(operands))
            return apply(op, folded, fold.options, backend)
    results = zip(*(apply(op, example(index), options, backend) for index in range(size)), strict=True)
    return tuple(None if parts[0] is None else library.stack(parts) for parts in results)


def _zeros(x: Any) -> Any:
    library = library_of(x)
    return library.full(tuple(x.shape[1:]), 0, library.dtype(x))


def _repeated(library: Library, x: Any, times: int) -> Any:
    return library.broadcast_to(x, (times, *x.shape))


def ndim(x: Any) -> int:
    """Of any operand: an array, a list, a number or None."""
    return 1 + ndim(x[0]) if isinstance(x, list | tuple | range) and len(x) else getattr(x, "ndim", 0)

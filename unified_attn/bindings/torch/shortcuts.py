"""A backward pass that is one launch, run without its rule and without a look-up.

Most rules only hand saved tensors and cotangents to one op, and return its results. The first backward pass of a plan
watches the rule. If that is all it did, later passes whose tensors are laid out alike go straight to that op's plan.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ...backends.base import Run
from ...dispatch import Results, backend_setting
from ...ops.definition import Apply, Op
from ...torch_private import has_no_memory, layout_guard
from .autocast import cast
from .autograd import getter

# From a node's values (its saved tensors, its cotangents, its other operands by slot) to what the node returns.
Shortcut = Callable[[tuple[Any, ...]], Results | None]
RunFor = Callable[[Op, tuple[Any, ...], Any, str | None], Run]

_address = Tensor.data_ptr


def _are_aligned(tensors: Sequence[Tensor]) -> bool:
    return not functools.reduce(operator.or_, map(_address, tensors), 0) & 15


def can_watch(values: Sequence[Any]) -> bool:
    tensors = [x for x in values if x is not None and type(x) is not int]
    return all(type(x) is Tensor and not has_no_memory(x) and _address(x) for x in tensors) and _are_aligned(tensors)


def watched(
    rule: Callable[[Apply, Sequence[Any]], Mapping[int, Any]],
    run_for: RunFor,
    values: tuple[Any, ...],
    first_operand: int,
    needed: Sequence[int],
) -> tuple[Results, Shortcut | None]:
    """What the node returns, by `rule(apply, values)`, and the shortcut if there is one."""
    aliases = [x.detach() if type(x) is Tensor else x for x in values]  # two of the tensors may be one object
    calls = []

    def apply(op: Op, operands: tuple[Any, ...], options: Any, backend: str | None) -> Results:
        operands = cast(op, operands)
        run = run_for(op, operands, options, backend)
        calls.append((op, operands, run, results := run(operands)))
        return results

    gradients = (None, *map(rule(apply, aliases).get, needed))
    if len(calls) != 1 or calls[0][0].autocast:
        return gradients, None
    _, operands, run, results = calls[0]

    def source(slot: int, x: Any) -> int | None:
        if type(x) is not int:
            return _index(x, (*aliases, None))
        index = first_operand + slot  # equal ints may be one object, so only its own slot can tell
        return index if index < len(values) and values[index] is x else None

    sources = [source(slot, x) for slot, x in enumerate(operands)]
    picks = [_index(x, (*results, None)) for x in gradients]
    return gradients, None if None in sources or None in picks else _shortcut(values, sources, run, picks)


def _index(x: Any, among: Sequence[Any]) -> int | None:
    return next((index for index, other in enumerate(among) if other is x), None)


def _shortcut(example: tuple[Any, ...], sources: Any, run: Run, picks: Any) -> Shortcut | None:
    """`sources` index the values and `picks` the results, each with a None appended."""
    tensors_of = getter([index for index, x in enumerate(example) if type(x) is Tensor])
    operands_of, gradients_of = getter(sources), getter(picks)
    kinds, setting, fits = list(map(type, example)), backend_setting(), layout_guard(tensors_of(example))
    if fits is None:
        return None

    def shortcut(values: tuple[Any, ...]) -> Results | None:
        if list(map(type, values)) == kinds and backend_setting() == setting:
            tensors = tensors_of(values)
            if fits(*tensors) and _are_aligned(tensors):
                return gradients_of((*run(operands_of((*values, None))), None))
        return None

    return shortcut

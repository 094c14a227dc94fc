"""Runs a launch plan on one call's operands, through the launcher of MLX or of PyTorch."""

import array
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ...arrays import library_of
from ..base import Run
from .plan import Array, LaunchPlan, ScalarOperand, Step, Table

#: Queues a step, from a list of its inputs, which it may change, and the call's operands. It gives the outputs.
RunStep = Callable[[list[Any], Any], list[Any]]


class Launcher(Protocol):
    def prepare(self, step: Step) -> RunStep: ...

    def upload(self, table: Table) -> Any: ...

    def __hash__(self) -> int: ...


def runner(plan: LaunchPlan, names: Sequence[str], launcher: Launcher) -> Run:
    """`names` are the operands'. A call's arrays lie in one list: the operands, None, the tables, and the outputs."""
    tables = list(dict.fromkeys(x for step in plan.steps for x in step.inputs if isinstance(x, Table)))
    known = [*names, None, *tables]
    constants = [None, *map(launcher.upload, tables)]

    def finder(wanted: Sequence[Array | Table | None]) -> Callable[[list[Any]], Sequence[Any]]:
        slots = {name: slot for slot, name in enumerate(known)}  # the latest of a name
        places = [slots[x.name if isinstance(x, Array) else x] for x in wanted]
        views = [_viewer(x) for x in wanted]
        if len(places) > 1 and not any(views):
            return operator.itemgetter(*places)
        if len(places) == 1 and not any(views):
            return operator.itemgetter(slice(places[0], places[0] + 1))
        pairs = list(zip(places, views, strict=True))
        return lambda arrays: [view(arrays[slot]) if view else arrays[slot] for slot, view in pairs]

    steps = []
    for step in plan.steps:
        steps.append((launcher.prepare(step), finder(step.inputs)))
        known += [x.name for x in step.outputs]
    results = finder(plan.results)

    def run(operands: Any) -> tuple[Any, ...]:
        arrays = [*operands, *constants]
        for run_step, inputs in steps:
            arrays += run_step([*inputs(arrays)], operands)
        return tuple(results(arrays))

    return run


def word_maker(words: Sequence[int | ScalarOperand], make: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`make` of a buffer of these 64-bit words, from a call's operands. A model's layers share one result."""
    varying = {index: x for index, x in enumerate(words) if isinstance(x, ScalarOperand)}
    fixed = array.array("q", [x if isinstance(x, int) else 0 for x in words])

    @functools.lru_cache(maxsize=2)
    def made(*values: int) -> Any:
        buffer = fixed[:]
        for number, index in enumerate(varying):
            buffer[index] = values[number] if values[number] < 2**63 else values[number] - 2**64
        return make(buffer)

    readers = [*map(_reader, varying.values())]
    if not readers:
        return lambda operands: made()
    if len(readers) == 1:
        return lambda operands: made(readers[0](operands))
    return lambda operands: made(*[read(operands) for read in readers])


def _reader(scalar: ScalarOperand) -> Callable[[Any], int]:
    operand, axis = operator.attrgetter(scalar.name), scalar.axis
    return operand if axis is None else lambda operands: operand(operands).shape[axis]


def _viewer(wanted: Array | Table | None) -> Callable[[Any], Any] | None:
    if not isinstance(wanted, Array) or wanted.view is None:
        return None
    shape = wanted.shape
    return (lambda x: x.reshape(shape)) if wanted.view == "reshape" else lambda x: library_of(x).broadcast_to(x, shape)

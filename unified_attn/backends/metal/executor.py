"""Runs a launch plan on one call's operands, through the launcher of MLX or of PyTorch."""

import ctypes
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ...arrays import library_of
from ..base import Run
from .plan import Array, LaunchPlan, Step, Table

#: Queues a step, from its inputs and the call's arrays by name, and gives its outputs.
RunStep = Callable[[list[Any], Mapping[str, Any]], list[Any]]


class Launcher(Protocol):
    def prepare(self, step: Step) -> RunStep: ...

    def upload(self, table: Table) -> Any: ...

    def __hash__(self) -> int: ...


def runner(plan: LaunchPlan, launcher: Launcher) -> Run:
    finder = functools.partial(_finder, launcher)
    steps = [(launcher.prepare(x), [*map(finder, x.inputs)], [y.name for y in x.outputs]) for x in plan.steps]
    results = [result and finder(result) for result in plan.results]

    def run(operands: Any) -> tuple[Any, ...]:
        arrays = operands._asdict()
        for run_step, inputs, outputs in steps:
            arrays.update(zip(outputs, run_step([find(arrays) for find in inputs], arrays), strict=True))
        return tuple([find and find(arrays) for find in results])

    return run


def word_maker(step: Step, make: Callable[[list[int]], Any]) -> Callable[[Mapping[str, Any]], Any]:
    """`make` of the words of a step's scalars, from a call's operands. A model's layers share one result."""
    varying = [x for x in step.scalars if not isinstance(x, int)]

    @functools.lru_cache(maxsize=2)
    def made(*values: int) -> Any:
        given = iter(values)
        return make([x if type(x) is int else ctypes.c_int64(next(given)).value for x in step.scalars])

    return lambda arrays: made(
        *[arrays[name] if axis is None else arrays[name].shape[axis] for name, _, axis in varying]
    )


def _finder(launcher: Launcher, wanted: Array | Table) -> Callable[[Mapping[str, Any]], Any]:
    if isinstance(wanted, Table):
        uploaded = launcher.upload(wanted)
        return lambda arrays: uploaded
    name, shape = wanted.name, wanted.shape
    if wanted.view == "broadcast":
        return lambda arrays: library_of(arrays[name]).broadcast_to(arrays[name], shape)
    return (lambda arrays: arrays[name].reshape(shape)) if wanted.view == "reshape" else operator.itemgetter(name)

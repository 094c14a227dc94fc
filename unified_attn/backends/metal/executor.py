"""Runs a launch plan on one call's operands, through the launcher of MLX or of PyTorch."""

import ctypes
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from ...arrays import library_of
from ..base import Run
from .plan import Array, LaunchPlan, Step, Table

#: Queues a step, from its inputs and the call's arrays by name, and gives its outputs. A table is a NumPy array.
RunStep = Callable[[list[Any], Mapping[str, Any]], list[Any]]


class Launcher(Protocol):
    def prepare(self, step: Step) -> RunStep: ...

    def __hash__(self) -> int: ...


def runner(plan: LaunchPlan, launcher: Launcher) -> Run:
    steps = [(step, launcher.prepare(step)) for step in plan.steps]

    def run(operands: Any) -> tuple[Any, ...]:
        arrays = operands._asdict()
        for step, run_step in steps:
            outputs = run_step([_find(x, arrays) for x in step.inputs], arrays)
            for output, array in zip(step.outputs, outputs, strict=True):
                arrays[output.name] = array
        return tuple([None if result is None else _find(result, arrays) for result in plan.results])

    return run


def scalar_words(step: Step, arrays: Mapping[str, Any]) -> list[int]:
    return [x if isinstance(x, int) else ctypes.c_int64(arrays[x.name]).value for x in step.scalars]


def _find(wanted: Array | Table, arrays: Mapping[str, Any]) -> Any:
    if isinstance(wanted, Table):
        return np.frombuffer(wanted.contents, wanted.dtype)
    array = arrays[wanted.name]
    if wanted.view == "broadcast":
        return library_of(array).broadcast_to(array, wanted.shape)
    return array.reshape(wanted.shape) if wanted.view == "reshape" else array

"""Runs a launch plan on one call's operands, through the launcher of MLX or of PyTorch."""

import ctypes
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from ...arrays import library_of
from .plan import Array, LaunchPlan, Step, Table


class Launcher(Protocol):
    def run(self, step: Step, inputs: list[Any], scalars: list[int], arrays: Mapping[str, Any]) -> list[Any]:
        """Queues the step and gives its outputs. A buffer may be a NumPy array. `arrays` has what `into` names."""


def execute(plan: LaunchPlan, launcher: Launcher, operands: Any) -> tuple[Any, ...]:
    arrays = operands._asdict()
    for step in plan.steps:
        inputs = [_find(x, arrays) for x in step.inputs]
        scalars = [x if isinstance(x, int) else ctypes.c_int64(arrays[x.name]).value for x in step.scalars]
        for output, array in zip(step.outputs, launcher.run(step, inputs, scalars, arrays), strict=True):
            arrays[output.name] = array
    return tuple([None if result is None else _find(result, arrays) for result in plan.results])


def _find(wanted: Array | Table, arrays: Mapping[str, Any]) -> Any:
    if isinstance(wanted, Table):
        return np.frombuffer(wanted.contents, wanted.dtype)
    array = arrays[wanted.name]
    if wanted.view == "broadcast":
        return library_of(array).broadcast_to(array, wanted.shape)
    return array.reshape(wanted.shape) if wanted.view == "reshape" else array

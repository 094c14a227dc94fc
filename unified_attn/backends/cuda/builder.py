"""What a planner collects the arrays and steps of its plan in."""

import math
from collections.abc import Sequence
from typing import Any

from ...dtypes import itemsize
from ...problems import SCALAR, Shape
from .compiler import Module
from .device import Device
from .plan import Clear, Kernel, LaunchPlan, NewArray, Operand, Result, Scalar, TensorMap, Workspace
from .structs import Argument


class PlanBuilder:
    def __init__(self, specs: Any, results: int, device: Device) -> None:
        self.device, self._specs = device, specs
        self._results: list[NewArray | Operand | None] = [None] * results
        self._workspaces: list[int] = []
        self._steps: list[Kernel | Clear] = []

    def operand(self, name: str) -> Any:
        """What stands for it in an argument: an `Operand`, a `Scalar`, or None if the call has none."""
        slot = self._specs._fields.index(name)
        spec = self._specs[slot]
        return None if spec is None else Scalar(slot) if spec is SCALAR else Operand(slot)

    def result(self, slot: int, shape: Shape, dtype: str, token_major: bool = False) -> Result:
        self._results[slot] = NewArray(shape, dtype, token_major)
        return Result(slot)

    def destination(self, shape: Shape, dtype: str, token_major: bool = False) -> Operand | Result:
        """The only result, which is the operand `out` if there is one."""
        if out := self.operand("out"):
            self._results[0] = out
            return out
        return self.result(0, shape, dtype, token_major)

    def workspace(self, shape: Shape, dtype: str, cleared: bool = False) -> Workspace:
        """A `cleared` one is zeroed before the kernels that are added after it."""
        workspace = Workspace(len(self._workspaces))
        self._workspaces.append(math.prod(shape) * itemsize(dtype))
        if cleared:
            self._steps.append(Clear(workspace))
        return workspace

    def kernel(
        self,
        module: Module,
        name: str,
        grid: int | tuple[int, ...],
        threads: int,
        arguments: Sequence[Argument | TensorMap],
        shared_bytes: int = 0,
        early: bool = False,
    ) -> None:
        """`early` counts from Hopper on."""
        grid, early = grid if isinstance(grid, tuple) else (grid,), early and self.device.arch >= 90
        self._steps.append(Kernel(module, name, grid, threads, tuple(arguments), shared_bytes, early))

    def finish(self, name: str, accumulator: str, deterministic: bool = True) -> LaunchPlan:
        results, workspaces, steps = tuple(self._results), tuple(self._workspaces), tuple(self._steps)
        return LaunchPlan(name, accumulator, deterministic, results, workspaces, steps)

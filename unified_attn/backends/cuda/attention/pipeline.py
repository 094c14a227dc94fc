"""An attention call as a list of kernels over shared arguments, with the arrays that they need."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ....arrays import Library
from ....dtypes import accumulator, itemsize
from ....integers import ceil_div
from ....problems import AttentionOperands, AttentionProblem, Shape
from ...base import Launch
from ..compiler import Module
from .params import binder, constants, new_params, result_shapes

if TYPE_CHECKING:
    from ..driver import Gpu

_ALIGNMENT = 256


class Pipeline:
    """A kernel family adds its steps; `launch` then allocates results and workspace in each call, and runs them."""

    def __init__(self, problem: AttentionProblem, library: Library, gpu: "Gpu") -> None:
        self.problem, self.library, self.gpu = problem, library, gpu
        self.params = new_params(problem)
        self._steps: list[Callable[[int], None]] = []
        self._results: dict[str, tuple[Callable[[], Any], Any, str]] = {}
        self._scratch: list[tuple[Any, str, int]] = []
        self._workspace_bytes = 0
        for name, shape in result_shapes(problem).items():
            self.result(name, shape, problem.dtype, getattr(self.params, name), "data", problem.token_major)
        if problem.wants_lse:
            self.result("lse", problem.operands.q.shape[:3], accumulator(problem.dtype), self.params, "lse")

    def result(self, name: str, shape: Shape, dtype: str, holder: Any, field: str, token_major: bool = False) -> None:
        """Allocate the result `name` in each call, and put its address in `holder.field`."""
        self._results[name] = self.library.allocator(shape, dtype, token_major), holder, field

    def scratch(self, shape: Shape, dtype: str, holder: Any, field: str, cleared: bool = False) -> None:
        """The same for a piece of the workspace. A `cleared` one is zeroed before the steps added after it."""
        nbytes = math.prod(shape) * itemsize(dtype)
        self._scratch.append((holder, field, self._workspace_bytes))
        self._workspace_bytes += ceil_div(nbytes, _ALIGNMENT) * _ALIGNMENT
        if cleared:
            clear = self.gpu.clear
            self.step(lambda stream: clear(getattr(holder, field), nbytes, stream))

    def module(self, source: str, **more: int | str) -> Module:
        return Module.of(f"attention/{source}", **constants(self.problem), **more)

    def kernel(
        self,
        module: Module,
        name: str,
        grid: int | tuple[int, ...],
        threads: int,
        more: Sequence[Any] = (),
        shared_bytes: int = 0,
        early: bool = False,
    ) -> None:
        """Add a kernel that takes `Params` and then `more`."""
        self.step(self.gpu.kernel(module, name, grid, threads, (self.params, *more), shared_bytes, early))

    def step(self, step: Callable[[int], None]) -> None:
        """Add any function of the stream. All addresses are in place when it runs."""
        self._steps.append(step)

    def launch(self, kernel: str, deterministic: bool = True) -> Launch:
        problem, library = self.problem, self.library
        names = ("dq", "dk", "dv", "dbias", "dsinks") if problem.backward else ("out", "lse")
        wanted = [(names.index(name), *result) for name, result in self._results.items()]
        bind, address, current_stream = binder(self.params, problem, library), library.address, library.stream
        new_workspace = library.allocator((self._workspace_bytes,), "uint8")
        scratch, steps = self._scratch, self._steps

        def run(operands: AttentionOperands) -> tuple[Any, ...]:
            bind(operands)
            results: list[Any] = [None] * len(names)
            for slot, allocate, holder, field in wanted:
                results[slot] = array = allocate()
                setattr(holder, field, address(array))
            if scratch:
                workspace = new_workspace()  # freed on return: both allocators reuse memory in stream order
                start = address(workspace)
                for holder, field, offset in scratch:
                    setattr(holder, field, start + offset)
            stream = current_stream()
            for step in steps:
                step(stream)
            return tuple(results)

        return Launch(run, kernel, accumulator(problem.dtype), self._workspace_bytes, deterministic, by_address=True)

"""An attention call as a list of kernels over shared arguments, with the arrays that they need."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ....arrays import Library
from ....dtypes import accumulator
from ....problems import AttentionProblem, Shape
from ...base import Launch
from ..compiler import Module
from ..program import Program
from .params import constants, new_params, places, result_shapes

if TYPE_CHECKING:
    from ..driver import Gpu


class Pipeline(Program):
    """A kernel family adds its steps to the operands and results that all families have."""

    def __init__(self, problem: AttentionProblem, library: Library, gpu: "Gpu") -> None:
        self._names = ("dq", "dk", "dv", "dbias", "dsinks") if problem.backward else ("out", "lse")
        super().__init__(problem.operands, len(self._names), library, gpu)
        self.problem, self.params = problem, new_params(problem)
        self.bind(**places(self.params, problem))
        for name, shape in result_shapes(problem).items():
            self.result(name, shape, problem.dtype, getattr(self.params, name), "data", problem.token_major)
        if problem.wants_lse:
            self.result("lse", problem.operands.q.shape[:3], accumulator(problem.dtype), self.params, "lse")

    def result(self, name: str, shape: Shape, dtype: str, holder: Any, field: str, token_major: bool = False) -> None:
        """Allocate the result `name` in each call, and put its address in `holder.field`."""
        self.allocate(self._names.index(name), shape, dtype, (holder, field), token_major)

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

    def launch(self, kernel: str, deterministic: bool = True) -> Launch:
        return self.finish(kernel, accumulator(self.problem.dtype), deterministic)

"""The part of an attention plan that all kernel families share: the operands, the results and `Params`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .....dtypes import accumulator
from .....problems import AttentionProblem, Shape, Spec, dense_strides
from ...builder import PlanBuilder
from ...compiler import Module
from ...device import Device
from ...packets import strides_of
from ...plan import Result, TensorMap, View
from ...structs import Argument, Struct
from . import params
from .arguments import AFTER_PARAMS


class Summary(NamedTuple):
    """What a family says of the kernels that it has added."""

    kernel: str
    deterministic: bool = True


class AttentionBuilder(PlanBuilder):
    def __init__(self, problem: AttentionProblem, device: Device) -> None:
        dcaptured = [f"dcaptured_{slot}" for slot in problem.wants_dcaptured]
        names = ["dq", "dk", "dv", "dbias", "dsinks", *dcaptured] if problem.backward else ["out", "lse"]
        self._begin(problem, problem.operands, names, params.struct_for(problem), device)
        for name, shape in params.result_shapes(problem).items():
            self.params[name] = self.result_view(name, shape, problem.dtype, problem.token_major)
        if problem.wants_lse:
            self.params["lse"] = self.named_result("lse", problem.operands.q.shape[:3], accumulator(problem.dtype))

    def _begin(
        self, problem: AttentionProblem, operands: Any, results: list[str], struct: Struct, device: Device
    ) -> None:
        super().__init__(operands, len(results), device)
        self.problem, self._names, self._params_struct = problem, results, struct
        # All kernels get the same `Params`, with the fields that are set after they were added.
        self.params: dict[str, Any] = params.sizes_and_options(problem) | params.operand_fields(problem, self.operand)
        self._params = Argument(struct, self.params)
        self._constants = params.constants(problem)

    def named_result(self, name: str, shape: Shape, dtype: str, token_major: bool = False) -> Result:
        return self.result(self._names.index(name), shape, dtype, token_major)

    def result_view(self, name: str, shape: Shape, dtype: str, token_major: bool = False) -> View:
        strides = strides_of(Spec(shape, dtype, dense_strides(shape, token_major)))
        return View(self.named_result(name, shape, dtype, token_major), strides)

    def module(self, source: str, **more: int | str) -> Module:
        return Module.of(f"attention/{source}", self._params_struct, *AFTER_PARAMS, **self._constants | more)

    def params_with(self, **fields: Any) -> Argument:
        """`Params` as an argument. With other `fields` it is a copy, which lacks those that are set later."""
        return Argument(self._params_struct, self.params | fields) if fields else self._params

    def with_params(
        self,
        module: Module,
        name: str,
        grid: int | tuple[int, ...],
        threads: int,
        more: Sequence[Argument | TensorMap] = (),
        shared_bytes: int = 0,
        early: bool = False,
    ) -> None:
        """Add a kernel that takes `Params` and then `more`."""
        self.kernel(module, name, grid, threads, (self._params, *more), shared_bytes, early)

"""The tangents of attention's two passes, and the gradient of ALiBi's slopes: `metal/attention/tangents/`."""

from collections.abc import Mapping

from ....problems import SlopesProblem, TangentProblem
from ..gpu import Gpu
from ..plan import Array, Kernel, LaunchPlan, Step, operands_of
from ..strides import with_gathering
from . import pieces
from .arguments import ROW_STATISTICS, TangentArguments
from .bias_gradient import bias_steps
from .captured_gradients import captured_sums
from .passes import clamp_cu_seqlens
from .tiling import Tiling, tangent_tiling

# With every tangent. One more stands for the arithmetic on each score, which is longer than in the other kernels.
_PRODUCTS = {"tout": 6 + 1, "statistics": 5 + 1, "tdq": 7 + 1, "tdkv": 8 + 1, "tdbias": 5 + 1, "tdcaptured": 5 + 1}
_KERNELS = {name: Kernel(f"attention/tangents/{name}.metal", f"attention_{name}", "DualShared") for name in _PRODUCTS}


def plan(problem: TangentProblem, gpu: Gpu) -> LaunchPlan:
    planner = _Planner(problem, gpu)
    attention, operands = problem.attention, planner.operands

    def like(name: str, shape: tuple[int, ...]) -> Array:
        return Array(name, shape, problem.dtype, attention.token_major)

    tout, tlse = like("tout", (*planner.rows, attention.value_dim)), planner.for_each_row("tlse")
    planner.add("tout", outputs={"tout": tout, "tlse": tlse})
    if not problem.backward:
        return planner.finish("tangent", tout, tlse)

    statistics = Array("statistics", (*planner.rows, ROW_STATISTICS), "float32")
    tdq, tdk, tdv = (like(f"td{x.name}", x.shape) for x in (operands.q, operands.k, operands.v))
    tdslopes = planner.for_each_row("tdslopes") if operands.alibi_slopes else None
    tdsinks = planner.for_each_row("tdsinks") if operands.sinks else None
    planner.add_statistics(statistics=statistics, tdsinks=tdsinks)
    planner.add("tdq", {"tdq": tdq, "tdslopes": tdslopes}, {"kTdslopes": tdslopes is not None}, statistics=statistics)
    planner.add("tdkv", {"tdk": tdk, "tdv": tdv}, statistics=statistics)
    tdbias = planner.add_tdbias(statistics) if attention.wants_dbias else None
    tdcaptured = planner.add_tdcaptured(statistics) if attention.wants_dcaptured else []
    return planner.finish("tangent_backward", tout, tlse, tdq, tdk, tdv, tdbias, tdslopes, tdsinks, *tdcaptured)


def plan_slopes(problem: SlopesProblem, gpu: Gpu) -> LaunchPlan:
    planner = _Planner(problem, gpu)
    dslopes = planner.for_each_row("dslopes")
    planner.add_statistics(tloss=dslopes)
    return planner.finish("slopes", dslopes)


class _Planner:
    """Collects the steps of one problem."""

    def __init__(self, problem: TangentProblem | SlopesProblem, gpu: Gpu) -> None:
        self._problem, self._gpu = problem.attention, gpu
        self._steps: list[Step]
        self._steps, self.operands = clamp_cu_seqlens(problem.attention, operands_of(problem.attention))
        self._arguments = TangentArguments(problem, self.operands)
        self.rows = self.operands.q.shape[:3]

    def for_each_row(self, name: str) -> Array:
        return Array(name, self.rows, "float32")

    def add(
        self,
        kernel: str,
        outputs: Mapping[str, Array | None],
        constants: Mapping[str, bool] | None = None,
        **buffers: Array | None,
    ) -> None:
        tiling, cut = self._tiling(kernel), pieces.of_keys if kernel == "tdkv" else pieces.of_queries
        flops = pieces.score_flops(self._problem, tiling, _PRODUCTS[kernel])
        step = self._arguments.step(
            _KERNELS[kernel],
            tiling,
            constants=constants or {},
            views={"dout": None} if kernel == "tout" else {},  # so that both directions compile one shader
            buffers=buffers,
            outputs=outputs,
            pieces=cut(self._problem, self._gpu, tiling, flops),
        )
        self._steps.append(step)

    def add_statistics(
        self, *, statistics: Array | None = None, tdsinks: Array | None = None, tloss: Array | None = None
    ) -> None:
        dlse = self.operands.dlse
        outputs = {"found_statistics": statistics, "tdsinks": tdsinks, "tloss": tloss}
        self.add(
            "statistics", outputs, {"kDlse": dlse is not None, "kTloss": tloss is not None}, dlse=dlse, statistics=None
        )

    def add_tdbias(self, statistics: Array) -> Array:
        kernel, tiling, buffers = _KERNELS["tdbias"], self._tiling("tdbias"), {"statistics": statistics}
        self._steps += bias_steps(
            kernel, self._problem, self._gpu, self._arguments, tiling, _PRODUCTS["tdbias"], {}, buffers
        )
        return self._steps[-1].outputs[0]

    def add_tdcaptured(self, statistics: Array) -> list[Array]:
        kernel, tiling, buffers = _KERNELS["tdcaptured"], self._tiling("tdbias"), {"statistics": statistics}
        steps, gradients = captured_sums(
            kernel, self._problem, self._gpu, self._arguments, tiling, _PRODUCTS["tdcaptured"], {}, buffers
        )
        self._steps += steps
        return gradients

    def finish(self, name: str, *results: Array | None) -> LaunchPlan:
        return LaunchPlan(f"attention_{self._tiling('tout').path}_{name}", with_gathering(self._steps), results)

    def _tiling(self, kernel: str) -> Tiling:
        return tangent_tiling(kernel, self._problem, self._gpu, self._arguments.given)

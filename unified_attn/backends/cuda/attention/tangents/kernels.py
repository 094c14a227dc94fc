"""The steps of a plan with tangents, or for the gradient of ALiBi's slopes."""

from collections.abc import Sequence

from .....dtypes import accumulator
from .....problems import TANGENTS
from ...compiler import Macro, Module
from ...plan import LaunchPlan
from ..common.blocks import key_order, query_order
from ..common.score_mod import load_statements, motion_statements
from ..passes.score_gradients import add_bias_sums, add_captured_sums
from ..passes.spans_and_delta import add_walk_passes
from .builder import TangentBuilder
from .tiling import Tiling, on_tensor_cores, on_wgmma, slices, tiling_for


def plan_of(builder: TangentBuilder, name: str, kernels: Sequence[str]) -> LaunchPlan:
    """`kernels` are the names of source files."""
    problem = builder.problem
    with builder.copies():
        add_walk_passes(builder)
        tilings = [_add_kernel(builder, kernel) for kernel in kernels]
        for slot in problem.wants_dcaptured:
            _add_captured(builder, slot)
    if on_tensor_cores(problem, builder.device):
        name += " hopper" if on_wgmma(problem, builder.device) else " mma"
        return builder.finish(f"{name} {tilings[-1].rows}x{tilings[-1].columns}", accumulator(problem.dtype))
    return builder.finish(f"{name} plain", accumulator(problem.dtype))


def _module(builder: TangentBuilder, kernel: str, tiling: Tiling, **more: Macro) -> Module:
    problem, device = builder.problem, builder.device
    return builder.module(
        f"tangents/{kernel}.cu",
        HEAD_DIM=problem.head_dim,
        VALUE_DIM=problem.value_dim,
        TENSOR_CORES=Macro(int(on_tensor_cores(problem, device))),
        WGMMA=Macro(int(on_wgmma(problem, device))),
        OWNS_KEYS=kernel == "keys",
        READS_DOUT=problem.backward,
        READS_STATISTICS=problem.backward and kernel != "statistics",
        SCORE_MOD_MOTION=motion_statements(problem),
        TCAPTURED=problem.score_mod is not None and problem.score_mod.graph.drift is not None,
        **{name.upper(): name in builder.tangents for name in TANGENTS},
        **{name.upper(): value for name, value in tiling._asdict().items()},
        **more,
    )


def _add_captured(builder: TangentBuilder, slot: int) -> None:
    problem = builder.problem
    assert problem.score_mod
    tiling = tiling_for("captured", problem, builder.tangents, builder.device)
    loads = [load_statements(problem, load) for load in problem.score_mod.graph.dloads if load.slot == slot]
    modules = [_module(builder, "captured", tiling, SCORE_MOD_LOAD=load) for load in loads]
    add_captured_sums(builder, slot, modules, "tangent_captured", tiling.rows, tiling.threads, tiling.shared_bytes)


def _add_kernel(builder: TangentBuilder, kernel: str) -> Tiling:
    problem, device = builder.problem, builder.device
    tiling = tiling_for(kernel, problem, builder.tangents, device)
    module = _module(builder, kernel, tiling)
    name, (rows, columns, threads, _, shared_bytes) = f"tangent_{kernel}", tiling
    if kernel == "bias":
        add_bias_sums(builder, module, name, rows, columns, threads, shared_bytes)
    else:
        order = (key_order if kernel == "keys" else query_order)(problem, device, rows)
        grid = order.blocks, slices(kernel, problem, device)
        builder.with_params(module, name, grid, threads, [order.argument], shared_bytes)
    return tiling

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
from .f16x2 import add_conversions
from .tiling import Form, Tiling, form_for, slices, tiling_for


def plan_of(builder: TangentBuilder, name: str, kernels: Sequence[str]) -> LaunchPlan:
    """`kernels` are the names of source files."""
    problem, form = builder.problem, form_for(builder.problem, builder.device)
    with builder.copies():
        add_walk_passes(builder)
        if form == "hopper-split":
            add_conversions(builder)
        *_, last = [_add_kernel(builder, kernel, form) for kernel in kernels]
        if form == "hopper-split":  # for the heads that f16x2 cannot hold
            for kernel in kernels:
                _add_kernel(builder, kernel, "mma")
        for slot in problem.wants_dcaptured:
            _add_captured(builder, slot, form)
    tiles = "" if form == "plain" else f" {last.rows}x{last.columns}"
    return builder.finish(f"{name} {form}{tiles}", accumulator(problem.dtype))


def _module(builder: TangentBuilder, kernel: str, form: Form, tiling: Tiling, **more: Macro) -> Module:
    problem = builder.problem
    return builder.module(
        f"tangents/{kernel}.cu",
        HEAD_DIM=problem.head_dim,
        VALUE_DIM=problem.value_dim,
        TENSOR_CORES=Macro(int(form != "plain")),
        WGMMA=Macro(int(form in ("hopper", "hopper-split"))),
        F16X2_TILES=Macro(int(form == "hopper-split")),
        OWNS_KEYS=kernel == "keys",
        READS_DOUT=problem.backward,
        READS_STATISTICS=problem.backward and kernel != "statistics",
        SCORE_MOD_MOTION=motion_statements(problem),
        TCAPTURED=problem.score_mod is not None and problem.score_mod.graph.drift is not None,
        **{name.upper(): name in builder.tangents for name in TANGENTS},
        **{name.upper(): value for name, value in tiling._asdict().items()},
        **more,
    )


def _add_captured(builder: TangentBuilder, slot: int, form: Form) -> None:
    problem = builder.problem
    assert problem.score_mod
    tiling = tiling_for("captured", problem, builder.tangents, form, builder.device)
    loads = [load_statements(problem, load) for load in problem.score_mod.graph.dloads if load.slot == slot]
    modules = [_module(builder, "captured", form, tiling, SCORE_MOD_LOAD=load) for load in loads]
    add_captured_sums(builder, slot, modules, "tangent_captured", tiling.rows, tiling.threads, tiling.shared_bytes)


def _add_kernel(builder: TangentBuilder, kernel: str, form: Form) -> Tiling:
    problem, device = builder.problem, builder.device
    tiling = tiling_for(kernel, problem, builder.tangents, form, device)
    module = _module(builder, kernel, form, tiling)
    name, (rows, columns, threads, _, shared_bytes) = f"tangent_{kernel}", tiling
    if kernel == "bias":
        add_bias_sums(builder, module, name, rows, columns, threads, shared_bytes)
    else:
        order = (key_order if kernel == "keys" else query_order)(problem, device, rows)
        grid = order.blocks, slices(kernel, problem, form)
        builder.with_params(module, name, grid, threads, [order.argument], shared_bytes)
    return tiling

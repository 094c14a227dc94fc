"""The pass that finds what rounding took off a large lse (`cuda/attention/passes/lse_residuals.cu`)."""

from .....dtypes import HALVES, accumulator
from .....problems import AttentionProblem
from ..common.blocks import query_order
from ..common.builder import AttentionBuilder
from ..common.f16x2 import on_tensor_cores


def has_lse_residuals(problem: AttentionProblem) -> bool:
    return bool(problem.operands.bias or problem.score_mod)


def add_lse_residuals(builder: AttentionBuilder) -> None:
    """With a bias or `score_mod`, fill `params.lse_residuals`. This comes after `add_walk_passes`."""
    problem = builder.problem
    if not has_lse_residuals(problem):
        return
    tensor_cores = problem.dtype in HALVES and on_tensor_cores(problem, builder.device)
    rows = 16 if problem.dtype == "float64" else 64  # to stay within 48 KB of shared memory
    threads, order = 128 if tensor_cores else 256, query_order(problem, builder.device, rows)
    module = builder.module(
        "passes/lse_residuals.cu",
        HEAD_DIM=problem.head_dim,
        VALUE_DIM=problem.value_dim,
        TENSOR_CORES=tensor_cores,
        ROWS=rows,
        THREADS=threads,
    )
    builder.params["lse_residuals"] = builder.workspace(problem.operands.q.shape[:3], accumulator(problem.dtype))
    builder.with_params(module, "find_lse_residuals", order.blocks, threads, [order.argument])

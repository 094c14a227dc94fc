"""The gradients of the bias and of the arrays that `score_mod` reads, as passes after a family's kernels."""

import math
from collections.abc import Sequence

from .....dtypes import HALVES, accumulator
from .....integers import ceil_div
from ...compiler import Module
from ...structs import scalar
from ..common.arguments import FIXED_POINT_SUMS, SHARES
from ..common.blocks import query_order
from ..common.builder import AttentionBuilder
from . import captured_terms

_COLUMNS = 64
_BLOCKS_PER_SM = 4  # about as many as run at once


def add_score_gradients(builder: AttentionBuilder, summed_slots: Sequence[int] = ()) -> None:
    """Add those that are wanted, but for the arrays that the family has summed itself.

    This comes after `add_walk_passes`, `add_lse_residuals` and `add_delta`.
    """
    if builder.problem.wants_dbias:
        rows, threads = _tile(builder)
        add_bias_sums(builder, _module(builder, "passes/bias_gradient.cu"), "bias_gradient", rows, _COLUMNS, threads)
    for slot in builder.problem.wants_dcaptured:
        if slot not in summed_slots:
            _add_captured_gradient(builder, slot)


def _tile(builder: AttentionBuilder) -> tuple[int, int]:
    """Its rows and threads."""
    rows = 16 if builder.problem.dtype == "float64" else 64  # to stay within 48 KB of shared memory
    return rows, 128 if _has_tensor_cores(builder) else 256


def _has_tensor_cores(builder: AttentionBuilder) -> bool:
    return builder.problem.dtype in HALVES and builder.device.multiplies(builder.problem.dtype)


def _module(builder: AttentionBuilder, source: str, **more: int | str) -> Module:
    """For a source that includes `logit_gradients.cuh`."""
    (rows, threads), dims = (
        _tile(builder),
        {"HEAD_DIM": builder.problem.head_dim, "VALUE_DIM": builder.problem.value_dim},
    )
    return builder.module(source, **dims, TENSOR_CORES=_has_tensor_cores(builder), ROWS=rows, THREADS=threads, **more)


def add_bias_sums(
    builder: AttentionBuilder, module: Module, name: str, rows: int, columns: int, threads: int, shared_bytes: int = 0
) -> None:
    """Fill the result `dbias` with a kernel that is built on `bias_sums.cuh`."""
    problem, bias = builder.problem, builder.problem.operands.bias
    tiles = (problem.batch, problem.heads, ceil_div(problem.q_len, rows), ceil_div(problem.kv_len, columns))
    owned = (*bias.shape[:2], ceil_div(bias.shape[2], rows), ceil_div(bias.shape[3], columns))
    summed = tuple(whole // part for whole, part in zip(tiles, owned, strict=True))
    count = min(math.prod(summed), ceil_div(_BLOCKS_PER_SM * builder.device.sms, math.prod(owned)))
    partial = builder.workspace((count, *bias.shape), accumulator(problem.dtype)) if count > 1 else None
    shares = SHARES(owned=owned, summed=summed, count=count, queries=bias.shape[2], keys=bias.shape[3], partial=partial)

    builder.params["dbias"] = builder.result_view("dbias", bias.shape, bias.dtype)
    builder.with_params(module, name, count * math.prod(owned), threads, [shares], shared_bytes)
    if count > 1:
        builder.with_params(module, "sum_shares", ceil_div(math.prod(bias.shape), threads), threads, [shares])


def _add_captured_gradient(builder: AttentionBuilder, slot: int) -> None:
    problem, (rows, threads) = builder.problem, _tile(builder)
    exact = slot in captured_terms.exact_slots(problem)
    modules = [
        _module(builder, "passes/captured_gradient.cu", EXACT=exact, **captured_terms.constants(problem, [load]))
        for load in captured_terms.loads_of(problem, [slot])
    ]
    if not exact:
        return add_captured_sums(builder, slot, modules, "add_terms", rows, threads)
    captured_terms.add_exact_sums(builder, [slot])
    order = query_order(problem, builder.device, rows)
    for module in modules:
        builder.with_params(module, "add_exact_terms", order.blocks, threads, [order.argument])
    captured_terms.add_rounding(builder, modules[0], [slot])


def add_captured_sums(
    builder: AttentionBuilder, slot: int, modules: Sequence[Module], name: str, rows: int, threads: int, shared: int = 0
) -> None:
    """Fill the result `dcaptured_<slot>` with a kernel for each load, which is built on `captured_sums.cuh`."""
    problem, shape = builder.problem, builder.problem.operands.captured[slot].shape
    size, order = math.prod(shape), query_order(problem, builder.device, rows)
    sums = FIXED_POINT_SUMS(totals=builder.workspace((size + 2,), "int64", cleared=True), size=size)
    for measures in (1, 0):
        for module in modules:
            arguments = [order.argument, sums, scalar("int", measures)]
            builder.with_params(module, name, order.blocks, threads, arguments, shared)
    gradient = scalar("Wide*", builder.named_result(f"dcaptured_{slot}", shape, accumulator(problem.dtype)))
    builder.kernel(modules[0], "finish_gradient", ceil_div(size, threads), threads, [sums, gradient])

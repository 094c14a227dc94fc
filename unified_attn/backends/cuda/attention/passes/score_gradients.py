"""The gradients of the bias and of the arrays that `score_mod` reads, which every kernel family leaves to passes."""

import math
from collections.abc import Sequence

from .....dtypes import HALVES, accumulator
from .....expressions import Graph, LoadDerivative
from .....integers import ceil_div
from ...compiler import Module
from ...structs import scalar
from ..common.arguments import FIXED_POINT_SUMS, SHARES
from ..common.blocks import query_order
from ..common.builder import AttentionBuilder
from ..common.score_mod import load_statements

_COLUMNS = 64
_BLOCKS_PER_SM = 4  # about as many as run at once


def add_score_gradients(builder: AttentionBuilder) -> None:
    """Add those that are wanted. This comes after `add_walk_passes`, `add_lse_residuals` and `add_delta`."""
    if builder.problem.wants_dbias:
        rows, threads = _tile(builder)
        add_bias_sums(builder, _module(builder, "passes/bias_gradient.cu"), "bias_gradient", rows, _COLUMNS, threads)
    for slot in builder.problem.wants_dcaptured:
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


def _line(graph: Graph, load: LoadDerivative) -> dict[str, bool]:
    """The way through a tile along which the load keeps to one element. Any other is right too, but slower."""
    indices = graph.nodes[load.load].args
    by_key = "j" in graph.inputs_of(*indices)
    return {"DOWN": by_key, "ACROSS": by_key and graph.follows_distance(*indices)}


def _add_captured_gradient(builder: AttentionBuilder, slot: int) -> None:
    problem, (rows, threads) = builder.problem, _tile(builder)
    assert problem.score_mod
    graph = problem.score_mod.graph
    modules = [
        _module(builder, "passes/captured_gradient.cu", SCORE_MOD_LOAD=load_statements(problem, x), **_line(graph, x))
        for x in graph.dloads
        if x.slot == slot
    ]
    add_captured_sums(builder, slot, modules, "add_terms", rows, threads)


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

"""Wide float32 heads: above 256 always, and above 128 for few queries or where the backward pass can go in patches."""

from .....integers import ceil_div
from .....problems import AttentionProblem
from ...compiler import Module
from ...device import Device
from ...structs import Argument, scalar
from ..common import kv_cache
from ..common.arguments import F16X2_INPUTS, GRADIENT_PARTS
from ..common.blocks import key_order, query_order
from ..common.builder import AttentionBuilder, Summary
from ..common.f16x2 import WIDEST_WHOLE_HEAD, on_tensor_cores
from ..common.gradient_parts import add_sum, gradient_parts
from ..decode.kernels import add_by_group_rows
from ..decode.tiling import query_rows, widest_forward
from ..passes.lse_residuals import add_lse_residuals
from ..passes.score_gradients import add_score_gradients
from ..passes.spans_and_delta import add_delta, add_walk_passes, others_need_delta
from ..passes.to_f16x2 import add_to_f16x2
from ..simt import kernels as simt
from . import patches
from .tiling import (
    STEP,
    WARPS,
    Tiling,
    backward_blocks,
    backward_tiling,
    delta_shared_bytes,
    dq_shared_bytes,
    forward_splits,
    forward_tiling,
    in_tf32,
    stores_dscores,
)

_THREADS = 32 * WARPS


def serves(problem: AttentionProblem, device: Device) -> bool:
    """Both passes or neither, so that they round the logits alike. Only 3xTF32 reads a cache where it is."""
    widest = max(problem.head_dim, problem.value_dim)
    if problem.dtype != "float32" or widest <= widest_forward(problem) or not on_tensor_cores(problem, device):
        return False
    if problem.tiles or query_rows(problem) >= 2**31:
        return False
    beats_whole_heads = widest > WIDEST_WHOLE_HEAD or patches.suits(problem, device)
    return in_tf32(problem) or (beats_whole_heads and not kv_cache.is_in(problem))


def build(builder: AttentionBuilder) -> Summary:
    problem = builder.problem
    if problem.backward and patches.serves(problem, builder.device):
        patches.add_kernels(builder, _add_backward_passes(builder))
        simt.add_kernel(builder, after_f16x2=True)
        return Summary(f"panels f16x2 in patches {patches.TILE}x{patches.TILE}")
    tiling = (backward_tiling if problem.backward else forward_tiling)(problem, builder.device)
    (_add_backward if problem.backward else _add_forward)(builder, tiling)
    if not in_tf32(problem):
        simt.add_kernel(builder, after_f16x2=True)
    return Summary(f"panels {'3xtf32' if in_tf32(problem) else 'f16x2'} {tiling.rows}x{STEP}")


def _module(builder: AttentionBuilder, source: str, tiling: Tiling, nbytes: int, **more: int) -> Module:
    problem = builder.problem
    return builder.module(
        source,
        HEAD_DIM=problem.head_dim,
        VALUE_DIM=problem.value_dim,
        IN_TF32=bool(in_tf32(problem)),
        OWN_ROWS=tiling.rows,
        OWN_IN_REGISTERS=tiling.in_registers,
        BLOCKS_PER_SM=tiling.blocks_per_sm,
        SHARED_BYTES=nbytes,
        **more,
    )


def _add_operands(builder: AttentionBuilder) -> Argument:
    return F16X2_INPUTS() if in_tf32(builder.problem) else add_to_f16x2(builder)


def _add_forward(builder: AttentionBuilder, tiling: Tiling) -> None:
    problem, splits = builder.problem, forward_splits(builder.problem, builder.device, tiling)
    module = _module(
        builder,
        "panels/forward.cu",
        tiling,
        tiling.shared_bytes(problem),
        GROUP=problem.group,
        ROW_WARPS=splits.row_warps,
        KEY_WARPS=splits.key_warps,
        WARP_KEYS=splits.warp_keys,
        SPLIT_KEYS=splits.split_keys,
    )
    shape = _THREADS, tiling.shared_bytes(problem)
    add_by_group_rows(builder, module, "panels_forward", splits, *shape, add_operands=_add_operands)


def _add_backward_passes(builder: AttentionBuilder) -> Argument:
    """Returns the operands."""
    add_walk_passes(builder)
    inputs = _add_operands(builder)
    add_lse_residuals(builder)
    if not in_tf32(builder.problem) or others_need_delta(builder.problem):
        add_delta(builder)
    else:  # `match_delta` alone fills it
        builder.params["delta"] = builder.workspace(builder.problem.operands.q.shape[:3], "float32")
    add_score_gradients(builder)
    return inputs


def _add_backward(builder: AttentionBuilder, tiling: Tiling) -> None:
    problem, device, inputs = builder.problem, builder.device, _add_backward_passes(builder)
    if in_tf32(problem):
        _add_matching_delta(builder)
    by_key, by_query = key_order(problem, device, tiling.rows), query_order(problem, device, tiling.rows)
    of_keys, of_queries = backward_blocks(problem, device, tiling)
    key_parts = _gradient_parts(builder, of_keys.splits, of_ds="k", of_p="v")
    query_parts = _gradient_parts(builder, of_queries.splits, of_ds="q")
    key_blocks = of_keys.tiles * of_keys.splits
    first_number = scalar("int", 0 if of_keys.work >= of_queries.work else key_blocks)
    stores = bool(stores_dscores(problem, device, tiling))
    scores = *problem.operands.q.shape[:3], problem.kv_len
    dscores = scalar("float*", builder.workspace(scores, "float32") if stores else None)
    arguments = [by_key.argument, by_query.argument, first_number, key_parts, query_parts, inputs, dscores]
    blocks, nbytes = key_blocks + of_queries.tiles * of_queries.splits, tiling.shared_bytes(problem)
    module = _module(builder, "panels/backward.cu", tiling, nbytes, STORES_DSCORES=stores)
    builder.with_params(module, "panels_backward", blocks, _THREADS, arguments, nbytes)
    add_sum(builder, module, key_parts)
    add_sum(builder, module, query_parts)
    if stores:
        _add_dq(builder, dscores)


def _add_dq(builder: AttentionBuilder, dscores: Argument) -> None:
    problem, nbytes = builder.problem, dq_shared_bytes(builder.problem)
    tiling = Tiling(2 * STEP, False, blocks_per_sm=2 if problem.head_dim <= 512 else 1)
    module, order = _module(builder, "panels/dq.cu", tiling, nbytes), query_order(problem, builder.device, tiling.rows)
    builder.with_params(module, "panels_dq", order.blocks, _THREADS, [order.argument, dscores], nbytes)


def _add_matching_delta(builder: AttentionBuilder) -> None:
    problem, nbytes = builder.problem, delta_shared_bytes(builder.problem)
    module = _module(builder, "panels/delta.cu", Tiling(STEP, False), nbytes)
    builder.with_params(module, "match_delta", ceil_div(query_rows(problem), STEP), _THREADS, shared_bytes=nbytes)


def _gradient_parts(builder: AttentionBuilder, count: int, **operands: str) -> Argument:
    """The kernel takes the gradients themselves for a single part."""
    if count > 1:
        return gradient_parts(builder, count, **operands)
    return GRADIENT_PARTS(count=1, **{field: builder.params[f"d{name}"] for field, name in operands.items()})

"""The kernels on mma.sync, for GPUs without wgmma. They take float32 too, as f16x2."""

import math

from .....integers import ceil_div
from .....problems import AttentionProblem
from ...device import Device
from ..common.arguments import DQ_ACCUMULATOR, DQ_SEMAPHORES, F16X2_INPUTS
from ..common.blocks import heads_and_tiles, key_order, query_order
from ..common.builder import AttentionBuilder, Summary
from ..common.f16x2 import WIDEST_WHOLE_HEAD, on_tensor_cores
from ..common.gradient_parts import add_sum, gradient_parts
from ..decode.tiling import typical
from ..passes.lse_residuals import add_lse_residuals
from ..passes.score_gradients import add_score_gradients
from ..passes.spans_and_delta import add_delta, add_walk_passes
from ..passes.to_f16x2 import add_to_f16x2
from ..simt import kernels as simt
from .tiling import BackwardTiling, Tiles, backward_tiling, choose, needs_wide_backward, shared_bytes

_LEAST_SPLIT_ROWS = 512  # of a group


def serves(problem: AttentionProblem, device: Device) -> bool:
    whole = max(problem.head_dim, problem.value_dim) <= WIDEST_WHOLE_HEAD
    return on_tensor_cores(problem, device) and (whole or (problem.backward and problem.dtype != "float32"))


def build(builder: AttentionBuilder) -> Summary:
    problem = builder.problem
    if problem.backward:
        tiling = backward_tiling(problem, builder.device)
        source = "sm80/wide_backward.cu" if needs_wide_backward(problem, builder.device) else "sm80/backward.cu"
        add_backward(builder, source, tiling)
        tiles = tiling.tiles
    else:
        tiles = choose(problem, builder.device)
        _add_forward(builder, tiles)
    name = f"{'mma-split' if problem.dtype == 'float32' else 'mma'} {tiles.block_q}x{tiles.block_kv}"
    return Summary(name, problem.deterministic or not problem.backward)


def _constants(problem: AttentionProblem, tiles: Tiles, nbytes: int) -> dict[str, int]:
    sizes = {"HEAD_DIM": problem.head_dim, "VALUE_DIM": problem.value_dim, "SHARED_BYTES": nbytes}
    return sizes | {name.upper(): value for name, value in tiles._asdict().items()}


def _add_forward(builder: AttentionBuilder, tiles: Tiles) -> None:
    problem, is_f16x2 = builder.problem, builder.problem.dtype == "float32"
    order, nbytes = query_order(problem, builder.device, tiles.block_q), shared_bytes(problem, tiles)
    add_walk_passes(builder)
    inputs = add_to_f16x2(builder) if is_f16x2 else F16X2_INPUTS()
    module = builder.module("sm80/forward.cu", **_constants(problem, tiles, nbytes))
    builder.with_params(module, "mma_forward", order.blocks, 32 * tiles.warps, [order.argument, inputs], nbytes)
    if is_f16x2:
        simt.add_kernel(builder, after_f16x2=True)


def _shares_of_group(problem: AttentionProblem, device: Device, tiles: Tiles) -> int:
    """The fewest with which there are two blocks for each SM. Short walks would not pay for adding up their parts."""
    blocks, group = math.prod(heads_and_tiles(problem, True, tiles.block_kv)), problem.group
    if 2 * blocks > 3 * device.sms or group * typical(problem).q_len < _LEAST_SPLIT_ROWS:
        return 1
    return next((n for n in range(1, group) if group % n == 0 and n * blocks >= 2 * device.sms), group)


def add_backward(builder: AttentionBuilder, source: str, tiling: BackwardTiling, for_wgmma: bool = False) -> None:
    """Blocks add to dq in a fixed order only if the problem asks to be deterministic."""
    problem, device, (tiles, stages, columns, nbytes) = builder.problem, builder.device, tiling
    add_walk_passes(builder)
    inputs = add_to_f16x2(builder, for_wgmma) if problem.dtype == "float32" else F16X2_INPUTS()
    add_lse_residuals(builder)
    add_delta(builder)
    add_score_gradients(builder)

    shares = _shares_of_group(problem, device, tiles)
    by_key, by_query = key_order(problem, device, tiles.block_kv), query_order(problem, device, tiles.block_q)
    by_key = by_key._replace(heads=by_key.heads * shares, together=by_key.together * shares)
    rows, ordered = math.prod(problem.operands.q.shape[:3]), problem.deterministic
    sums = builder.workspace((ceil_div(rows, 8), 8, columns), "float32", cleared=not ordered)
    counters = builder.workspace((1 + by_key.blocks,), "int32", cleared=True) if ordered else None
    dq_sums, semaphores = DQ_ACCUMULATOR(data=sums), DQ_SEMAPHORES(counters=counters)
    constants = _constants(problem, tiles, nbytes)
    constants |= {"STAGES": stages, "DQ_COLUMNS": columns, "ORDERED": ordered, "SPLIT_HEADS": bool(shares > 1)}
    module, parts = builder.module(source, **constants), gradient_parts(builder, shares, of_ds="k", of_p="v")
    split = {"kv_heads": problem.kv_heads * shares, "group": problem.group // shares} if shares > 1 else {}
    arguments = [builder.params_with(**split), by_key.argument, inputs, dq_sums, semaphores, parts]
    builder.kernel(module, "mma_backward", by_key.blocks, 32 * tiles.warps, arguments, nbytes)
    builder.with_params(module, "finish_dq", by_query.blocks, 4 * tiles.block_q, [by_query.argument, dq_sums])
    add_sum(builder, module, parts)
    if problem.dtype == "float32":
        simt.add_kernel(builder, after_f16x2=True)

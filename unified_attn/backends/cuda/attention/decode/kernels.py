"""Adds the kernels of `cuda/attention/decode/` to a plan, in the shapes that `few_queries.py` or `short.py` chose."""

import math
from collections.abc import Callable, Sequence

from .....integers import ceil_div
from ...compiler import Module
from ...device import Device
from ...divisor import DIVISOR, divisor
from ...plan import TensorMap
from ...structs import Argument
from ..common import kv_cache
from ..common.arguments import DQ_SPLITS
from ..common.builder import AttentionBuilder
from ..common.gradient_parts import add_sum, gradient_parts
from ..common.split_kv import add_merge, kv_splits
from ..passes.lse_residuals import add_lse_residuals, has_lse_residuals
from ..passes.score_gradients import add_score_gradients
from ..passes.spans_and_delta import add_delta, add_walk_passes, others_need_delta
from .tiling import BackwardTiling, ForwardTiling, keeps_codes, padded_dims, row_tiles_of_head, step_shares

_SUM_THREADS = 128
_LONE_WARPS = 4  # teams of one warp in a block


def _teams(warps: int, team_bytes: int, device: Device) -> int:
    return min(_LONE_WARPS, device.shared_bytes // team_bytes) if warps == 1 else 1


def _blocks(registers: int | None, warps: int) -> int:
    """For `__launch_bounds__`, so that a thread gets so many of an SM's 65,536 registers; 0 leaves it to ptxas."""
    return 2048 // (registers * warps) if registers else 0


def _module(builder: AttentionBuilder, source: str, teams: int, team_bytes: int, **more: int | str) -> Module:
    head_dim, value_dim = padded_dims(builder.problem)
    sizes = {"HEAD_DIM": head_dim, "VALUE_DIM": value_dim, "TEAMS": teams, "SHARED_BYTES": teams * team_bytes}
    return builder.module(source, **sizes, **more)


def add_forward(builder: AttentionBuilder, tiling: ForwardTiling) -> None:
    problem, warps = builder.problem, tiling.row_warps * tiling.key_warps
    team_bytes = tiling.shared_bytes(problem)
    teams = _teams(warps, team_bytes, builder.device)
    in_codes = keeps_codes(problem)
    key_groups, value_groups = kv_cache.groups(problem)
    module = _module(
        builder,
        "decode/forward.cu",
        teams,
        team_bytes,
        BLOCKS=_blocks(tiling.registers, warps * teams),
        GROUP=problem.group,
        ROW_WARPS=tiling.row_warps,
        KEY_WARPS=tiling.key_warps,
        WARP_KEYS=tiling.warp_keys,
        STAGES=tiling.stages,
        ONE_TILE=tiling.one_tile,
        SPLIT_KEYS=tiling.split_keys,
        IN_CODES=in_codes,
        KEY_GROUP_SIZE=problem.head_dim // key_groups if in_codes else 0,
        VALUE_GROUP_SIZE=problem.value_dim // value_groups if in_codes else 0,
    )
    shape = 32 * warps * teams, teams * team_bytes
    add_by_group_rows(builder, module, "decode_forward", tiling, *shape, teams, early=True)


def add_by_group_rows(
    builder: AttentionBuilder,
    module: Module,
    name: str,
    tiling: ForwardTiling,
    threads: int,
    nbytes: int,
    teams: int = 1,
    add_operands: Callable[[AttentionBuilder], Argument] | None = None,
    early: bool = False,
    maps: Sequence[TensorMap] = (),
) -> None:
    """A kernel on `group_rows.cuh`, with the passes before it and the merge behind it.

    `add_operands` adds one more pass, and returns the kernel's last argument.
    """
    problem = builder.problem
    most = tiling.splits(problem.reach)
    blocks, row_tiles = ceil_div(most, tiling.per_team), row_tiles_of_head(problem, 16 * tiling.row_warps)
    add_walk_passes(builder, by_groups=True)
    splits = kv_splits(builder, most, tiling.per_team, blocks)
    splits.value["eagerness"] = tiling.eagerness
    grid = ceil_div((1 if problem.packed else problem.batch) * problem.kv_heads * row_tiles, teams), blocks
    divisors = [Argument(DIVISOR, divisor(x)) for x in (row_tiles, problem.kv_heads)]
    operands = [add_operands(builder)] if add_operands else []
    builder.with_params(module, name, grid, threads, [splits, *divisors, *maps, *operands], nbytes, early)
    add_merge(builder, module, splits)


def add_backward(builder: AttentionBuilder, tiling: BackwardTiling) -> None:
    problem, count = builder.problem, tiling.splits(builder.problem)
    shares = step_shares(problem, tiling, builder.device)
    tiling = tiling._replace(stages=1) if tiling.steps(problem) == shares > 1 else tiling
    team_bytes = tiling.shared_bytes(problem)
    teams = _teams(tiling.key_warps, team_bytes, builder.device)
    module = _module(
        builder,
        "decode/backward.cu",
        teams,
        team_bytes,
        BLOCKS=_blocks(tiling.registers, tiling.key_warps * teams),
        KEY_WARPS=tiling.key_warps,
        QUERIES=tiling.queries,
        STAGES=tiling.stages,
        SPLIT_KV=count > 1,
        SPLIT_STEPS=shares > 1,
        ONE_STEP=tiling.stages == 1 and tiling.steps(problem) == shares,
    )
    has_residuals = has_lse_residuals(problem)
    if has_residuals:
        add_walk_passes(builder)
        add_lse_residuals(builder)
    grid, splits = (ceil_div(problem.batch * problem.kv_heads, teams), count, shares), DQ_SPLITS(count=count)
    parts, threads = gradient_parts(builder, shares, of_ds="k", of_p="v"), 32 * tiling.key_warps * teams
    builder.with_params(module, "decode_backward", grid, threads, [splits, parts], teams * team_bytes, has_residuals)
    add_sum(builder, module, parts)
    if count > 1:
        dq = problem.operands.q.shape
        splits.value["dqs"] = builder.workspace((*dq, count), "float32")
        blocks = ceil_div(math.prod(dq), _SUM_THREADS)
        builder.with_params(module, "sum_splits", blocks, _SUM_THREADS, [splits], early=True)
    if others_need_delta(problem):
        add_delta(builder)
    add_score_gradients(builder)

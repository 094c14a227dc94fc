"""The host's side of `decode/forward.cu` and `decode/backward.cu`, which the decode and short families tile."""

import ctypes
import math
from typing import NamedTuple

from ....dtypes import itemsize
from ....integers import ceil_div
from ....problems import AttentionProblem
from ..compiler import Module
from ..device import Device
from ..divisor import Divisor
from .bias_gradient import add_bias_gradient
from .parts import KvSplits, add_merge
from .passes import add_delta, add_mask_spans
from .pipeline import Pipeline
from .residuals import add_lse_residuals

_SUM_THREADS = 128
_LONE_WARPS = 4  # teams of one warp in a block
_MOST_ROWS = 2**24  # of a call with splits: the kernels that add them up count elements in 32 bits


def fits(problem: AttentionProblem, device: Device, widest: int) -> bool:
    """What both kernels ask of any problem. `widest` is the largest head dim that the caller has registers for."""
    return (
        device.arch >= 80
        and problem.dtype != "float64"
        and problem.tiles is None
        and not problem.packed
        and max(problem.head_dim, problem.value_dim) <= widest
        and problem.batch * problem.heads * problem.q_len < 2**31
    )


def may_split(problem: AttentionProblem) -> bool:
    return problem.batch * problem.heads * problem.q_len < _MOST_ROWS


def has_score_options(problem: AttentionProblem) -> bool:
    """Whether a score takes more registers than its own."""
    operands = problem.operands
    return bool(operands.mask or operands.bias or operands.alibi_slopes or problem.softcap or problem.dropout)


def _dims(problem: AttentionProblem) -> tuple[int, int]:
    return 16 * ceil_div(problem.head_dim, 16), 16 * ceil_div(problem.value_dim, 16)


def key_bytes(problem: AttentionProblem) -> int:
    """Of one key and its value in shared memory."""
    return sum(_dims(problem)) * itemsize(problem.dtype)


def _teams(warps: int, team_bytes: int, device: Device) -> int:
    return min(_LONE_WARPS, device.shared_bytes // team_bytes) if warps == 1 else 1


def _blocks(registers: int | None, warps: int) -> int:
    """For `__launch_bounds__`, so that a thread gets so many of an SM's 65,536 registers; 0 leaves it to ptxas."""
    return 2048 // (registers * warps) if registers else 0


def _module(pipeline: Pipeline, source: str, teams: int, team_bytes: int, **more: int) -> Module:
    head_dim, value_dim = _dims(pipeline.problem)
    sizes = {"HEAD_DIM": head_dim, "VALUE_DIM": value_dim, "TEAMS": teams, "SHARED_BYTES": teams * team_bytes}
    return pipeline.module(source, **sizes, **more)


class ForwardTiling(NamedTuple):
    row_warps: int  # of 16 rows each
    key_warps: int
    warp_keys: int
    stages: int  # 1 only if there is never a second tile or step
    registers: int | None = None
    split_keys: int = 0  # a split is begun for every so many keys; 0 if the kernel never splits
    most_splits: int = 1
    per_team: int = 1  # splits that a team takes: one, a run or all

    def shared_bytes(self, problem: AttentionProblem) -> int:
        (head_dim, value_dim), rows = _dims(problem), 16 * self.row_warps
        traded_rows = rows * self.key_warps if self.key_warps > 1 else 0
        stage = max(self.key_warps * self.warp_keys * key_bytes(problem), 4 * traded_rows * value_dim)
        return rows * head_dim * itemsize(problem.dtype) + self.stages * stage + 8 * traded_rows

    def row_tiles(self, problem: AttentionProblem) -> int:
        """Of one sequence."""
        return problem.kv_heads * ceil_div(problem.group * problem.q_len, 16 * self.row_warps)


def add_forward(pipeline: Pipeline, tiling: ForwardTiling) -> None:
    problem, warps = pipeline.problem, tiling.row_warps * tiling.key_warps
    team_bytes = tiling.shared_bytes(problem)
    teams = _teams(warps, team_bytes, pipeline.gpu.device)
    module = _module(
        pipeline,
        "decode/forward.cu",
        teams,
        team_bytes,
        BLOCKS=_blocks(tiling.registers, warps * teams),
        GROUP=problem.group,
        ROW_WARPS=tiling.row_warps,
        KEY_WARPS=tiling.key_warps,
        WARP_KEYS=tiling.warp_keys,
        STAGES=tiling.stages,
        SPLIT_KEYS=tiling.split_keys,
    )
    splits = KvSplits(most=1, per_block=tiling.per_team)
    if tiling.split_keys:
        splits.most = min(tiling.most_splits, ceil_div(problem.reach, tiling.split_keys))
    splits.blocks = ceil_div(splits.most, splits.per_block)
    add_mask_spans(pipeline)
    grid = ceil_div(problem.batch * tiling.row_tiles(problem), teams), splits.blocks
    divisors = map(Divisor.of, (tiling.row_tiles(problem) // problem.kv_heads, problem.kv_heads))
    pipeline.kernel(module, "decode_forward", grid, 32 * warps * teams, [splits, *divisors], teams * team_bytes)
    add_merge(pipeline, module, splits)


class BackwardTiling(NamedTuple):
    key_warps: int  # of 16 keys each
    queries: int  # in a step
    stages: int  # 1 only if there is never a second tile or step
    registers: int | None = None

    def shared_bytes(self, problem: AttentionProblem) -> int:
        size = itemsize(problem.dtype)
        stage = self.queries * (key_bytes(problem) + _dims(problem)[1] * size + 8)
        return 16 * self.key_warps * (key_bytes(problem) + self.queries * size) + self.stages * stage

    def splits(self, problem: AttentionProblem) -> int:
        return ceil_div(problem.kv_len, 16 * self.key_warps)


class _BackwardSplits(ctypes.Structure):
    _fields_ = (("dqs", ctypes.c_uint64), ("count", ctypes.c_int32))


def add_backward(pipeline: Pipeline, tiling: BackwardTiling) -> None:
    problem, splits = pipeline.problem, _BackwardSplits(count=tiling.splits(pipeline.problem))
    team_bytes = tiling.shared_bytes(problem)
    teams = _teams(tiling.key_warps, team_bytes, pipeline.gpu.device)
    module = _module(
        pipeline,
        "decode/backward.cu",
        teams,
        team_bytes,
        BLOCKS=_blocks(tiling.registers, tiling.key_warps * teams),
        KEY_WARPS=tiling.key_warps,
        QUERIES=tiling.queries,
        STAGES=tiling.stages,
        SPLIT_KV=splits.count > 1,
    )
    if problem.operands.bias:
        add_mask_spans(pipeline)
        add_lse_residuals(pipeline)
    grid = ceil_div(problem.batch * problem.kv_heads, teams), splits.count
    pipeline.kernel(module, "decode_backward", grid, 32 * tiling.key_warps * teams, [splits], teams * team_bytes)
    if splits.count > 1:
        dq = problem.operands.q.shape
        pipeline.scratch((*dq, splits.count), "float32", splits, "dqs")
        blocks = ceil_div(math.prod(dq), _SUM_THREADS)
        pipeline.kernel(module, "sum_splits", blocks, _SUM_THREADS, [splits], early=True)
    if problem.operands.sinks or problem.wants_dbias:
        add_delta(pipeline)
    add_bias_gradient(pipeline)

"""Few queries against any number of keys: the keys are split among blocks, so that they fill the GPU.

For up to `DECODED_QUERIES` queries, no choice that touches a result's bits depends on the batch or on the cache's
capacity. With more, as in cross-attention, splits are only as many as the GPU has room for.
"""

from dataclasses import replace

from .....integers import ceil_div
from .....problems import AttentionProblem
from ...device import Device
from ..common import kv_cache
from ..common.builder import AttentionBuilder, Summary
from ..common.small_calls import DECODED_QUERIES, is_short_and_wide, is_small
from ..common.split_kv import SPLIT_GROUP
from . import kernels, short
from .splits import BLOCKS_PER_SM, decoded_share, split_for_decoding
from .tiling import (
    BackwardTiling,
    ForwardTiling,
    fits,
    has_score_options,
    keeps_codes,
    key_bytes,
    may_split,
    padded_dims,
    tile_for,
    typical,
    widest_forward,
)

_FEW_QUERIES = 64
_WARPS = 4
_BLOCK_BYTES = 113 * 1024  # two such fit in Hopper's shared memory
_FEW_SPLIT_KEYS = 128  # 1500 keys of 8 heads then make a block for most SMs
_MOST_BACKWARD_SPLITS = 256  # each has its own float32 dq in the workspace. With few rows, all are no larger than k
_MOST_BLOCKS_IN_Y = 65535


def _block(problem: AttentionProblem, device: Device, row_warps: int) -> ForwardTiling:
    """Wide values need four key warps even at the price of a whole SM: a larger share of their columns would spill."""
    key_warps, is_narrow = _WARPS // row_warps, key_bytes(problem) <= 512
    least_keys = 32 if keeps_codes(problem) and is_narrow else 16
    most_keys = 32 if has_score_options(problem) else 64  # for the registers
    warp_keys = min(max(16 * row_warps, least_keys), most_keys)
    shapes = [(key_warps, warp_keys, 3), (key_warps, warp_keys, 2), (min(key_warps, 2), 16, 2), (1, 16, 2)]
    if problem.kv_format == "int4" and least_keys == 32 and row_warps == 1 and sum(kv_cache.groups(problem)) <= 4:
        shapes.insert(0, (key_warps, most_keys, 2))  # 6% faster
    is_decoding_many = row_warps == 4 and problem.q_len <= DECODED_QUERIES and key_bytes(problem) <= 256
    if is_decoding_many and problem.dtype != "float32" and not (problem.kv_format or has_score_options(problem)):
        shapes.insert(0, (1, 128, 2))  # 8% faster with 71 heads to a KV head
    registers = 256 if is_narrow else None  # told to take all, ptxas spills on wider heads
    most_bytes = device.shared_bytes if problem.value_dim > 128 else min(device.shared_bytes, _BLOCK_BYTES)
    tilings = (ForwardTiling(row_warps, *shape, registers) for shape in shapes)
    return next(tiling for tiling in tilings if tiling.shared_bytes(problem) <= most_bytes)


def _for_many_teams(problem: AttentionProblem, device: Device, tiling: ForwardTiling, teams: int) -> ForwardTiling:
    """With fewer stages and registers, more blocks share an SM and hide each other's ends. The bits are the same.

    The number of keys has no say, so that a growing cache keeps its kernel.
    """
    if problem.value_dim > 128 and not problem.kv_format:
        single = tiling._replace(stages=1)
        return single if teams > device.sms and 2 * single.shared_bytes(problem) < device.shared_bytes else tiling
    is_plain = not (has_score_options(problem) or kv_cache.is_in(problem) or problem.dtype == "float32")
    has_registers = tiling.row_warps == 1 and all(dim in (32, 64) for dim in padded_dims(problem))
    if is_plain and has_registers and teams > 3 * device.sms:
        return tiling._replace(stages=2, registers=128)
    return tiling


def forward_tiling(problem: AttentionProblem, device: Device) -> ForwardTiling:
    problem = typical(problem)
    most_row_warps = 4 if problem.value_dim <= 64 else 2 if problem.value_dim <= 128 else 1  # a share of 64 columns
    row_warps = tile_for(ceil_div(problem.group * problem.q_len, 16), most_row_warps)
    # All keys would fall to the first warps anyway, so the bits are the same.
    if problem.kv_len <= DECODED_QUERIES and not problem.packed:
        return ForwardTiling(row_warps, 1, 16, 1, one_tile=True)
    tiling = _block(problem, device, row_warps)

    teams, room = problem.batch * tiling.row_tiles(problem), BLOCKS_PER_SM * device.sms
    if row_warps == 4 and problem.kv_len <= tiling.warp_keys and teams > device.sms and not problem.packed:
        keys = min(tiling.warp_keys, 64 if problem.kv_len <= 64 else 128)  # likewise, and more blocks fit an SM
        return ForwardTiling(row_warps, 1, keys, 1, one_tile=True)
    if problem.q_len <= DECODED_QUERIES:
        tiling = split_for_decoding(problem, device, tiling)
    else:
        split_keys = max(_FEW_SPLIT_KEYS, tiling.key_warps * tiling.warp_keys)
        tiling = tiling._replace(split_keys=split_keys, most_splits=max(room // teams, 1))
    tiling = _for_many_teams(problem, device, tiling, teams)
    splits = tiling.splits(problem.reach)
    if problem.packed:  # sequences of more than twice the average length get longer splits, and not more of them
        splits = min(tiling.most_splits, 2 * splits)
        tiling = tiling._replace(most_splits=splits)
    if splits > 1 and problem.q_len <= DECODED_QUERIES:
        return tiling._replace(per_team=decoded_share(problem, device, tiling, splits))
    return tiling


def backward_tiling(problem: AttentionProblem, device: Device) -> BackwardTiling:
    """128 keys to a block, if they fit. If blocks are few, each has all registers, and takes its queries at once."""
    width = key_bytes(problem)
    lean = problem.dtype != "float32" and width <= 256 and not has_score_options(problem)
    queries = tile_for(max(problem.q_len, 16), 64 if lean else 32 if width <= 512 else 16)
    registers = 128 if lean and problem.batch * problem.kv_heads * ceil_div(problem.kv_len, 128) > device.sms else 256
    queries = min(queries, 32) if registers == 128 and width > 128 else queries
    stages = min(problem.group * ceil_div(problem.q_len, queries), 2)
    *larger, least = (BackwardTiling(key_warps, queries, stages, registers) for key_warps in (8, 4, 2))
    return next((tiling for tiling in larger if tiling.shared_bytes(problem) <= device.shared_bytes), least)


def _keeps_the_forward_arithmetic(problem: AttentionProblem, device: Device) -> bool:
    """Other families round float32 products differently, and the gradients magnify that where logits are large."""
    forward = replace(problem, backward=False)
    return (
        (serves(forward, device) or short.serves(forward, device))
        and not short.serves(problem, device)
        and may_split(problem)
        and backward_tiling(problem, device).splits(problem) <= _MOST_BLOCKS_IN_Y
    )


def serves(problem: AttentionProblem, device: Device) -> bool:
    if problem.backward and problem.dtype == "float32":
        return _keeps_the_forward_arithmetic(problem, device)
    widest = widest_forward(problem) // (1 + problem.backward)
    if not fits(problem, device, widest) or not may_split(problem):
        return False
    if problem.packed:  # one long prefill among the decoded sequences is better off with the general kernels
        return typical(problem).q_len <= DECODED_QUERIES and not short.serves(problem, device)
    if problem.q_len > _FEW_QUERIES:
        return False
    if problem.q_len <= DECODED_QUERIES and not problem.backward:
        return True
    if problem.kv_len <= DECODED_QUERIES or short.serves(problem, device) or is_short_and_wide(problem, device):
        return False
    idle = problem.batch * problem.kv_heads < device.sms
    if not problem.backward:
        has_wgmma = device.arch == 90 and problem.dtype != "float32" and not kv_cache.is_in(problem)
        if has_wgmma and problem.group == 1:  # whose tiles of 64 queries are faster once a third of the SMs have one
            idle = 3 * problem.batch * problem.heads < device.sms
        return idle or problem.q_len <= _FEW_QUERIES // 2  # a general kernel's tile would be mostly empty
    tiling = backward_tiling(problem, device)
    if is_small(problem, device) or tiling.key_warps != 8 or not 1 < tiling.splits(problem) <= _MOST_BLOCKS_IN_Y:
        return False
    has_few_rows = problem.group * problem.q_len <= (_FEW_QUERIES if key_bytes(problem) <= 128 else _FEW_QUERIES // 2)
    return has_few_rows or (idle and tiling.splits(problem) <= _MOST_BACKWARD_SPLITS)


def build(builder: AttentionBuilder) -> Summary:
    problem = builder.problem
    if problem.backward:
        kernels.add_backward(builder, backward_tiling(problem, builder.device))
        return Summary("decode")
    tiling = forward_tiling(problem, builder.device)
    kernels.add_forward(builder, tiling)
    return Summary({1: "decode", SPLIT_GROUP: "decode in runs"}.get(tiling.per_team, "decode whole"))

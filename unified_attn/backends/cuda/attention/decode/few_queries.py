"""Few queries against any number of keys: the keys are split among blocks, so that they fill the GPU.

For up to `DECODED_QUERIES` queries, no choice that touches a result's bits depends on the batch or on the cache's
capacity. With more, as in cross-attention, splits are only as many as the GPU has room for.
"""

from dataclasses import replace

from .....integers import ceil_div
from .....problems import AttentionProblem
from ...device import Device
from ..common.builder import AttentionBuilder, Summary
from ..common.small_calls import is_small
from ..common.split_kv import SPLIT_GROUP
from . import kernels, short
from .tiling import (
    DECODED_QUERIES,
    BackwardTiling,
    ForwardTiling,
    fits,
    has_score_options,
    keeps_codes,
    key_bytes,
    may_split,
    tile_for,
    typical,
    widest_forward,
)

_FEW_QUERIES = 64
_BLOCKS_PER_SM = 2  # one loads while the other computes
_BLOCK_BYTES = 113 * 1024  # two such fit in Hopper's shared memory
_SATURATING_BYTES = 96 * 1024  # with so much under way, one block on each SM takes all that memory delivers
_FULL = 0.9  # of the room for blocks
_DECODED_SPLIT_KEYS = 512  # with 256, 8192 keys take 7% longer: twice the sums to write and add up
_FEW_SPLIT_KEYS = 128  # 1500 keys of 8 heads then make a block for most SMs
_MOST_BACKWARD_SPLITS = 256  # each has its own float32 dq in the workspace
_MOST_BLOCKS_IN_Y = 65535


def forward_tiling(problem: AttentionProblem, device: Device) -> ForwardTiling:
    problem = typical(problem)
    most_row_warps = 4 if problem.value_dim <= 64 else 2 if problem.value_dim <= 128 else 1  # a share of 64 columns
    row_warps = tile_for(ceil_div(problem.group * problem.q_len, 16), most_row_warps)
    # All keys would fall to the first warps anyway, so the bits are the same.
    if problem.kv_len <= DECODED_QUERIES and not problem.packed:
        return ForwardTiling(row_warps, 1, 16, 1)
    warps, blocks_per_sm = 4, _BLOCKS_PER_SM
    key_warps = warps // row_warps
    most_keys = 32 if has_score_options(problem) else 64  # for the registers
    warp_keys = min(max(16 * row_warps, 32 if keeps_codes(problem) and key_bytes(problem) <= 512 else 16), most_keys)
    shapes = [(key_warps, warp_keys, 3), (key_warps, warp_keys, 2), (min(key_warps, 2), 16, 2), (1, 16, 2)]
    registers = (
        2048 // (warps * blocks_per_sm) if key_bytes(problem) <= 512 else None
    )  # told to take all, ptxas spills on wider heads
    tiling = next(
        tiling
        for tiling in (ForwardTiling(row_warps, *shape, registers) for shape in shapes)
        if tiling.shared_bytes(problem) <= min(device.shared_bytes, _BLOCK_BYTES)
    )

    row_tiles = tiling.row_tiles(problem)
    teams, room = problem.batch * row_tiles, blocks_per_sm * device.sms
    if problem.q_len <= DECODED_QUERIES:
        if tiling.shared_bytes(problem) >= _SATURATING_BYTES and not keeps_codes(problem):
            room = device.sms
        split_keys, most_splits = _DECODED_SPLIT_KEYS, SPLIT_GROUP * max(room // (row_tiles * SPLIT_GROUP), 1)
    else:
        split_keys, most_splits = _FEW_SPLIT_KEYS, max(room // teams, 1)
    splits = min(most_splits, ceil_div(problem.reach, split_keys))
    if problem.packed:  # sequences of more than twice the average length get longer splits, and not more of them
        most_splits = splits = min(most_splits, 2 * splits)
    if splits > SPLIT_GROUP and teams >= _FULL * room * ceil_div(teams, room):
        per_team = most_splits
    else:
        per_team = SPLIT_GROUP if splits > 1 and teams * ceil_div(splits, SPLIT_GROUP) >= _FULL * room else 1
    return tiling._replace(split_keys=split_keys, most_splits=most_splits, per_team=per_team)


def backward_tiling(problem: AttentionProblem, device: Device) -> BackwardTiling:
    """128 keys to a block, if they fit. Blocks are few, so each has all registers, and takes its queries at once."""
    width = key_bytes(problem)
    lean = problem.dtype != "float32" and width <= 256 and not has_score_options(problem)
    queries = tile_for(max(problem.q_len, 16), 64 if lean else 32 if width <= 512 else 16)
    stages = min(problem.group * ceil_div(problem.q_len, queries), 2)
    *larger, least = (BackwardTiling(key_warps, queries, stages, registers=256) for key_warps in (8, 4, 2))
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
    if problem.kv_len <= DECODED_QUERIES or short.serves(problem, device):
        return False
    idle = problem.batch * problem.kv_heads < device.sms
    if not problem.backward:
        return idle or problem.q_len <= _FEW_QUERIES // 2  # a general kernel's tile would be mostly empty
    tiling = backward_tiling(problem, device)
    pays = idle and not is_small(problem, device)
    return pays and tiling.key_warps == 8 and tiling.splits(problem) <= _MOST_BACKWARD_SPLITS


def build(builder: AttentionBuilder) -> Summary:
    problem = builder.problem
    if problem.backward:
        kernels.add_backward(builder, backward_tiling(problem, builder.device))
        return Summary("decode")
    tiling = forward_tiling(problem, builder.device)
    kernels.add_forward(builder, tiling)
    return Summary({1: "decode", SPLIT_GROUP: "decode in runs"}.get(tiling.per_team, "decode whole"))

"""Few queries against any number of keys: the keys are split among blocks, so that they fill the GPU.

For up to `DECODED_QUERIES` queries, no choice that touches a result's bits depends on the batch or on the cache's
capacity. With more, as in cross-attention, splits are only as many as the GPU has room for.
"""

from dataclasses import replace

from .....integers import ceil_div
from .....problems import AttentionProblem
from ...device import Device
from ...tracing import search
from ..common import kv_cache
from ..common.builder import AttentionBuilder, Summary
from ..common.small_calls import DECODED_QUERIES, is_short_and_wide, is_small
from ..common.split_kv import SPLIT_GROUP
from . import kernels, short
from .tiling import (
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
_WARPS = 4
_BLOCKS_PER_SM = 2  # one loads while the other computes
_BLOCK_BYTES = 113 * 1024  # two such fit in Hopper's shared memory
_SATURATING_BYTES = 96 * 1024  # with so much under way, one block on each SM takes all that memory delivers
_BLOCK_BYTES_PER_US = 41_000  # that one block reads. A narrow key takes it as long as one of 512 bytes
_BLOCK_US, _MERGE_US = 1, 2  # what a block's start and end cost, and a second kernel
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


def _split_for_decoding(problem: AttentionProblem, device: Device, tiling: ForwardTiling) -> ForwardTiling:
    """Short splits spread one sequence over the GPU, but in a large batch a block stops to merge after each."""
    if tiling.row_warps == 4:
        keys, eagerness = 256, 2
    elif problem.value_dim > 128:
        keys, eagerness = 256, 1
    elif keeps_codes(problem):
        keys, eagerness = 1024, 4
    else:
        keys, eagerness = 512, 2 if key_bytes(problem) > 256 else 1
    saturates = tiling.shared_bytes(problem) >= _SATURATING_BYTES and not keeps_codes(problem)
    room = device.sms * (1 if saturates else _BLOCKS_PER_SM)
    most_splits = SPLIT_GROUP * max(room // (tiling.row_tiles(problem) * SPLIT_GROUP), 1)
    return tiling._replace(split_keys=keys, eagerness=eagerness, most_splits=most_splits)


@search
def _fastest_share(blocks: tuple[int, int], teams: int, splits: int, split_ns: int) -> int:
    """Splits to a team. Blocks run in waves of `room`, and fewer than `saturating` are no faster than so many."""
    room, saturating = blocks

    def cost(share: int) -> float:
        waves, rest = divmod(teams * ceil_div(splits, share), room)
        times = waves * max(room / saturating, 1) + (max(rest / saturating, 1) if rest else 0)
        return times * (min(share, splits) * split_ns / 1000 + _BLOCK_US) + _MERGE_US * (share < splits)

    return min((1, SPLIT_GROUP, max(splits, SPLIT_GROUP)), key=cost)


def _decoded_share(problem: AttentionProblem, device: Device, tiling: ForwardTiling, splits: int) -> int:
    width, is_light = key_bytes(problem), tiling.row_warps < 4 and not keeps_codes(problem)
    resident = min(device.shared_bytes // tiling.shared_bytes(problem), _BLOCKS_PER_SM + (is_light and width <= 256))
    saturating = 3 * device.sms // (4 if is_light and width > 256 else 2)
    split_keys = 64 * ceil_div(problem.reach, 64 * splits)
    split_ns = split_keys * (1000 * max(width, 512) // _BLOCK_BYTES_PER_US)
    teams = problem.batch * tiling.row_tiles(problem)
    share = _fastest_share((resident * device.sms, max(saturating, 1)), teams, splits, split_ns)
    return tiling.most_splits if share > SPLIT_GROUP else share


def forward_tiling(problem: AttentionProblem, device: Device) -> ForwardTiling:
    problem = typical(problem)
    most_row_warps = 4 if problem.value_dim <= 64 else 2 if problem.value_dim <= 128 else 1  # a share of 64 columns
    row_warps = tile_for(ceil_div(problem.group * problem.q_len, 16), most_row_warps)
    # All keys would fall to the first warps anyway, so the bits are the same.
    if problem.kv_len <= DECODED_QUERIES and not problem.packed:
        return ForwardTiling(row_warps, 1, 16, 1)
    tiling = _block(problem, device, row_warps)

    teams, room = problem.batch * tiling.row_tiles(problem), _BLOCKS_PER_SM * device.sms
    has_one_tile = problem.kv_len <= tiling.key_warps * tiling.warp_keys and not problem.packed
    if problem.value_dim > 128 and has_one_tile and teams > room:  # narrower heads gain too little for another kernel
        return tiling._replace(stages=1, registers=None)  # the same bits, and a second block on an SM
    if problem.q_len <= DECODED_QUERIES:
        tiling = _split_for_decoding(problem, device, tiling)
    else:
        split_keys = max(_FEW_SPLIT_KEYS, tiling.key_warps * tiling.warp_keys)
        tiling = tiling._replace(split_keys=split_keys, most_splits=max(room // teams, 1))
    splits = tiling.splits(problem.reach)
    if problem.packed:  # sequences of more than twice the average length get longer splits, and not more of them
        splits = min(tiling.most_splits, 2 * splits)
        tiling = tiling._replace(most_splits=splits)
    if splits > 1 and problem.q_len <= DECODED_QUERIES:
        return tiling._replace(per_team=_decoded_share(problem, device, tiling, splits))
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

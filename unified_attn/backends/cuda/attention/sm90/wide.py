"""The forward pass of 16-bit heads wider than 256 on wgmma (`cuda/attention/sm90/wide_forward.cu`)."""

import math

from .....dtypes import HALVES
from .....integers import ceil_div
from .....problems import AttentionProblem
from ...device import Device
from ...tracing import search
from ..common import kv_cache
from ..common.builder import AttentionBuilder, Summary
from ..common.small_calls import DECODED_QUERIES
from ..common.split_kv import SPLIT_GROUP
from ..decode.kernels import add_by_group_rows
from ..decode.tiling import ForwardTiling, fits, may_split, split_for_wide_decoding, typical
from .kernels import reads_pages
from .schedule import rows_map

_WIDEST_HEAD, _WIDEST_VALUE = 576, 512
_ROWS = _KEYS = 64
_THREADS = 512
_SPLIT_KEYS = 128  # writing a split's float32 sums and reading them again moves as many bytes as so many keys
_DECODED_SPLIT_KEYS = 512
_BLOCK_STEPS, _SPLIT_STEPS = 2, 2  # what a block's queries and results cost, and what a split's sums add to that
_EVENING_SPLITS = 4  # at most, where they only fill the last wave of blocks
_EVENED_WAVES = 3  # beyond so many that gains too little for its workspace


def serves(problem: AttentionProblem, device: Device) -> bool:
    if device.arch != 90 or problem.backward or problem.dtype not in HALVES:
        return False
    if max(problem.head_dim, problem.value_dim) <= 256 or problem.value_dim > _WIDEST_VALUE:
        return False
    if not fits(problem, device, _WIDEST_HEAD) or (kv_cache.is_in(problem) and not reads_pages(problem)):
        return False
    sizes = typical(problem)
    is_tiny = problem.group * sizes.q_len <= _ROWS // 2 and sizes.kv_len <= _KEYS  # its one tile would be half empty
    return (sizes.q_len <= DECODED_QUERIES or not is_tiny) and _shared_bytes(problem) <= device.shared_bytes


def _columns(problem: AttentionProblem) -> tuple[int, int]:
    """Of the tiles of keys and of values. Two warpgroups share the values in whole panels."""
    return ceil_div(problem.head_dim, 64) * 64, ceil_div(problem.value_dim, 128) * 128


def _shared_bytes(problem: AttentionProblem) -> int:
    head, value = _columns(problem)
    return 2 * (_ROWS * head + 2 * _KEYS * max(head, value) + _ROWS * _KEYS) + 2048


@search
def _fastest_splits(sms: int, tiles: int, steps: int) -> int:
    """An SM holds one block, so a call takes its waves of blocks times the steps of one."""

    def cost(splits: int) -> int:
        return ceil_div(tiles * splits, sms) * (ceil_div(steps, splits) + _BLOCK_STEPS + _SPLIT_STEPS * (splits > 1))

    most = max(sms // tiles, _EVENING_SPLITS) if tiles < _EVENED_WAVES * sms else 1
    return min(range(1, min(most, ceil_div(steps * _KEYS, 2 * _SPLIT_KEYS)) + 1), key=cost, default=1)


def _tiling(problem: AttentionProblem, device: Device) -> ForwardTiling:
    tiling = ForwardTiling(_ROWS // 16, 1, _KEYS, stages=2, split_keys=_SPLIT_KEYS)
    if not may_split(problem):
        return tiling
    if typical(problem).q_len <= DECODED_QUERIES:
        return split_for_wide_decoding(problem, tiling, _DECODED_SPLIT_KEYS)
    tiles = problem.batch * tiling.row_tiles(typical(problem))
    blocks = _fastest_splits(device.sms, tiles, ceil_div(problem.reach, _KEYS))
    # Where a row has few results, the merge for groups of splits does with a quarter of the warps.
    in_groups = 1 < blocks <= SPLIT_GROUP and blocks * SPLIT_GROUP * _SPLIT_KEYS <= problem.reach
    per_block = SPLIT_GROUP if in_groups else 1
    return tiling._replace(most_splits=blocks * per_block, per_team=per_block)


def build(builder: AttentionBuilder) -> Summary:
    problem, tiling = builder.problem, _tiling(builder.problem, builder.device)
    (head, value), nbytes = _columns(problem), _shared_bytes(problem)
    box_rows = math.gcd(problem.operands.k.shape[2], _KEYS) if problem.paged else _KEYS
    module = builder.module(
        "sm90/wide_forward.cu",
        HEAD_DIM=head,
        VALUE_DIM=value,
        SHARED_BYTES=nbytes,
        GROUP=problem.group,
        ROW_WARPS=tiling.row_warps,
        KEY_WARPS=tiling.key_warps,
        WARP_KEYS=tiling.warp_keys,
        SPLIT_KEYS=tiling.split_keys,
        PAGE_ROWS=box_rows,
    )
    maps = [rows_map(builder.params[name], getattr(problem.operands, name).shape, 2, box_rows) for name in "kv"]
    add_by_group_rows(builder, module, "hopper_wide_forward", tiling, _THREADS, nbytes, maps=maps)
    return Summary(f"hopper-wide {_ROWS}x{_KEYS}")

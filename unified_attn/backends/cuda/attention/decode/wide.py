"""The forward pass of 16-bit heads wider than 256 (`cuda/attention/decode/wide_forward.cu`)."""

from .....integers import ceil_div
from .....problems import MAX_HEAD_DIM, AttentionProblem
from ...device import Device
from ..common.builder import AttentionBuilder, Summary
from ..common.f16x2 import WIDEST_WHOLE_HEAD, on_tensor_cores
from ..common.small_calls import DECODED_QUERIES
from .kernels import add_by_group_rows
from .tiling import (
    ForwardTiling,
    fits,
    has_score_options,
    may_split,
    split_for_wide_decoding,
    tile_for,
    typical,
)

_WARPS = 8
_SPLIT_KEYS = 256  # writing a split's float32 sums and reading them again moves as many bytes as 128 keys


def serves(problem: AttentionProblem, device: Device) -> bool:
    is_wide = max(problem.head_dim, problem.value_dim) > WIDEST_WHOLE_HEAD and problem.dtype != "float32"
    return is_wide and not problem.backward and on_tensor_cores(problem, device) and fits(problem, device, MAX_HEAD_DIM)


def _columns(problem: AttentionProblem, row_warps: int) -> tuple[int, int]:
    """Of the tiles of keys and of values. Each warp's share of the values is a multiple of 32."""
    shares = 32 * _WARPS // row_warps
    return ceil_div(problem.head_dim, 64) * 64, ceil_div(problem.value_dim, shares) * shares


def _shared_bytes(problem: AttentionProblem, tiling: ForwardTiling) -> int:
    (head, value), rows = _columns(problem, tiling.row_warps), 16 * tiling.row_warps
    keys = tiling.key_warps * tiling.warp_keys
    return 2 * (rows * head + keys * (head + value)) + 4 * rows * keys


def _tiling(problem: AttentionProblem, device: Device) -> ForwardTiling:
    """As many rows as fit, and then as many keys. Keys are split until there is a block for each SM."""
    sizes = typical(problem)
    most_row_warps = tile_for(ceil_div(problem.group * sizes.q_len, 16), 4)
    tilings = (
        ForwardTiling(row_warps, key_warps, keys // key_warps, stages=1)
        for row_warps in (4, 2, 1)
        for keys in ((16,) if problem.invariant else (64, 32, 16))
        for key_warps in [min(keys // 16, _WARPS // row_warps)]
        if row_warps <= most_row_warps and (keys < 64 or row_warps < 4 or not has_score_options(problem))  # registers
    )
    tiling = next(tiling for tiling in tilings if _shared_bytes(problem, tiling) <= device.shared_bytes)
    if problem.invariant:
        return tiling
    if sizes.q_len <= DECODED_QUERIES:
        return split_for_wide_decoding(problem, tiling, _SPLIT_KEYS)
    most_splits = device.sms // (problem.batch * tiling.row_tiles(sizes))
    return tiling._replace(split_keys=_SPLIT_KEYS, most_splits=max(most_splits, 1) if may_split(problem) else 1)


def build(builder: AttentionBuilder) -> Summary:
    problem, tiling = builder.problem, _tiling(builder.problem, builder.device)
    (head, value), nbytes = _columns(problem, tiling.row_warps), _shared_bytes(problem, tiling)
    module = builder.module(
        "decode/wide_forward.cu",
        HEAD_DIM=head,
        VALUE_DIM=ceil_div(problem.value_dim, 32) * 32,  # the merge's grid is for so many
        SHARE=value * tiling.row_warps // _WARPS,
        SHARED_BYTES=nbytes,
        GROUP=problem.group,
        ROW_WARPS=tiling.row_warps,
        COLUMN_WARPS=_WARPS // tiling.row_warps,
        KEY_WARPS=tiling.key_warps,
        WARP_KEYS=tiling.warp_keys,
        SPLIT_KEYS=tiling.split_keys,
    )
    add_by_group_rows(builder, module, "wide_forward", tiling, 32 * _WARPS, nbytes)
    return Summary(f"wide {16 * tiling.row_warps}x{tiling.key_warps * tiling.warp_keys}")

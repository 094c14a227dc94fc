"""The host's side of `cuda/attention/common/block_mask.cuh`."""

from collections.abc import Callable
from typing import Any

from .....integers import ceil_div
from .....problems import AttentionProblem
from ...divisor import divisor

_CELL = 64


def blocks_are_cells(problem: AttentionProblem) -> bool:
    """Whether each cell of the table lies in one block."""
    return problem.mask_block is not None and not any(side % _CELL for side in problem.mask_block)


def fields(problem: AttentionProblem, stand_in: Callable[[str], Any]) -> dict[str, Any]:
    """The value of a `BlockMask`, but for its tables."""
    assert problem.mask_block
    bits = problem.operands.mask_bits
    return dict(zip(("batch", "heads", "rows", "columns"), problem.operands.mask_blocks.shape, strict=True)) | {
        "entries": stand_in("mask_blocks"),
        "bits": stand_in("mask_bits"),
        "bit_blocks": bits and bits.shape[0],
        "block_queries": divisor(problem.mask_block[0]),
        "block_keys": divisor(problem.mask_block[1]),
        "query_cells": ceil_div(problem.q_len, _CELL),
        "key_cells": ceil_div(problem.kv_len, _CELL),
    }

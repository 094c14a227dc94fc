"""The pass that tells tile walks where a sparse mask has holes (`cuda/attention/passes/block_mask_table.cu`)."""

from .....integers import ceil_div
from ...compiler import Module
from ...structs import Argument, scalar
from ..common.arguments import BLOCK_MASK
from ..common.builder import AttentionBuilder

_WARPS = 8


def add_block_mask_table(builder: AttentionBuilder, by_groups: bool) -> None:
    """With `by_groups`, a head's table shows all that any head of its KV head sees."""
    problem, (mask,) = builder.problem, builder.params["block_mask"]
    heads, sides = mask["batch"] * mask["heads"], (mask["query_cells"], mask["key_cells"])
    for suffix, rows in zip(("", "_by_keys")[: 1 + problem.backward], sides, strict=False):
        mask[f"table{suffix}"] = builder.workspace((heads, *sides), "uint8")
        mask[f"visits{suffix}"] = builder.workspace((heads, rows), "int32")
    blocks = ceil_div(heads * sum(sides[: 1 + problem.backward]), _WARPS)
    together = problem.group if by_groups and mask["heads"] > 1 else 1
    module = Module.of("attention/passes/block_mask_table.cu", BLOCK_MASK, THREADS=32 * _WARPS)
    arguments = [Argument(BLOCK_MASK, mask), scalar("int", together)]
    builder.kernel(module, "find_runs", blocks, 32 * _WARPS, arguments, early=True)

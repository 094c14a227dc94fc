"""The workspace for results over KV splits, and the kernel that merges them (`cuda/attention/common/split_kv.cuh`)."""

import math

from .....integers import ceil_div
from ...compiler import Module
from ...structs import Argument
from .arguments import KV_SPLITS
from .builder import AttentionBuilder

SPLIT_GROUP = 4  # this and the next are as in split_kv.cuh
_MERGE_THREADS = 128


def kv_splits(builder: AttentionBuilder, most: int, per_block: int, blocks: int) -> Argument:
    """`blocks` leave a result for each row. If that is one, it is the output itself, and needs no workspace."""
    problem, outs, totals = builder.problem, None, None
    if blocks > 1:
        rows = math.prod(problem.operands.q.shape[:3])
        outs = builder.workspace((rows, blocks, problem.value_dim), "float32")
        totals = builder.workspace((rows, blocks, 2), "float32")
    return KV_SPLITS(outs=outs, totals=totals, most=most, per_block=per_block, blocks=blocks)


def add_merge(builder: AttentionBuilder, module: Module, splits: Argument) -> None:
    """After the forward kernel of `module`, if several of its blocks share a row."""
    if splits.value["outs"] is None:
        return
    problem = builder.problem
    name, warp_columns = ("merge_split_groups", 128) if splits.value["per_block"] > 1 else ("merge_single_splits", 32)
    columns = int(dict(module.constants)["VALUE_DIM"])  # the kernel counts a row's warps by the padded width
    warps = math.prod(problem.operands.q.shape[:3]) * ceil_div(columns, warp_columns)
    builder.with_params(module, name, ceil_div(warps, _MERGE_THREADS // 32), _MERGE_THREADS, [splits], early=True)

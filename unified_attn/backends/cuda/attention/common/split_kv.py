"""The workspace for results over KV splits, and the kernel that merges them (`cuda/attention/common/split_kv.cuh`)."""

import math

from .....integers import ceil_div
from ...compiler import Module
from ...structs import Argument
from .arguments import KV_SPLITS
from .builder import AttentionBuilder

SPLIT_GROUP = 4  # this and the next are as in split_kv.cuh
_MERGE_THREADS = 128
_STRAND_WARPS_PER_SM = 16  # with more, the merge is bound by their instructions and not by one warp's latency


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
    is_single, rows = splits.value["per_block"] == 1, math.prod(problem.operands.q.shape[:3])
    name = "merge_single_splits" if is_single else "merge_split_groups"
    columns = int(dict(module.constants)["VALUE_DIM"])  # the kernel counts a row's warps by the padded width
    are_few = rows * ceil_div(columns, 32) <= _STRAND_WARPS_PER_SM * builder.device.sms
    splits.value["in_strands"] = in_strands = int(is_single and are_few and splits.value["blocks"] > SPLIT_GROUP)
    warps = rows * ceil_div(columns, 32 if in_strands else 128)
    builder.with_params(module, name, ceil_div(warps, _MERGE_THREADS // 32), _MERGE_THREADS, [splits], early=True)

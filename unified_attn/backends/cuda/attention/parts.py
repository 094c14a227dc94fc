"""The workspace for results over KV splits, and the kernel that merges them (`cuda/attention/common/split_kv.cuh`)."""

import ctypes

from ....integers import ceil_div
from ..compiler import Module
from .pipeline import Pipeline

SPLIT_GROUP = 4  # this and the next are as in split_kv.cuh
_MERGE_THREADS = 128


class KvSplits(ctypes.Structure):
    _fields_ = (
        ("outs", ctypes.c_uint64),
        ("totals", ctypes.c_uint64),
        *((name, ctypes.c_int32) for name in ("most", "per_block", "blocks")),
    )


def add_merge(pipeline: Pipeline, module: Module, splits: KvSplits) -> None:
    """After the forward kernel of `module`, if several of its blocks share a row."""
    if splits.blocks == 1:
        return
    problem = pipeline.problem
    rows = problem.batch * problem.heads * problem.q_len
    pipeline.scratch((rows, splits.blocks, problem.value_dim), "float32", splits, "outs")
    pipeline.scratch((rows, splits.blocks, 2), "float32", splits, "totals")
    name, warp_columns = ("merge_split_groups", 128) if splits.per_block > 1 else ("merge_single_splits", 32)
    blocks = ceil_div(rows * ceil_div(problem.value_dim, warp_columns), _MERGE_THREADS // 32)
    pipeline.kernel(module, name, blocks, _MERGE_THREADS, [splits], early=True)

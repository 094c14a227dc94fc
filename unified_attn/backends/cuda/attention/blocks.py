"""The host's side of `cuda/attention/blocks.cuh`: the order of the blocks, for kernels with one for each tile."""

import ctypes

from ....dtypes import itemsize
from ....integers import ceil_div
from .passes import heads_and_tiles
from .pipeline import Pipeline


class BlockOrder(ctypes.Structure):
    _fields_ = (("tiles", ctypes.c_int32), ("heads", ctypes.c_int32), ("together", ctypes.c_int32))

    @property
    def blocks(self) -> int:
        return self.tiles * self.heads


def query_order(pipeline: Pipeline, tile: int) -> BlockOrder:
    """For blocks that own `tile` queries and read all keys and values of their head."""
    problem = pipeline.problem
    read = problem.kv_len * (problem.head_dim + problem.value_dim) * itemsize(problem.dtype)
    return _order(pipeline, tile, ceil_div(read, problem.group), owns_keys=False)


def key_order(pipeline: Pipeline, tile: int) -> BlockOrder:
    """For blocks that own `tile` keys, and pass over q, dout and the sums for dq of their group of heads."""
    problem = pipeline.problem
    row = (problem.head_dim + problem.value_dim) * itemsize(problem.dtype) + 4 * problem.head_dim
    return _order(pipeline, tile, problem.group * problem.q_len * row, owns_keys=True)


def _order(pipeline: Pipeline, tile: int, bytes_per_head: int, owns_keys: bool) -> BlockOrder:
    problem = pipeline.problem
    cache = pipeline.gpu.device.l2_bytes // 2  # large caches come in two halves, which each keep a copy
    heads, tiles = heads_and_tiles(problem, owns_keys, tile)
    if problem.packed:
        bytes_per_head = ceil_div(bytes_per_head, problem.batch)
    sections = ceil_div(heads, max(cache // bytes_per_head, 1))
    return BlockOrder(tiles, heads, ceil_div(heads, sections))

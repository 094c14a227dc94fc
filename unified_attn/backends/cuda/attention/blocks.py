"""The host's side of `cuda/attention/blocks.cuh`: the order of the blocks, for kernels with one for each tile."""

import ctypes

from ....dtypes import itemsize
from .passes import ceil_div, token_tiles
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
    return _order(pipeline, problem.heads, problem.q_len, tile, ceil_div(read, problem.group))


def key_order(pipeline: Pipeline, tile: int) -> BlockOrder:
    """For blocks that own `tile` keys, and pass over q, dout and the sums for dq of their group of heads."""
    problem = pipeline.problem
    row = (problem.head_dim + problem.value_dim) * itemsize(problem.dtype) + 4 * problem.head_dim
    return _order(pipeline, problem.kv_heads, problem.kv_len, tile, problem.group * problem.q_len * row)


def _order(pipeline: Pipeline, heads: int, tokens: int, tile: int, bytes_per_head: int) -> BlockOrder:
    problem = pipeline.problem
    cache = pipeline.gpu.device.l2_bytes // 2  # large caches come in two halves, which each keep a copy
    if problem.packed:
        tiles, bytes_per_head = token_tiles(pipeline, tokens, tile), ceil_div(bytes_per_head, problem.batch)
    else:
        tiles, heads = ceil_div(tokens, tile), heads * problem.batch
    sections = ceil_div(heads, max(cache // bytes_per_head, 1))
    return BlockOrder(tiles, heads, ceil_div(heads, sections))

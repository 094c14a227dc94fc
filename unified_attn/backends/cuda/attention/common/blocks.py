"""The order of the blocks, for kernels with one for each tile (`cuda/attention/common/blocks.cuh`)."""

from typing import NamedTuple

from .....dtypes import itemsize
from .....integers import ceil_div
from .....problems import AttentionProblem
from ...device import Device
from ...structs import Argument
from .arguments import BLOCK_ORDER


class BlockOrder(NamedTuple):
    tiles: int  # of one head
    heads: int  # of the whole batch
    together: int  # heads whose tiles run side by side

    @property
    def blocks(self) -> int:
        return self.tiles * self.heads

    @property
    def argument(self) -> Argument:
        return Argument(BLOCK_ORDER, self)


def heads_and_tiles(problem: AttentionProblem, owns_keys: bool, tile: int) -> tuple[int, int]:
    """The heads of the whole batch, and the tiles of keys or queries in each.

    Packed sequences share their heads, whose tiles are counted as `locate_tile` in `sequence.cuh` does.
    """
    heads, tokens = (problem.kv_heads, problem.kv_len) if owns_keys else (problem.heads, problem.q_len)
    if problem.packed:
        return heads, tokens // tile + problem.batch + 1
    return heads * problem.batch, ceil_div(tokens, tile)


def query_order(problem: AttentionProblem, device: Device, tile: int) -> BlockOrder:
    """For blocks that own `tile` queries and read all keys and values of their head."""
    read = problem.kv_len * (problem.head_dim + problem.value_dim) * itemsize(problem.dtype)
    return _order(problem, device, tile, ceil_div(read, problem.group), owns_keys=False)


def key_order(problem: AttentionProblem, device: Device, tile: int) -> BlockOrder:
    """For blocks that own `tile` keys, and pass over q, dout and the sums for dq of their group of heads."""
    row = (problem.head_dim + problem.value_dim) * itemsize(problem.dtype) + 4 * problem.head_dim
    return _order(problem, device, tile, problem.group * problem.q_len * row, owns_keys=True)


def _order(problem: AttentionProblem, device: Device, tile: int, bytes_per_head: int, owns_keys: bool) -> BlockOrder:
    cache = device.l2_bytes // 2  # large caches come in two halves, which each keep a copy
    heads, tiles = heads_and_tiles(problem, owns_keys, tile)
    if problem.packed:
        bytes_per_head = ceil_div(bytes_per_head, problem.batch)
    sections = ceil_div(heads, max(cache // bytes_per_head, 1))
    return BlockOrder(tiles, heads, ceil_div(heads, sections))

"""The kernels that need no tensor cores. They serve whatever no other family does."""

from .....errors import UnsupportedError
from .....problems import AttentionProblem
from ...device import Device
from ..common.blocks import key_order, query_order
from ..common.builder import AttentionBuilder, Summary
from ..passes.lse_residuals import add_lse_residuals
from ..passes.score_gradients import add_score_gradients
from ..passes.spans_and_delta import add_delta, add_walk_passes

_THREADS = 256  # as in simt/tiles.cuh
_BLOCKS_PER_SM = 2  # that fit at once


def serves(problem: AttentionProblem, device: Device) -> bool:
    return True


def _rows(problem: AttentionProblem) -> int:
    """As many as leave a thread 64 sums. float64 always has the fewest, to stay within 48 KB of shared memory."""
    dim = max(problem.head_dim, problem.value_dim)
    return 16 if dim > 512 or problem.dtype == "float64" else 32 if dim > 256 else 64


def build(builder: AttentionBuilder) -> Summary:
    problem = builder.problem
    if problem.tiles and not problem.backward:
        dims = f"{problem.dtype} with head dims {problem.head_dim} and {problem.value_dim}"
        raise UnsupportedError(f"on {builder.device.name}, the kernel for {dims} has fixed tiles: leave tiles out")
    add_walk_passes(builder)
    if problem.backward:
        add_lse_residuals(builder)
        add_delta(builder)
        add_score_gradients(builder)
    add_kernel(builder)
    return Summary("plain")


def add_kernel(builder: AttentionBuilder, after_f16x2: bool = False) -> None:
    """`after_f16x2` it does only the heads that float32's kernels on tensor cores could not."""
    problem, rows = builder.problem, _rows(builder.problem)
    direction = "backward" if problem.backward else "forward"
    module = builder.module(f"simt/{direction}.cu", HEAD_DIM=problem.head_dim, VALUE_DIM=problem.value_dim, ROWS=rows)
    by_query, by_key = query_order(problem, builder.device, rows), key_order(problem, builder.device, rows)
    tiles = by_query.blocks + 2 * by_key.blocks * problem.backward
    blocks = min(tiles, _BLOCKS_PER_SM * builder.device.sms) if after_f16x2 else tiles
    orders = [by_key.argument, by_query.argument] if problem.backward else [by_query.argument]
    builder.with_params(module, f"simt_{direction}", blocks, _THREADS, orders, early=True)

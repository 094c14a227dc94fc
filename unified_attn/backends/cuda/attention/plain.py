"""The kernels that need no tensor cores. They serve whatever no other family does."""

from ....errors import UnsupportedError
from ....problems import AttentionProblem
from ...base import Launch
from ..device import Device
from .bias_gradient import add_bias_gradient
from .blocks import key_order, query_order
from .passes import add_delta, add_mask_spans
from .pipeline import Pipeline
from .residuals import add_lse_residuals

_THREADS = 256  # as in plain_tiles.cuh
_BLOCKS_PER_SM = 2  # that fit at once


def serves(problem: AttentionProblem, device: Device) -> bool:
    return True


def _rows(problem: AttentionProblem) -> int:
    """As many as leave a thread 64 sums. float64 always has the fewest, to stay within 48 KB of shared memory."""
    dim = max(problem.head_dim, problem.value_dim)
    return 16 if dim > 512 or problem.dtype == "float64" else 32 if dim > 256 else 64


def build(pipeline: Pipeline) -> Launch:
    problem = pipeline.problem
    if problem.tiles and not problem.backward:
        dims = f"{problem.dtype} with head dims {problem.head_dim} and {problem.value_dim}"
        raise UnsupportedError(f"on {pipeline.gpu.device.name}, the kernel for {dims} has fixed tiles: leave tiles out")
    add_mask_spans(pipeline)
    if problem.backward:
        add_lse_residuals(pipeline)
        add_delta(pipeline)
        add_bias_gradient(pipeline)
    add_kernel(pipeline)
    return pipeline.launch("plain")


def add_kernel(pipeline: Pipeline, after_split: bool = False) -> None:
    """`after_split` it does only the heads that float32's kernels on tensor cores could not."""
    problem, rows = pipeline.problem, _rows(pipeline.problem)
    direction = "backward" if problem.backward else "forward"
    name = f"simt_{direction}"
    module = pipeline.module(f"simt/{direction}.cu", HEAD_DIM=problem.head_dim, VALUE_DIM=problem.value_dim, ROWS=rows)
    by_query, by_key = query_order(pipeline, rows), key_order(pipeline, rows)
    tiles = by_query.blocks + 2 * by_key.blocks * problem.backward
    blocks = min(tiles, _BLOCKS_PER_SM * pipeline.gpu.device.sms) if after_split else tiles
    pipeline.kernel(module, name, blocks, _THREADS, [by_key, by_query] if problem.backward else [by_query], early=True)

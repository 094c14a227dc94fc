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
    add_kernels(pipeline)
    return pipeline.launch("plain")


def add_kernels(pipeline: Pipeline) -> None:
    """After `add_split` they do only the heads that it has flagged."""
    problem, rows = pipeline.problem, _rows(pipeline.problem)
    source = "plain_backward.cu" if problem.backward else "plain_forward.cu"
    module = pipeline.module(source, HEAD_DIM=problem.head_dim, VALUE_DIM=problem.value_dim, ROWS=rows)
    by_query, by_key = query_order(pipeline, rows), key_order(pipeline, rows)
    backward = {"plain_dq": by_query, "plain_dk": by_key, "plain_dv": by_key}
    for name, order in (backward if problem.backward else {"plain_forward": by_query}).items():
        pipeline.kernel(module, name, order.blocks, _THREADS, [order])

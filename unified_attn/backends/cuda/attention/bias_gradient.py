"""The gradient of the bias, which every kernel family leaves to `cuda/attention/passes/bias_gradient.cu`."""

import ctypes
import math

from ....dtypes import HALVES, accumulator
from ....integers import ceil_div
from .pipeline import Pipeline

_COLUMNS = 64
_BLOCKS_PER_SM = 4  # about as many as run at once


class _Shares(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int32 * 4) for name in ("owned", "summed")),
        *((name, ctypes.c_int32) for name in ("count", "queries", "keys")),
        ("partial", ctypes.c_uint64),
    )


def add_bias_gradient(pipeline: Pipeline) -> None:
    """Add the result `dbias`, if it is wanted. This comes after `add_mask_spans` and `add_delta`."""
    problem, device = pipeline.problem, pipeline.gpu.device
    if not problem.wants_dbias:
        return
    bias = problem.operands.bias
    tensor_cores = problem.dtype in HALVES and device.arch >= 80
    rows = 16 if problem.dtype == "float64" else 64  # to stay within 48 KB of shared memory
    threads = 128 if tensor_cores else 256

    tiles = (problem.batch, problem.heads, ceil_div(problem.q_len, rows), ceil_div(problem.kv_len, _COLUMNS))
    owned = (*bias.shape[:2], ceil_div(bias.shape[2], rows), ceil_div(bias.shape[3], _COLUMNS))
    summed = tuple(whole // part for whole, part in zip(tiles, owned, strict=True))
    count = min(math.prod(summed), ceil_div(_BLOCKS_PER_SM * device.sms, math.prod(owned)))
    shares = _Shares(owned, summed, count, *bias.shape[2:])

    module = pipeline.module(
        "passes/bias_gradient.cu",
        HEAD_DIM=problem.head_dim,
        VALUE_DIM=problem.value_dim,
        TENSOR_CORES=tensor_cores,
        ROWS=rows,
        THREADS=threads,
    )
    pipeline.result("dbias", bias.shape, bias.dtype, pipeline.params.dbias, "data")
    pipeline.kernel(module, "bias_gradient", count * math.prod(owned), threads, [shares])
    if count > 1:
        pipeline.scratch((count, *bias.shape), accumulator(problem.dtype), shares, "partial")
        pipeline.kernel(module, "sum_shares", ceil_div(math.prod(bias.shape), threads), threads, [shares])

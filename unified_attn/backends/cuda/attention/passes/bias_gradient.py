"""The gradient of the bias, which every kernel family leaves to `cuda/attention/passes/bias_gradient.cu`."""

import math

from .....dtypes import HALVES, accumulator
from .....integers import ceil_div
from ..common.arguments import SHARES
from ..common.builder import AttentionBuilder

_COLUMNS = 64
_BLOCKS_PER_SM = 4  # about as many as run at once


def add_bias_gradient(builder: AttentionBuilder) -> None:
    """Add the result `dbias`, if it is wanted. This comes after `add_mask_spans` and `add_delta`."""
    problem, device = builder.problem, builder.device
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
    partial = builder.workspace((count, *bias.shape), accumulator(problem.dtype)) if count > 1 else None
    shares = SHARES(owned=owned, summed=summed, count=count, queries=bias.shape[2], keys=bias.shape[3], partial=partial)

    module = builder.module(
        "passes/bias_gradient.cu",
        HEAD_DIM=problem.head_dim,
        VALUE_DIM=problem.value_dim,
        TENSOR_CORES=tensor_cores,
        ROWS=rows,
        THREADS=threads,
    )
    builder.params["dbias"] = builder.result_view("dbias", bias.shape, bias.dtype)
    builder.with_params(module, "bias_gradient", count * math.prod(owned), threads, [shares])
    if count > 1:
        builder.with_params(module, "sum_shares", ceil_div(math.prod(bias.shape), threads), threads, [shares])

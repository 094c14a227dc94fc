"""The pass that splits float32 operands into float16 parts for the tensor cores (`cuda/attention/split.cu`)."""

import ctypes

from ....problems import dense_strides
from .blocks import key_order, query_order
from .mma_tiles import SPLIT_TOKENS
from .params import Strided
from .passes import ceil_div
from .pipeline import Pipeline

_THREADS = 512  # which leaves a thread 64 elements of the widest tile


class _Input(ctypes.Structure):
    _fields_ = (("parts", Strided), ("units", Strided))


class Inputs(ctypes.Structure):
    _fields_ = tuple((name, _Input) for name in ("q", "k", "v", "dout"))


def add_split(pipeline: Pipeline) -> Inputs:
    """Returns the kernel argument that says where the parts are."""
    problem, inputs = pipeline.problem, Inputs()
    by_key, by_query = key_order(pipeline, SPLIT_TOKENS), query_order(pipeline, SPLIT_TOKENS)
    orders = {"k": by_key, "v": by_key, "q": by_query} | ({"dout": by_query} if problem.backward else {})
    for name in orders:
        *rows, dim = getattr(problem.operands, name).shape
        split = getattr(inputs, name)
        for array, columns, dtype in ((split.parts, 2 * 8 * ceil_div(dim, 8), "float16"), (split.units, 1, "float32")):
            array.strides[:] = dense_strides((*rows, columns))
            pipeline.scratch((*rows, columns), dtype, array, "data")
    module = pipeline.module("split.cu", HEAD_DIM=problem.head_dim, VALUE_DIM=problem.value_dim, THREADS=_THREADS)
    pipeline.kernel(
        module, "split", sum(order.blocks for order in orders.values()), _THREADS, [by_key, by_query, inputs]
    )
    return inputs

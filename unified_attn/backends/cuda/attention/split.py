"""The pass that converts float32 operands to f16x2 (`cuda/attention/passes/to_f16x2.cu`)."""

import ctypes

from ....integers import ceil_div
from ....problems import dense_strides
from .blocks import key_order, query_order
from .mma_tiles import SPLIT_TOKENS
from .params import Strided
from .pipeline import Pipeline

_THREADS = 512  # which leaves a thread 64 elements of the widest tile
_NOTE_WORDS = 17  # of `HeadNotes`


class _Input(ctypes.Structure):
    _fields_ = (("parts", Strided), ("units", Strided))


class Inputs(ctypes.Structure):
    _fields_ = tuple((name, _Input) for name in ("q", "k", "v", "dout"))


def part_columns(dim: int) -> int:
    """As in operands.cuh."""
    multiple = 8 if dim <= 32 else 64
    return ceil_div(dim, multiple) * multiple


def add_split(pipeline: Pipeline, for_wgmma: bool = False) -> Inputs:
    """Returns the kernel argument that locates the parts. The plain kernel must follow, for what it cannot split."""
    problem, inputs = pipeline.problem, Inputs()
    by_key, by_query = key_order(pipeline, SPLIT_TOKENS), query_order(pipeline, SPLIT_TOKENS)
    splits_q = problem.backward or not for_wgmma  # that forward kernel splits its own
    for name in ("k", "v", *["q"] * splits_q, *["dout"] * problem.backward):
        *rows, dim = getattr(problem.operands, name).shape
        split = getattr(inputs, name)
        for array, columns, dtype in ((split.parts, 2 * part_columns(dim), "float16"), (split.units, 1, "float32")):
            array.strides[:] = dense_strides((*rows, columns))
            pipeline.scratch((*rows, columns), dtype, array, "data")
    heads = (problem.batch + problem.packed) * problem.kv_heads
    pipeline.scratch((1 + heads, _NOTE_WORDS), "int32", pipeline.params, "head_notes", cleared=True)
    blocks = 2 * by_key.blocks + (1 + problem.backward) * by_query.blocks
    module = pipeline.module(
        "passes/to_f16x2.cu",
        HEAD_DIM=problem.head_dim,
        VALUE_DIM=problem.value_dim,
        THREADS=_THREADS,
        NOTES_CHANNELS=for_wgmma,
    )
    pipeline.kernel(module, "to_f16x2", blocks, _THREADS, [by_key, by_query, inputs])
    return inputs

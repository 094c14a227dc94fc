"""Results over separate runs of keys, and the kernel that merges them (`cuda/merge.cu`)."""

import ctypes
import math
from collections.abc import Callable
from ctypes import c_int32, c_int64, c_uint64
from typing import TYPE_CHECKING

from ....integers import ceil_div
from ....problems import dense_strides
from ..compiler import Module
from .params import Strided
from .pipeline import Pipeline

if TYPE_CHECKING:
    from ..driver import Gpu

_THREADS = 256


class Parts(ctypes.Structure):
    _fields_ = (("outs", c_uint64), ("lses", c_uint64), ("residuals", c_uint64), ("rows", c_int64))


class MergeParams(ctypes.Structure):
    _fields_ = (
        *((name, Strided) for name in ("outs", "dout", "result")),
        *((name, c_uint64) for name in ("lses", "residuals", "dlse", "result_lse")),
        *((name, c_int64) for name in ("part_stride", "rows", "heads", "tokens")),
        *((name, c_int32) for name in ("parts", "dim")),
    )


def merge_kernel(
    gpu: "Gpu", name: str, params: MergeParams, dtype: str, part_dtype: str, width: int
) -> Callable[[int], None]:
    """`width` elements are read at once."""
    lanes = 8 if part_dtype == dtype else 16  # at full width, a row of 64 elements
    module = Module.of("merge.cu", Element=dtype, PartElement=part_dtype, WIDTH=width, LANES=lanes)
    return gpu.kernel(module, name, ceil_div(params.rows * lanes, _THREADS), _THREADS, (params,), early=True)


def reserve_parts(pipeline: Pipeline, splits: int) -> Parts:
    """Workspace for each run's `out` and `lse`, if there is more than one run."""
    problem = pipeline.problem
    parts = Parts(rows=math.prod(problem.operands.q.shape[:3]))
    if splits > 1:
        pipeline.scratch((splits, parts.rows, problem.value_dim), "float32", parts, "outs")
        pipeline.scratch((splits, parts.rows), "float32", parts, "lses")
        pipeline.scratch((splits, parts.rows), "float32", parts, "residuals")
    return parts


def add_merge(pipeline: Pipeline, parts: Parts, splits: int) -> None:
    if splits == 1:
        return
    problem, call = pipeline.problem, pipeline.params
    params = MergeParams(
        rows=parts.rows, heads=problem.heads, tokens=problem.q_len, parts=splits, dim=problem.value_dim
    )
    params.part_stride, *strides = dense_strides((splits, *problem.operands.q.shape[:3], problem.value_dim))
    params.outs.strides[:], params.result.strides = strides, call.out.strides
    launch = merge_kernel(pipeline.gpu, "merge_forward", params, problem.dtype, "float32", width=4)

    def merge(stream: int) -> None:
        params.outs.data, params.lses, params.residuals = parts.outs, parts.lses, parts.residuals
        params.result.data, params.result_lse = call.out.data, call.lse
        launch(stream)

    pipeline.step(merge)

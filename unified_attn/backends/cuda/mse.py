"""Mean squared error on CUDA (`cuda/mse.cu`)."""

import ctypes
from ctypes import c_double, c_int32, c_int64, c_uint64
from typing import TYPE_CHECKING

from ...arrays import Library
from ...dtypes import accumulator, itemsize
from ...integers import ceil_div
from ...problems import MseProblem
from ..base import Launch
from .compiler import Module
from .packets import packet_width, strides_of
from .program import Program

if TYPE_CHECKING:
    from .driver import Gpu

_THREADS = 256
_ITEMS = 4  # packets of each input that a thread has in flight: 2 is slower, by 1%
_MAX_PARTIALS = 4096  # several waves of blocks on any GPU, and still little work for the one block that adds them up
_ONE_BLOCK_TILES = 8  # up to here one block is done sooner than a second kernel is launched


class _Line(ctypes.Structure):
    _fields_ = (("data", c_uint64), ("stride", c_int64))


class _Params(ctypes.Structure):
    _fields_ = (
        *((name, _Line) for name in ("pred", "target", "dloss")),
        ("out", c_uint64),
        ("partials", c_uint64),
        ("count", c_int64),
        ("scale", c_double),
        ("blocks", c_int32),
    )


def prepare(problem: MseProblem, library: Library, gpu: "Gpu") -> Launch:
    specs, wide = problem.operands, accumulator(problem.dtype)
    (count,) = specs.pred.shape
    sums = problem.reduction != "none" and not problem.backward
    dtype = wide if sums else specs.pred.dtype if problem.backward else problem.dtype
    dloss_varies = problem.backward and strides_of(specs.dloss) != (0,)
    width = packet_width(specs.pred, specs.target, specs.dloss if dloss_varies else None)
    width = width if sums else min(width, 16 // itemsize(dtype))
    module = Module.of(
        "mse.cu",
        Pred=specs.pred.dtype,
        Target=specs.target.dtype,
        Dloss=specs.dloss.dtype if problem.backward else wide,
        Result=dtype,
        SUMS=sums,
        BACKWARD=problem.backward,
        DLOSS_VARIES=dloss_varies,
        WIDTH=width,
        ITEMS=_ITEMS,
        THREADS=_THREADS,
    )

    blocks = ceil_div(count, _THREADS * _ITEMS * width)
    if sums:
        blocks = 1 if blocks <= _ONE_BLOCK_TILES else min(blocks, _MAX_PARTIALS)
    scale = (2 if problem.backward else 1) / (count if problem.reduction == "mean" else 1)
    params = _Params(count=count, scale=scale, blocks=blocks)
    pred, target, dloss = params.pred, params.target, params.dloss
    for line, spec in zip((pred, target, dloss), filter(None, specs), strict=False):
        (line.stride,) = strides_of(spec)
    name = "sum_squares" if sums else "elementwise"
    program = Program(specs, 1, library, gpu)
    program.bind(pred=(pred, "data"), target=(target, "data"), dloss=(dloss, "data"))
    program.allocate(0, () if sums else (count,), dtype, (params, "out"))
    program.step(gpu.kernel(module, name, blocks, _THREADS, (params,)))
    if sums and blocks > 1:
        program.scratch((blocks,), "float64", params, "partials")
        program.step(gpu.kernel(module, "sum_partials", 1, _THREADS, (params,), early=True))
    return program.finish(f"mse_{name}", wide)

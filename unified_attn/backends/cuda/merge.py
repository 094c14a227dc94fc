"""`merge_attention` on CUDA (`cuda/merge.cu`)."""

import ctypes
import math
from typing import TYPE_CHECKING

from ...arrays import Library
from ...dtypes import accumulator
from ...integers import ceil_div
from ...problems import MergeProblem, dense_strides
from ..base import Launch
from .attention.params import Strided
from .compiler import Module
from .packets import packet_width, strides_of
from .program import Program

if TYPE_CHECKING:
    from .driver import Gpu

_THREADS, _LANES = 256, 8  # at full width, eight lanes hold a row of 64 elements


class MergeParams(ctypes.Structure):
    _fields_ = (
        *((name, Strided) for name in ("outs", "dout", "result")),
        *((name, ctypes.c_uint64) for name in ("lses", "dlse", "result_lse")),
        *((name, ctypes.c_int64) for name in ("part_stride", "rows", "heads", "tokens")),
        *((name, ctypes.c_int32) for name in ("parts", "dim")),
    )


def prepare(problem: MergeProblem, library: Library, gpu: "Gpu") -> Launch:
    specs, wide = problem.operands, accumulator(problem.dtype)
    parts, batch, heads, tokens, dim = specs.outs.shape
    rows, token_major = batch * heads * tokens, problem.token_major and not problem.backward
    params = MergeParams(rows=rows, heads=heads, tokens=tokens, parts=parts, dim=dim)
    params.part_stride, params.outs.strides = strides_of(specs.outs)[0], strides_of(specs.outs)[1:]
    params.result.strides = dense_strides(specs.outs.shape[1:], token_major)
    if problem.backward:
        params.dout.strides = strides_of(specs.dout)

    width = math.gcd(packet_width(specs.outs, specs.dout), dim)
    name = "merge_backward" if problem.backward else "merge_forward"
    shape = specs.outs.shape if problem.backward else specs.outs.shape[1:]
    program = Program(specs, 2, library, gpu)
    program.bind(outs=(params.outs, "data"), lses=(params, "lses"), dout=(params.dout, "data"), dlse=(params, "dlse"))
    program.allocate(0, shape, problem.dtype, (params.result, "data"), token_major)
    program.allocate(1, shape[:-1], wide, (params, "result_lse"))
    module = Module.of("merge.cu", Element=problem.dtype, WIDTH=width, LANES=_LANES)
    program.step(gpu.kernel(module, name, ceil_div(rows * _LANES, _THREADS), _THREADS, (params,), early=True))
    return program.finish(name, wide)

"""`merge_attention` on CUDA (`cuda/merge.cu`)."""

import ctypes
import math
from ctypes import c_int32, c_int64, c_uint64
from typing import TYPE_CHECKING, Any

from ...arrays import Library
from ...dtypes import accumulator
from ...problems import MergeOperands, MergeProblem, dense_strides
from ..base import Launch
from .attention.params import Strided
from .attention.passes import ceil_div
from .compiler import Module
from .packets import packet_width, strides_of

if TYPE_CHECKING:
    from .driver import Gpu

_THREADS = 256
_LANES = 8  # a cache line of packets, and a whole row of 64 halves


class _Params(ctypes.Structure):
    _fields_ = (
        *((name, Strided) for name in ("outs", "dout", "result")),
        *((name, c_uint64) for name in ("lses", "dlse", "result_lse")),
        *((name, c_int64) for name in ("part_stride", "rows", "heads", "tokens")),
        *((name, c_int32) for name in ("parts", "dim")),
    )


def prepare(problem: MergeProblem, library: Library, gpu: "Gpu") -> Launch:
    specs, wide = problem.operands, accumulator(problem.dtype)
    parts, batch, heads, tokens, dim = specs.outs.shape
    rows, token_major = batch * heads * tokens, problem.token_major and not problem.backward
    params = _Params(rows=rows, heads=heads, tokens=tokens, parts=parts, dim=dim)
    params.part_stride, params.outs.strides = strides_of(specs.outs)[0], strides_of(specs.outs)[1:]
    params.result.strides = dense_strides(specs.outs.shape[1:], token_major)
    if problem.backward:
        params.dout.strides = strides_of(specs.dout)

    width = math.gcd(packet_width(specs.outs, specs.dout), dim)
    module = Module.of("merge.cu", Element=problem.dtype, WIDTH=width, LANES=_LANES)
    name = "merge_backward" if problem.backward else "merge_forward"
    launch = gpu.kernel(module, name, ceil_div(rows * _LANES, _THREADS), _THREADS, (params,))
    shape = specs.outs.shape if problem.backward else specs.outs.shape[1:]
    allocate, allocate_lse = library.allocator(shape, problem.dtype, token_major), library.allocator(shape[:-1], wide)

    def run(operands: MergeOperands) -> tuple[Any, Any]:
        results = allocate(), allocate_lse()
        addresses = (0 if x is None else library.address(x) for x in (*operands, *results))
        params.outs.data, params.lses, params.dout.data, params.dlse, params.result.data, params.result_lse = addresses
        launch(library.stream())
        return results

    return Launch(run, name, wide, by_address=True)

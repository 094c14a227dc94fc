"""`merge_attention` on CUDA (`cuda/merge.cu`)."""

import math
from typing import TYPE_CHECKING, Any

from ...arrays import Library
from ...dtypes import accumulator
from ...problems import MergeOperands, MergeProblem, dense_strides
from ..base import Launch
from .attention.parts import MergeParams, merge_kernel
from .packets import packet_width, strides_of

if TYPE_CHECKING:
    from .driver import Gpu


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
    launch = merge_kernel(gpu, name, params, problem.dtype, width)
    shape = specs.outs.shape if problem.backward else specs.outs.shape[1:]
    allocate, allocate_lse = library.allocator(shape, problem.dtype, token_major), library.allocator(shape[:-1], wide)

    def run(operands: MergeOperands) -> tuple[Any, Any]:
        results = allocate(), allocate_lse()
        addresses = (0 if x is None else library.address(x) for x in (*operands, *results))
        params.outs.data, params.lses, params.dout.data, params.dlse, params.result.data, params.result_lse = addresses
        launch(library.stream())
        return results

    return Launch(run, name, wide, by_address=True)

"""`merge_attention` on CUDA (`cuda/merge.cu`)."""

import math

from ...dtypes import accumulator
from ...integers import ceil_div
from ...problems import MergeProblem, dense_strides
from .builder import PlanBuilder
from .compiler import Module
from .device import Device
from .packets import packet_width, strides_of
from .plan import LaunchPlan, View
from .structs import Struct, strided

_THREADS, _LANES = 256, 8  # at full width, eight lanes hold a row of 64 elements

_PARAMS = Struct(
    "Params",
    outs=strided("Element"),
    dout=strided("Element"),
    result=strided("Element"),  # out, or the first part of douts
    lses="const Wide*",
    dlse="const Wide*",
    result_lse="Wide*",  # lse, or dlses
    **dict.fromkeys(("part_stride", "rows", "heads", "tokens"), "i64"),
    parts="int",
    dim="int",
)


def plan(problem: MergeProblem, device: Device) -> LaunchPlan:
    specs, wide = problem.operands, accumulator(problem.dtype)
    parts, batch, heads, tokens, dim = specs.outs.shape
    rows, token_major = batch * heads * tokens, problem.token_major and not problem.backward
    shape = specs.outs.shape if problem.backward else specs.outs.shape[1:]
    builder, (part_stride, *strides) = PlanBuilder(specs, 2, device), strides_of(specs.outs)
    result = builder.result(0, shape, problem.dtype, token_major)
    params = _PARAMS(
        outs=View(builder.operand("outs"), tuple(strides)),
        dout=specs.dout and View(builder.operand("dout"), strides_of(specs.dout)),
        result=View(result, dense_strides(specs.outs.shape[1:], token_major)),
        lses=builder.operand("lses"),
        dlse=builder.operand("dlse"),
        result_lse=builder.result(1, shape[:-1], wide),
        part_stride=part_stride,
        rows=rows,
        heads=heads,
        tokens=tokens,
        parts=parts,
        dim=dim,
    )
    width = math.gcd(packet_width(specs.outs, specs.dout), dim)
    name = "merge_backward" if problem.backward else "merge_forward"
    module = Module.of("merge.cu", _PARAMS, Element=problem.dtype, WIDTH=width, LANES=_LANES)
    builder.kernel(module, name, ceil_div(rows * _LANES, _THREADS), _THREADS, [params], early=True)
    return builder.finish(name, wide)

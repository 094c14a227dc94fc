"""Quantizing on CUDA (`cuda/quantize.cu`)."""

from ...integers import ceil_div, power_of_two_from
from ...problems import KV_BITS, QuantizeProblem
from .builder import PlanBuilder
from .compiler import Module
from .device import Device
from .packets import strides_of
from .plan import LaunchPlan
from .structs import Struct

_THREADS = 256
_RUN = 8  # as in quantize.cu

_PARAMS = Struct(
    "Params",
    x="const Element*",
    data="u8*",
    scales="Scale*",
    biases="Scale*",
    row_stride="i64",
    column_stride="i64",
    groups="i64",  # of all rows
    per_row="int",
    size="int",  # of a group
)


def plan(problem: QuantizeProblem, device: Device) -> LaunchPlan:
    x, size, bits, is_fp8 = problem.operands.x, problem.group_size, KV_BITS[problem.format], problem.format == "fp8"
    (rows, dim), (row_stride, column_stride) = x.shape, strides_of(x)
    lanes, scales = min(power_of_two_from(ceil_div(size, _RUN)), 32), (rows, dim // size)
    builder = PlanBuilder(problem.operands, 3, device)
    params = _PARAMS(
        x=builder.operand("x"),
        data=builder.result(0, (rows, dim), "uint8")
        if is_fp8
        else builder.result(0, (rows, dim * bits // 32), "int32"),
        scales=builder.result(1, scales, "float32" if is_fp8 else problem.dtype),
        biases=None if is_fp8 else builder.result(2, scales, problem.dtype),
        row_stride=row_stride,
        column_stride=column_stride,
        groups=rows * scales[1],
        per_row=scales[1],
        size=size,
    )
    shape = {"LANES": lanes, "PACKETS": ceil_div(size, lanes * _RUN), "THREADS": _THREADS}
    module = Module.of("quantize.cu", _PARAMS, Element=problem.dtype, FP8=is_fp8, BITS=bits, **shape)
    builder.kernel(module, "quantize", ceil_div(rows * scales[1] * lanes, _THREADS), _THREADS, [params])
    return builder.finish(f"quantize_{problem.format}", "float32")

"""Mean squared error on CUDA (`cuda/mse.cu`)."""

from typing import Any

from ...dtypes import accumulator, itemsize
from ...integers import ceil_div
from ...problems import MseProblem
from .builder import PlanBuilder
from .compiler import Module
from .device import Device
from .packets import packet_width, strides_of
from .plan import LaunchPlan
from .structs import Struct

_THREADS = 256
_ITEMS = 4  # packets of each input that a thread has in flight: 2 is slower, by 1%
_MAX_PARTIALS = 4096  # several waves of blocks on any GPU, and still little work for the one block that adds them up
_ONE_BLOCK_TILES = 8  # up to here one block is done sooner than a second kernel is launched


def _line(element: str) -> Struct:
    return Struct(f"Line<{element}>", data="T*", stride="i64")


_PARAMS = Struct(
    "Params",
    pred=_line("Pred"),
    target=_line("Target"),
    dloss=_line("Dloss"),
    out="Result*",
    partials="double*",  # one for each block of sum_squares
    count="i64",
    scale="double",
    blocks="int",
)


def plan(problem: MseProblem, device: Device) -> LaunchPlan:
    specs, wide = problem.operands, accumulator(problem.dtype)
    (count,) = specs.pred.shape
    sums = problem.reduction != "none" and not problem.backward
    dtype = wide if sums else specs.pred.dtype if problem.backward else problem.dtype
    dloss_varies = problem.backward and strides_of(specs.dloss) != (0,)
    width = packet_width(specs.pred, specs.target, specs.dloss if dloss_varies else None)
    width = width if sums else min(width, 16 // itemsize(dtype))
    module = Module.of(
        "mse.cu",
        _PARAMS,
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
    builder, in_two_kernels = PlanBuilder(specs, 1, device), sums and blocks > 1
    lines: dict[str, Any] = {
        name: (builder.operand(name), *strides_of(spec)) for name, spec in specs._asdict().items() if spec
    }
    params = _PARAMS(
        **lines,
        out=builder.result(0, () if sums else (count,), dtype),
        partials=builder.workspace((blocks,), "float64") if in_two_kernels else None,
        count=count,
        scale=(2 if problem.backward else 1) / (count if problem.reduction == "mean" else 1),
        blocks=blocks,
    )
    name = "sum_squares" if sums else "elementwise"
    builder.kernel(module, name, blocks, _THREADS, [params])
    if in_two_kernels:
        builder.kernel(module, "sum_partials", 1, _THREADS, [params], early=True)
    return builder.finish(f"mse_{name}", wide)

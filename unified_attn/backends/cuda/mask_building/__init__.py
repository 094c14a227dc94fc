"""Building a mask from a function on CUDA (`cuda/masks/build.cu`)."""

import functools
import math
from typing import Any

from ....errors import UnsupportedError
from ....integers import ceil_div
from ....problems import BIT_BLOCK, MaskBuildingProblem
from ..builder import PlanBuilder
from ..compiler import Module
from ..device import Device
from ..plan import LaunchPlan, Operand, Scalar
from ..structs import Struct
from .function import generated

_TILE = 16  # rows and columns of the table that a thread block bounds
_THREADS = 128
_WARPS_PER_SM = 256  # a few waves of them: undecided blocks lie side by side, and a warp takes its own one by one
_MOST_ARGUMENT_BYTES = 4096
_MOST_ENTRIES = 2**30  # of the table, whose offsets are ints


@functools.lru_cache(256)  # modules compare their structs by identity
def _params(function: Struct) -> Struct:
    return Struct(
        "Params",
        blocks="int*",
        bits="u8*",
        count="int*",  # of the partly visible blocks. Without it, each block has the bits of its own index
        heads="int",  # this and the next three are the table's
        rows="int",
        columns="int",
        entries="u32",
        per_warp="int",
        keep=function,
    )


def plan(problem: MaskBuildingProblem, device: Device) -> LaunchPlan:
    (batch, heads, rows, columns), entries = problem.table, math.prod(problem.table)
    function = generated(problem.graph, problem.arrays, problem.integers, problem.reals)
    struct = _params(function.struct)
    if struct.size > _MOST_ARGUMENT_BYTES or entries > _MOST_ENTRIES:
        raise UnsupportedError("the mask or its function is too large for the CUDA kernels")

    builder = PlanBuilder(problem.arrays, 2, device)
    keep = tuple(
        (Operand if x.name.endswith("*") else Scalar)(n) for n, x in enumerate(function.struct.fields.values())
    )
    tables: dict[str, Any]
    if problem.stage == "fill":
        tables = {"blocks": Operand(len(keep)), "bits": Operand(len(keep) + 1)}
    else:
        name, shape = ("count", (1,)) if problem.stage == "count" else ("bits", (entries, BIT_BLOCK, 2))
        tables = {"blocks": builder.result(0, problem.table, "int32"), name: builder.result(1, shape, "int32")}
    per_warp = min(ceil_div(entries, device.sms * _WARPS_PER_SM), 32)
    params = struct(**tables, heads=heads, rows=rows, columns=columns, entries=entries, per_warp=per_warp, keep=keep)
    module = Module.of("masks/build.cu", struct, TILE=_TILE, THREADS=_THREADS, **function.constants)
    if problem.stage != "fill":
        tiles = batch * heads * ceil_div(rows, _TILE) * ceil_div(columns, _TILE)
        builder.kernel(module, "bound_blocks", tiles, _TILE**2, [params])
    builder.kernel(module, "evaluate_blocks", ceil_div(entries, per_warp * _THREADS // 32), _THREADS, [params])
    return builder.finish("block_mask", "float32")

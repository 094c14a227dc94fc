"""`quantize`, on `metal/quantize.metal`."""

import numpy as np

from ...integers import ceil_div
from ...problems import KV_BITS, QuantizeProblem
from .plan import LANES, Array, Kernel, LaunchPlan, operands_of

_AFFINE = Kernel("quantize.metal", "quantize_affine")
_FP8 = Kernel("quantize.metal", "quantize_fp8")

_THREADS = 256
_MIN_LANE_QUADS = 2  # a word of int4


def plan(problem: QuantizeProblem) -> LaunchPlan:
    x, bits = operands_of(problem).x, KV_BITS[problem.format]
    rows, dim = x.shape
    groups = dim // problem.group_size
    quads = 1 << (ceil_div(problem.group_size, 4) - 1).bit_length()
    lane_quads = max(quads // LANES, _MIN_LANE_QUADS)
    team_lanes = ceil_div(quads, lane_quads)
    if problem.format == "fp8":
        kernel, biases = _FP8, None
        data, scales = Array("data", (rows, dim), "uint8"), Array("scales", (rows, 1), "float32")
    else:
        kernel, data = _AFFINE, Array("data", (rows, dim * bits // 32), "int32")
        scales, biases = (Array(name, (rows, groups), problem.dtype) for name in ("scales", "biases"))
    step = kernel.step(
        constants={
            "T": problem.dtype,
            "kBits": bits,
            "kThreads": _THREADS,
            "kTeamLanes": team_lanes,
            "kLaneQuads": lane_quads,
        },
        views={"x": x},
        outputs={"data": data, "scales": scales, "biases": biases},
        scalars={"rows": np.int64(rows), "group_size": problem.group_size},
        groups=(groups, ceil_div(rows, _THREADS // team_lanes), 1),
        threads=_THREADS,
    )
    return LaunchPlan("quantize", (step,), (data, scales, biases))

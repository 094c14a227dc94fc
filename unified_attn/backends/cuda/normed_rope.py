"""RoPE after an RMS norm of each head, on CUDA (`cuda/normed_rope.cu`)."""

import math

from ...dtypes import accumulator
from ...errors import UnsupportedError
from ...integers import ceil_div, power_of_two_from
from ...problems import NormedRopeProblem
from .builder import PlanBuilder
from .compiler import Module
from .device import Device
from .divisor import DIVISOR, divisor
from .packets import packet_width, strides_of
from .plan import LaunchPlan, View
from .rope_angles import ANGLES, BASE_PAIRS, Chunking
from .structs import Struct, strided

_THREADS, _SUMMING_THREADS, _WARP = 128, 512, 32
# With the weight's gradient, a block takes more steps, and so writes its sum less often, once there are this many.
# Neither depends on the GPU, so the order of that sum does not.
_ENOUGH_BLOCKS, _MOST_STEPS = 2048, 8

_PARAMS = Struct(
    "Params",
    x=strided("Element"),
    dy=strided("Element"),
    out=strided("Element"),
    angles=ANGLES,
    weight="const Weight*",
    dweight="Weight*",
    sums="Wide*",  # [blocks, DIM]
    eps="double",
    inner=DIVISOR,  # the groups of heads if token-major, else the tokens
    outer=DIVISOR,  # the other of the two
    **dict.fromkeys(("places", "heads", "steps", "blocks", "token_major"), "u32"),
)


def plan(problem: NormedRopeProblem, device: Device) -> LaunchPlan:
    specs, chunking, wide = problem.operands, Chunking(problem, problem.operands.dy), accumulator(problem.dtype)
    batch, heads, tokens, dim = shape = specs.x.shape
    problem.refuse_long_heads()
    if not chunking.source and chunking.turning * chunking.pairs > BASE_PAIRS:
        raise UnsupportedError(f"with norm_eps, a rotary_dim above {2 * BASE_PAIRS} needs freqs, or cos and sin")
    chunks = ceil_div(dim, chunking.packets * chunking.width)
    lanes, items = min(power_of_two_from(chunks), _WARP), ceil_div(chunks, _WARP)
    group_heads = max(chunking.heads // (items * (1 + problem.backward)), 1)  # the backward pass loads two arrays
    groups, weight = ceil_div(heads, group_heads), specs.norm_weight
    if (places := batch * tokens * groups) >= 2**31:
        raise UnsupportedError(f"with norm_eps, {batch * tokens * heads} vectors are too many: split the call")
    module = Module.of(
        "normed_rope.cu",
        _PARAMS,
        **chunking.constants(),
        Weight=weight.dtype if weight else problem.dtype,
        HAS_WEIGHT=weight is not None,
        WEIGHT_WIDTH=math.gcd(packet_width(weight), chunking.width) if weight else 1,
        WEIGHT_GRADIENT=problem.weight_grad,
        BACKWARD=problem.backward,
        DIM=dim,
        ROTARY_DIM=problem.rotary_dim,
        LANES=lanes,
        ITEMS=items,
        HEADS=group_heads,
        THREADS=_THREADS,
        SUMMING_THREADS=_SUMMING_THREADS,
    )

    turns = ceil_div(places, _THREADS // lanes)
    steps = min(max(turns // _ENOUGH_BLOCKS, 1), _MOST_STEPS) if problem.weight_grad else 1
    blocks, builder = ceil_div(turns, steps), PlanBuilder(specs, 1 + problem.backward, device)
    params = _PARAMS(
        x=View(builder.operand("x"), strides_of(specs.x)),
        dy=specs.dy and View(builder.operand("dy"), strides_of(specs.dy)),
        out=View(builder.destination(shape, problem.dtype, problem.token_major), strides_of(chunking.destination)),
        angles=chunking.angles(builder),
        weight=builder.operand("norm_weight"),
        dweight=builder.result(1, (dim,), weight.dtype) if problem.weight_grad else None,
        sums=builder.workspace((blocks, dim), wide) if problem.weight_grad else None,
        eps=problem.eps,
        inner=divisor(groups if problem.token_major else tokens),
        outer=divisor(tokens if problem.token_major else groups),
        places=places,
        heads=heads,
        steps=steps,
        blocks=blocks,
        token_major=problem.token_major,
    )
    name = "normed_rope_backward" if problem.backward else "normed_rope"
    builder.kernel(module, name, blocks, _THREADS, (params, chunking.base_turns()))
    if problem.weight_grad:
        builder.kernel(module, "sum_weight_gradient", dim, _SUMMING_THREADS, [params])
    return builder.finish(name, wide)

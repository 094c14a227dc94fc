"""RoPE on CUDA (`cuda/rope.cu`)."""

import math

from ...angles import turns_of_base
from ...dtypes import accumulator
from ...integers import ceil_div
from ...problems import SCALAR, RopeProblem, Spec, dense_strides
from .builder import PlanBuilder
from .compiler import Module
from .device import Device
from .packets import packet_width, strides_of
from .plan import LaunchPlan, View
from .structs import Argument, Array, Struct, strided

_THREADS = 128  # at about 50 registers a thread, larger blocks leave part of an SM empty
# A thread's packets, one or two from each head, share their angles. 2 reach 0.78 of a copy, 4 reach 0.98, 8 no more.
_PACKETS_IN_FLIGHT = 4
_BASE_PAIRS = 128  # half of the 4 KB that a launch can carry. A wider rotation takes several launches

_PARAMS = Struct(
    "Params",
    x=strided("Element"),
    out=strided("Element"),
    cos=strided("Source"),  # tables: [batch, 1, tokens, pairs]
    sin=strided("Source"),
    freqs="const void*",  # radians of type Source, or Turns when that is i64
    positions="const i64*",
    offsets="const i64*",
    **dict.fromkeys(("offset", "position_batch_stride", "batch", "heads", "tokens", "groups"), "i64"),
    **dict.fromkeys(("rotary_dim", "backward", "token_major"), "int"),
)
_CHUNKS = Struct("Chunks", first="int", count="int")  # those that a launch covers
_TURNS, _NO_TURNS = Array("i64", 2 * _BASE_PAIRS), Array("i64", 2)


def _turns(problem: RopeProblem, first_pair: int) -> Argument:
    """Of the pairs of one launch, where they come from `base`."""
    if problem.operands.cos or problem.operands.freqs:
        return Argument(_NO_TURNS, None)
    return Argument(_TURNS, turns_of_base(problem.base, problem.rotary_dim)[first_pair:][:_BASE_PAIRS].tobytes())


def plan(problem: RopeProblem, device: Device) -> LaunchPlan:
    specs, pairs = problem.operands, problem.rotary_dim // 2
    batch, heads, tokens, dim = shape = specs.x.shape
    destination = specs.out or Spec(shape, problem.dtype, dense_strides(shape, problem.token_major))
    width = math.gcd(packet_width(specs.x, destination), dim, problem.rotary_dim if problem.interleaved else pairs)
    packets = 1 if problem.interleaved and width > 1 else 2
    chunk_pairs, group_heads, source = packets * width // 2, _PACKETS_IN_FLIGHT // packets, specs.cos or specs.freqs
    turning = pairs // chunk_pairs
    chunks = turning + (dim - problem.rotary_dim) // width
    base_pairs = 1 if source else _BASE_PAIRS
    module = Module.of(
        "rope.cu",
        _PARAMS,
        _CHUNKS,
        Element=problem.dtype,
        Source=source.dtype if source else "int64",
        TABLES=specs.cos is not None,
        FREQS=specs.freqs is not None,
        BASE_PAIRS=base_pairs,
        INTERLEAVED=problem.interleaved,
        WIDTH=width,
        HEADS=group_heads,
        THREADS=_THREADS,
    )

    builder, groups = PlanBuilder(specs, 1, device), ceil_div(heads, group_heads)

    def table(name: str) -> View | None:
        if not specs.cos:
            return None
        first, *rest = strides_of(getattr(specs, name))
        return View(builder.operand(name), (first, 0, *rest))

    params = _PARAMS(
        x=View(builder.operand("x"), strides_of(specs.x)),
        out=View(builder.destination(shape, problem.dtype, problem.token_major), strides_of(destination)),
        cos=table("cos"),
        sin=table("sin"),
        freqs=builder.operand("freqs"),
        positions=builder.operand("positions"),
        **{"offset" if specs.offset is SCALAR else "offsets": builder.operand("offset")},
        position_batch_stride=strides_of(specs.positions)[0] if specs.positions else 0,
        batch=batch,
        heads=heads,
        tokens=tokens,
        groups=groups,
        rotary_dim=problem.rotary_dim,
        backward=problem.backward,
        token_major=problem.token_major,
    )

    starts = [0] if source else list(range(0, turning, base_pairs // chunk_pairs))
    for start, end in zip(starts, [*starts[1:], chunks], strict=True):
        blocks = ceil_div(batch * tokens * groups * (end - start), _THREADS)
        arguments = params, _CHUNKS(first=start, count=end - start), _turns(problem, start * chunk_pairs)
        builder.kernel(module, "rope", blocks, _THREADS, arguments)
    return builder.finish("rope", accumulator(problem.dtype))

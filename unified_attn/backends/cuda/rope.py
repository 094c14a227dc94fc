"""RoPE on CUDA (`cuda/rope.cu`)."""

from ...dtypes import accumulator
from ...integers import ceil_div
from ...problems import RopeProblem
from .builder import PlanBuilder
from .compiler import Module
from .device import Device
from .packets import strides_of
from .plan import LaunchPlan, View
from .rope_angles import ANGLES, BASE_PAIRS, Chunking
from .structs import Struct, strided

_THREADS = 128  # at about 50 registers a thread, larger blocks leave part of an SM empty

_PARAMS = Struct(
    "Params",
    x=strided("Element"),
    out=strided("Element"),
    angles=ANGLES,
    **dict.fromkeys(("batch", "heads", "tokens", "groups"), "i64"),
    **dict.fromkeys(("rotary_dim", "backward", "token_major"), "int"),
)
_CHUNKS = Struct("Chunks", first="int", count="int")  # those that a launch covers


def plan(problem: RopeProblem, device: Device) -> LaunchPlan:
    specs, chunking = problem.operands, Chunking(problem)
    batch, heads, tokens, dim = shape = specs.x.shape
    chunks = chunking.turning + (dim - problem.rotary_dim) // chunking.width
    module = Module.of("rope.cu", _PARAMS, _CHUNKS, **chunking.constants(), HEADS=chunking.heads, THREADS=_THREADS)

    builder, groups = PlanBuilder(specs, 1, device), ceil_div(heads, chunking.heads)
    params = _PARAMS(
        x=View(builder.operand("x"), strides_of(specs.x)),
        out=View(builder.destination(shape, problem.dtype, problem.token_major), strides_of(chunking.destination)),
        angles=chunking.angles(builder),
        batch=batch,
        heads=heads,
        tokens=tokens,
        groups=groups,
        rotary_dim=problem.rotary_dim,
        backward=problem.backward,
        token_major=problem.token_major,
    )

    # A rotation with more of `base`'s turns than one launch can carry takes several.
    starts = [0] if chunking.source else list(range(0, chunking.turning, BASE_PAIRS // chunking.pairs))
    for start, end in zip(starts, [*starts[1:], chunks], strict=True):
        blocks = ceil_div(batch * tokens * groups * (end - start), _THREADS)
        arguments = params, _CHUNKS(first=start, count=end - start), chunking.base_turns(start * chunking.pairs)
        builder.kernel(module, "rope", blocks, _THREADS, arguments)
    return builder.finish("rope", accumulator(problem.dtype))

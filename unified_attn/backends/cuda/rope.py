"""RoPE on CUDA (`cuda/rope.cu`)."""

import ctypes
import math
from ctypes import c_int32, c_int64, c_uint64
from typing import TYPE_CHECKING

from ...angles import turns_of_base
from ...arrays import Library
from ...dtypes import accumulator
from ...integers import ceil_div
from ...problems import SCALAR, RopeProblem, Spec, dense_strides
from ..base import Launch
from .attention.params import Strided
from .compiler import Module
from .packets import packet_width, strides_of
from .program import Program

if TYPE_CHECKING:
    from .driver import Gpu

_THREADS = 128  # at about 50 registers a thread, larger blocks leave part of an SM empty
# A thread's packets, one or two from each head, share their angles. 2 reach 0.78 of a copy, 4 reach 0.98, 8 no more.
_PACKETS_IN_FLIGHT = 4
_BASE_PAIRS = 128  # half of the 4 KB that a launch can carry. A wider rotation takes several launches


class _Params(ctypes.Structure):
    _fields_ = (
        *((name, Strided) for name in ("x", "out", "cos", "sin")),
        *((name, c_uint64) for name in ("freqs", "positions", "offsets")),
        *((name, c_int64) for name in ("offset", "position_batch_stride", "batch", "heads", "tokens", "groups")),
        *((name, c_int32) for name in ("rotary_dim", "backward", "token_major")),
    )


def prepare(problem: RopeProblem, library: Library, gpu: "Gpu") -> Launch:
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

    groups = ceil_div(heads, group_heads)
    params = _Params(batch=batch, heads=heads, tokens=tokens, groups=groups, rotary_dim=problem.rotary_dim)
    params.backward, params.token_major = problem.backward, problem.token_major
    params.position_batch_stride = strides_of(specs.positions)[0] if specs.positions else 0
    x, out = params.x, params.out
    x.strides, out.strides = strides_of(specs.x), strides_of(destination)
    program = Program(specs, 1, library, gpu)
    program.bind(x=(x, "data"), positions=(params, "positions"), freqs=(params, "freqs"))
    program.bind(offset=(params, "offset" if specs.offset is SCALAR else "offsets"))
    program.bind(cos=(params.cos, "data"), sin=(params.sin, "data"))
    program.destination(shape, problem.dtype, (out, "data"), problem.token_major)
    for name in ("cos", "sin") if specs.cos else ():
        first, *rest = strides_of(getattr(specs, name))
        getattr(params, name).strides = (first, 0, *rest)

    starts = [0] if source else list(range(0, turning, base_pairs // chunk_pairs))
    for start, end in zip(starts, [*starts[1:], chunks], strict=True):
        turns = (c_int64 * (2 * base_pairs))()
        if not source:
            words = turns_of_base(problem.base, problem.rotary_dim)[start * chunk_pairs :][:base_pairs]
            ctypes.memmove(turns, words.tobytes(), words.nbytes)
        blocks = ceil_div(batch * tokens * groups * (end - start), _THREADS)
        arguments = params, (c_int32 * 2)(start, end - start), turns
        program.step(gpu.kernel(module, "rope", blocks, _THREADS, arguments))
    return program.finish("rope", accumulator(problem.dtype))

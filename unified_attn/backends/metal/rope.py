"""RoPE and its backward pass, on `metal/rope.metal`."""

from typing import Any

import numpy as np

from ...angles import turns_of_base
from ...integers import ceil_div
from ...problems import SCALAR, RopeOperands, RopeProblem
from ..base import Launch
from .launch import Kernel, Output

_KERNEL = Kernel("rope.metal", "rope")

_THREADS = 256
_HEADS = 8  # that share one thread's sines and cosines, which cost about as much as moving one head's elements


def prepare(problem: RopeProblem) -> Launch:
    specs = problem.operands
    shape = batch, heads, tokens, dim = specs.x.shape
    pairs = problem.rotary_dim // 2
    slots = ceil_div(pairs, 4) + ceil_div(dim - problem.rotary_dim, 8)  # threads for one token
    places = max(_THREADS // slots, 1)  # tokens for one threadgroup
    per_token = specs.cos or specs.positions
    has_offsets = specs.offset not in (None, SCALAR)
    default_freqs = None if specs.cos or specs.freqs else turns_of_base(problem.base, problem.rotary_dim)
    constants = {
        "kThreads": _THREADS,
        "kHeads": _HEADS,
        "kInterleaved": problem.interleaved,
        "kHasTables": specs.cos is not None,
        "kHasPositions": specs.positions is not None,
        "kHasOffsets": has_offsets,
    }
    scalars: dict[str, Any] = {
        "batch": np.int64(batch),
        "tokens": np.int64(tokens),
        "heads": heads,
        "dim": dim,
        "pairs": pairs,
        "slots": slots,
        "batch_step": int(per_token is not None and per_token.shape[0] > 1),
        "direction": -1.0 if problem.backward else 1.0,
    }

    def run(operands: RopeOperands) -> tuple[Any, ...]:
        offsets, offset = (operands.offset, 0) if has_offsets else (None, operands.offset or 0)
        (y,) = _KERNEL(
            constants=constants,
            views={name: getattr(operands, name) for name in ("x", "positions", "cos", "sin")} | {"offsets": offsets},
            buffers={"freqs": default_freqs if operands.freqs is None else operands.freqs},
            outputs={"y": Output(shape, problem.dtype, problem.token_major, into=operands.out)},
            scalars={**scalars, "offset": np.int64(offset)},
            groups=(ceil_div(heads, _HEADS), ceil_div(batch * tokens, places), ceil_div(slots, _THREADS)),
            threads=_THREADS,
        )
        return (y,)

    return Launch(run, "rope", "float32")

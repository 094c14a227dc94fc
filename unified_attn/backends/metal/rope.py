"""RoPE and its backward pass, on `metal/rope.metal`."""

import numpy as np

from ...angles import turns_of_base
from ...integers import ceil_div
from ...problems import RopeProblem
from .plan import Array, Kernel, LaunchPlan, Scalar, Table, operands_of, scalar_operand

_KERNEL = Kernel("rope.metal", "rope")

_THREADS = 256
_HEADS = 8  # that share one thread's sines and cosines, which cost about as much as moving one head's elements


def plan(problem: RopeProblem) -> LaunchPlan:
    operands = operands_of(problem)
    shape = batch, heads, tokens, dim = operands.x.shape
    pairs = problem.rotary_dim // 2
    slots = ceil_div(pairs, 4) + ceil_div(dim - problem.rotary_dim, 8)  # threads for one token
    places = max(_THREADS // slots, 1)  # tokens for one threadgroup
    per_token = operands.cos or operands.positions
    freqs = None if operands.cos else operands.freqs or Table.of(turns_of_base(problem.base, problem.rotary_dim))
    constants = {
        "kThreads": _THREADS,
        "kHeads": _HEADS,
        "kInterleaved": problem.interleaved,
        "kHasTables": operands.cos is not None,
        "kHasPositions": operands.positions is not None,
        "kHasOffsets": operands.offset is not None,
    }
    scalars: dict[str, Scalar] = {
        "batch": np.int64(batch),
        "tokens": np.int64(tokens),
        "heads": heads,
        "dim": dim,
        "pairs": pairs,
        "slots": slots,
        "batch_step": int(per_token is not None and per_token.shape[0] > 1),
        "direction": -1.0 if problem.backward else 1.0,
        "offset": scalar_operand(problem, "offset", "int64"),
    }
    y = Array("y", shape, problem.dtype, problem.token_major, into="out" if operands.out else None)
    step = _KERNEL.step(
        constants=constants,
        views={name: getattr(operands, name) for name in ("x", "positions", "cos", "sin")}
        | {"offsets": operands.offset},
        buffers={"freqs": freqs},
        outputs={"y": y},
        scalars=scalars,
        groups=(ceil_div(heads, _HEADS), ceil_div(batch * tokens, places), ceil_div(slots, _THREADS)),
        threads=_THREADS,
    )
    return LaunchPlan("rope", (step,), (y,))

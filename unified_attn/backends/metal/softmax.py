"""Softmax and its backward pass: the shape of the teams of `metal/softmax.metal`, and its one or two launches."""

from typing import NamedTuple

import numpy as np

from ...integers import ceil_div, power_of_two_from
from ...problems import SoftmaxProblem
from .plan import LANES, Array, Kernel, LaunchPlan, Scalar, Step, operands_of

_KERNEL = Kernel("softmax.metal", "softmax", shared="Shared")

THREADS = 256
VECTORS = 4  # float4s that a thread holds: rows of up to 4096 are read once, in 32 registers for the backward pass
_BUSY_GROUPS = 256  # threadgroups that give each of the 80 cores of the largest Apple GPU a few
_MIN_SEGMENT_CHUNKS = 2  # with less for a threadgroup to do, a second launch costs more than it gains


class Teams(NamedTuple):
    """How the lines are dealt out. It reaches the kernel as scalars, so a new length compiles nothing."""

    width: int
    depth: int
    blocks_across: int  # blocks of `width` teams that cover the inner axis
    groups: int  # threadgroups for each segment
    segments: int
    segment_length: int


def choose_teams(outer: int, length: int, inner: int) -> Teams:
    per_vector = 4 if inner == 1 else 1  # elements of one line
    width = min(power_of_two_from(ceil_div(inner, 4)), LANES)
    depth = min(power_of_two_from(ceil_div(length, per_vector * VECTORS)), THREADS // width)
    blocks_across = ceil_div(inner, 4 * width)
    groups = ceil_div(outer * blocks_across, THREADS // (width * depth))
    span = depth * per_vector * VECTORS
    chunks = max(ceil_div(ceil_div(length, span), ceil_div(_BUSY_GROUPS, groups)), _MIN_SEGMENT_CHUNKS)
    segment_length = min(chunks * span, length)
    return Teams(width, depth, blocks_across, groups, ceil_div(length, segment_length), segment_length)


def plan(problem: SoftmaxProblem) -> LaunchPlan:
    operands = operands_of(problem)
    shape = outer, length, inner = operands.x.shape
    teams = choose_teams(*shape)
    columns, two_pass = inner > 1, teams.segments > 1
    constants = {"kBackward": problem.backward, "kColumns": columns, "kThreads": THREADS, "kVectors": VECTORS}
    sizes = {"outer": outer, "length": length, "inner": inner}
    sizes |= {"blocks_across": teams.blocks_across, "segment_length": teams.segment_length}
    scalars: dict[str, Scalar] = {name: np.int64(size) for name, size in sizes.items()}
    scalars |= {"team_width": teams.width, "team_depth": teams.depth, "segments": teams.segments}

    def step(y: Array | None = None, writes: Array | None = None, reads: Array | None = None) -> Step:
        return _KERNEL.step(
            constants={**constants, "kWritesSummaries": writes is not None, "kReadsSummaries": reads is not None},
            views={"x": operands.x, "dy": operands.dy},
            buffers={"saved_summaries": reads},
            outputs={"y": y, "summaries": writes},
            scalars=scalars,
            groups=(teams.segments, teams.groups, 1),
            threads=THREADS,
        )

    y = Array("y", shape, problem.dtype, into="out" if operands.out else None)
    name = f"softmax_{'columns' if columns else 'rows'}{'_two_pass' * two_pass}{'_backward' * problem.backward}"
    if not two_pass:
        return LaunchPlan(name, (step(y),), (y,))
    lines = outer * teams.blocks_across * teams.width * (4 if columns else 1)
    summaries = Array("summaries", (2 * lines * teams.segments,), "float32")
    return LaunchPlan(name, (step(writes=summaries), step(y, reads=summaries)), (y,))

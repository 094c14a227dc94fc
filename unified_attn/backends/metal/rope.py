"""RoPE and its backward pass, on `metal/rope.metal`, or with a norm on `metal/normed_rope.metal`."""

from typing import Any

import numpy as np

from ...angles import turns_of_base
from ...integers import ceil_div, power_of_two_from
from ...problems import NormedRopeProblem, RopeProblem
from .plan import LANES, Array, Kernel, LaunchPlan, Step, Table, operands_of, scalar_operand

_PLAIN = Kernel("rope.metal", "rope")
_NORMED = Kernel("normed_rope.metal", "normed_rope", shared="Shared")
_SUMS = Kernel("column_sums.metal", "column_sums", shared="Shared")

_THREADS = 256
_HEADS = 8  # that share one thread's sines and cosines, which cost about as much as moving one head's elements
_SUMMED_COLUMNS = 8  # of a threadgroup


class _Rotation:
    """What `metal/rope_angles.h` needs, and the result."""

    def __init__(self, problem: RopeProblem | NormedRopeProblem) -> None:
        self.problem, self.operands = problem, operands_of(problem)
        self.batch, heads, self.tokens, self.dim = shape = self.operands.x.shape
        self.slots = ceil_div(problem.rotary_dim, 8) + ceil_div(self.dim - problem.rotary_dim, 8)  # of one token
        self.has_head_tables = self.operands.cos is not None and self.operands.cos.shape[1] > 1
        self.groups = heads if self.has_head_tables else ceil_div(heads, _HEADS)
        self.y = Array("y", shape, problem.dtype, problem.token_major, into="out" if self.operands.out else None)

    def step(self, kernel: Kernel, groups: tuple[int, int, int], **own: dict[str, Any]) -> Step:
        """`own` adds to the arguments of `Kernel.step`."""
        problem, operands, is_fractional = self.problem, self.operands, self.problem.is_fractional
        cos, positions = operands.cos, operands.positions
        freqs = (
            None if cos else operands.freqs or Table.of(turns_of_base(problem.base, problem.rotary_dim, is_fractional))
        )
        shared: dict[str, Any] = {
            "constants": {
                "kThreads": _THREADS,
                "kHeads": 1 if self.has_head_tables else _HEADS,
                "kInterleaved": problem.interleaved,
                "kHasTables": cos is not None,
                "kHasHeadTables": self.has_head_tables,
                "kPicksRows": cos is not None and problem.operands.offset is not None,
                "kHasPositions": positions is not None,
                "kIsFractional": is_fractional,
                "kHasOffsets": operands.offset is not None,
            },
            "views": {
                "x": operands.x,
                "positions": positions,
                "cos": cos,
                "sin": operands.sin,
                "offsets": operands.offset,
            },
            "buffers": {"freqs": freqs},
            "outputs": {"y": self.y},
            "scalars": {
                "batch": np.int64(self.batch),
                "tokens": np.int64(self.tokens),
                "table_rows": np.int64(cos.shape[2] if cos else 0),
                "heads": operands.x.shape[1],
                "dim": self.dim,
                "pairs": problem.rotary_dim // 2,
                "position_step": int(positions is not None and positions.shape[-2] > 1),
                "table_step": int(cos is not None and cos.shape[0] > 1),
                "direction": -1.0 if problem.backward else 1.0,
                "offset": scalar_operand(problem, "offset", "int64"),
            },
        }
        return kernel.step(
            **{name: x | own.get(name, {}) for name, x in shared.items()}, groups=groups, threads=_THREADS
        )


def plan(problem: RopeProblem) -> LaunchPlan:
    rotation = _Rotation(problem)
    places = max(_THREADS // rotation.slots, 1)  # tokens for one threadgroup
    groups = rotation.groups, ceil_div(rotation.batch * rotation.tokens, places), ceil_div(rotation.slots, _THREADS)
    return LaunchPlan("rope", (rotation.step(_PLAIN, groups, scalars={"slots": rotation.slots}),), (rotation.y,))


def plan_normed(problem: NormedRopeProblem) -> LaunchPlan:
    problem.refuse_long_heads()
    rotation = _Rotation(problem)
    weight, dim, team = rotation.operands.norm_weight, rotation.dim, min(power_of_two_from(rotation.slots), LANES)
    runs = ceil_div(rotation.batch * rotation.tokens, _THREADS // team)  # of tokens
    sums = Array("sums", (runs, rotation.groups, dim), "float32") if problem.weight_grad else None
    step = rotation.step(
        _NORMED,
        (rotation.groups, runs, 1),
        constants={
            "kTeam": team,
            "kItems": ceil_div(rotation.slots, team),
            "kBackward": problem.backward,
            "kHasWeight": weight is not None,
            "kWeightGradient": problem.weight_grad,
        },
        views={"dy": rotation.operands.dy, "weight": weight},
        outputs={"sums": sums},
        scalars={"eps": problem.eps},
    )
    name = "normed_rope_backward" if problem.backward else "normed_rope"
    if sums is None:
        return LaunchPlan(name, (step,), (rotation.y, None)[: 1 + problem.backward])
    dweight = Array("dweight", (dim,), weight.dtype)
    summing = _SUMS.step(
        constants={"kThreads": _THREADS, "kColumns": _SUMMED_COLUMNS},
        views={},
        buffers={"x": sums},
        outputs={"sums": dweight},
        scalars={"rows": np.int64(runs * rotation.groups), "columns": dim},
        groups=(ceil_div(dim, _SUMMED_COLUMNS), 1, 1),
        threads=_THREADS,
    )
    return LaunchPlan(name, (step, summing), (rotation.y, dweight))

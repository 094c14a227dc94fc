"""Short sequences: a team of warps has a whole head on the chip, and the backward pass is one kernel."""

from ....problems import AttentionProblem
from ...base import Launch
from ..device import Device
from . import small
from .passes import ceil_div
from .pipeline import Pipeline
from .small import BackwardTiling, ForwardTiling, power_of_two

_LONGEST = 128
_WIDEST = 128


def forward_tiling(problem: AttentionProblem) -> ForwardTiling:
    row_warps = min(power_of_two(ceil_div(problem.group * problem.q_len, 16)), 8)
    keys = min(power_of_two(max(problem.kv_len, 16)), 64)
    return ForwardTiling(row_warps, 1, keys, min(ceil_div(problem.kv_len, keys), 2))


def backward_tiling(problem: AttentionProblem) -> BackwardTiling:
    key_warps = min(power_of_two(ceil_div(problem.kv_len, 16)), 8)
    queries = 32 if problem.q_len > 16 and key_warps > 1 else 16
    return BackwardTiling(key_warps, queries, min(problem.group * ceil_div(problem.q_len, queries), 2))


def serves(problem: AttentionProblem, device: Device) -> bool:
    if not small.fits(problem, device, _WIDEST) or max(problem.q_len, problem.kv_len) > _LONGEST:
        return False
    tiling = backward_tiling(problem) if problem.backward else forward_tiling(problem)
    return tiling.shared_bytes(problem) <= device.shared_bytes


def build(pipeline: Pipeline) -> Launch:
    if pipeline.problem.backward:
        small.add_backward(pipeline, backward_tiling(pipeline.problem))
    else:
        small.add_forward(pipeline, forward_tiling(pipeline.problem))
    return pipeline.launch("short")

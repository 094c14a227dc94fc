"""Short sequences: a team of warps has a whole head on the chip, and the backward pass is one kernel."""

from ....integers import ceil_div, power_of_two_from
from ....problems import AttentionProblem
from ...base import Launch
from ..device import Device
from . import small
from .pipeline import Pipeline
from .small import BackwardTiling, ForwardTiling

_WIDEST = 128  # head dim whose dk and dv fit in a warp's registers


def _longest(problem: AttentionProblem, device: Device) -> int:
    """Where the general kernels catch up on Hopper. Their tiles are 128 tokens long, and on narrow heads half empty."""
    width = small.key_bytes(problem)
    is_half = problem.dtype != "float32"
    if problem.backward:
        if is_half and width <= 64 and not small.has_score_options(problem):  # 16 warps get 128 registers each
            return 256
        return 128 if width <= 256 else 64
    if is_half and width <= 64:
        return 512
    return 128 if width <= (128 if is_half and device.arch == 90 else 256) else 64


def forward_tiling(problem: AttentionProblem) -> ForwardTiling:
    """Four small blocks hide each other's loads better than two large ones. One tile needs no running softmax."""
    row_warps = min(power_of_two_from(ceil_div(problem.group * problem.q_len, 16)), 4)
    roomy = problem.dtype != "float32" and problem.kv_len <= 128 and not small.has_score_options(problem)
    keys = min(
        power_of_two_from(max(problem.kv_len, 16)), 128 if roomy else 64 if small.key_bytes(problem) <= 512 else 32
    )
    registers = 80 if keys == 128 and small.key_bytes(problem) <= 64 else None  # a sixth block on an SM: 7% faster
    return ForwardTiling(row_warps, 1, keys, min(ceil_div(problem.kv_len, keys), 2), registers)


def backward_tiling(problem: AttentionProblem) -> BackwardTiling:
    """Steps are as long as 128 registers allow: each costs three barriers, and two blocks of 8 warps must fit an SM."""
    key_warps = power_of_two_from(ceil_div(problem.kv_len, 16))
    width = small.key_bytes(problem)
    lean = problem.dtype != "float32" and width <= 256 and not small.has_score_options(problem)
    longest = 64 if lean and width <= 64 else 32 if width <= 512 else 16
    queries = min(power_of_two_from(max(problem.q_len, 16)), 16 * key_warps, longest)
    stages = min(problem.group * ceil_div(problem.q_len, queries), 2)
    return BackwardTiling(key_warps, queries, stages, 128 if lean and key_warps >= 8 else None)


def serves(problem: AttentionProblem, device: Device) -> bool:
    if not small.fits(problem, device, _WIDEST) or max(problem.q_len, problem.kv_len) > _longest(problem, device):
        return False
    tiling = backward_tiling(problem) if problem.backward else forward_tiling(problem)
    return tiling.shared_bytes(problem) <= device.shared_bytes


def build(pipeline: Pipeline) -> Launch:
    if pipeline.problem.backward:
        small.add_backward(pipeline, backward_tiling(pipeline.problem))
    else:
        small.add_forward(pipeline, forward_tiling(pipeline.problem))
    return pipeline.launch("short")

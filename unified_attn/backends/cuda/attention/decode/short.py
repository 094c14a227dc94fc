"""Short sequences: a team of warps has a whole head on the chip, and the backward pass is one kernel."""

from .....integers import ceil_div, power_of_two_from
from .....problems import AttentionProblem
from ...device import Device
from ..common.builder import AttentionBuilder, Summary
from ..common.small_calls import is_small
from . import kernels
from .tiling import BackwardTiling, ForwardTiling, fits, has_score_options, key_bytes, tile_for, typical

_WIDEST = 128  # head dim whose dk and dv fit in a warp's registers
_LONGEST_PACKED = 32  # on average. The longer ones among them take most of the time
_MANY_STEPS = 16  # about 27 µs, which is what those kernels take at the least


def _longest(problem: AttentionProblem, device: Device) -> int:
    """Where the general kernels catch up on Hopper. Their tiles are 128 tokens long, and on narrow heads half empty."""
    width = key_bytes(problem)
    is_half = problem.dtype != "float32"
    if problem.backward:
        if is_half and width <= 64 and not has_score_options(problem):  # 16 warps get 128 registers each
            return 256
        return 128 if width <= 256 else 64
    if is_half and width <= 64:
        return 512
    has_little_to_do = problem.window[1] is not None or is_small(problem, device)
    beats_hopper = problem.q_len <= 64 or (has_little_to_do and not has_score_options(problem))
    return 128 if width <= (128 if is_half and device.arch == 90 and not beats_hopper else 256) else 64


def _leaves_hopper_idle(problem: AttentionProblem, device: Device) -> bool:
    """A team walks the queries of its whole group, where Hopper's backward kernels would share them out."""
    if not problem.backward or device.arch != 90 or problem.dtype == "float32":
        return False
    steps = problem.group * ceil_div(problem.q_len, 32)
    return problem.group > 1 and steps >= _MANY_STEPS and 3 * problem.batch * problem.kv_heads <= device.sms


def forward_tiling(problem: AttentionProblem, device: Device) -> ForwardTiling:
    """Four small blocks hide each other's loads better than two large ones. One tile needs no running softmax."""
    if is_small(problem, device):
        return ForwardTiling(4, 1, 64, 2)
    problem = typical(problem)
    row_warps = tile_for(ceil_div(problem.group * problem.q_len, 16), 4)
    roomy = problem.dtype != "float32" and problem.kv_len <= 128 and not has_score_options(problem)
    keys = tile_for(max(problem.kv_len, 16), 128 if roomy else 64 if key_bytes(problem) <= 512 else 32)
    registers = 80 if keys == 128 and key_bytes(problem) <= 64 else None  # a sixth block on an SM: 7% faster
    return ForwardTiling(row_warps, 1, keys, 2 if problem.packed else min(ceil_div(problem.kv_len, keys), 2), registers)


def backward_tiling(problem: AttentionProblem, device: Device) -> BackwardTiling:
    """Steps are as long as 128 registers allow: each costs three barriers, and two blocks of 8 warps must fit an SM."""
    if is_small(problem, device):
        longest = _longest(problem, device)
        problem = problem.with_lengths(problem.operands, longest, max(problem.kv_len, min(longest, 128)))
    key_warps = int(power_of_two_from(ceil_div(problem.kv_len, 16)))
    width = key_bytes(problem)
    lean = problem.dtype != "float32" and width <= 256 and not has_score_options(problem)
    longest = 64 if lean and width <= 64 else 32 if width <= 512 else 16
    queries = tile_for(max(problem.q_len, 16), min(16 * key_warps, longest))
    stages = min(problem.group * ceil_div(problem.q_len, queries), 2)
    if lean and key_warps == 4 and queries == 64:
        return BackwardTiling(key_warps, queries, stages, registers=80)  # six blocks on an SM, and not four
    return BackwardTiling(key_warps, queries, stages, 128 if lean and key_warps >= 8 else None)


def serves(problem: AttentionProblem, device: Device) -> bool:
    sizes, longest = typical(problem), _LONGEST_PACKED if problem.packed else _longest(problem, device)
    is_short = max(sizes.q_len, sizes.kv_len) <= longest
    is_short = is_short or (not problem.backward and is_small(problem, device) and problem.q_len <= 64)
    if not fits(problem, device, _WIDEST) or not is_short or _leaves_hopper_idle(problem, device):
        return False
    tiling = (backward_tiling if problem.backward else forward_tiling)(problem, device)
    return tiling.shared_bytes(problem) <= device.shared_bytes


def build(builder: AttentionBuilder) -> Summary:
    if builder.problem.backward:
        kernels.add_backward(builder, backward_tiling(builder.problem, builder.device))
    else:
        kernels.add_forward(builder, forward_tiling(builder.problem, builder.device))
    return Summary("short")

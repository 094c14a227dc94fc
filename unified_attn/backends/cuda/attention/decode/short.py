"""Short sequences: a team of warps has a whole head on the chip, and the backward pass is one kernel."""

from .....integers import ceil_div, power_of_two_from
from .....problems import AttentionProblem
from ...device import Device
from ..common import kv_cache
from ..common.builder import AttentionBuilder, Summary
from ..common.small_calls import is_small
from . import kernels
from .tiling import BackwardTiling, ForwardTiling, fits, has_score_options, key_bytes, tile_for, typical

_WIDEST = 128  # head dim whose dk and dv fit in a warp's registers
_LONGEST_PACKED = 32  # on average. The longer ones among them take most of the time
_FLOAT32_SCORE_BYTES = 5_400_000  # scores times the bytes of a key and its value, for each SM: about 20 µs
_WAVE_BYTES = 3 * 64 * 256  # queries times the bytes of a key and its value: three blocks on an SM at head dim 64


def _has_few_blocks(problem: AttentionProblem, device: Device) -> bool:
    """Then a kernel's start counts most. More count as few where the general tiles would be partly empty."""
    width, rows = key_bytes(problem), problem.batch * problem.heads * problem.q_len
    if problem.dtype == "float32":
        waves = 1.15 if 512 < width <= 768 else 1
    else:
        waves = 2.5 if width <= 256 and problem.window[1] is not None else 1
    return rows * width <= int(waves * _WAVE_BYTES * device.sms)


def _has_few_scores(problem: AttentionProblem, device: Device) -> bool:
    """Then the pass to f16x2 takes longer than it saves. The backward pass that goes with this one pads the keys."""
    scores = problem.batch * problem.heads * problem.q_len * 128 * ceil_div(problem.kv_len, 128)
    return scores * key_bytes(problem) <= _FLOAT32_SCORE_BYTES * device.sms * (1 + (problem.window[1] is not None))


def _longest(problem: AttentionProblem, device: Device) -> int:
    """Where the general kernels catch up on Hopper. Their tiles are 128 tokens long, and on narrow heads half empty."""
    width = key_bytes(problem)
    if problem.dtype == "float32":
        if not problem.backward and _has_few_scores(problem, device):
            return 256
        has_one_tile = not problem.backward and width <= 512 and problem.q_len <= 64
        return 128 if width <= 256 or has_one_tile or _has_few_blocks(problem, device) else 64
    if problem.backward:
        if width <= 64 and not has_score_options(problem):  # 16 warps get 128 registers each
            return 256
        return 128 if width <= 256 or problem.batch * problem.kv_heads <= 2 * device.sms else 64
    if width <= 64:
        return 512
    if _has_few_blocks(problem, device):
        return 128 if problem.operands.bias and device.arch == 90 else 256  # whose copy engine fetches it
    if width <= 384 and problem.batch * problem.heads <= 2 * device.sms and not has_score_options(problem):
        return 128
    beats_hopper = problem.q_len <= 64 or (is_small(problem, device) and not has_score_options(problem))
    return 128 if width <= (128 if device.arch == 90 and not beats_hopper else 256) else 64


def _loses_to_hopper(problem: AttentionProblem, device: Device) -> bool:
    """Of 16-bit forward passes that are short enough: those with so many blocks that wgmma's tiles are filled."""
    if device.arch != 90 or problem.backward or problem.dtype == "float32" or problem.packed or kv_cache.is_in(problem):
        return False
    if problem.q_len <= 64 or key_bytes(problem) <= 64:
        return False
    blocks = problem.batch * problem.heads * ceil_div(problem.q_len, 64)
    if problem.operands.bias:
        return blocks > 3 * device.sms
    if key_bytes(problem) <= 256 and problem.window[1] is not None:  # warps skip what the diagonal hides
        return False
    return blocks > (1 if min(problem.q_len, problem.kv_len) > 192 else 6) * device.sms


def _with_key_warps(problem: AttentionProblem, device: Device) -> ForwardTiling | None:
    """A warp takes so long over float32 that, where rows are too few for the GPU, warps share out the keys too."""
    if problem.dtype != "float32" or problem.packed or problem.kv_len <= 16:
        return None
    fragments = problem.batch * problem.kv_heads * ceil_div(problem.group * problem.q_len, 16)
    quarters, halves = ForwardTiling(1, 4, 16, 2), ForwardTiling(2, 2, 16, 2)
    if fragments <= device.shared_bytes // quarters.shared_bytes(problem) * device.sms:
        return quarters
    return halves if fragments <= 8 * device.sms and halves.shared_bytes(problem) <= device.shared_bytes else None


def forward_tiling(problem: AttentionProblem, device: Device) -> ForwardTiling:
    """Four small blocks hide each other's loads better than two large ones. One tile needs no running softmax."""
    if is_small(problem, device):
        return ForwardTiling(4, 1, 64, 2)
    if tiling := _with_key_warps(problem, device):
        return tiling
    problem = typical(problem)
    row_warps = tile_for(ceil_div(problem.group * problem.q_len, 16), 4)
    roomy = problem.dtype != "float32" and problem.kv_len <= 128 and not has_score_options(problem)
    keys = tile_for(max(problem.kv_len, 16), 128 if roomy else 64 if key_bytes(problem) <= 512 else 32)
    registers = 80 if keys == 128 and key_bytes(problem) <= 64 else None  # a sixth block on an SM: 7% faster
    one_tile = bool(problem.kv_len <= keys and not problem.packed)
    return ForwardTiling(row_warps, 1, keys, 1 if one_tile else 2, registers, one_tile=one_tile)


def backward_tiling(problem: AttentionProblem, device: Device) -> BackwardTiling:
    """Steps are as long as 128 registers allow: each costs three barriers, and two blocks of 8 warps must fit an SM."""
    if is_small(problem, device):
        longest = _longest(problem, device)
        is_crowded = has_score_options(problem) and problem.batch * problem.kv_heads > device.sms  # one block an SM
        keys = 64 if is_crowded and problem.kv_len <= 64 else max(problem.kv_len, min(longest, 128))
        problem = problem.with_lengths(problem.operands, longest, keys)
    key_warps = int(power_of_two_from(ceil_div(problem.kv_len, 16)))
    width = key_bytes(problem)
    lean = problem.dtype != "float32" and width <= 256 and not has_score_options(problem)
    longest = 64 if lean and width <= 64 else 32 if width <= 512 else 16
    queries = tile_for(max(problem.q_len, 16), min(16 * key_warps, longest))
    stages = min(problem.group * ceil_div(problem.q_len, queries), 2)
    if lean and key_warps == 4 and queries == 64:
        return BackwardTiling(key_warps, queries, stages, registers=80)  # six blocks on an SM, and not four
    tiling = BackwardTiling(key_warps, queries, stages, 128 if lean and key_warps >= 8 else None)
    single, half_an_sm = tiling._replace(stages=1), device.shared_bytes // 2 - 1024
    is_second_block = key_warps <= 4 and single.shared_bytes(problem) <= half_an_sm < tiling.shared_bytes(problem)
    return single if is_second_block else tiling  # which hides more than a second stage would


def serves(problem: AttentionProblem, device: Device) -> bool:
    sizes, longest = typical(problem), _LONGEST_PACKED if problem.packed else _longest(problem, device)
    is_short = max(sizes.q_len, sizes.kv_len) <= longest
    if not problem.backward and is_small(problem, device):
        has_few_keys = problem.kv_len <= 80 and key_bytes(problem) <= 256  # as a text prompt has
        is_short = is_short or problem.q_len <= 64 or (has_few_keys and not has_score_options(problem))
    elif not problem.backward and problem.dtype == "float32" and not problem.packed:
        is_short = is_short or (problem.kv_len <= 128 and _has_few_scores(problem, device))
    if not fits(problem, device, _WIDEST) or not is_short or _loses_to_hopper(problem, device):
        return False
    tiling = (backward_tiling if problem.backward else forward_tiling)(problem, device)
    return tiling.shared_bytes(problem) <= device.shared_bytes


def build(builder: AttentionBuilder) -> Summary:
    if builder.problem.backward:
        kernels.add_backward(builder, backward_tiling(builder.problem, builder.device))
    else:
        kernels.add_forward(builder, forward_tiling(builder.problem, builder.device))
    return Summary("short")

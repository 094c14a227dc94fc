"""Few queries against any number of keys: the keys are split among blocks, so that they fill the GPU.

For up to `_DECODED_QUERIES` queries, no choice that touches a result's bits depends on the batch or on the cache's
capacity. With more, as in cross-attention, the family steps in only where whole heads would leave the GPU idle.
"""

from ....dtypes import itemsize
from ....problems import AttentionProblem
from ...base import Launch
from ..device import Device
from . import short, small
from .passes import ceil_div
from .pipeline import Pipeline
from .small import BackwardTiling, ForwardTiling, power_of_two

_DECODED_QUERIES = 8
_FEW_QUERIES = 64
_LEAST_KEYS = 512
_BLOCKS_PER_SM = 2


def forward_tiling(problem: AttentionProblem, device: Device) -> ForwardTiling:
    decoding = problem.q_len <= _DECODED_QUERIES
    row_warps = min(power_of_two(ceil_div(problem.group * problem.q_len, 16)), 4)
    if problem.kv_len <= _DECODED_QUERIES:  # all keys fall to the first warps anyway, so the bits are the same
        return ForwardTiling(row_warps, 1, 16, 1)
    key_warps = 4 // row_warps
    shapes = [(key_warps, 64 // key_warps, 3), (key_warps, 64 // key_warps, 2), (min(key_warps, 2), 16, 2), (1, 16, 2)]
    tiling = next(
        tiling
        for tiling in (ForwardTiling(row_warps, *shape) for shape in shapes)
        if tiling.shared_bytes(problem) <= min(device.shared_bytes, 113 * 1024)
    )
    teams = tiling.row_tiles(problem) * (1 if decoding else problem.batch)
    most_splits = max(_BLOCKS_PER_SM * device.sms // teams, 1)
    least_keys = _LEAST_KEYS if decoding else 128
    runs = ceil_div(min(most_splits, ceil_div(small.reach(problem), least_keys)), small.RUN)
    in_runs = problem.batch * tiling.row_tiles(problem) * runs >= _BLOCKS_PER_SM * device.sms
    return tiling._replace(least_keys=least_keys, most_splits=most_splits, in_runs=in_runs)


def backward_tiling(problem: AttentionProblem, device: Device) -> BackwardTiling:
    return short.backward_tiling(problem)


def serves(problem: AttentionProblem, device: Device) -> bool:
    widest = 128 if problem.backward else 512 // itemsize(problem.dtype)
    if not small.fits(problem, device, widest) or not small.may_split(problem):
        return False
    if problem.q_len <= _DECODED_QUERIES and not problem.backward:
        return True
    if problem.q_len > _FEW_QUERIES or problem.kv_len <= 128 or problem.batch * problem.kv_heads >= device.sms:
        return False
    if not problem.backward:
        return True
    tiling = backward_tiling(problem, device)
    return tiling.shared_bytes(problem) <= device.shared_bytes and tiling.splits(problem) <= 256


def build(pipeline: Pipeline) -> Launch:
    problem, device = pipeline.problem, pipeline.gpu.device
    if problem.backward:
        small.add_backward(pipeline, backward_tiling(problem, device))
        return pipeline.launch("decode")
    tiling = forward_tiling(problem, device)
    small.add_forward(pipeline, tiling)
    return pipeline.launch("decode in runs" if tiling.in_runs else "decode")

"""The decoding kernel for any number of queries, where no other will do: for `invariant`, and a cache read in place."""

from .....integers import ceil_div
from .....problems import AttentionProblem
from ...device import Device
from ..common import kv_cache
from ..common.builder import AttentionBuilder, Summary
from . import kernels
from .tiling import ForwardTiling, fits, key_bytes, tile_for, typical, widest_forward

_MOST_ROW_WARPS = 4


def serves(problem: AttentionProblem, device: Device) -> bool:
    """float32's backward pass must round as its forward pass does, so with `invariant` neither has tensor cores."""
    is_needed = problem.dtype != "float32" if problem.invariant else kv_cache.is_in(problem)
    return is_needed and not problem.backward and fits(problem, device, widest_forward(problem))


def build(builder: AttentionBuilder) -> Summary:
    """The keys in a step, which alone touch the result's bits, follow from the head dims and the GPU."""
    problem = builder.problem
    tiling = next(
        tiling
        for tiling in (ForwardTiling(_MOST_ROW_WARPS, 1, keys, 2) for keys in (64, 32, 16))
        if tiling.warp_keys * key_bytes(problem) <= 2**15
        and tiling.shared_bytes(problem) <= builder.device.shared_bytes
    )
    row_warps = tile_for(ceil_div(problem.group * typical(problem).q_len, 16), _MOST_ROW_WARPS)
    kernels.add_forward(builder, tiling._replace(row_warps=row_warps))
    return Summary("decode invariant" if problem.invariant else "decode unsplit")

"""Small calls share one shape of each kernel, so that training on changing lengths compiles few."""

from .....dtypes import HALVES
from .....integers import ceil_div
from .....problems import AttentionProblem
from ...device import Device
from . import kv_cache

DECODED_QUERIES = 8  # up to so many, a sequence has the same bits in any batch and in a cache of any capacity

_MOST_TOKENS = 512
_MOST_WAVES = 4  # of tiles of 128 queries


def is_small(problem: AttentionProblem, device: Device) -> bool:
    """Such a call takes the GPU less time than it takes Python, and the best shape would save a few microseconds."""
    if problem.dtype not in HALVES or problem.packed or max(problem.q_len, problem.kv_len) > _MOST_TOKENS:
        return False
    return problem.batch * problem.heads * ceil_div(problem.q_len, 128) <= _MOST_WAVES * device.sms


def is_short_and_wide(problem: AttentionProblem, device: Device) -> bool:
    """Such a forward pass waits for memory, and the general `mma.sync` kernel has two blocks on an SM to hide that."""
    if problem.backward or problem.dtype not in HALVES or problem.packed or problem.tiles or kv_cache.is_in(problem):
        return False
    is_wide = 128 < max(problem.head_dim, problem.value_dim) <= 256
    longest = 128 if problem.batch * problem.heads <= device.sms else 64
    return is_wide and problem.q_len > DECODED_QUERIES and max(problem.q_len, problem.kv_len) <= longest

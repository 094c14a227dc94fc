"""Small calls share one shape of each kernel, so that training on changing lengths compiles few."""

from .....dtypes import HALVES
from .....integers import ceil_div
from .....problems import AttentionProblem
from ...device import Device

DECODED_QUERIES = 8  # up to so many, a sequence has the same bits in any batch and in a cache of any capacity

_MOST_TOKENS = 512
_MOST_WAVES = 4  # of tiles of 128 queries


def is_small(problem: AttentionProblem, device: Device) -> bool:
    """Such a call takes the GPU less time than it takes Python, and the best shape would save a few microseconds."""
    if problem.dtype not in HALVES or problem.packed or max(problem.q_len, problem.kv_len) > _MOST_TOKENS:
        return False
    return problem.batch * problem.heads * ceil_div(problem.q_len, 128) <= _MOST_WAVES * device.sms

"""Which problems run on tensor cores, and the form in which float32 does (`cuda/attention/common/f16x2.cuh`)."""

from .....integers import ceil_div
from .....problems import AttentionProblem
from ...device import Device

MAX_HEAD_DIM = 256
F16X2_TOKENS = 128  # that share a scale


def on_tensor_cores(problem: AttentionProblem, device: Device) -> bool:
    widest = max(problem.head_dim, problem.value_dim)
    return device.arch >= 80 and problem.dtype != "float64" and widest <= MAX_HEAD_DIM


def part_columns(dim: int) -> int:
    """Of each of a row's two float16 parts."""
    multiple = 8 if dim <= 32 else 64
    return ceil_div(dim, multiple) * multiple

"""Which problems run on tensor cores, and the form in which float32 does (`cuda/attention/common/f16x2.cuh`)."""

from .....integers import ceil_div
from .....problems import AttentionProblem
from ...device import Device

F16X2_TOKENS = 128  # that share a scale
WIDEST_WHOLE_HEAD = 256  # a warp has registers for the sums of so many columns
_WIDEST_HEAD, _WIDEST_VALUE = 576, 512  # DeepSeek's latent attention


def on_tensor_cores(problem: AttentionProblem, device: Device) -> bool:
    """Both passes agree on it, so that they round the logits alike. Beyond these sizes their tiles would not fit."""
    widest = max(problem.head_dim, problem.value_dim)
    if problem.dtype == "float32" and device.arch < 80:
        return device.multiplies("float16") and widest <= 128
    if problem.dtype == "float32" and widest > WIDEST_WHOLE_HEAD and (problem.invariant or problem.tiles):
        return False
    if widest > WIDEST_WHOLE_HEAD and (device.arch < 80 or problem.head_dim > _WIDEST_HEAD):
        return False
    return device.multiplies(problem.dtype) and problem.value_dim <= _WIDEST_VALUE


def part_columns(dim: int) -> int:
    """Of each of a row's two float16 parts."""
    multiple = 8 if dim <= 32 else 64
    return ceil_div(dim, multiple) * multiple

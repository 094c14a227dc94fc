"""What the drop-ins' originals accept and the facade does not."""

from numbers import Real
from typing import Any

from torch import SymFloat, SymInt, Tensor
from torch.autograd import forward_ad

from ..errors import UnsupportedArgumentError
from ..torch_private import is_differentiated_or_mapped, is_recording_a_graph, unseen_by_dynamo


def number(name: str, value: Any) -> Any:
    """PyTorch reads a 0-d tensor as a number, unless that would lose its derivative or its examples."""
    if isinstance(value, (float, int, Real, SymInt, SymFloat)):
        return value
    if not isinstance(value, Tensor) or value.ndim:
        raise TypeError(f"{name} must be a number, got {value!r}")
    if value.requires_grad or _is_more_than_its_value(value):
        raise UnsupportedArgumentError(
            f"{name} must be a number, got a tensor that is differentiated, mapped or traced"
        )
    return value.item()


@unseen_by_dynamo
def _is_more_than_its_value(x: Tensor) -> bool:
    return is_differentiated_or_mapped(x) or is_recording_a_graph() or forward_ad.unpack_dual(x).tangent is not None

"""What the drop-ins' originals accept and the facade does not."""

from numbers import Real
from typing import Any

from torch import SymFloat, SymInt, Tensor


def number(name: str, value: Any) -> Any:
    """PyTorch reads a 0-d tensor as a number, unless that would lose its gradient."""
    if isinstance(value, (float, int, Real, SymInt, SymFloat)):
        return value
    if isinstance(value, Tensor) and value.ndim == 0 and not value.requires_grad:
        return value.item()
    raise TypeError(f"{name} must be a number, got {value!r}")

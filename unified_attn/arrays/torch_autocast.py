"""Under autocast our ops take the dtypes that PyTorch's own take on CUDA."""

from typing import Any

import torch


def cast(op: str, operands: tuple[Any, ...], device: str) -> tuple[Any, ...]:
    """Attention runs in the autocast dtype, softmax and MSE in float32, and the rest in the dtype that comes."""
    if op == "attention":
        count, dtype = 3, torch.get_autocast_dtype(device)
    elif op == "mse_loss":
        count, dtype = 2, torch.float32
    elif op == "softmax" and operands[-1] is None:  # as in PyTorch, `out=` settles the dtype
        count, dtype = 1, torch.float32
    else:
        return operands
    for x in operands[:count]:
        if getattr(x, "dtype", None) is not dtype:  # `to` takes a microsecond to find that it has nothing to do
            return (*[x.to(dtype) if _is_eligible(x) else x for x in operands[:count]], *operands[count:])
    return operands


def _is_eligible(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point() and x.dtype != torch.float64

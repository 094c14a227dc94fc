"""Under autocast our ops take the dtypes that their definitions ask for."""

from typing import Any

import torch

from ...ops.definition import Op


def cast(op: Op, operands: tuple[Any, ...]) -> tuple[Any, ...]:
    rule, first = op.autocast, operands[0]
    if rule is None:
        return operands
    device = "cuda" if first.is_cuda else "cpu" if first.is_cpu else first.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return operands
    if op.operands[-1] == "out" and operands[-1] is not None:  # as in PyTorch, `out=` settles the dtype
        return operands
    dtype, values = torch.float32 if rule.to_float32 else torch.get_autocast_dtype(device), list(operands)
    held = None if rule.follows is None else getattr(values[rule.follows], "dtype", None)
    if held in (torch.float16, torch.bfloat16, torch.float32):
        dtype = held
    for slot in rule.slots:
        x = values[slot]  # `to` takes a microsecond to find that it has nothing to do
        if isinstance(x, torch.Tensor) and x.dtype != dtype and x.dtype != torch.float64 and x.is_floating_point():
            values[slot] = x.to(dtype)
    return tuple(values)

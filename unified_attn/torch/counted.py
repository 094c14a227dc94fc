"""Running attention for a drop-in, so that the report of an open patch counts it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..switching import report
from ..switching.kernels import TRACED, kernel_of
from ..torch_private import has_own_dispatch, is_transformed, run_while_dynamo_traces

run_while_dynamo_traces(report.calls_so_far, report.count_served, report.count_left)


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def counted(op: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
    result = op(*arrays, **options)
    count(op, arrays, options, result)
    return result


def count(op: Callable[..., Any], arrays: tuple[Any, ...], options: dict[str, Any], result: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        report.count_served(TRACED)
    elif report.is_counting():
        if is_transformed() or arrays[0].is_meta or has_own_dispatch(type(arrays[0])):
            report.count_served(TRACED)
        else:
            if (result[0] if type(result) is tuple else result).requires_grad:
                options = {**options, "return_lse": True}  # as autograd asks, so that no other variant is compiled
            report.count_served(kernel_of(op, arrays, options))

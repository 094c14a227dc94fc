"""The sums that blocks leave where they share a walk of the backward pass (`common/gradient_parts.cuh`)."""

import math

from .....integers import ceil_div
from .....problems import dense_strides
from ...compiler import Module
from ...plan import View
from ...structs import Argument
from .arguments import GRADIENT_PARTS
from .builder import AttentionBuilder

MOST_PARTS = 32  # a thread reads an element's parts one after another
_THREADS = 256


def gradient_parts(builder: AttentionBuilder, count: int, **operands: str) -> Argument:
    """Room for `count` parts of the gradients of these operands, by field. A single part needs none."""
    parts = GRADIENT_PARTS(count=count)
    for field, name in operands.items() if count > 1 else ():
        shape = getattr(builder.problem.operands, name).shape
        strides = (*dense_strides(shape)[:3], math.prod(shape))
        parts.value[field] = View(builder.workspace((count, *shape), "float32"), strides)
    return parts


def add_sum(builder: AttentionBuilder, module: Module, parts: Argument) -> None:
    """The second axis of the grid counts the gradients."""
    if parts.value["count"] > 1:
        sizes = [view.strides[3] for field in ("of_ds", "of_p") if (view := parts.value.get(field))]
        grid = ceil_div(max(sizes), 4 * _THREADS), len(sizes)
        builder.with_params(module, "sum_parts", grid, _THREADS, [parts], early=True)

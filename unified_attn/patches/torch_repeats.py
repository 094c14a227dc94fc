"""A call of SDPA that is laid out like an earlier one goes straight to that one's plan.

Deciding, translating and counting take as much Python as the launch, and an eager model often waits for Python.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..api import DESCRIPTIONS, attention
from ..arrays.torch import signature_of_tensor
from ..bindings.torch import eager
from ..bindings.torch.autocast import cast
from ..dispatch import backend_setting
from ..switching.kernels import kernel_of
from ..switching.report import count_served
from ..torch.counted import needs_gradient
from ..torch_private import is_transformed
from .torch_calls import allows_fused_kernels

_MOST = 256
_PLAIN = frozenset((bool, int, float, type(None)))

Tensors = tuple[Tensor, ...]  # q, k, v and any mask
Repeat = Callable[[Tensors], Tensor]

known: dict[Hashable, Repeat | None] = {}


def key_of(tensors: Tensors, *arguments: Any) -> Hashable | None:
    """All that the patch's decision and the plan depend on. None for a call that is more than plain and eager."""
    kinds = tuple(map(type, arguments))
    if is_transformed() or not allows_fused_kernels() or not _PLAIN.issuperset(kinds):
        return None
    try:
        signatures = [signature_of_tensor(x) for x in tensors if type(x) is Tensor]
    except RuntimeError:  # a nested or sparse tensor
        return None
    if len(signatures) < len(tensors):
        return None
    device = "cuda" if tensors[0].is_cuda else "cpu"
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    modes = autocast, torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled(), backend_setting()
    return *signatures, modes, arguments, kinds


def remember(key: Hashable, given: Tensors, arrays: Tensors, options: dict[str, Any]) -> None:
    """`attention(*arrays, **options)` has served the call."""
    if len(known) >= _MOST:
        known.clear()
    known[key] = _repeat_of(given, arrays, options)


def _repeat_of(given: Tensors, arrays: Tensors, options: dict[str, Any]) -> Repeat | None:
    """None unless the op's only tensors are those `given`, and can be told apart."""
    if given[0].is_mps or len(set(map(id, given))) < len(given):
        return None
    op, operands, settings, backend, deliver = DESCRIPTIONS[attention](*arrays, **options)
    operands = cast(op, operands)
    slots = [slot for slot, x in enumerate(operands) if isinstance(x, Tensor)]
    if [id(operands[slot]) for slot in slots] != list(map(id, given)):
        return None
    run = eager.run_for(op, operands, settings, backend)
    kernel = kernel_of(attention, arrays, {**options, "return_lse": True} if needs_gradient(*given) else options)
    others = [None if slot in slots else x for slot, x in enumerate(operands)]

    def repeat(tensors: Tensors) -> Tensor:
        operands = others.copy()
        for slot, x in zip(slots, tensors, strict=True):
            operands[slot] = x
        out = deliver(run(tuple(operands)))
        count_served(kernel)
        return out

    return repeat

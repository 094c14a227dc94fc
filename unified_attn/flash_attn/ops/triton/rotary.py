"""The rotation under `layers.rotary`."""

from typing import Any

import torch
from torch import Tensor

from ....api import rope, rope_backward
from ....torch.arguments import integers, tensor
from ....torch.spans import places
from ....torch.tables import rope_options

__all__ = ["apply_rotary"]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Turns `[B, T, H, D]`, or `[total, H, D]` with `cu_seqlens`. `conjugate` turns the other way."""
    options = rope_options(cos, sin, _positions(x, seqlen_offsets, cu_seqlens), interleaved)
    turn = rope_backward if conjugate else rope
    if not inplace:
        return turn(x, **options)
    memory = x.data  # as in flash-attn, autograd does not see the write, so `x` may be a leaf or come from `unbind`
    turn(memory, out=memory, **options)
    return x


def _positions(x: Tensor, offsets: Any, cu_seqlens: Tensor | None) -> Tensor | slice:
    is_shared = isinstance(offsets, (int, torch.SymInt))
    if cu_seqlens is None:
        batch, tokens = tensor("x", x, 4).shape[:2]
        if is_shared:
            return slice(offsets, offsets + tokens)
        return integers("seqlen_offsets", offsets, x, batch).unsqueeze(1) + torch.arange(tokens, device=x.device)
    cu_seqlens = integers("cu_seqlens", cu_seqlens, tensor("x", x, 3), None)
    sequences, indices = places(cu_seqlens, len(x))
    return indices + (offsets if is_shared else integers("seqlen_offsets", offsets, x, len(cu_seqlens) - 1)[sequences])

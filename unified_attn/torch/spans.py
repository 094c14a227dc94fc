"""Attention over sequences that lie in packed arrays with gaps between them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..api import varlen_attention
from .counted import counted


class Spans(NamedTuple):
    """Sequence `b` is the tokens from `starts[b]` to before `stops[b]`. They are in order and do not overlap."""

    starts: Tensor
    stops: Tensor

    @classmethod
    def packed(cls, cu_seqlens: Tensor, used: Tensor | None = None) -> "Spans":
        starts, stops = cu_seqlens[:-1], cu_seqlens[1:]
        return cls(starts, stops if used is None else torch.minimum(starts + used.clamp(min=0), stops))


def attend_to_spans(q: Tensor, k: Tensor, v: Tensor, queries: Spans, keys: Spans, options: dict[str, Any]) -> Any:
    """Each gap becomes a sequence of its own, without keys or without queries. So it may hold anything."""
    zero = keys.stops.new_zeros(1)
    previous = torch.cat([zero, keys.stops])[:-1]
    sums = [(queries.starts, queries.starts, queries.stops), (previous, keys.starts, keys.stops)]
    cu_seqlens = [torch.cat([zero, torch.stack(bounds, 1).flatten()]).int() for bounds in sums]
    return counted(varlen_attention, q, k, v, *cu_seqlens, **options)


def places(cu_seqlens: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """For each packed token, its sequence and its index there. Tokens after the last sum get negative indices."""
    tokens = torch.arange(total, device=cu_seqlens.device)
    sequences = torch.bucketize(tokens, cu_seqlens[1:-1].long(), right=True)
    return sequences, torch.where(tokens < cu_seqlens[-1], tokens - cu_seqlens[sequences], -(2**31))

"""Attention over a sequence that is split across the ranks of a process group.

Each rank keeps its queries, and the keys and values go round the ring: a block is sent on while it is being used. In
the backward pass each block's gradients follow it one step behind, and gather every rank's share in float32.
"""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad

from .. import torch_private
from ..api import attention, attention_backward, merge_attention
from ..bindings.torch.autocast import cast
from ..errors import UnsupportedError
from ..ops.attention_form import Window
from ..ops.attention_op import ATTENTION
from ..plans import plan
from .stripes import Restripe, stripe_lengths, striped_window


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    group: Any = None,
    layout: str = "bhtd",
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    striped: bool = False,
    backend: str | None = None,
) -> Tensor:
    """This rank's part of self-attention over the whole sequence. Every rank of `group` calls it, and its backward.

    Rank r of n holds the r-th run of tokens, of any length, or with `striped` the tokens `r::n`. Stripes give every
    rank the same causal work, so runs are exchanged for stripes and back when there is a `window` or `causal`.
    """
    if not isinstance(q, Tensor):
        raise TypeError(f"q must be a tensor, got {type(q).__name__}")
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("ring_attention needs a process group: call torch.distributed.init_process_group first")
    if not torch.compiler.is_compiling() and (torch_private.is_in_torch_func() or _has_tangent(q, k, v)):
        raise UnsupportedError("ring_attention does not work under torch.func or in forward mode: use backward()")
    q, k, v = cast(ATTENTION, (q, k, v))
    options: dict[str, Any] = {"scale": scale, "softcap": softcap, "backend": backend}
    group = dist.group.WORLD if group is None else group
    lengths = _gather_lengths(
        q, k, v, group, striped, {"layout": layout, "causal": causal, "window": window, **options}
    )

    left, right = window or (None, None)
    sides = (left, 0 if causal else right)
    restripe = sides != (None, None) and not striped and len(lengths) > 1
    axis = _token_axis(layout)
    q, k, v = (x.movedim(axis, -3) for x in (q, k, v))
    if restripe:
        q, k, v = (Restripe.apply(x, lengths, group, True) for x in (q, k, v))
    ring = _Ring(group, stripe_lengths(lengths) if restripe else lengths, sides, {"layout": "bthd", **options})
    out = _RingAttention.apply(ring, q, k, v)
    return (Restripe.apply(out, lengths, group, False) if restripe else out).movedim(-3, axis)


def _has_tangent(*arrays: Any) -> bool:
    return any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in arrays)


def _token_axis(layout: str) -> int:
    return -2 if layout == "bhtd" else -3


def _gather_lengths(q: Tensor, k: Tensor, v: Tensor, group: Any, striped: bool, options: dict[str, Any]) -> list[int]:
    """Every rank's number of tokens. A mistake on one rank raises on all: alone, it would leave the others waiting."""
    mistake, tokens, digest = None, -1, 0
    try:
        plan(attention, q, k, v, return_lse=True, **options)
        axis = _token_axis(options["layout"])
        if q.ndim < 3 or q.shape[axis] != k.shape[axis]:
            raise ValueError(f"q and k must have heads and the same tokens, got shapes {q.shape} and {k.shape}")
        shared = [x.movedim(axis, 0).shape[1:] for x in (q, k, v)], q.dtype, striped, options
        tokens, digest = q.shape[axis], zlib.crc32(repr(shared).encode())
    except (TypeError, ValueError, UnsupportedError) as error:
        mistake = error
    rows = [torch.empty(2, dtype=torch.int64, device=q.device) for _ in range(dist.get_world_size(group))]
    dist.all_gather(rows, torch.tensor([tokens, digest], device=q.device), group)
    lengths, digests = torch.stack(rows).T.tolist()
    if mistake:
        raise mistake
    if -1 in lengths:
        raise ValueError(f"ring_attention refused the arguments of rank {lengths.index(-1)}")
    if len(set(digests)) > 1:
        raise ValueError("every rank must pass the same options, dtype and shapes, apart from the number of tokens")
    if striped and lengths != stripe_lengths(lengths):
        raise ValueError(f"with striped=True the ranks must hold {stripe_lengths(lengths)} tokens, got {lengths}")
    return lengths


@dataclass(frozen=True)
class _Transfer:
    """Tensors on their way from the previous rank, and ours on their way to the next."""

    requests: Sequence[Any]
    sent: Sequence[Tensor]  # kept alive until they have left
    received: Sequence[Tensor]

    def wait(self) -> Sequence[Tensor]:
        for request in self.requests:
            request.wait()
        return self.received


@dataclass(frozen=True)
class _Ring:
    group: Any
    lengths: list[int]
    window: Window  # among the tokens of the whole sequence, which are in stripes if it has a side
    options: dict[str, Any]

    def pass_on(self, tensors: Sequence[Tensor], owner: int) -> _Transfer:
        """Send the `[..., T, H, D]` tensors that belong to `owner`, and receive those of the rank before it."""
        rank, size = dist.get_rank(self.group), len(self.lengths)
        if size == 1:
            return _Transfer((), (), tensors)
        after, before = (dist.get_global_rank(self.group, (rank + step) % size) for step in (1, -1))
        sent = [x.contiguous() for x in tensors]
        received = [x.new_empty(*x.shape[:-3], self.lengths[owner - 1], *x.shape[-2:]) for x in tensors]
        operations = [dist.P2POp(dist.isend, x, after, self.group) for x in sent if x.numel()]
        operations += [dist.P2POp(dist.irecv, x, before, self.group) for x in received if x.numel()]
        return _Transfer(dist.batch_isend_irecv(operations) if operations else (), sent, received)

    def blocks(self, k: Tensor, v: Tensor) -> Iterator[tuple[int, Tensor, Tensor, dict[str, Any] | None]]:
        """Each rank's keys and values, our own first, with their attention's options or None if all are hidden."""
        rank, size = dist.get_rank(self.group), len(self.lengths)
        for step in range(size):
            owner = (rank - step) % size
            transfer = self.pass_on((k, v), owner) if step < size - 1 else None
            visible = striped_window(self.window, rank - owner, size)
            yield owner, k, v, None if visible is None else {**self.options, **visible}
            if transfer:
                k, v = transfer.wait()


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: _Ring, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        merged: Any = None
        for _, keys, values, options in ring.blocks(k, v):
            if options:
                out, lse = attention(q, keys, values, return_lse=True, **options)
                out = _widened(out)
                if merged:
                    outs, lses = (merged[0], out), (merged[1], lse)
                    out, lse = merge_attention(outs, lses, layout="bthd", backend=options["backend"])
                merged = out, lse
        ctx.ring, out = ring, merged[0].to(q.dtype)
        ctx.save_for_backward(q, k, v, out, merged[1])
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError("ring_attention has no second derivative: create_graph=True is not supported")
        q, k, v, out, lse = ctx.saved_tensors
        dq, *zeros = (_widened(torch.zeros_like(x)) for x in (q, k, v))
        sums = _Transfer((), (), zeros)
        for owner, keys, values, options in ctx.ring.blocks(k, v):
            share = attention_backward(dout, q, keys, values, out, lse, **options) if options else None
            dk, dv = sums.wait()
            if share:
                dq, dk, dv = dq.add_(share.dq), dk.add_(share.dk), dv.add_(share.dv)
            sums = ctx.ring.pass_on((dk, dv), owner)
        return None, *(x.to(q.dtype) for x in (dq, *sums.wait()))

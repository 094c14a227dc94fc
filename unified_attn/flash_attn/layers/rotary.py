"""Rotary embeddings from tables of `[positions, rotary_dim / 2]`, which get no gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...torch.arguments import heads_of_qkv, unstacked
from ..ops.triton.rotary import apply_rotary

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair `(a, b)` becomes `(-b, a)`."""
    axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-b, a], axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """In plain PyTorch, as a reference. The tables are `[T, pairs]` or `[B, T, pairs]`."""
    cos, sin = (torch.stack([t, t], -1 if interleaved else -2).flatten(-2).unsqueeze(-2) for t in (cos, sin))
    turning, rest = x.tensor_split([cos.shape[-1]], -1)
    return torch.cat([turning * cos + rotate_half(turning, interleaved) * sin, rest], -1)


class _InPlace(torch.autograd.Function):
    """`turn(x, conjugate)` rotates parts of `x` where they are."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, turn: Callable[[Tensor, bool], Any]) -> Tensor:
        ctx.turn = turn
        turn(x, False)
        return x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        dx = dy.clone(memory_format=torch.contiguous_format)
        ctx.turn(dx, True)
        return dx, None


def _in_place(x: Tensor, parts: list[tuple[Any, Tensor, Tensor]], offsets: Any, **options: Any) -> Tensor:
    """Each part is an index into `x` and its two tables."""
    if isinstance(offsets, Tensor) and x.requires_grad:
        offsets = offsets.clone()  # a caller may advance them before the backward pass

    def turn(x: Tensor, conjugate: bool) -> None:
        for index, cos, sin in parts:
            apply_rotary(x[index], cos, sin, offsets, inplace=True, conjugate=conjugate, **options)

    return _InPlace.apply(x, turn)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turns `[B, T, H, D]`, or `[total, H, D]` with `cu_seqlens`. A sequence's positions start at its offset."""
    if inplace:
        return _in_place(x, [(..., cos, sin)], seqlen_offsets, cu_seqlens=cu_seqlens, interleaved=interleaved)
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, interleaved=interleaved)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turns queries and keys in place, in `[B, T, 3, H, D]`, or with `num_heads_q` in `[B, T, H + 2 * Hkv, D]`."""
    q: int | slice
    k: int | slice
    if getattr(qkv, "ndim", 5) == 5:
        unstacked("qkv", qkv, 5, 3)
        q, k = 0, 1
    else:
        heads, kv_heads = heads_of_qkv(qkv, num_heads_q)
        q, k = slice(heads), slice(heads, heads + kv_heads)
    keys = (_on_third_axis(k), cos if cos_k is None else cos_k, sin if sin_k is None else sin_k)
    return _in_place(qkv, [(_on_third_axis(q), cos, sin), keys], seqlen_offsets, interleaved=interleaved)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Turns the keys of `[B, T, 2, Hkv, D]` in place."""
    unstacked("kv", kv, 5, 2)
    return _in_place(kv, [(_on_third_axis(0), cos, sin)], seqlen_offsets, interleaved=interleaved)


def _on_third_axis(index: int | slice) -> tuple[Any, ...]:
    return slice(None), slice(None), index


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables, and turns queries and keys in place. With `scale_base` it is XPos.

    The private names are flash-attn's too, because models subclass it and read its tables.
    """

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        decay = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _fractions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return (self.base ** self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        held = self._cos_cached
        fits = held is not None and seqlen <= self._seq_len_cached and (held.device, held.dtype) == (device, dtype)
        if fits and not (self.training and held.is_inference()):
            return
        self._seq_len_cached = seqlen
        positions = torch.arange(seqlen, dtype=torch.float32, device=device).unsqueeze(1)
        is_rounded = self.inv_freq.dtype != torch.float32  # by `model.half()`
        angles = positions * (self._compute_inv_freq(device) if is_rounded else self.inv_freq.to(device))
        tables = torch.stack([angles.cos(), angles.sin()])
        if self.scale is not None:
            decay = self.scale.to(device) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / decay).to(dtype)
            tables = tables * decay
        self._cos_cached, self._sin_cached = tables.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """With `kv`, `qkv` holds only the queries, and both are returned. Offsets in a tensor need `max_seqlen`."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = seqlen_offset + qkv.shape[1]
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("max_seqlen must be given when seqlen_offset is a tensor, so that the tables can be made")
        cos, sin = self._cos_cached, self._sin_cached
        cos_k, sin_k = (cos, sin) if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, cos_k, sin_k, self.interleaved, seqlen_offset)

"""One step over a KV cache, as both FlashAttention versions define it. Nothing here waits for the GPU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..api import attention, rope, varlen_attention
from ..torch_private import is_transformed
from .arguments import integers, tensor
from .counted import counted
from .spans import places
from .tables import rope_options


class Cache(NamedTuple):
    """`[pages, page_size, Hkv, D]` arrays. Without a table, page `b` is all of sequence `b`."""

    k: Tensor
    v: Tensor
    table: Tensor | None  # [B, pages of a sequence]

    @classmethod
    def of(cls, k: Any, v: Any, batch: int, table_name: str, table: Any, batch_idx: Any = None) -> "Cache":
        k, v = tensor("the cache of keys", k, 4), tensor("the cache of values", v, 4)
        if k.shape[:3] != v.shape[:3]:
            raise ValueError(f"the caches must differ only in head dim, got shapes {tuple(k.shape)}, {tuple(v.shape)}")
        if table is not None:
            if batch_idx is not None:
                raise ValueError(f"cache_batch_idx cannot be given with {table_name}")
            return cls(k, v, integers(table_name, table, k, batch, ndim=2))
        if batch_idx is not None:
            return cls(k, v, integers("cache_batch_idx", batch_idx, k, batch).unsqueeze(1))
        if len(k) < batch:
            raise ValueError(f"the cache must have a row for each of the {batch} sequences, got {len(k)}")
        return cls(k[:batch], v[:batch], None)

    @property
    def capacity(self) -> int:
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])

    def pages(self) -> Tensor:
        return torch.arange(len(self.k), device=self.k.device).unsqueeze(1) if self.table is None else self.table

    def gathered(self) -> "Cache":
        """A copy of the sequences' pages, if there are others."""
        if self.table is None:
            return self
        pages = self.table.clamp(0, len(self.k) - 1)
        return Cache(self.k[pages].flatten(1, 2), self.v[pages].flatten(1, 2), None)

    def from_tokens(self, starts: Tensor) -> "Cache":
        """Without what lies before each sequence's start. A table has no part of a page, so each token becomes one."""
        page_size, tokens = max(self.k.shape[1], 1), torch.arange(self.capacity, device=starts.device)
        tokens = (tokens + starts.unsqueeze(1)).clamp(max=self.capacity - 1)
        pages = self.pages().gather(1, tokens // page_size).clamp(0, len(self.k) - 1)
        return Cache(*[x.flatten(0, 1).unsqueeze(1) for x in (self.k, self.v)], pages * page_size + tokens % page_size)

    def attend(self, q: Tensor, cu_seqlens_q: Tensor | None, lengths: Tensor | None, options: dict[str, Any]) -> Any:
        options = {**options, "kv_lengths": None if lengths is None else lengths.clamp(0, self.capacity)}
        if cu_seqlens_q is None:
            return counted(attention, q, self.k, self.v, layout="bthd", block_table=self.table, **options)
        return counted(varlen_attention, q, self.k, self.v, cu_seqlens_q, None, block_table=self.pages(), **options)

    def write(self, k: Tensor, v: Tensor, sequences: Tensor, positions: Tensor) -> None:
        """Stores `[N, Hkv, D]` tokens, and drops those whose position or page the cache does not have."""
        if not (len(k) and self.capacity and len(self.k)):
            return
        inside = positions.clamp(0, self.capacity - 1)
        page_size, kept = self.k.shape[1], inside == positions
        pages = sequences
        if self.table is not None:
            named = self.table[sequences, inside // page_size]
            pages = named.clamp(0, len(self.k) - 1)
            kept = kept & (pages == named)
        # Selecting the kept tokens would wait for the GPU. So a dropped one repeats the first kept one's write.
        source = torch.where(kept, torch.arange(len(k), device=k.device), kept.int().argmax())
        slots, kept = (pages[source], inside[source] % page_size), kept[source].view(-1, 1, 1)
        for cache, new in ((self.k, k), (self.v, v)):
            cache[slots] = torch.where(kept, new[source], cache[slots])


class Rotary(NamedTuple):
    cos: Any
    sin: Any
    interleaved: bool
    starts: Any = None  # each sequence's first new position; by default, its length


class _Tokens(NamedTuple):
    """Queries or new keys, with each token's sequence and its index there, which broadcast against `[B, T]`."""

    x: Tensor  # [B, T, H, D]; packed, [1, total, H, D]
    sequences: Tensor
    indices: Tensor

    @classmethod
    def of(cls, x: Tensor, cu_seqlens: Tensor | None) -> "_Tokens":
        if cu_seqlens is not None:
            return cls(x.unsqueeze(0), *(index.unsqueeze(0) for index in places(cu_seqlens, len(x))))
        sequences, indices = (torch.arange(size, device=x.device) for size in x.shape[:2])
        return cls(x, sequences.unsqueeze(1), indices.unsqueeze(0))

    def turned(self, rotary: Rotary, starts: Tensor, advances: bool = True) -> Tensor:
        positions = starts[self.sequences] + self.indices * advances
        return rope(self.x, **rope_options(rotary.cos, rotary.sin, positions, rotary.interleaved))


def with_value_queries(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None) -> tuple[Tensor, Tensor]:
    """Queries and keys whose product is FlashAttention-3's `q·k + qv·v`."""
    if qv is None:
        return q, k
    if tensor("qv", qv, q.ndim).shape != (*q.shape[:-1], v.shape[-1]):
        raise ValueError(f"qv must have the shape of the output, {(*q.shape[:-1], v.shape[-1])}, got {tuple(qv.shape)}")
    return torch.cat([q, qv], -1), torch.cat([k, v], -1)


def batch_of(q: Any, cu_seqlens_q: Any = None) -> int:
    tensor("q", q, 4 if cu_seqlens_q is None else 3)
    return len(q) if cu_seqlens_q is None else len(integers("cu_seqlens_q", cu_seqlens_q, q, None)) - 1


@torch.no_grad()
def step(
    q: Tensor,
    cache: Cache,
    k: Any,
    v: Any,
    lengths: Any,
    leftpad: Any,
    rotary: Rotary,
    options: dict[str, Any],
    qv: Tensor | None = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
) -> Any:
    """Turns `q` and `k`, appends `k` and `v` to the cache, and attends to it."""
    batch = batch_of(q, cu_seqlens_q)
    if cu_seqlens_q is not None:
        cu_seqlens_q = integers("cu_seqlens_q", cu_seqlens_q, q, batch + 1)
    if leftpad is not None:
        leftpad = integers("cache_leftpad", leftpad, q, batch)
    is_appending = k is not None or v is not None
    if is_appending:
        if lengths is None:
            raise ValueError("cache_seqlens must be given with k and v, to say where they go")
        if cu_seqlens_k is not None:
            cu_seqlens_k = integers("cu_seqlens_k_new", cu_seqlens_k, q, batch + 1)
        _check_new(q, cache, k, v, batch if cu_seqlens_k is None else None)
    added = 0 if not is_appending else k.shape[1] if cu_seqlens_k is None else cu_seqlens_k.diff()
    if lengths is not None:
        lengths = _lengths(lengths, q, cache, batch, added)

    is_turned = rotary.cos is not None or rotary.sin is not None
    if is_turned and not is_appending:
        raise ValueError("rotary_cos and rotary_sin apply only with new k and v")
    if is_appending:
        new = _Tokens.of(k, cu_seqlens_k)
        if is_turned:
            starts = lengths if rotary.starts is None else integers("rotary_seqlens", rotary.starts, q, batch)
            is_ordered = options["causal"] or options["window"] != (None, None)
            q = _Tokens.of(q, cu_seqlens_q).turned(rotary, starts, is_ordered).reshape(q.shape)
            k = new.turned(rotary, starts)
        positions = lengths[new.sequences] + new.indices
        cache.write(
            k.flatten(0, -3), v.flatten(0, -3), new.sequences.expand_as(positions).flatten(), positions.flatten()
        )
        lengths = lengths + added

    if qv is not None:
        cache = cache.gathered()
        q, keys = with_value_queries(q, cache.k, cache.v, qv)
        cache = Cache(keys, cache.v, None)
    if leftpad is not None:
        leftpad = leftpad.clamp(0, cache.capacity)
        lengths = (cache.capacity if lengths is None else lengths.clamp(0, cache.capacity)) - leftpad
        cache = cache.from_tokens(leftpad)
    return cache.attend(q, cu_seqlens_q, lengths, options)


def _check_new(q: Tensor, cache: Cache, k: Any, v: Any, batch: int | None) -> None:
    """Before anything is written. `batch` is None for packed tokens."""
    for name, x, held in (("k", k, cache.k), ("v", v, cache.v)):
        tensor(name, x, 3 if batch is None else 4)
        shape = (*(k.shape[:1] if batch is None else (batch, k.shape[1])), *held.shape[2:])
        if x.shape != shape:
            raise ValueError(f"{name} must have shape {shape} to fit q and the cache, got {tuple(x.shape)}")
        if (x.dtype, x.device) != (held.dtype, held.device) or q.device != held.device:
            raise TypeError(f"{name} must be like its cache, {held.dtype} on {held.device}, and on the device of q")


def _lengths(given: Any, q: Tensor, cache: Cache, batch: int, added: Any) -> Tensor:
    """Lengths on the host are checked. `added` is the number of new tokens, or a tensor of them."""
    is_number = isinstance(given, (int, torch.SymInt))
    if is_number:
        lengths = torch.full((batch,), given, dtype=torch.int32, device=q.device)
    else:
        lengths = integers("cache_seqlens", given, q, batch)
    fits = True
    if is_number and not isinstance(added, Tensor):
        fits = 0 <= given <= cache.capacity - added
    elif q.is_cpu and not (torch.compiler.is_dynamo_compiling() or is_transformed()):
        fits = bool(((lengths >= 0) & (lengths <= cache.capacity - added)).all())
    if not fits:
        raise ValueError(
            f"cache_seqlens must leave room for the new tokens in a cache of {cache.capacity}, got {given}"
        )
    return lengths

"""What a small model's Python waits for: training steps, and lengths that are new. They need PyTorch or MLX."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import unified_attn as ua

from ..accuracy import on_host, relative_error
from . import peers
from .contest import BOTH, FORWARD, OURS, Case, Contest, Entry
from .machines import HOST_CALLS, Machine, on_mps

_LAYERS = 8  # so that starting the backward pass, or entering a compiled graph, weighs what it does in a model
_BATCH, _HEADS, _DIM = 2, 4, 64
_SHORTEST = 1025  # shorter lengths cross more kernels, each of which must be compiled


@dataclass(frozen=True)
class TrainingStep:
    """Causal calls in a chain, each with the last one's output as its queries, and their backward passes."""

    tokens: int
    compiled: bool
    dtype: str = "bfloat16"

    def __str__(self) -> str:
        how = "torch.compile" if self.compiled else "eager"
        return f"{how}, each of {_LAYERS} calls: B{_BATCH} H{_HEADS} T{self.tokens} D{_DIM} causal"

    def contests(self, machine: Machine) -> Iterator[Contest]:
        if machine.library.name != "torch":
            return
        shape = (_BATCH, _HEADS, self.tokens, _DIM)
        dout, *inputs = (machine.normal(shape, self.dtype) for _ in range(2 + 2 * _LAYERS))
        sdpa = machine.xp.nn.functional.scaled_dot_product_attention

        def ours(q: Any, *kv: Any) -> Any:
            for k, v in zip(kv[::2], kv[1::2], strict=True):
                q = ua.attention(q, k, v, causal=True, backend=machine.backend)
            return q

        def theirs(q: Any, *kv: Any) -> Any:
            for k, v in zip(kv[::2], kv[1::2], strict=True):
                q = sdpa(q, k, v, is_causal=True)
            return q

        def entry(chain: Callable[..., Any]) -> Any:
            return machine.gradients(peers.compiled(chain) if self.compiled else chain, inputs, afresh=True)

        def error(name: str, call: Callable[..., Any]) -> float:
            """Of the last call's dk and dv. Those of the others have the roundings of several calls."""
            q, k, v = map(on_host, (ours(*inputs[:-2]), *inputs[-2:]))
            out, lse = ua.oracle.attention(q, k, v, causal=True, return_lse=True)
            expected = ua.oracle.attention_backward(on_host(dout), q, k, v, out, lse, causal=True)
            return relative_error(call(dout)[-2:], expected[1:3])

        def kernel() -> str:
            return ua.plan(ua.attention, *inputs[:3], causal=True, backend=machine.backend).kernel

        entries: dict[str, Entry] = {OURS: lambda: entry(ours), peers.PYTORCH: lambda: entry(theirs)}
        yield Contest(BOTH, entries, (dout,), error, kernel, calls=_LAYERS)


@dataclass(frozen=True)
class NewLength:
    """Each call has more keys than any before it: one query against a growing cache, or as many queries as keys."""

    decodes: bool
    dtype: str = "bfloat16"

    def __str__(self) -> str:
        return f"a new length: B{_BATCH} H{_HEADS} T{'1x' * self.decodes}{_SHORTEST}+ D{_DIM}"

    def contests(self, machine: Machine) -> Iterator[Contest]:
        library = machine.library.name
        if library not in ("torch", "mlx") or (machine.backend == "cpu" and not self.decodes):  # minutes on a CPU
            return
        lengths = range(_SHORTEST, _SHORTEST + 2 * (HOST_CALLS + 1), 2)
        q, k, v = (machine.normal((_BATCH, _HEADS, lengths.stop, _DIM), self.dtype) for _ in "qkv")

        def prefix(length: int) -> tuple[Any, ...]:
            return q[:, :, : 1 if self.decodes else length], k[:, :, :length], v[:, :, :length]

        def entry(attend: Callable[..., Any]) -> Callable[[], Any]:
            for length in lengths[::16]:  # compiles the kernels, on lengths between those that are timed
                attend(*prefix(length - 1))
            return itertools.starmap(attend, list(map(prefix, lengths))).__next__

        def error(name: str, call: Callable[..., Any]) -> float:
            return relative_error([call()], [ua.oracle.attention(*map(on_host, prefix(_SHORTEST)))])

        def kernel() -> str:
            return ua.plan(ua.attention, *prefix(_SHORTEST), backend=machine.backend).kernel

        on_cuda = machine.backend == "cuda" and library == "torch"
        contenders = {OURS: functools.partial(ua.attention, backend=machine.backend)}
        if library == "mlx":
            contenders["mx.fast"] = functools.partial(machine.xp.fast.scaled_dot_product_attention, scale=_DIM**-0.5)
        else:
            sdpa = machine.xp.nn.functional.scaled_dot_product_attention
            contenders[peers.FLASH if on_cuda else peers.PYTORCH] = sdpa
        entries: dict[str, Entry] = {name: functools.partial(entry, attend) for name, attend in contenders.items()}
        with _only_flash_attention() if on_cuda else contextlib.nullcontext():
            yield Contest(FORWARD, entries, (), error, kernel)


@dataclass(frozen=True)
class OnMps:
    """The case through PyTorch's launcher, where the others go through MLX's."""

    case: Case

    def __str__(self) -> str:
        return f"on MPS, {self.case}"

    @property
    def dtype(self) -> str:
        return self.case.dtype

    def contests(self, machine: Machine) -> Iterator[Contest]:
        if machine.backend == "metal" and machine.library.name == "mlx" and (other := on_mps()):
            yield from self.case.contests(other)


def _only_flash_attention() -> contextlib.AbstractContextManager[Any]:
    """PyTorch might choose cuDNN, which plans anew for each length."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    return sdpa_kernel(SDPBackend.FLASH_ATTENTION)

"""Sparse masks and score functions as a benchmark's cases, beside FlexAttention."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import unified_attn as ua

from ...masks.on_cuda import has_kernels
from ..accuracy import on_host, relative_error
from . import peers
from .contest import BOTH, FORWARD, OURS, Contest, Entry
from .machines import Machine
from .probes import only_in_rows, probed_rows

MASKS = ("12 documents", "prefix", "first keys and window", "13 x 13 neighbours", "random blocks", "block diffusion")
TABLE, LEARNED_TABLE = "table", "learned table"  # by relative position, under a causal mask

_RANDOM_BLOCK = 128


def _chosen_blocks(tokens: int) -> Any:
    count = math.ceil(tokens / _RANDOM_BLOCK)
    return (np.random.default_rng(0).random((count, count)) < 0.1) | np.eye(count, dtype=bool)


def _keep(pattern: str, tokens: int, put: Callable[[Any], Any]) -> Callable[..., Any]:
    """Its sizes are those for 16,384 tokens, in proportion. `put` makes a NumPy array one that it can index."""
    match pattern:
        case "12 documents":
            ends = np.sort(np.random.default_rng(0).integers(0, tokens, 11))
            document = put(np.searchsorted(ends, np.arange(tokens), "right").astype(np.int32))
            return lambda b, h, i, j: (document[i] == document[j]) & (j <= i)
        case "prefix":
            prefix = 3000 * tokens // 16384
            return lambda b, h, i, j: (j < prefix) | (j <= i)
        case "first keys and window":
            first, window = tokens // 256, tokens // 16
            return lambda b, h, i, j: (j <= i) & ((j < first) | (i - j < window))
        case "13 x 13 neighbours":
            side = math.isqrt(tokens)
            return lambda b, h, i, j: (abs(i // side - j // side) <= 6) & (abs(i % side - j % side) <= 6)
        case "random blocks":
            chosen = put(_chosen_blocks(tokens))
            return lambda b, h, i, j: chosen[i // _RANDOM_BLOCK, j // _RANDOM_BLOCK]
        case "block diffusion":
            return functools.partial(_block_diffusion, tokens // 2)
    return lambda b, h, i, j: j <= i


def _block_diffusion(half: int, b: Any, h: Any, i: Any, j: Any) -> Any:
    """A noised copy of a sequence, then the clean one. Each block of 32 sees itself and the clean ones before it."""
    own, other = i % half // 32, j % half // 32
    return ((own == other) & (i // half == j // half)) | ((other < own) & (j >= half))


@dataclass(frozen=True)
class Flex:
    pattern: str
    heads: int = 16
    tokens: int = 16384
    dim: int = 128
    dtype: str = "bfloat16"
    directions: tuple[str, ...] = (FORWARD, BOTH)

    def __str__(self) -> str:
        return f"{self.pattern} B1 H{self.heads} T{self.tokens} D{self.dim}"

    def contests(self, machine: Machine) -> Iterator[Contest]:
        inputs = _Inputs(self, machine)
        flops = 4 * self.heads * self.dim * self.tokens**2 * inputs.density
        for direction in self.directions:
            entries: dict[str, Entry] = {OURS: functools.partial(inputs.ours, direction)}
            if machine.library.name == "torch":
                entries[peers.FLEX] = functools.partial(inputs.theirs, direction)
            yield Contest(
                direction,
                entries,
                () if direction == FORWARD else (inputs.dout,),
                functools.partial(inputs.error, direction),
                inputs.kernel,
                flops * (1 if direction == FORWARD else 3.5),
            )


class _Inputs:
    def __init__(self, case: Flex, machine: Machine) -> None:
        self.case, self.machine, tokens = case, machine, case.tokens
        *self.qkv, self.dout = (machine.normal((1, case.heads, tokens, case.dim), case.dtype) for _ in range(4))
        self.table = machine.normal((case.heads, 2 * tokens), "float32") if case.pattern not in MASKS else None
        self.learned = [self.table] if case.pattern == LEARNED_TABLE else []
        self.rows = probed_rows(tokens)
        self.visible: dict[str, Any] = {"causal": True}
        if case.pattern in MASKS:
            self.visible = {"mask": _builder(case.pattern, tokens, machine)()}
        self.density = self.visible["mask"].density if case.pattern in MASKS else 0.5

    def _score_mod(self, table: Any) -> Any:
        tokens = self.case.tokens
        return None if table is None else lambda score, b, h, i, j: score + table[h, i - j + tokens]

    def _options(self, table: Any) -> dict[str, Any]:
        score_mod = self._score_mod(None if table is None else ua.capture(table))
        return {**self.visible, "score_mod": score_mod, "backend": self.machine.backend}

    def kernel(self) -> str:
        return ua.plan(ua.attention, *self.qkv, **self._options(self.table)).kernel

    def _call(self, direction: str, forward: Callable[..., Any]) -> Any:
        if direction == FORWARD:
            return functools.partial(forward, *self.qkv)
        return self.machine.gradients(forward, self.qkv + self.learned, afresh=True)

    def ours(self, direction: str) -> Callable[..., Any]:
        def by_hand(dout: Any) -> Any:
            options = self._options(self.table)
            kept = ua.attention(*self.qkv, **options, return_lse=True)
            found = ua.attention_backward(dout, *self.qkv, *kept, **options, captured_grad=bool(self.learned))
            return *found[:3], *found.dcaptured[: len(self.learned)]

        by_autograd = self._call(direction, lambda q, k, v, x=self.table: ua.attention(q, k, v, **self._options(x)))
        return by_autograd or by_hand

    def theirs(self, direction: str) -> Callable[..., Any]:
        """Compiled only on a GPU. On a CPU it has no backward pass, and compiling takes a minute."""
        from torch.nn.attention.flex_attention import flex_attention

        mask = _their_builder(self.case.pattern, self.case.tokens, self.machine)()
        attend = peers.compiled(flex_attention) if self.machine.backend == "cuda" else flex_attention
        options = None if self.table is None else {"bwd_num_stages": 2}  # or it runs out of shared memory
        return self._call(
            direction, lambda q, k, v, x=self.table: attend(q, k, v, self._score_mod(x), mask, kernel_options=options)
        )

    @functools.cached_property
    def _expected(self) -> list[Any]:
        """Of the last head: the probed rows of out, and the gradients for a dout that is zero in all other rows."""
        case, rows = self.case, self.rows
        q, k, v, dout = (on_host(x[0, -1]) for x in (*self.qkv, self.dout))
        i, j = rows[:, None], np.arange(case.tokens)
        options = {"mask": _keep(case.pattern, case.tokens, np.asarray)(0, 0, i, j)}
        if self.table is not None:
            options["bias"] = on_host(self.table[-1])[i - j + case.tokens]
        out, lse = ua.oracle.attention(q[rows], k, v, return_lse=True, **options)
        found: Any = ua.oracle.attention_backward(
            dout[rows], q[rows], k, v, out, lse, bias_grad=bool(self.learned), **options
        )
        distances = (i - j + case.tokens).ravel()
        return [
            out,
            *found[:3],
            *(np.bincount(distances, np.ravel(x), 2 * case.tokens) for x in found[3:4] if self.learned),
        ]

    def error(self, direction: str, name: str, call: Callable[..., Any]) -> float:
        if direction == FORWARD:
            return relative_error([on_host(call()[0, -1])[self.rows]], self._expected[:1])
        dq, dk, dv, *dtable = call(only_in_rows(self.machine.library, self.dout, self.rows, self.case.tokens))
        found = [on_host(dq[0, -1])[self.rows], dk[0, -1], dv[0, -1], *(x[-1] for x in dtable)]
        return relative_error(found, self._expected[1:])


def _builder(pattern: str, tokens: int, machine: Machine) -> Callable[[], Any]:
    put = machine.library.from_numpy
    if pattern == "random blocks":
        return functools.partial(ua.block_mask, put(_chosen_blocks(tokens)), tokens, tokens, block_size=_RANDOM_BLOCK)
    keep = _keep(pattern, tokens, lambda x: ua.capture(put(x)))
    return functools.partial(ua.block_mask, keep, tokens, tokens, like=put(np.zeros(1, np.float32)))


def _their_builder(pattern: str, tokens: int, machine: Machine) -> Callable[[], Any]:
    """Not compiled: at 16,384 tokens that takes minutes."""
    from torch.nn.attention.flex_attention import create_block_mask

    keep = _keep(pattern, tokens, machine.library.from_numpy)
    return functools.partial(create_block_mask, keep, None, None, tokens, tokens, machine.library.device)


@dataclass(frozen=True)
class MaskBuilding:
    pattern: str
    tokens: int = 16384
    dtype: str = "float32"

    def __str__(self) -> str:
        return f"{self.pattern} T{self.tokens}"

    def contests(self, machine: Machine) -> Iterator[Contest]:
        def finished(builder: Callable[..., Callable[[], Any]]) -> Callable[[], Any]:
            build = builder(self.pattern, self.tokens, machine)
            return lambda: (build(), machine.wait(()))[0]

        def error(name: str, call: Callable[[], Any]) -> float | None:
            mask = call()
            if name != OURS:
                return None
            i, j = np.arange(0, self.tokens, 61)[:, None], np.arange(self.tokens)
            expected = _keep(self.pattern, self.tokens, np.asarray)(0, 0, i, j)
            return float((on_host(mask.to_dense()[0, 0, ::61]) != expected).any())

        entries: dict[str, Entry] = {OURS: functools.partial(finished, _builder)}
        if machine.library.name == "torch":
            entries[peers.FLEX] = functools.partial(finished, _their_builder)
        kernel = "block_mask" if has_kernels(machine.library) else f"{machine.library.name}'s operators"
        yield Contest("building", entries, (), error, lambda: kernel)

"""Latent decoding as a benchmark's case: all heads share one cache, whose first columns are also the values."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import unified_attn as ua

from ...dtypes import itemsize
from ..accuracy import on_host, relative_error
from .contest import FORWARD, OURS, Contest, Entry
from .machines import Machine
from .peers import plain_softmax


@dataclass(frozen=True)
class Latent:
    batch: int
    heads: int
    keys: int
    head_dim: int = 576
    value_dim: int = 512
    dtype: str = "bfloat16"

    def __str__(self) -> str:
        return f"latent B{self.batch} H{self.heads}/1 T1x{self.keys} D{self.head_dim}/{self.value_dim}"

    def contests(self, machine: Machine) -> Iterator[Contest]:
        q = machine.normal((self.batch, self.heads, 1, self.head_dim), self.dtype)
        k = machine.normal((self.batch, 1, self.keys, self.head_dim), self.dtype)
        v = k[..., : self.value_dim]

        def products() -> Any:
            """The heads are the rows of one matrix, so no key is repeated."""
            scores = (q.swapaxes(1, 2) * self.head_dim**-0.5) @ k.swapaxes(2, 3)
            weights = scores.softmax(-1) if machine.library.name == "torch" else plain_softmax(machine.xp, scores)
            return (weights @ v).swapaxes(1, 2)

        def error(name: str, call: Callable[[], Any]) -> float:
            """Of the last sequence."""
            expected = ua.oracle.attention(on_host(q[-1]).swapaxes(0, 1), on_host(k[-1]), on_host(v[-1]))
            return relative_error([on_host(call()[-1]).swapaxes(0, 1)], [expected])

        entries: dict[str, Entry] = {
            OURS: lambda: functools.partial(ua.attention, q, k, v, backend=machine.backend),
            "two products": lambda: products,
        }
        columns = self.head_dim + self.value_dim
        yield Contest(
            FORWARD,
            entries,
            (),
            error,
            lambda: ua.plan(ua.attention, q, k, v, backend=machine.backend).kernel,
            2 * self.batch * self.heads * self.keys * columns,
            self.batch * (self.keys * self.head_dim + self.heads * columns) * itemsize(self.dtype),
        )

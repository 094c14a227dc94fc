"""Paged and quantized caches as a benchmark's case, beside our own attention over plain arrays."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import unified_attn as ua

from ..accuracy import on_host, relative_error
from .contest import FORWARD, OURS, Contest, Entry
from .machines import Machine
from .probes import probed_rows


@dataclass(frozen=True)
class Cached:
    batch: int
    queries: int
    keys: int  # a multiple of the page size
    page_size: int | None = None
    format: str | None = None
    invariant: bool = False
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    dtype: str = "bfloat16"

    def __str__(self) -> str:
        kinds = [self.page_size and f"pages of {self.page_size}", self.format, self.invariant and "invariant"]
        sizes = f"B{self.batch} H{self.heads}/{self.kv_heads} T{self.queries}x{self.keys} D{self.dim}"
        return " ".join([*(str(kind) for kind in kinds if kind), sizes])

    def contests(self, machine: Machine) -> Iterator[Contest]:
        q = machine.normal((self.batch, self.heads, self.queries, self.dim), self.dtype)
        plain = [machine.normal((self.batch, self.kv_heads, self.keys, self.dim), self.dtype) for _ in range(2)]
        shared: dict[str, Any] = {"causal": True, "backend": machine.backend}
        stored, options = plain, {**shared, "invariant": self.invariant}
        if self.page_size:
            stored, options["block_table"] = self._paged(machine, plain, self.page_size)
        if self.format:
            stored = [ua.quantize(x, self.format, backend=machine.backend) for x in stored]
        last = [x[-1, -1] for x in plain]
        rows = probed_rows(self.queries)

        def error(name: str, call: Callable[[], Any]) -> float:
            """Of the last head, against the values that the cache holds."""
            held = last
            if self.format and name == OURS:
                held = [ua.dequantize(ua.quantize(x, self.format, backend=machine.backend), "float32") for x in last]
            mask = np.arange(self.keys) <= rows[:, None] + self.keys - self.queries
            expected = ua.oracle.attention(on_host(q[-1, -1])[rows], *map(on_host, held), mask=mask)
            return relative_error([on_host(call()[-1, -1])[rows]], [expected])

        entries: dict[str, Entry] = {
            OURS: lambda: functools.partial(ua.attention, q, *stored, **options),
            f"{OURS}, plain arrays": lambda: functools.partial(ua.attention, q, *plain, **shared),
        }
        yield Contest(FORWARD, entries, (), error, lambda: ua.plan(ua.attention, q, *stored, **options).kernel)

    def _paged(self, machine: Machine, arrays: list[Any], page_size: int) -> tuple[list[Any], Any]:
        """The pages in a random order, and their table."""
        library, count = machine.library, self.keys // page_size
        order = np.random.default_rng(0).permutation(self.batch * count)

        def pages(x: Any) -> Any:
            x = x.reshape(self.batch, self.kv_heads, count, page_size, self.dim).swapaxes(1, 2)
            return x.reshape(-1, self.kv_heads, page_size, self.dim)[library.from_numpy(order)]

        table = library.from_numpy(order.argsort().astype(np.int32).reshape(self.batch, count))
        return machine.wait([pages(x) for x in arrays]), table

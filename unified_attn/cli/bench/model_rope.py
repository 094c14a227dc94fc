"""RoPE as transformers' models call it, as a benchmark's case: from their tables, and after Qwen3's norm."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import unified_attn as ua

from ...dtypes import itemsize
from ...problems import Shape
from ..accuracy import on_host, relative_error
from .contest import BACKWARD, FORWARD, OURS, Contest, Entry
from .machines import Machine
from .peers import PYTORCH
from .streaming import kernel_of

_EPS = 1e-6


@dataclass(frozen=True)
class ModelRope:
    """Halves, `bthd` memory, and tables of full width. All sequences are equal, so that the oracle needs only one."""

    shape: Shape  # batch, heads, tokens, dim
    dtype: str
    has_norm: bool

    def __str__(self) -> str:
        return f"rope {' x '.join(map(str, self.shape))} {self.dtype} tables" + " norm" * self.has_norm

    def contests(self, machine: Machine) -> Iterator[Contest]:
        (batch, heads, tokens, dim), library = self.shape, machine.library

        def repeated() -> Any:
            """Its heads are equal too."""
            by_head = library.swapaxes(library.stack([machine.normal((tokens, dim), self.dtype)] * heads), 0, 1)
            return machine.wait(library.dense(library.stack([by_head] * batch)))

        x, dy, weight = repeated(), repeated(), machine.normal((dim,), self.dtype)
        angles = np.tile(np.arange(tokens)[:, None] * 10000.0 ** (-np.arange(0, dim, 2) / dim), 2)
        tables = (library.from_numpy(table(angles).astype(np.float32)) for table in (np.cos, np.sin))
        cos, sin = (machine.wait(library.astype(table, self.dtype)) for table in tables)
        arrays = {"cos": cos, "sin": sin} | ({"norm_weight": weight} if self.has_norm else {})
        options: dict[str, Any] = {"interleaved": False, "layout": "bthd", "norm_eps": _EPS if self.has_norm else None}
        on_the_host: dict[str, Any] = {name: on_host(x) for name, x in arrays.items()} | options
        part = np.s_[-1:, :, -1:]
        options |= arrays | {"backend": machine.backend}

        def formula(x: Any, weight: Any) -> Any:
            x = machine.xp.rms_norm(x, (dim,), weight, _EPS) if self.has_norm else x
            swapped = machine.xp.cat([-x[..., dim // 2 :], x[..., : dim // 2]], -1)
            return x * cos[:, None] + swapped * sin[:, None]

        def contest(direction: str, ours: Any, peer: Entry, error: Callable[[Any], float], arrays: int) -> Contest:
            entries: dict[str, Entry] = {OURS: lambda: ours} | ({PYTORCH: peer} if library.name == "torch" else {})
            nbytes = arrays * math.prod(self.shape) * itemsize(self.dtype)
            return Contest(direction, entries, (), lambda _, call: error(call()), lambda: kernel_of(ours), bytes=nbytes)

        y = ua.oracle.rope(on_host(x[part]), **on_the_host)
        yield contest(
            FORWARD,
            functools.partial(ua.rope, x, **options),
            lambda: functools.partial(formula, x, weight),
            lambda result: relative_error([result[part]], [y]),
            arrays=2,
        )
        if not self.has_norm:  # the backward pass is the same kernel
            return

        def by_autograd() -> Any:
            gradients: Any = machine.gradients(formula, (x, weight), afresh=False)
            return functools.partial(gradients, dy)

        dx, dweight = ua.oracle.rope_backward(on_host(dy[part]), x=on_host(x[part]), **on_the_host)
        yield contest(
            BACKWARD,
            functools.partial(ua.rope_backward, dy, x=x, **options),
            by_autograd,
            lambda result: relative_error([result[0][part], result[1]], [dx, dweight * batch * heads]),
            arrays=3,
        )

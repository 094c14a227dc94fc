"""Softmax, RoPE and MSE as a benchmark's cases. They only move memory, so they are measured in bytes."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import unified_attn as ua

from ...arrays import library_of
from ...dtypes import accumulator, itemsize
from ...integers import ceil_div
from ...problems import Shape
from ..accuracy import on_host, relative_error
from .contest import BACKWARD, FORWARD, OURS, Contest, Entry
from .machines import Machine, namespace
from .peers import PLAIN, PYTORCH, compiled, plain_softmax

Formula = Callable[..., Any]  # of an array namespace, and then the op's arrays


def entries_for(
    machine: Machine,
    ours: Callable[[], Any],
    formula: Formula,
    arrays: tuple[Any, ...],
    eager: Formula | None = None,
    fast: Formula | None = None,
    tables: tuple[Any, ...] = (),
) -> dict[str, Entry]:
    """Ours and each peer that runs here. `eager` is PyTorch's own op, and `fast` MLX's."""
    xp, inputs = machine.xp, (*arrays, *tables)
    entries: dict[str, Entry] = {OURS: lambda: ours}
    if machine.library.name == "torch":
        entries[PYTORCH] = lambda: functools.partial(eager or formula, xp, *inputs)
    if machine.library.name == "torch" and machine.backend == "cuda":
        entries["torch.compile"] = lambda: functools.partial(compiled(formula), xp, *inputs)
    if machine.library.name == "mlx" and fast:
        entries["mx.fast"] = lambda: functools.partial(fast, xp, *arrays)
    if machine.home.name in PLAIN:
        home = namespace(machine.home)
        entries[PLAIN[machine.home.name]] = lambda: functools.partial(formula, home, *map(machine.at_home, inputs))
    return entries


def kernel_of(call: Any) -> str:
    """Of a `partial` of one of our ops."""
    return ua.plan(call.func, *call.args, **call.keywords).kernel


def _contest(
    machine: Machine,
    op: str,
    arrays: tuple[Any, ...],
    options: dict[str, Any],
    part: Any,
    nbytes: int,
    formula: Formula,
    eager: Formula | None = None,
    fast: Formula | None = None,
    tables: tuple[Any, ...] = (),
) -> Contest:
    """`part` indexes what the oracle gets of each array."""
    ours = functools.partial(getattr(ua, op), *arrays, **options, backend=machine.backend)
    entries = entries_for(machine, ours, formula, arrays, eager, fast, tables)

    def sample(x: Any) -> Any:
        return x[part] if x.ndim else x

    expected = getattr(ua.oracle, op)(*(on_host(sample(x)) for x in arrays), **options)
    if op == "mse_loss_backward":  # the mean is over all elements
        expected = expected * expected.size / math.prod(arrays[1].shape)
    return Contest(
        BACKWARD if op.endswith("backward") else FORWARD,
        entries,
        (),
        lambda name, call: relative_error([sample(call())], [expected]),
        lambda: kernel_of(ours),
        bytes=nbytes,
    )


def _wide(xp: Any, x: Any) -> Any:
    return x.float() if xp.__name__ == "torch" else library_of(x).astype(x, "float32")


def _like(xp: Any, x: Any, model: Any) -> Any:
    return x.to(model.dtype) if xp.__name__ == "torch" else library_of(x).astype(x, library_of(x).spec(model).dtype)


@dataclass(frozen=True)
class Softmax:
    rows: int
    length: int
    dtype: str

    def __str__(self) -> str:
        return f"softmax {self.rows} x {self.length} {self.dtype}"

    def contests(self, machine: Machine) -> Iterator[Contest]:
        x, dy = (machine.normal((self.rows, self.length), self.dtype) for _ in range(2))
        nbytes, part = (
            self.rows * self.length * itemsize(self.dtype),
            np.s_[:: ceil_div(self.rows * self.length, 2**19)],
        )

        def forward(xp: Any, x: Any) -> Any:
            return x.softmax(-1) if xp.__name__ == "torch" else plain_softmax(xp, x)

        def backward(xp: Any, dy: Any, y: Any) -> Any:
            return y * (dy - _like(xp, _wide(xp, y * dy).sum(-1)[:, None], y))

        def eager(xp: Any, dy: Any, y: Any) -> Any:
            return xp.ops.aten._softmax_backward_data(dy, y, -1, y.dtype)

        yield _contest(machine, "softmax", (x,), {}, part, 2 * nbytes, forward)
        y = machine.wait(ua.softmax(x, backend=machine.backend))
        yield _contest(machine, "softmax_backward", (dy, y), {}, part, 3 * nbytes, backward, eager)


@dataclass(frozen=True)
class Rope:
    """The backward pass is the same kernel."""

    shape: Shape  # batch, heads, tokens, dim
    dtype: str
    interleaved: bool = True
    layout: str = "bhtd"  # of the memory

    def __str__(self) -> str:
        pairing = "interleaved" if self.interleaved else "halves"
        return f"rope {' x '.join(map(str, self.shape))} {self.dtype} {pairing} {self.layout}"

    def contests(self, machine: Machine) -> Iterator[Contest]:
        (batch, heads, tokens, dim), library, interleaved = self.shape, machine.library, self.interleaved
        token_major = self.layout == "bthd"
        x = machine.normal((batch, tokens, heads, dim) if token_major else self.shape, self.dtype)
        angles = np.arange(tokens)[:, None] * 10000.0 ** (-np.arange(0, dim, 2) / dim)
        angles = angles[:, None] if token_major else angles
        tables = (library.from_numpy(table(angles).astype(np.float32)) for table in (np.cos, np.sin))

        def formula(xp: Any, x: Any, cos: Any, sin: Any) -> Any:
            a, b = (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., : dim // 2], x[..., dim // 2 :])
            turned = [a * cos - b * sin, a * sin + b * cos]
            return xp.stack(turned, -1).reshape(x.shape) if interleaved else xp.concatenate(turned, -1)

        def fast(xp: Any, x: Any) -> Any:
            x = x.swapaxes(1, 2) if token_major else x
            y = xp.fast.rope(x, dim, traditional=interleaved, base=10000.0, scale=1.0, offset=0)
            return y.swapaxes(1, 2) if token_major else y

        yield _contest(
            machine,
            "rope",
            (x,),
            {"interleaved": interleaved, "layout": self.layout},
            np.s_[-1:, :, -1:] if token_major else np.s_[-1:, -1:],
            2 * math.prod(self.shape) * itemsize(self.dtype),
            formula,
            fast=fast,
            tables=tuple(machine.wait(library.astype(table, self.dtype)) for table in tables),
        )


@dataclass(frozen=True)
class Mse:
    """Each array repeats one row, so that the oracle needs only that."""

    rows: int
    length: int
    dtype: str

    def __str__(self) -> str:
        return f"mse {self.rows} x {self.length} {self.dtype}"

    def contests(self, machine: Machine) -> Iterator[Contest]:
        library, count = machine.library, self.rows * self.length
        arrays = [machine.wait(library.stack([machine.normal((self.length,), self.dtype)] * self.rows)) for _ in "pt"]
        # As large as the count, or float16 could not hold the gradient.
        dloss, nbytes = library.full((), count, accumulator(self.dtype)), count * itemsize(self.dtype)

        def forward(xp: Any, pred: Any, target: Any) -> Any:
            return (_wide(xp, pred - target) ** 2).mean()

        def backward(xp: Any, dloss: Any, pred: Any, target: Any) -> Any:
            return (pred - target) * _like(xp, dloss * (2 / count), pred)

        def eager(xp: Any, pred: Any, target: Any) -> Any:
            return xp.nn.functional.mse_loss(pred, target)

        def eager_backward(xp: Any, dloss: Any, pred: Any, target: Any) -> Any:
            return xp.ops.aten.mse_loss_backward(dloss.to(pred.dtype), pred, target, 1)

        yield _contest(machine, "mse_loss", tuple(arrays), {}, -1, 2 * nbytes, forward, eager)
        yield _contest(machine, "mse_loss_backward", (dloss, *arrays), {}, -1, 3 * nbytes, backward, eager_backward)

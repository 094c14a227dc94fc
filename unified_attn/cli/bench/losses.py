"""Cross-entropy and its linear form as a benchmark's cases."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import unified_attn as ua

from ...arrays import library_of
from ...dtypes import accumulator, itemsize
from ...integers import ceil_div
from ..accuracy import on_host, relative_error
from .contest import BACKWARD, BOTH, FORWARD, OURS, Contest, Entry
from .machines import Machine
from .peers import PYTORCH, compiled, plain_softmax
from .streaming import entries_for, kernel_of

_SAMPLED_LOGITS = 2**20  # the oracle gets some rows only


def _targets(machine: Machine, rows: int, classes: int) -> Any:
    return machine.library.from_numpy(np.random.default_rng(0).integers(classes, size=rows))


def _losses(xp: Any, logits: Any, target: Any) -> Any:
    if xp.__name__ == "torch":
        return xp.nn.functional.cross_entropy(logits.float(), target, reduction="none")
    p = plain_softmax(xp, library_of(logits).astype(logits, "float32"))
    return -xp.log(xp.take_along_axis(p, target[:, None], -1)[:, 0])


def _dlogits(xp: Any, logits: Any, target: Any) -> Any:
    """Of the sum of the losses."""
    if xp.__name__ == "torch":
        is_target = xp.arange(logits.shape[1], device=logits.device) == target[:, None]
        return (logits.float().softmax(-1) - is_target.float()).to(logits.dtype)
    library = library_of(logits)
    p = plain_softmax(xp, library.astype(logits, "float32"))
    return library.astype(p - (xp.arange(logits.shape[1]) == target[:, None]), library.dtype(logits))


@dataclass(frozen=True)
class CrossEntropy:
    rows: int
    classes: int
    dtype: str

    def __str__(self) -> str:
        return f"cross-entropy {self.rows} x {self.classes} {self.dtype}"

    def contests(self, machine: Machine) -> Iterator[Contest]:
        arrays = machine.normal((self.rows, self.classes), self.dtype), _targets(machine, self.rows, self.classes)
        part = np.s_[:: ceil_div(self.rows * self.classes, _SAMPLED_LOGITS)]
        dloss = machine.library.full((), 1, accumulator(self.dtype))

        def contest(direction: str, op: str, formula: Any, *dloss: Any) -> Contest:
            ours = functools.partial(getattr(ua, op), *dloss, *arrays, reduction="none", backend=machine.backend)
            sample = (*map(on_host, dloss), *(on_host(x[part]) for x in arrays))
            expected = getattr(ua.oracle, op)(*sample, reduction="none")
            return Contest(
                direction,
                entries_for(machine, ours, formula, arrays),
                (),
                lambda name, call: relative_error([call()[part]], [expected]),
                lambda: kernel_of(ours),
                bytes=(1 + len(dloss)) * self.rows * self.classes * itemsize(self.dtype),
            )

        yield contest(FORWARD, "cross_entropy", _losses)
        yield contest(BACKWARD, "cross_entropy_backward", _dlogits, dloss)


def _under_autograd(machine: Machine, arrays: tuple[Any, ...], is_frozen: bool) -> dict[str, Entry]:
    """As a PyTorch model calls them."""
    torch, target = machine.xp, arrays[2]
    hidden, weight = arrays[0].detach().requires_grad_(), arrays[1].detach().requires_grad_(not is_frozen)

    def plain(hidden: Any, weight: Any, target: Any) -> Any:
        return torch.nn.functional.cross_entropy((hidden @ weight.T).float(), target, reduction="sum")

    def both(forward: Callable[..., Any]) -> list[Any]:
        loss = forward(hidden, weight, target)
        return [loss, *torch.autograd.grad(loss, [hidden] if is_frozen else [hidden, weight])]

    ours = functools.partial(ua.linear_cross_entropy, reduction="sum", backend=machine.backend)
    entries: dict[str, Entry] = {OURS: lambda: lambda: both(ours), PYTORCH: lambda: lambda: both(plain)}
    if machine.backend == "cuda":
        entries["torch.compile"] = lambda: functools.partial(both, compiled(plain))
    return entries


@dataclass(frozen=True)
class LinearLoss:
    """Both passes. A peer makes the logits once, and holds all of them."""

    rows: int
    width: int
    classes: int
    dtype: str
    is_frozen: bool

    def __str__(self) -> str:
        return f"linear loss {self.rows} x {self.width} x {self.classes} {self.dtype}" + " frozen" * self.is_frozen

    def contests(self, machine: Machine) -> Iterator[Contest]:
        library, is_frozen = machine.library, self.is_frozen
        hidden = library.astype(machine.normal((self.rows, self.width), self.dtype) / self.width**0.5, self.dtype)
        weight, target = (
            machine.normal((self.classes, self.width), self.dtype),
            _targets(machine, self.rows, self.classes),
        )
        arrays = machine.wait(hidden), weight, target
        options: dict[str, Any] = {"reduction": "sum", "backend": machine.backend}
        forward = functools.partial(ua.linear_cross_entropy, *arrays, **options)
        backward = functools.partial(
            ua.linear_cross_entropy_backward, 1.0, *arrays, weight_grad=not is_frozen, **options
        )

        def ours() -> list[Any]:
            return [x for x in (forward(), *backward()) if x is not None]

        def formula(xp: Any, hidden: Any, weight: Any, target: Any) -> list[Any]:
            logits = hidden @ weight.T
            dlogits = _dlogits(xp, logits, target)
            return [_losses(xp, logits, target).sum(), dlogits @ weight, *([] if is_frozen else [dlogits.T @ hidden])]

        part = np.s_[:: ceil_div(self.rows * self.classes, _SAMPLED_LOGITS)]
        sample = on_host(hidden[part]), on_host(weight), on_host(target[part])
        expected = ua.oracle.linear_cross_entropy_backward(1.0, *sample, weight_grad=False, reduction="sum").dhidden
        is_torch = library.name == "torch"
        yield Contest(
            BOTH,
            _under_autograd(machine, arrays, is_frozen) if is_torch else entries_for(machine, ours, formula, arrays),
            (),
            lambda name, call: relative_error([call()[1][part]], [expected]),
            lambda: kernel_of(backward),
            flops=2 * (2 if is_frozen else 3) * self.rows * self.width * self.classes,
        )

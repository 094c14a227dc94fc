"""What autograd keeps of a call, and the gradients from that. Eager calls and graph ops share it."""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import SymInt, Tensor

from ...arrays import NUMPY
from ...dispatch import Results
from ...errors import UnsupportedError
from ...ops.definition import Apply, Op, Saved

_INTEGERS = (int, SymInt)


def refuse_constant(op: Op, slot: int) -> None:
    """An operand that requires a gradient and would silently get none is an error."""
    if op.derivative is not None and slot not in op.derivative.slots:
        name = op.operands[slot]
        if name != "out":  # which the facade refuses in its own words
            raise UnsupportedError(f"{name} requires a gradient, but {op.name} has none for it: pass {name}.detach()")


class Recipe:
    """The part of recording a call that is the same for all calls with its signature."""

    def __init__(self, op: Op, operands: Sequence[Any], options: Any, backend: str | None) -> None:
        self.op, self.options, self.backend, self._count = op, options, backend, len(operands)
        tensors = [slot for slot, x in enumerate(operands) if isinstance(x, Tensor)]
        self.plain = [slot for slot, x in enumerate(operands) if x is not None and slot not in tensors]
        self.needed = [slot for slot in tensors if operands[slot].requires_grad]
        self.on_host = [slot for slot in self.needed if operands[slot].is_cpu and not operands[0].is_cpu]
        self.kept, self.keeps_results, self.keeps_gradients = [], False, False
        if derivative := op.derivative:
            forgotten = () if set(self.needed) & set(derivative.seldom) else derivative.forgets
            self.kept, self.keeps_results = [s for s in tensors if s not in forgotten], derivative.keeps_results
        self.needed_of, self._kept_of = getter(self.needed), getter(self.kept)

    def save(self, ctx: Any, operands: Sequence[Any], results: Results) -> tuple[Any, ...]:
        """Saves the tensors in `ctx`. Returns the other operands by slot, up to the last of them."""
        kept = results if self.keeps_results else (None, *results[1:]) if self.keeps_gradients else ()
        ctx.save_for_backward(*self._kept_of(operands), *kept)
        ctx.set_materialize_grads(False)
        if not self.plain:
            return ()
        others: list[Any] = [None] * (self.plain[-1] + 1)
        for slot in self.plain:
            x = operands[slot]
            others[slot] = x if type(x) in _INTEGERS else _snapshot(x)
        return tuple(others)

    def operands(self, others: Sequence[Any]) -> list[Any]:
        """With None for each tensor."""
        return [*others, *[None] * (self._count - len(others))]

    def gradients(self, apply: Apply, tensors: Sequence[Any], others: Sequence[Any], cotangents: Sequence[Any]) -> Any:
        """From the saved tensors. By slot, each on its operand's device."""
        derivative = self.op.derivative
        if derivative is None:
            self.op.refuse_gradient()
        if cotangents[0] is None and all(x is None for x in cotangents):
            return {}
        operands = self.operands(others)
        for index, slot in enumerate(self.kept):
            operands[slot] = tensors[index]
        saved = Saved(operands, self.options, self.backend, tensors[len(self.kept) :])
        found = derivative.backward(apply, saved, cotangents, self.needed)
        if not self.on_host:
            return found
        return {slot: x.cpu() if slot in self.on_host and x is not None else x for slot, x in found.items()}


def getter(slots: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """`itemgetter` takes a third of the time of a comprehension, but returns a single item bare."""
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _snapshot(x: Any) -> Any:
    """Only a tensor has a version by which autograd could tell that it was changed. A broadcast mask stays small."""
    if isinstance(x, np.ndarray) and 0 in x.strides:
        return np.broadcast_to(NUMPY.unbroadcast(x).copy(), x.shape)
    return copy.deepcopy(x)

"""Tracing a function while `torch.compile` traces the tracer.

Dynamo misses a symbol in a tuple index, and takes one for unequal to any symbolic integer. So here the function gets a
tensor in place of each symbol, and a mode hands all that is done with those tensors to the interpreter.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..torch_private import autograd_functions_being_traced, with_passing_side_effects, without_torch_functions
from .symbols import TORCH_OPERATORS, Interpreter, Symbol, called_by_torch, interpreted, torch_name
from .tape import OWN_BACKWARD, Traced

_DTYPES = {"bool": torch.bool, "int": torch.int32, "float": torch.float32}
_IN_PLACE = {spelling: name for name in TORCH_OPERATORS for spelling in (f"i{name}", f"{name}_")}
_SHAPE = (2, 1, 1, 1, 1, 1, 1, 1)  # of a stand-in. No function can use such a tensor, so one made unseen is refused
_name = torch.compiler.assume_constant_result(lambda function: torch_name(function))
_autograd_functions = torch.compiler.assume_constant_result(lambda: autograd_functions_being_traced())


@torch.compiler.assume_constant_result
def _absolute_of(x: Tensor) -> int:
    """Dynamo shows no mode Python's `abs`. Stand-in n holds `(-n, 2n)`, so `x` tells whose result it is; or 0."""
    first, second = x.flatten().tolist()
    return int(first) if 0 < 2 * first == second else 0


class _StandIns:
    """An interpreter whose values are tensors."""

    def __init__(self, inner: Interpreter, device: Any) -> None:
        self._inner, self._device = inner, device
        self.symbols: dict[Tensor, Symbol | None] = {}  # None once it has been changed in place
        self._numbered: list[Tensor] = []
        self._autograd_functions = _autograd_functions()

    def wrapped(self, x: Symbol) -> Tensor:
        n, dtype = len(self._numbered) + 1, _DTYPES[x.kind if isinstance(x, Traced) else "float"]
        tensor = torch.arange(-n, 3 * n, 3 * n, device=self._device).to(dtype).view(_SHAPE)
        self.symbols[tensor] = x
        self._numbered.append(tensor)
        return tensor

    def unwrapped(self, x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple([self.unwrapped(item) for item in x])
        if not _is_stand_in(x):
            return x
        if x not in self.symbols:
            n = _absolute_of(x)
            if not n:
                raise TypeError("under torch.compile, only operators and PyTorch's functions can be traced")
            self.symbols[x] = self._inner.call("abs", (self.unwrapped(self._numbered[n - 1]),), {})
        symbol = self.symbols[x]
        if symbol is None:
            raise TypeError("a traced value was changed in place and then used again: write x = x + y for x += y")
        return symbol

    def run(self, function: Callable[..., Any], first: Any, args: Sequence[Any], options: dict[str, Any]) -> Tensor:
        if _autograd_functions() > self._autograd_functions:
            raise TypeError(OWN_BACKWARD)
        with without_torch_functions():  # the mode is still on when a `Captured` calls
            options = {key: self.unwrapped(x) for key, x in options.items()}
            return self.wrapped(interpreted(self._inner, function, (first, self.unwrapped(tuple(args)), options)))

    def call(self, name: str, args: Sequence[Any], options: dict[str, Any]) -> Tensor:
        return self.run(self._inner.call, name, args, options)

    def load(self, array: Any, indices: tuple[Any, ...]) -> Tensor:
        return self.run(lambda array, indices, _: self._inner.load(array, indices), array, indices, {})

    def attribute(self, symbol: Symbol, name: str) -> Any:
        return self._inner.attribute(symbol, name)


def _is_stand_in(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim == len(_SHAPE)


def _has_symbols(args: tuple[Any, ...]) -> bool:
    return any(_has_symbols(x) if isinstance(x, tuple) else isinstance(x, Symbol) or _is_stand_in(x) for x in args)


class _Mode(torch.overrides.TorchFunctionMode):
    def __init__(self, stand_ins: _StandIns) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), options: Any = None) -> Any:
        stand_ins, options = self._stand_ins, options or {}
        name = _name(function) if _has_symbols((*args, *options.values())) else None
        if name is None or name in ("get", "dim"):  # the first stands for any attribute
            return function(*args, **options)
        if name not in _IN_PLACE or not _is_stand_in(args[0]):
            return stand_ins.run(called_by_torch, name, args, options)
        result = stand_ins.run(called_by_torch, _IN_PLACE[name], args, options)
        stand_ins.symbols[args[0]] = None
        return result


def interpreted_on_tensors(inner: Interpreter, function: Callable[..., Any], inputs: Sequence[Any], device: Any) -> Any:
    """As `interpreted`."""
    return with_passing_side_effects(_run, _StandIns(inner, device), function, inputs)


def _run(stand_ins: _StandIns, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    tensors = [stand_ins.wrapped(x) for x in inputs]
    with _Mode(stand_ins):
        result = interpreted(stand_ins, function, tensors)
    return stand_ins.unwrapped(result)

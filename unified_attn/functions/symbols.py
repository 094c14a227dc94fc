"""What a mask or score function computes with. A symbol hands every operation on it, by name, to an interpreter.

Dynamo traces this module.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import numpy as np

from ..arrays import NUMPY, library_of


class Interpreter(Protocol):
    def call(self, name: str, args: Sequence[Any], options: dict[str, Any]) -> Any:
        """An operator, function or method, as Python, NumPy or PyTorch names it. `args` may hold `Captured`s."""

    def load(self, array: Any, indices: tuple[Any, ...]) -> Any:
        """With an index for each axis."""

    def attribute(self, symbol: "Symbol", name: str) -> Any:
        """`dtype` or `device`."""


# As PyTorch names them. It puts "r" before a reflected one.
TORCH_OPERATORS = (
    *("add", "sub", "mul", "div", "truediv", "floordiv", "floor_divide", "mod", "remainder", "pow"),
    *("and", "or", "xor", "lshift", "rshift", "bitwise_and", "bitwise_or", "bitwise_xor"),
)

_thread = threading.local()
_thread.interpreter = None  # or Dynamo would compile again once it is there


def interpreted(interpreter: Interpreter, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    outer = getattr(_thread, "interpreter", None)
    _thread.interpreter = interpreter
    try:
        return function(*inputs)
    finally:
        _thread.interpreter = outer


def _interpreter() -> Interpreter:
    interpreter: Interpreter | None = getattr(_thread, "interpreter", None)
    if interpreter is None:
        raise TypeError("a captured array or a traced value can be used only inside a mask or score function")
    return interpreter


def _method(name: str, *args: Any, **options: Any) -> Any:
    return _interpreter().call(name, args, options)


def _operators(name: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    def plain(self: Any, other: Any) -> Any:
        return _interpreter().call(name, (self, other), {})

    def reflected(self: Any, other: Any) -> Any:
        return _interpreter().call(name, (other, self), {})

    return plain, reflected


def _unary(name: str) -> Callable[[Any], Any]:
    return lambda self: _interpreter().call(name, (self,), {})


class Symbol:
    """One number for each score."""

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators("power")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__ = _operators("left_shift")
    __rshift__, __rrshift__ = _operators("right_shift")
    __matmul__, __rmatmul__ = _operators("matmul")
    __lt__, __gt__ = _operators("less")
    __le__, __ge__ = _operators("less_equal")
    __eq__, __ne__ = _operators("equal")[0], _operators("not_equal")[0]
    __neg__, __pos__, __abs__, __invert__ = map(_unary, ("negative", "positive", "absolute", "invert"))
    __floor__, __ceil__, __trunc__, __round__ = map(_unary, ("floor", "ceil", "trunc", "round"))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a traced value has no truth value, which `if`, `and`, `or`, `not`, `in`, `min`, `max` and a chained "
            "comparison ask for: use where, &, |, ~, minimum and maximum"
        )

    def __index__(self) -> NoReturn:
        raise TypeError(
            "a traced value is no Python number, which int(), float(), range(), `math` and a list's index ask for: "
            "use NumPy's or PyTorch's functions, and ua.capture(array) to index an array"
        )

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError("a traced value cannot become an array: to index an array with it, use ua.capture(array)")

    def __iter__(self) -> NoReturn:
        raise TypeError("a traced value or a captured array cannot be iterated over: index it")

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_", "is_")):
            raise AttributeError(name)
        if name in ("dtype", "device"):
            return _interpreter().attribute(self, name)
        return functools.partial(_method, name, self)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _interpreter().call(name, args, options)

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        return _interpreter().call(function.__name__, args, options)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), options: Any = None) -> Any:
        return called_by_torch(torch_name(function), args, options or {})

    def where(self: Any, condition: Any, other: Any) -> Any:
        return _interpreter().call("where", (condition, self, other), {})


class Captured(Symbol):
    """An array that a function may index, with the indices of its first axes if it has been given some."""

    def __init__(self, array: Any, indices: tuple[Any, ...]) -> None:
        self.array, self.indices = array, indices

    def __repr__(self) -> str:
        return f"capture({library_of(self.array)} of shape {tuple(self.array.shape)})"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)[len(self.indices) :]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        indices = self.indices + (tuple(index) if isinstance(index, tuple) else (index,))
        for x in indices:
            if x is None or x is Ellipsis or isinstance(x, (slice, list)):
                raise TypeError(f"a captured array takes only integers as indices, got {x!r}: slice it beforehand")
        if len(indices) > self.array.ndim:
            raise TypeError(f"an array of shape {tuple(self.array.shape)} cannot take {len(indices)} indices")
        if len(indices) < self.array.ndim:
            return Captured(self.array, indices)
        return _interpreter().load(self.array, indices)


def torch_name(function: Any) -> str:
    if hasattr(function, "overloads"):  # of `torch.ops`, where another library's `tanh` may be anything
        return str(function).removeprefix("aten.")
    name: str = function.__name__
    if name == "where" and function.__qualname__.startswith("Tensor"):
        return "Tensor.where"
    return name[2:-2] if name.startswith("__") else name


def called_by_torch(name: str, args: Sequence[Any], options: dict[str, Any]) -> Any:
    if name == "getitem":
        return capture(args[0])[args[1]]
    if name[0] == "r" and name[1:] in TORCH_OPERATORS:
        name, args = name[1:], args[::-1]
    if name == "Tensor.where":  # it takes its condition second
        return Symbol.where(*args, **options)
    return _interpreter().call(name, args, options)


def is_array(x: Any) -> bool:
    return not isinstance(x, Symbol) and (isinstance(x, np.ndarray) or library_of(x) is not NUMPY)


def capture(array: Any) -> Any:
    """`array` as something that a mask or score function can index, or compute with if it is 0-d. It is not copied."""
    if isinstance(array, Captured):
        return array
    if not is_array(array) or isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"array must be a NumPy, CuPy, PyTorch or MLX array, got {type(array).__name__}")
    # `torch.compile` takes any object of ours for unequal to a symbolic size, without asking it. A tensor is compared.
    return array if array.ndim == 0 and library_of(array).name == "torch" else Captured(array, ())

"""The record of one run of a function: typed operations as text, and beside it the numbers and arrays that they use.

An operation is `op type value arg ...`, as in `expressions.Node`. Text is quick to make and to hash, and a saved
PyTorch graph can hold it. Dynamo traces this module.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..arrays import library_of
from ..expressions import MAX_NUMBERS
from .symbols import Captured, Symbol, is_array

MAX_OPERATIONS = 1000

_RANKS = {"bool": 0, "int": 1, "float": 2}
_FREE = ("number", "literal", "cast")  # they do not count as operations
OWN_BACKWARD = "a torch.autograd.Function cannot be traced: its own backward would be ignored"


class Traced(Symbol):
    shape, ndim = (), 0

    def __init__(self, tape: "Tape", node: int, kind: str) -> None:
        self.tape, self.node, self.kind = tape, node, kind

    def __repr__(self) -> str:
        return f"<traced {self.kind}>"


def kind_of_dtype(name: str) -> str | None:
    if name in ("bool", "bool_"):
        return "bool"
    return "int" if name.startswith(("int", "uint")) else "float" if name.startswith(("float", "bfloat")) else None


def kind_of(x: Any) -> str:
    """Of what `Tape.operand` returns."""
    if isinstance(x, Traced):
        return x.kind
    return "bool" if isinstance(x, bool) else "int" if isinstance(x, int) else "float"


class Tape:
    def __init__(self) -> None:
        self.lines = {"score float 0": 0, "b int 0": 1, "h int 0": 2, "i int 0": 3, "j int 0": 4}
        self.integers: list[int] = []
        self.reals: list[float] = []
        self.arrays: list[Any] = []
        self._operations = 0

    def inputs(self) -> list[Traced]:
        return [Traced(self, node, "int" if node else "float") for node in range(5)]

    def record(self, op: str, kind: str, args: Sequence[Traced], value: int = 0) -> Traced:
        line = f"{op} {kind} {value}"
        for arg in args:
            line = f"{line} {arg.node}"
        node = self.lines.get(line)
        if node is None:
            node = self.lines[line] = len(self.lines)
            if op not in _FREE:
                self._operations += 1
                if self._operations > MAX_OPERATIONS:
                    raise TypeError(f"a traced function may have at most {MAX_OPERATIONS:,} operations, got more")
        return Traced(self, node, kind)

    def operand(self, x: Any) -> Any:
        """A `Traced` or a Python number."""
        if isinstance(x, Traced):
            if x.tape is not self:
                raise TypeError("a traced value cannot be kept from one call of a function to another")
            return x
        if isinstance(x, (bool, int, float)):
            return x
        if not isinstance(x, Captured):
            if isinstance(x, np.generic) and kind_of_dtype(x.dtype.name):
                return x.item()
            if not is_array(x):
                raise TypeError(f"a traced function computes with numbers and arrays, got {type(x).__name__}")
            x = Captured(x, ())
        if len(x.shape):
            raise TypeError(
                f"a traced function computes with one element at a time, got an array of shape {x.shape}: "
                "give it an index for each axis"
            )
        return self.load(x.array, x.indices)

    def cast(self, x: Any, kind: str) -> Traced:
        if isinstance(x, Traced):
            return x if x.kind == kind else self.record("cast", kind, (x,))
        if kind == "bool":
            return self.record("literal", kind, (), 1 if x else 0)
        if kind == "float":
            return self._number(kind, self.reals, float(x))
        if not -(2**31) <= x < 2**31:
            raise ValueError(f"the integers of a traced function have 32 bits, got {x}")
        return self._number(kind, self.integers, int(x))

    def alike(self, least: str, *operands: Any) -> list[Traced]:
        """All in the widest of their types and `least`."""
        for x in operands:
            kind = kind_of(x)
            if _RANKS[kind] > _RANKS[least]:
                least = kind
        return [self.cast(x, least) for x in operands]

    def load(self, array: Any, indices: tuple[Any, ...]) -> Traced:
        args = []
        for index in indices:
            index = self.operand(index)
            if kind_of(index) != "int":
                raise TypeError(f"an index must be an integer, got a {kind_of(index)}: cast it")
            args.append(self.cast(index, "int"))
        dtype = library_of(array).dtype(array)
        kind = kind_of_dtype(dtype)
        if kind is None:
            raise TypeError(f"a captured array must hold bools, integers or floats, got dtype {dtype}")
        slot = 0
        while slot < len(self.arrays) and self.arrays[slot] is not array:
            slot += 1
        if slot == len(self.arrays):
            self.arrays.append(array)
        return self.record("load", kind, args, slot)

    def _number(self, kind: str, numbers: list[Any], x: Any) -> Traced:
        """Equal numbers are kept apart, so that the structure does not depend on them, until room runs short."""
        if len(self.integers) + len(self.reals) >= MAX_NUMBERS // 2 and x in numbers:
            return self.record("number", kind, (), numbers.index(x))
        numbers.append(x)
        return self.record("number", kind, (), len(numbers) - 1)

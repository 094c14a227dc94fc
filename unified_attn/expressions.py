"""A traced function as data: a frozen, hashable graph of element-wise operations.

A graph is the function's structure alone. The Python numbers in the function, and the shapes and values of the arrays
that it reads, are arguments of a kernel, so two functions with equal graphs share their compiled code.

A value is a `bool`, an `int` (32 bits, wrapping around) or a `float` (the accumulator type). The arguments of an
operation have one type, since the tracer has put in the casts.

| op | type | means |
|---|---|---|
| `score`; `b`, `h`, `i`, `j` | float; int | the function's arguments |
| `number` | int, float | entry `value` of `ScoreMod.integers` or `ScoreMod.reals` |
| `literal` | any | `value` itself |
| `load` | any | captured array `value`, with an index an axis. A negative one counts from the end; all are clamped |
| `cast` | any | to bool is `!= 0`; a float becomes an int towards 0, saturating, and NaN is 0 |
| `where` | any | the second argument if the first, a bool, holds; else the third |
| `add`, `sub`, `mul`, `neg`, `abs`, `min`, `max` | int, float | `min` and `max` pass a NaN on |
| `floordiv`, `mod` | int | Python's; 0 for a divisor of 0 |
| `shl`, `shr` | int | the count is clamped to 0..31; `shr` keeps the sign |
| `and`, `or`, `xor`, `not` | bool, int | bit by bit |
| `lt`, `le`, `eq`, `ne` | bool | of two ints or two floats |
| `div`, `sigmoid`, and `FUNCTIONS` | float | as in C |
"""

from collections.abc import Iterable
from typing import NamedTuple

MAX_CAPTURED = 8  # arrays that a score function reads
MAX_AXES = 6  # of each of them
MAX_NUMBERS = 256  # integers and reals together

INPUTS = ("score", "b", "h", "i", "j")
FUNCTIONS = ("exp", "exp2", "log", "log2", "tanh", "sqrt", "sin", "cos", "floor", "pow")


class Node(NamedTuple):
    op: str
    type: str  # "bool", "int" or "float"
    args: tuple[int, ...] = ()  # earlier nodes
    value: int | float = 0  # of a `number`, `literal` or `load`


class LoadDerivative(NamedTuple):
    """Each score adds `dlogit * derivative` to the gradient of the element that `load` read for it."""

    slot: int  # of the captured array
    load: int  # the node, whose `args` are the indices
    derivative: int  # the node that holds the derivative of the result by the loaded value


class Graph(NamedTuple):
    """Nodes are in topological order. A derivative may be NaN or infinite for a hidden key: select, never multiply."""

    nodes: tuple[Node, ...]
    result: int
    dscore: int | None = None  # the result's derivative by the score. None for a mask
    dloads: tuple[LoadDerivative, ...] = ()  # an array may have several, or none
    d2score: int | None = None  # the second derivative by the score. None if it is 0, or the kernel needs none

    def needed_by(self, roots: Iterable[int]) -> list[int]:
        """The nodes that `roots` are computed from, themselves included, in order."""
        needed = set(roots)
        for index in range(max(needed, default=-1), -1, -1):
            if index in needed:
                needed.update(self.nodes[index].args)
        return sorted(needed)

    def inputs_of(self, *roots: int) -> frozenset[str]:
        """Those of `INPUTS` that the nodes depend on."""
        return frozenset(self.nodes[index].op for index in self.needed_by(roots)).intersection(INPUTS)

    def sides(self) -> dict[int, str]:
        """For each node that the result needs, in order, which tokens it depends on: "", "i", "j" or "ij"."""
        sides: dict[int, str] = {}
        for index in self.needed_by([self.result]):
            op, _, args, _ = self.nodes[index]
            sides[index] = "".join(name for name in "ij" if op == name or any(name in sides[arg] for arg in args))
        return sides

    def follows_distance(self, *roots: int) -> bool:
        """Whether the nodes provably depend on neither the score nor, except through `i - j`, on `i` and `j`."""
        rises: dict[int, int | None] = {}  # how much a node grows when i and j both grow by 1; None is unknown
        for index in self.needed_by(roots):
            op, kind, args, _ = self.nodes[index]
            given = [rise for arg in args if (rise := rises[arg]) is not None]
            if op == "score" or len(given) < len(args):
                rises[index] = None
            elif op in ("i", "j"):
                rises[index] = 1
            elif kind == "int" and op in ("add", "sub", "neg"):
                rises[index] = sum(given) if op == "add" else sum(given[:-1]) - given[-1]
            else:
                is_steady = not any(given) or (op in ("lt", "le", "eq", "ne") and given[0] == given[1])
                rises[index] = 0 if is_steady else None
        return all(rises[root] == 0 for root in roots)

    @property
    def keeps_slope(self) -> bool:
        """Whether the derivative by the score is exactly 1 everywhere, as it is when the function only adds to it."""
        return self.dscore is not None and self.nodes[self.dscore] == Node("literal", "float", (), 1.0)


class ScoreMod(NamedTuple):
    """Compile from `graph` alone, and pass the numbers at run time."""

    graph: Graph
    integers: tuple[int, ...] = ()  # each fits an int32
    reals: tuple[float, ...] = ()  # may be infinite. Round them to the accumulator type

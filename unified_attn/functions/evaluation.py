"""A graph's values, by the operators of one array library on its own device. Nothing here waits for the device."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ..arrays import Library
from ..expressions import Graph

INT_MIN, INT_MAX = -(2**31), 2**31 - 1

_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "pow", "lt", "le", "eq", "ne")},
    **{"div": operator.truediv, "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert},
}
_NAMES = {"min": "minimum", "max": "maximum"}


class Evaluator:
    """Values are arrays that broadcast against each other. NumPy's warnings are left to the caller to silence."""

    def __init__(
        self,
        library: Library,
        graph: Graph,
        integers: Sequence[int],
        reals: Sequence[float],
        arrays: Sequence[Any],
        real: str = "float32",
    ) -> None:
        self.library, self.graph, self._arrays = library, graph, arrays
        self._numbers: dict[str, Sequence[Any]] = {"int": integers, "float": reals}
        self._dtypes = {"bool": "bool", "int": "int32", "float": real}
        self._constants: dict[tuple[str, str], Any] = {}

    def run(self, roots: Collection[int], inputs: Mapping[str, Any], known: Mapping[int, Any]) -> dict[int, Any]:
        """The values of `roots`, from the function's inputs and from nodes whose values are known."""
        nodes, last_use = self.graph.nodes, dict.fromkeys(roots, len(self.graph.nodes))
        for index in range(max(roots), -1, -1):
            if index in last_use and index not in known:
                for arg in nodes[index].args:
                    last_use.setdefault(arg, index)
        values = dict(known)
        for index in sorted(last_use.keys() - known.keys()):
            op, _, args, _ = nodes[index]
            values[index] = inputs[op] if op in inputs else self.step(index, [values[arg] for arg in args])
            for arg in args:
                if last_use[arg] == index:
                    values.pop(arg, None)
        return {root: values[root] for root in roots}

    def number(self, index: int) -> Any:
        """The Python value of a node that is a number, else None."""
        op, kind, _, value = self.graph.nodes[index]
        return self._numbers[kind][int(value)] if op == "number" else None

    def constant(self, value: Any, kind: str) -> Any:
        key = repr(value), kind  # 0.0 equals -0.0
        if key not in self._constants:
            if kind == "float" and self._dtypes[kind] == "float32" and abs(value) > 3.4028235e38:
                value *= float("inf")  # PyTorch refuses to round it
            self._constants[key] = self.library.full((), bool(value) if kind == "bool" else value, self._dtypes[kind])
        return self._constants[key]

    def step(self, index: int, args: Sequence[Any]) -> Any:
        """One node's value, from those of its arguments."""
        op, kind, sources, value = self.graph.nodes[index]
        xp = self.library.xp
        if op in _OPERATORS:
            return _OPERATORS[op](*args)
        match op:
            case "number" | "literal":
                return self.constant(value if op == "literal" else self.number(index), kind)
            case "load":
                array = self._arrays[int(value)]
                return self.library.astype(array[self.clamped(index, args)] if args else array, self._dtypes[kind])
            case "cast" if kind == "int" and self.graph.nodes[sources[0]].type == "float":
                return self._saturated(args[0])
            case "cast":
                return self.library.astype(args[0], self._dtypes[kind])
            case "floordiv" | "mod":
                return self._division(op, args[0], args[1], is_positive=(self.number(sources[1]) or 0) > 0)
            case "shl" | "shr":
                count = self.library.clip(args[1], 0, 31)
                return args[0] << count if op == "shl" else args[0] >> count
            case "sigmoid":
                one = self.constant(1.0, "float")
                return one / (one + xp.exp(-args[0]))
            case "exp2" if not hasattr(xp, op):
                return self.constant(2.0, "float") ** args[0]
        return getattr(xp, _NAMES.get(op, op))(*args)

    def clamped(self, load: int, indices: Sequence[Any]) -> tuple[Any, ...]:
        """The indices of a load, within its array."""
        node, within = self.graph.nodes[load], []
        for source, x, size in zip(node.args, indices, self._arrays[int(node.value)].shape, strict=True):
            if self.graph.nodes[source].op not in ("b", "h", "i", "j"):
                x = self.library.xp.where(x < 0, x + self.constant(size, "int"), x)
            x = self.library.clip(x, 0, size - 1)
            within.append(x if x.ndim else x.reshape(1))  # PyTorch would wait for the value of a 0-d index
        return tuple(within)

    def _saturated(self, x: Any) -> Any:
        xp, limit = self.library.xp, self.constant(2.0**31, "float")
        whole = self.library.astype(xp.where(x < limit, xp.maximum(x, -limit), self.constant(0.0, "float")), "int32")
        return xp.where(x >= limit, self.constant(INT_MAX, "int"), whole)

    def _division(self, op: str, x: Any, y: Any, is_positive: bool) -> Any:
        """Libraries differ, or fault, on a divisor of 0 and on the least int divided by -1."""
        xp = self.library.xp
        divisor = y if is_positive else xp.where((y == 0) | (y == -1), self.constant(1, "int"), y)
        if op == "mod":
            return x % divisor
        quotient = x // divisor
        return quotient if is_positive else xp.where(divisor == y, quotient, x * y)

"""Interval arithmetic: what a mask function can be anywhere in a block, from the range of its inputs there.

Bounds are a pair of arrays `(low, high)`, where False is below True. They always hold, but may be wide. None is no
knowledge, which is all that there is of a float that depends on both the query and the key.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ..functions.evaluation import INT_MAX, INT_MIN, Evaluator

Bounds = tuple[Any, Any]


class BlockBounds:
    def __init__(self, evaluator: Evaluator, mixed: Sequence[int], largest_input: int) -> None:
        """`mixed` are the nodes that depend on both the query and the key, in order."""
        self._evaluator, self._mixed = evaluator, mixed
        self._graph, self._library, self._xp = evaluator.graph, evaluator.library, evaluator.library.xp
        self._magnitudes = _magnitudes(evaluator, largest_input)

    def of_result(self, given: Mapping[int, Bounds]) -> Bounds:
        """`given` has the bounds of the other nodes that the mixed ones use."""
        nodes = self._graph.nodes
        known: dict[int, Bounds | None] = dict(given)
        last_use = {arg: index for index in self._mixed for arg in nodes[index].args}
        for index in self._mixed:
            node = nodes[index]
            is_of_floats = node.type == "float" or any(nodes[arg].type == "float" for arg in node.args)
            if is_of_floats or (node.op == "load" and any(known[arg] is None for arg in node.args)):
                known[index] = None
            else:
                known[index] = self._step(index, [known[arg] or self._widest(arg) for arg in node.args])
            for arg in node.args:
                if last_use[arg] == index:
                    known.pop(arg, None)
        return known[self._graph.result] or self._widest(self._graph.result)

    def _widest(self, index: int) -> Bounds:
        """They keep within the node's magnitude, on which arithmetic with them relies."""
        kind, size = self._graph.nodes[index].type, self._magnitudes[index]
        low, high = (False, True) if kind == "bool" else (max(-size, INT_MIN), min(size, INT_MAX))
        return self._evaluator.constant(low, kind), self._evaluator.constant(high, kind)

    def _step(self, index: int, args: list[Bounds]) -> Bounds:
        op, kind, sources, _ = self._graph.nodes[index]
        xp, (low, high), (other_low, other_high) = self._xp, args[0], args[-1]
        by_positive = op in ("floordiv", "mod", "shr") and (self._evaluator.number(sources[1]) or 0) > 0
        match op:
            case "add" | "sub" | "mul" | "neg" | "abs":
                return self._arithmetic(index, op, args)
            case "lt":
                return high < other_low, low < other_high
            case "le":
                return high <= other_low, low <= other_high
            case "eq" | "ne":
                must, may = (low == other_high) & (high == other_low), (low <= other_high) & (other_low <= high)
                return (must, may) if op == "eq" else (~may, ~must)
            case "not":
                return ~high, ~low
            case "where" if kind == "bool":
                (a_low, a_high), (b_low, b_high) = args[1:]
                return (a_low | ~high) & (b_low | low), (a_high & high) | (b_high & ~low)
            case "where":
                (a_low, a_high), (b_low, b_high) = args[1:]
                least = xp.where(low, a_low, xp.where(high, xp.minimum(a_low, b_low), b_low))
                return least, xp.where(low, a_high, xp.where(high, xp.maximum(a_high, b_high), b_high))
            case "mod" if by_positive:
                first, last = low % other_low, high % other_low
                wraps = low // other_low != high // other_low
                return xp.where(wraps, self._evaluator.constant(0, "int"), first), xp.where(wraps, other_low - 1, last)
        is_logic = op in ("and", "or") and kind == "bool"
        if by_positive or is_logic or op in ("min", "max") or (op, kind) == ("cast", "int"):  # these never fall
            least, most = (self._evaluator.step(index, ends) for ends in zip(*args, strict=True))
            return least, most
        is_fixed = low == high
        for arg in args[1:]:
            is_fixed = is_fixed & (arg[0] == arg[1])
        return self._unless(~is_fixed, index, *[self._evaluator.step(index, [arg[0] for arg in args])] * 2)

    def _arithmetic(self, index: int, op: str, args: list[Bounds]) -> Bounds:
        """Where it may wrap around, nothing is known."""
        xp, may_wrap = self._xp, self._magnitudes[index] > INT_MAX
        if may_wrap:
            args = [(self._library.astype(low, "int64"), self._library.astype(high, "int64")) for low, high in args]
        (low, high), (other_low, other_high) = args[0], args[-1]
        if op == "mul":
            a, b, c, d = low * other_low, low * other_high, high * other_low, high * other_high
            least, most = (pick(pick(a, b), pick(c, d)) for pick in (xp.minimum, xp.maximum))
        elif op == "abs":
            least, most = self._library.clip(xp.maximum(low, -high), 0, INT_MAX), xp.maximum(-low, high)
        elif op == "neg":
            least, most = -high, -low
        else:
            least, most = (low + other_low, high + other_high) if op == "add" else (low - other_high, high - other_low)
        if not may_wrap:
            return least, most
        wraps = (least < INT_MIN) | (most > INT_MAX)
        return self._unless(wraps, index, self._library.astype(least, "int32"), self._library.astype(most, "int32"))

    def _unless(self, is_unknown: Any, index: int, low: Any, high: Any) -> Bounds:
        least, most = self._widest(index)
        return self._xp.where(is_unknown, least, low), self._xp.where(is_unknown, most, high)


def _magnitudes(evaluator: Evaluator, largest_input: int) -> list[int]:
    """What no int node exceeds in size before it wraps around, known without a look at any array."""
    sizes: list[int] = []
    for index, (op, kind, args, _) in enumerate(evaluator.graph.nodes):
        given = [min(sizes[arg], 2**31) for arg in args]
        if kind != "int":
            sizes.append(1 if kind == "bool" else 2**31)
        elif op in ("b", "h", "i", "j", "number"):
            sizes.append(abs(evaluator.number(index)) if op == "number" else largest_input)
        elif op in ("add", "sub", "mul"):
            sizes.append(given[0] * given[1] if op == "mul" else sum(given))
        else:
            sizes.append(
                max(given) if op in ("neg", "abs", "min", "max", "where", "cast", "floordiv", "mod") else 2**31
            )
    return sizes

"""The derivatives of a score function, as more nodes of its graph.

They go forward from each source, so a branch of `where` that is not taken leaves no NaN. At a tie `min` and `max`
follow their first argument, and `abs` has slope 0 at 0.
"""

import functools
import math
from collections.abc import Mapping

from ..expressions import Graph, LoadDerivative, Node


class _Builder:
    """Nodes are floats unless they are comparisons. A tangent of None is 0."""

    def __init__(self, nodes: tuple[Node, ...]) -> None:
        self.nodes = list(nodes)
        self._known = {node: index for index, node in enumerate(nodes)}

    def add(self, op: str, *args: int, value: float = 0) -> int:
        node = Node(op, "bool" if op in ("lt", "le", "eq") else "float", args, value)
        if node not in self._known:
            self._known[node] = len(self.nodes)
            self.nodes.append(node)
        return self._known[node]

    def literal(self, value: float) -> int:
        return self.add("literal", value=value)

    def plus(self, x: int | None, y: int | None) -> int | None:
        return y if x is None else x if y is None else self.add("add", x, y)

    def times(self, tangent: int | None, factor: int) -> int | None:
        return (
            tangent if tangent is None else factor if tangent == self.literal(1.0) else self.add("mul", tangent, factor)
        )

    def times_steep(self, tangent: int | None, factor: int) -> int | None:
        """For a factor that can be infinite where nothing moves, as in `sqrt(relu(score))`."""
        if tangent is None or tangent == self.literal(1.0):
            return self.times(tangent, factor)
        return self.where(self.add("eq", tangent, self.literal(0.0)), None, self.times(tangent, factor))

    def where(self, condition: int, x: int | None, y: int | None) -> int | None:
        if x == y:
            return x
        return self.add("where", condition, *(self.literal(0.0) if z is None else z for z in (x, y)))

    def tangent(self, index: int, tangents: list[int | None]) -> int | None:
        """Of a node, from those of its arguments, at least one of which moves."""
        op, _, args, _ = self.nodes[index]
        x, y, dx, dy = args[0], args[-1], tangents[0], tangents[-1]
        match op:
            case "where":
                return self.where(x, tangents[1], dy)
            case "add":
                return self.plus(dx, dy)
            case "sub":
                return self.plus(dx, None if dy is None else self.add("neg", dy))
            case "mul":
                return self.plus(self.times(dx, y), self.times(dy, x))
            case "div":
                inverse = self.add("div", self.literal(1.0), y)
                by_y = self.add("neg", self.add("mul", index, inverse))
                return self.plus(self.times(dx, inverse), self.times_steep(dy, by_y))
            case "min" | "max":
                return self.where(self.add("le", *((x, y) if op == "min" else (y, x))), dx, dy)
            case "pow":
                zero = self.literal(0.0)
                by_x = self.add("mul", y, self.add("pow", x, self.add("sub", y, self.literal(1.0))))
                by_y = self.add("mul", index, self.add("log", x))
                return self.plus(
                    self.where(self.add("eq", y, zero), None, self.times_steep(dx, by_x)),
                    self.where(self.add("eq", x, zero), None, self.times_steep(dy, by_y)),
                )
            case "floor":
                return None
        return (self.times_steep if op in ("sqrt", "log", "log2") else self.times)(dx, self._slope(op, x, index))

    def _slope(self, op: str, x: int, y: int) -> int:
        """Of `y = op(x)`."""
        one, add = self.literal(1.0), self.add
        match op:
            case "neg":
                return self.literal(-1.0)
            case "abs":
                zero = self.literal(0.0)
                return add("where", add("lt", x, zero), self.literal(-1.0), add("where", add("lt", zero, x), one, zero))
            case "exp":
                return y
            case "exp2":
                return add("mul", y, self.literal(math.log(2)))
            case "log":
                return add("div", one, x)
            case "log2":
                return add("div", self.literal(1 / math.log(2)), x)
            case "sqrt":
                return add("div", self.literal(0.5), y)
            case "tanh":
                return add("sub", one, add("mul", y, y))
            case "sigmoid":
                return add("mul", y, add("sub", one, y))
            case "sin":
                return add("cos", x)
        assert op == "cos", op
        return add("neg", add("sin", x))


def _derivative(builder: _Builder, result: int, source: int) -> int | None:
    return _tangent(builder, result, {source: builder.literal(1.0)})


def _tangent(builder: _Builder, result: int, of_sources: Mapping[int, int]) -> int | None:
    tangents: dict[int, int | None] = dict(of_sources)
    for index in Graph(tuple(builder.nodes), result).needed_by([result]):
        node = builder.nodes[index]
        given = [tangents.get(arg) for arg in node.args]
        if node.type == "float" and any(x is not None for x in given):
            tangents[index] = builder.tangent(index, given)
    return tangents.get(result)


def differentiated(graph: Graph) -> Graph:
    """With `dscore` and `dloads`, and without the nodes that none of its results needs."""
    builder, used = _Builder(graph.nodes), graph.needed_by([graph.result])
    derivative_by = functools.partial(_derivative, builder, graph.result)
    dscore = derivative_by(graph.nodes.index(Node("score", "float")))
    loads = [index for index in used if graph.nodes[index][:2] == ("load", "float")]
    found = [(int(graph.nodes[index].value), index, derivative_by(index)) for index in loads]
    dloads = tuple(LoadDerivative(slot, load, by) for slot, load, by in found if by is not None)
    dscore = builder.literal(0.0) if dscore is None else dscore
    return _pruned(Graph(tuple(builder.nodes), graph.result, dscore, dloads), dscore)


def with_tangents(graph: Graph, tangent_slots: Mapping[int, int], backward: bool) -> Graph:
    """A `differentiated` graph, with what the tangent of a pass needs. `tangent_slots` is by the slot that moves."""
    builder = _Builder(graph.nodes)
    scores = {index: builder.literal(1.0) for index, node in enumerate(graph.nodes) if node.op == "score"}
    loads = {
        index: builder.add("load", *node.args, value=tangent_slots[int(node.value)])
        for index, node in enumerate(graph.nodes)
        if node[:2] == ("load", "float") and node.value in tangent_slots
    }

    def motion(node: int) -> tuple[int | None, int | None]:
        return _tangent(builder, node, scores), _tangent(builder, node, loads)

    if tangent_slots:
        drift = _tangent(builder, graph.result, loads)
        graph = graph._replace(drift=builder.literal(0.0) if drift is None else drift)
    if backward and graph.dscore is not None:
        d2score, slope_drift = motion(graph.dscore)
        dloads = tuple(LoadDerivative(x.slot, x.load, x.derivative, *motion(x.derivative)) for x in graph.dloads)
        graph = graph._replace(dloads=dloads, d2score=d2score, slope_drift=slope_drift)
    return graph._replace(nodes=tuple(builder.nodes))


def with_unit_slope(graph: Graph) -> Graph:
    """The same values, but gradients pass through unchanged: `dbias` is then that of the logits."""
    builder = _Builder(graph.nodes)
    one = builder.literal(1.0)
    return _pruned(Graph(tuple(builder.nodes), graph.result), one)


def _pruned(graph: Graph, dscore: int) -> Graph:
    kept = graph.needed_by([graph.result, dscore, *(entry.derivative for entry in graph.dloads)])
    place = {old: new for new, old in enumerate(kept)}
    nodes = tuple(graph.nodes[old]._replace(args=tuple(place[arg] for arg in graph.nodes[old].args)) for old in kept)
    dloads = tuple(LoadDerivative(x.slot, place[x.load], place[x.derivative]) for x in graph.dloads)
    return Graph(nodes, place[graph.result], place[dscore], dloads)

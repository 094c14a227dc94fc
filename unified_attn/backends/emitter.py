"""A score function's graph as straight-line statements, in the C++ that CUDA and Metal share.

The statements read five variables, which the code around them declares: `score`, of the dialect's `real` type, and the
ints `b`, `h`, `i` and `j`. They declare only names of the form `t12` and `t12_0`, have no branch, and are safe for any
values of the five: loads are clamped, and no integer operation is undefined. They rely on NaN and infinity being kept.

    code = emit(problem.score_mod.graph, dialect, derivative=True)
    body = "\\n".join([*code.statements, f"derivative = {code.dscore};", f"return {code.result};"])
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from ..expressions import FUNCTIONS, INPUTS, Graph, Node


class Dialect(NamedTuple):
    """How a backend spells what is its own. Each function returns an expression."""

    real: str  # the accumulator type
    function: Callable[[str], str]  # the name to call for one of `expressions.FUNCTIONS`, on `real`s
    number: Callable[[str, int], str]  # ("int", n) is `ScoreMod.integers[n]`, and ("float", n) is `ScoreMod.reals[n]`
    size: Callable[[int, int], str]  # (slot, axis): the int length of that axis of a captured array
    load: Callable[[int, str], str]  # (slot, an int offset in range): that element, as a bool, an int or a `real`
    by_number: Callable[[str, str, int], str] | None = None  # ("floordiv" or "mod", x, n): x by integer n, if faster


class LoadGradient(NamedTuple):
    """`dcaptured[slot][offset] += dlogit * derivative`, for each visible score."""

    slot: int
    offset: str  # an int: the element's place in the dense array
    derivative: str
    load: int  # the node, for `Graph.inputs_of` and `Graph.follows_distance`
    curvature: str
    drift: str


class Code(NamedTuple):
    """All but `statements` are the values of a `Graph`'s nodes: variables, or 0 for a node that it lacks."""

    statements: tuple[str, ...]
    result: str
    dscore: str | None
    gradients: tuple[LoadGradient, ...]
    d2score: str
    drift: str
    slope_drift: str


_COMMON = {
    "where": "{0} ? {1} : {2}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
}
_FORMULAS = {
    "bool": {**_COMMON, "and": "{0} && {1}", "or": "{0} || {1}", "xor": "{0} != {1}", "not": "!{0}"},
    "int": {
        **_COMMON,
        "add": "int(unsigned({0}) + unsigned({1}))",
        "sub": "int(unsigned({0}) - unsigned({1}))",
        "mul": "int(unsigned({0}) * unsigned({1}))",
        "neg": "int(0u - unsigned({0}))",
        "abs": "{0} < 0 ? int(0u - unsigned({0})) : {0}",
        "min": "{0} < {1} ? {0} : {1}",
        "max": "{0} < {1} ? {1} : {0}",
        "shl": "int(unsigned({0}) << ({1} < 0 ? 0 : {1} > 31 ? 31 : {1}))",
        "shr": "{0} >> ({1} < 0 ? 0 : {1} > 31 ? 31 : {1})",
        "and": "{0} & {1}",
        "or": "{0} | {1}",
        "xor": "{0} ^ {1}",
        "not": "~{0}",
    },
    "float": {
        **_COMMON,
        "add": "{0} + {1}",
        "sub": "{0} - {1}",
        "mul": "{0} * {1}",
        "div": "{0} / {1}",
        "neg": "-{0}",
        "abs": "{0} < 0 ? -{0} : {0}",
        "min": "({0} < {1} || {0} != {0}) ? {0} : {1}",
        "max": "({0} > {1} || {0} != {0}) ? {0} : {1}",
    },
}
_SATURATED = "{0} != {0} ? 0 : {0} >= 2147483648.0f ? 2147483647 : {0} <= -2147483648.0f ? -2147483647 - 1 : int({0})"


def emit(graph: Graph, dialect: Dialect, derivative: bool = False, gradients_of: Collection[int] = ()) -> Code:
    """The function's value, with `derivative` those by the score, and the gradients of the slots in `gradients_of`."""
    roots: list[int] = []

    def value(node: int | None) -> str:
        roots.extend([] if node is None else [node])
        return f"{dialect.real}(0)" if node is None else f"t{node}"

    result, dscore = value(graph.result), value(graph.dscore) if derivative and graph.dscore is not None else None
    motion = [value(node if derivative else None) for node in (graph.d2score, graph.drift, graph.slope_drift)]
    gradients = tuple(
        LoadGradient(x.slot, f"{value(x.load)}_at", value(x.derivative), x.load, value(x.curvature), value(x.drift))
        for x in graph.dloads
        if x.slot in gradients_of
    )
    statements = [line for index in graph.needed_by(roots) for line in _statements(graph, index, dialect)]
    return Code(tuple(statements), result, dscore, gradients, *motion)


def _statements(graph: Graph, index: int, dialect: Dialect) -> list[str]:
    node, name = graph.nodes[index], f"t{index}"
    kind = dialect.real if node.type == "float" else node.type
    args = [f"t{arg}" for arg in node.args]
    if node.op == "load":
        before = _offset(name, int(node.value), args, dialect)
        value = dialect.load(int(node.value), f"{name}_at")
    elif node.op in ("floordiv", "mod") and dialect.by_number and graph.nodes[node.args[1]].op == "number":
        before, value = [], dialect.by_number(node.op, args[0], int(graph.nodes[node.args[1]].value))
    elif node.op in ("floordiv", "mod"):
        before, value = _division(name, node.op, *args)
    else:
        before, value = [], _expression(graph, node, kind, args, dialect)
    return [*before, f"const {kind} {name} = {value};"]


def _expression(graph: Graph, node: Node, kind: str, args: list[str], dialect: Dialect) -> str:
    if node.op in INPUTS:
        return node.op
    if node.op == "number":
        return dialect.number(node.type, int(node.value))
    if node.op == "literal":
        if node.value == int(node.value):
            return f"{kind}({int(node.value)})"
        numerator, denominator = float(node.value).as_integer_ratio()  # Metal has no literal of 64 bits
        return f"{kind}({numerator}L) / {kind}({denominator}L)"
    if node.op == "cast":
        saturates = node.type == "int" and graph.nodes[node.args[0]].type == "float"
        return (_SATURATED if saturates else "{0} != 0" if node.type == "bool" else kind + "({0})").format(*args)
    if node.op == "sigmoid":
        return f"{kind}(1) / ({kind}(1) + {dialect.function('exp')}(-{args[0]}))"
    if node.op in FUNCTIONS:
        return f"{dialect.function(node.op)}({', '.join(args)})"
    return _FORMULAS[node.type][node.op].format(*args)


def _offset(name: str, slot: int, indices: list[str], dialect: Dialect) -> list[str]:
    lines, offset = [], "0"
    for axis, index in enumerate(indices):
        size, wrapped = dialect.size(slot, axis), f"{name}_{axis}"
        lines.append(f"const int {wrapped} = {index} < 0 ? {index} + {size} : {index};")
        lines.append(f"const int {wrapped}_capped = {wrapped} < {size} - 1 ? {wrapped} : {size} - 1;")
        clamped = f"({wrapped}_capped < 0 ? 0 : {wrapped}_capped)"  # in this order, a minimum and a maximum
        offset = f"({offset} * {size} + {clamped})" if axis else clamped
    return [*lines, f"const int {name}_at = {offset};"]


def _division(name: str, op: str, x: str, y: str) -> tuple[list[str], str]:
    """C rounds towards 0, and defines neither a division by 0 nor that of the least int by -1."""
    divisor, rest, is_short = f"{name}_0", f"{name}_1", f"{name}_2"
    lines = [
        f"const int {divisor} = ({y} == 0 || {y} == -1) ? 1 : {y};",
        f"const int {rest} = {x} % {divisor};",
        f"const bool {is_short} = {rest} != 0 && ({rest} ^ {divisor}) < 0;",
    ]
    if op == "mod":
        return lines, f"{is_short} ? {rest} + {divisor} : {rest}"
    return lines, f"{y} == 0 ? 0 : {y} == -1 ? int(0u - unsigned({x})) : {x} / {divisor} - int({is_short})"

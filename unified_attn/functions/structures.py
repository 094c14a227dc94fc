"""From the text of a trace to its graph."""

import functools

from ..expressions import FUNCTIONS, INPUTS, Graph, Node
from .derivatives import differentiated

_OPS = frozenset(
    (
        *INPUTS,
        *FUNCTIONS,
        *("number", "literal", "load", "cast", "where", "add", "sub", "mul", "neg", "abs", "min", "max", "div"),
        *("floordiv", "mod", "shl", "shr", "and", "or", "xor", "not", "lt", "le", "eq", "ne", "sigmoid"),
    )
)


@functools.lru_cache(256)
def parse(structure: str) -> Graph:
    """The text may come from a saved PyTorch graph, and only our own words and integers may go on to a kernel."""
    *lines, result = structure.split(";")
    nodes = []
    for line in lines:
        op, kind, value, *args = line.split()
        if op not in _OPS or kind not in ("bool", "int", "float"):
            raise ValueError(f"{line!r} is no operation of a traced function")
        nodes.append(Node(op, kind, tuple(map(int, args)), int(value)))
    return Graph(tuple(nodes), int(result))


@functools.lru_cache(256)
def parse_with_derivatives(structure: str) -> Graph:
    return differentiated(parse(structure))

"""The generated parts of `cuda/masks/function.cuh`: a mask function's statements, its bounds and its arguments."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from ....errors import UnsupportedError
from ....expressions import Graph, Node
from ...emitter import Dialect, emit
from ..compiler import TYPES, Macro
from ..structs import Array, Struct

Signature = tuple[tuple[str, int], ...]  # the dtype of each captured array, and its number of axes

_ELEMENTS = {
    **TYPES,
    **{"int8": "signed char", "int16": "short", "uint8": "u8", "uint16": "u16", "uint32": "u32", "uint64": "u64"},
}
_MOST_TERMS = 32  # of the queries, and of the keys, whose bounds a thread keeps in registers
_RULES = {  # of `cuda/masks/bounds.cuh`, by the type of the result
    "int": ("add", "sub", "mul", "neg", "abs", "min", "max", "floordiv", "mod", "shr", "where", "cast"),
    "bool": ("not", "and", "or", "xor", "lt", "le", "eq", "ne", "where", "cast"),
}


class Function(NamedTuple):
    struct: Struct  # each array's address and sizes, and then the integers and the reals
    constants: dict[str, int | str]


@functools.lru_cache(256)
def generated(graph: Graph, arrays: Signature, integers: int, reals: int) -> Function:
    fields: dict[str, Any] = {}
    for slot, (dtype, axes) in enumerate(arrays):
        if dtype not in _ELEMENTS:
            raise UnsupportedError(f"the kernels that build a mask do not read {dtype}")
        fields |= {f"array_{slot}": f"const {_ELEMENTS[dtype]}*", f"sizes_{slot}": Array("int", axes)}
    for kind, count in (("int", integers), ("float", reals)):
        fields |= {f"{kind}_{index}": kind for index in range(count)}

    dialect, sides = _dialect(arrays), graph.sides()
    code = emit(graph, dialect)
    bounded = _bounded_nodes(graph, sides)
    queries, keys = ([index for index in bounded if sides[index] == side][:_MOST_TERMS] for side in "ij")
    given = {index: f"exactly(t{index})" for index in bounded if not sides[index]}
    given |= {index: f"of_queries[{n}]" for n, index in enumerate(queries)}
    given |= {index: f"of_keys[{n}]" for n, index in enumerate(keys)}
    bounds = [f"const Bounds r{n} = {given.get(n) or _rule(graph, n, sides[n], dialect)};" for n in bounded]
    constants: dict[str, int | str] = {
        "MASK_STATEMENTS": Macro(" ".join(code.statements)),
        "MASK_RESULT": Macro(code.result),
        "MASK_BOUNDS": Macro(" ".join([*bounds, f"return r{graph.result};"])),
        **dict(_term_constants("QUERY_TERMS", queries)),
        **dict(_term_constants("KEY_TERMS", keys)),
    }
    return Function(Struct("MaskFunction", **fields or {"unused": "int"}), constants)


def _dialect(arrays: Signature) -> Dialect:
    def load(slot: int, offset: str) -> str:
        element = f"array_{slot}[{offset}]"
        return f"float(widen({element}))" if "float" in arrays[slot][0] else element

    return Dialect(
        real="Real",
        function=lambda name: f"{name}f",
        number=lambda kind, index: f"{kind}_{index}",
        size=lambda slot, axis: f"sizes_{slot}[{axis}]",
        load=load,
    )


def _term_constants(name: str, nodes: list[int]) -> Iterator[tuple[str, int | str]]:
    yield name, len(nodes) or 1  # C++ has no empty arrays
    yield f"MASK_{name}", Macro(", ".join(f"t{index}" for index in nodes))


def _follows_its_arguments(graph: Graph, index: int, side: str) -> bool:
    """Whether its bounds come from theirs. Floats have none."""
    return side == "ij" and all(graph.nodes[arg].type != "float" for arg in graph.nodes[index].args)


def _bounded_nodes(graph: Graph, sides: dict[int, str]) -> list[int]:
    """Those whose bounds the result's are found from, in order."""
    needed = {graph.result}
    for index in reversed(sides):
        if index in needed and _follows_its_arguments(graph, index, sides[index]):
            needed.update(graph.nodes[index].args)
    return sorted(needed)


def _rule(graph: Graph, index: int, side: str, dialect: Dialect) -> str:
    """An operation without a rule, such as a load, is known only where all of its arguments are fixed."""
    op, kind, args, _ = node = graph.nodes[index]
    if not _follows_its_arguments(graph, index, side):
        return f"any_{kind}()"
    if op in _RULES[kind]:
        return f"{kind}_{op}({', '.join(f'r{arg}' for arg in args)})"
    numbers = [Node("number", graph.nodes[arg].type, (), arg) for arg in args]
    alone = Graph((*numbers, node._replace(args=tuple(range(len(args))))), len(args))
    code = emit(alone, dialect._replace(number=lambda _, arg: f"r{arg}.low"))
    value = " ".join(["[&] {", *code.statements, f"return exactly({code.result}); }}()"])
    return f"{' && '.join(f'r{arg}.is_fixed()' for arg in args)} ? {value} : any_{kind}()"

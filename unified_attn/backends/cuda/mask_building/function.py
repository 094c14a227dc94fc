"""The generated parts of `cuda/masks/function.cuh`: a mask function's statements, its bounds and its arguments."""

import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ....errors import UnsupportedError
from ....expressions import Graph, Node
from ...emitter import Dialect, emit
from ..compiler import TYPES, Macro
from ..structs import Struct

Signature = tuple[tuple[str, int], ...]  # the dtype of each captured array, and its number of axes

_ELEMENTS = {
    **TYPES,
    **{"int8": "signed char", "int16": "short", "uint8": "u8", "uint16": "u16", "uint32": "u32", "uint64": "u64"},
}
_MOST_NODES = 400  # more would take many seconds to compile
_MOST_TERMS = 64  # of the query, and of the key: a lane holds those of 8 keys
_RULES = {  # of `cuda/masks/bounds.cuh`, by the type of the result
    "int": ("add", "sub", "mul", "neg", "abs", "min", "max", "floordiv", "mod", "shr", "where", "cast"),
    "bool": ("not", "and", "or", "xor", "lt", "le", "eq", "ne", "where", "cast"),
}


class Function(NamedTuple):
    struct: Struct  # its fields are in the order of a launch's operands
    constants: dict[str, int | str]


@functools.lru_cache(256)
def generated(graph: Graph, arrays: Signature, integers: int, reals: int) -> Function:
    fields = {"q_len": "int", "kv_len": "int"}
    for slot, (dtype, axes) in enumerate(arrays):
        if dtype not in _ELEMENTS:
            raise UnsupportedError(f"the kernels that build a mask do not read {dtype}")
        fields[f"array_{slot}"] = f"const {_ELEMENTS[dtype]}*"
        fields |= {f"size_{slot}_{axis}": "int" for axis in range(axes)}
    for kind, count in (("int", integers), ("float", reals)):
        fields |= {f"{kind}_{index}": kind for index in range(count)}

    dialect, sides = _dialect(arrays), graph.sides()
    used = {graph.result, *(arg for index, side in sides.items() if side == "ij" for arg in graph.nodes[index].args)}
    queries, keys = ([index for index in sorted(used) if sides[index] == side] for side in "ij")
    if len(sides) > _MOST_NODES or max(len(queries), len(keys)) > _MOST_TERMS:
        raise UnsupportedError("the mask function is too long for the CUDA kernels")
    terms = {index: f"query[{n}]" for n, index in enumerate(queries)}
    terms |= {index: f"key[{n}]" for n, index in enumerate(keys)}
    constants: dict[str, int | str] = {
        "QUERY_TERMS": len(queries) or 1,  # C++ has no empty arrays
        "KEY_TERMS": len(keys) or 1,
        "MASK_QUERY_TERMS": _terms(graph, queries, dialect),
        "MASK_KEY_TERMS": _terms(graph, keys, dialect),
        "MASK_RESULT": _result(graph, terms, dialect),
        "MASK_BOUNDS": _bounds(graph, sides, terms, dialect),
    }
    return Function(Struct("MaskFunction", **fields), constants)


def _dialect(arrays: Signature) -> Dialect:
    def load(slot: int, offset: str) -> str:
        element = f"array_{slot}[{offset}]"
        return f"float(widen({element}))" if "float" in arrays[slot][0] else element

    return Dialect(
        real="Real",
        function=lambda name: f"{name}f",
        number=lambda kind, index: f"{kind}_{index}",
        size=lambda slot, axis: f"size_{slot}_{axis}",
        load=load,
    )


def _statements(graph: Graph, roots: Iterable[int], dialect: Dialect, given: Mapping[int, str]) -> list[str]:
    """They declare `t12` for a root 12. `given` has expressions for nodes that need not be computed."""
    nodes = [Node("number", x.type, (), ~index) if index in given else x for index, x in enumerate(graph.nodes)]
    reading = dialect._replace(number=lambda kind, index: given[~index] if index < 0 else dialect.number(kind, index))
    return list(dict.fromkeys(line for root in roots for line in emit(Graph(tuple(nodes), root), reading).statements))


def _terms(graph: Graph, terms: list[int], dialect: Dialect) -> Macro:
    values = [f"__float_as_int(t{index})" if graph.nodes[index].type == "float" else f"t{index}" for index in terms]
    return Macro(" ".join([*_statements(graph, terms, dialect, {}), f"return {{{', '.join(values)}}};"]))


def _result(graph: Graph, terms: Mapping[int, str], dialect: Dialect) -> Macro:
    given = {index: f"__int_as_float({x})" if graph.nodes[index].type == "float" else x for index, x in terms.items()}
    return Macro(" ".join([*_statements(graph, [graph.result], dialect, given), f"return t{graph.result};"]))


def _bounds(graph: Graph, sides: Mapping[int, str], terms: Mapping[int, str], dialect: Dialect) -> Macro:
    """`r12` is the bounds of node 12. Floats have none, so nothing is known of what is made of them."""
    rules: dict[int, str] = {}
    needed, constants = {graph.result}, []
    for index in sorted(sides, reverse=True):
        _, kind, args, _ = graph.nodes[index]
        if index not in needed:
            continue
        if index in terms:
            rules[index] = terms[index]
        elif not sides[index]:
            rules[index] = f"exactly(t{index})"
            constants.append(index)
        elif any(graph.nodes[arg].type == "float" for arg in args):
            rules[index] = f"any_{kind}()"
        else:
            rules[index] = _rule(graph, index, dialect)
            needed.update(args)
    lines = [f"const Bounds r{index} = {rules[index]};" for index in reversed(rules)]
    return Macro(" ".join([*_statements(graph, constants, dialect, {}), *lines, f"return r{graph.result};"]))


def _rule(graph: Graph, index: int, dialect: Dialect) -> str:
    """An operation that has none, such as a load, is known only where all of its arguments are fixed."""
    op, kind, args, _ = graph.nodes[index]
    if op in _RULES[kind]:
        return f"{kind}_{op}({', '.join(f'r{arg}' for arg in args)})"
    statements = " ".join(_statements(graph, [index], dialect, {arg: f"r{arg}.low" for arg in args}))
    are_fixed = " && ".join(f"r{arg}.is_fixed()" for arg in args)
    return f"{are_fixed} ? [&] {{ {statements} return exactly(t{index}); }}() : any_{kind}()"

"""Reads a traced mask function as a conjunction of the terms that `attention` has options for."""

from collections import Counter
from typing import NamedTuple

import torch

from ..expressions import Graph
from ..functions.structures import parse

LEFT, RIGHT, NOT_NEGATIVE, SAME = "left", "right", "not negative", "same"

_ONE, _QUERY, _KEY, _NUMBER = "one", "query", "key", "number"
_Sum = Counter[tuple[str, int]]  # the factor of each of those, with its slot or index


class Term(NamedTuple):
    """A condition on the query's coordinate x and the key's y.

    `LEFT` is `x - y <= bound`, `RIGHT` is `y - x <= bound`, `NOT_NEGATIVE` is `-x <= bound`, and `SAME` is `x == y`.
    """

    kind: str
    slot: int  # of the `[B, T]` array that holds the coordinates; -1 if they are the indices themselves
    constant: int
    factors: tuple[tuple[int, int], ...]  # the bound is `constant`, plus each (index of a trace's integer, factor)


@torch.compiler.assume_constant_result
def terms_of(structure: str) -> tuple[tuple, ...] | None:
    """The fields of each `Term`, or None if the function is anything else."""
    graph = parse(structure)
    terms, pending = [], [graph.result]
    while pending:
        op, _, args, value = graph.nodes[index := pending.pop()]
        if op == "and":
            pending += args
        elif op != "literal" or not value:
            if not (found := _comparison(graph, index)):
                return None
            terms += found
    return tuple(map(tuple, terms))


def _comparison(graph: Graph, index: int) -> list[Term]:
    op, _, args, _ = graph.nodes[index]
    if op not in ("lt", "le", "eq"):
        return []
    left = graph.nodes[args[0]]
    is_abs = left.op == "abs" and op != "eq"
    small, large = _sum(graph, left.args[0] if is_abs else args[0]), _sum(graph, args[1])
    if small is None or large is None:
        return []
    terms = []
    for sign in (1, -1) if is_abs else (1,):
        room = _combined(large, small, -sign)  # the term holds where this is at least 0
        room[_ONE, 0] -= op == "lt"
        moving = {key: factor for key, factor in room.items() if key[0] in (_QUERY, _KEY) and factor}
        slot = next(iter(moving), ("", -1))[1]
        kinds = {(-1, 1): LEFT, (1, -1): RIGHT, (1, 0): NOT_NEGATIVE}
        kind = kinds.get((moving.pop((_QUERY, slot), 0), moving.pop((_KEY, slot), 0)))
        factors = tuple((key[1], factor) for key, factor in room.items() if key[0] == _NUMBER and factor)
        if moving or kind is None or (op == "eq" and (factors or kind == NOT_NEGATIVE)):
            return []
        terms.append(Term(SAME if op == "eq" else kind, slot, room[_ONE, 0], factors))
    return terms


def _sum(graph: Graph, index: int) -> _Sum | None:
    op, kind, args, value = graph.nodes[index]
    sides = {"i": _QUERY, "j": _KEY}
    if kind != "int":
        return None
    if op in sides or op == "number":
        return Counter({(sides[op], -1) if op in sides else (_NUMBER, int(value)): 1})
    if op == "load":
        indices = [graph.nodes[arg].op for arg in args]
        return Counter({(sides[indices[1]], int(value)): 1}) if indices in (["b", "i"], ["b", "j"]) else None
    if op in ("add", "sub"):
        first, second = (_sum(graph, arg) for arg in args)
        return None if first is None or second is None else _combined(first, second, 1 if op == "add" else -1)
    return None


def _combined(first: _Sum, second: _Sum, factor: int) -> _Sum:
    return Counter({key: first[key] + factor * second[key] for key in (*first, *second)})

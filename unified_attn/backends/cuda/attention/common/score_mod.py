"""The generated parts of `cuda/attention/common/score_mod.cuh`: a score function's statements, and its arguments."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

from .....dtypes import accumulator
from .....expressions import Graph, LoadDerivative
from .....integers import ceil_div
from .....problems import CAPTURED, AttentionProblem
from ....emitter import Code, Dialect, emit
from ...compiler import TYPES, Macro
from ...structs import Array, Struct

_FUNCTIONS = {"sin": "compact_sin", "cos": "compact_cos"}
_Signature = tuple[tuple[str, int], ...]  # the dtype of each captured array, and its number of axes


def _signature(problem: AttentionProblem) -> _Signature:
    return tuple((spec.dtype, len(spec.shape)) for spec in problem.operands.captured)


@functools.cache
def _struct(wide: str, integers: int, reals: int, arrays: _Signature, divisors: tuple[int, ...]) -> Struct:
    fields: dict[str, Any] = {f"array_{slot}": f"const {TYPES[dtype]}*" for slot, (dtype, _) in enumerate(arrays)}
    fields |= {f"sums_{slot}": "u64*" for slot in range(len(arrays))}  # of its gradient, if they are exact
    fields |= {f"sizes_{slot}": Array("int", axes) for slot, (_, axes) in enumerate(arrays)}
    fields |= {f"reciprocal_{n}": Array("u32", 2) for n in divisors}
    return Struct("ScoreMod", **fields, reals=Array(TYPES[wide], reals), integers=Array("int", integers or 1))


def struct_for(problem: AttentionProblem) -> Struct:
    counts = (len(problem.score_mod.integers), len(problem.score_mod.reals)) if problem.score_mod else (0, 0)
    return _struct(accumulator(problem.dtype), *counts, _signature(problem), _divisors(problem))


def _divisors(problem: AttentionProblem) -> tuple[int, ...]:
    """Which of the function's integers it divides by."""
    nodes = problem.score_mod.graph.nodes if problem.score_mod else ()
    divisors = [nodes[node.args[1]] for node in nodes if node.op in ("floordiv", "mod")]
    return tuple(sorted({int(node.value) for node in divisors if node.op == "number"}))


def _reciprocal(divisor: int) -> tuple[int, int]:
    """A multiplier and a shift that divide any number up to 2^31 by the divisor's magnitude."""
    shift = 31 + (abs(divisor) - 1).bit_length()
    return (ceil_div(1 << shift, abs(divisor)) if divisor else 0), shift


def fields(problem: AttentionProblem, stand_in: Callable[[str], Any]) -> dict[str, Any]:
    """The value of that struct."""
    assert problem.score_mod
    _, integers, reals = problem.score_mod
    if problem.dtype != "float64":  # `struct` would refuse to round a float to infinity
        reals = tuple(ctypes.c_float(x).value for x in reals)
    values: dict[str, Any] = {"integers": integers, "reals": reals}
    values |= {f"reciprocal_{n}": _reciprocal(integers[n]) for n in _divisors(problem)}
    for slot, spec in enumerate(problem.operands.captured):
        values |= {f"array_{slot}": stand_in(CAPTURED[slot]), f"sizes_{slot}": spec.shape}
    return {name: value for name, value in values.items() if value != ()}


def _dialect(arrays: _Signature) -> Dialect:
    def load(slot: int, offset: str) -> str:
        element = f"array_{slot}[{offset}]"
        return element if arrays[slot][0] in ("bool", "int32") else f"widen({element})"

    return Dialect(
        real="Wide",
        function=lambda name: _FUNCTIONS.get(name, name),
        number=lambda kind, index: f"{'integers' if kind == 'int' else 'reals'}[{index}]",
        size=lambda slot, axis: f"sizes_{slot}[{axis}]",
        load=load,
        by_number=lambda op, x, n: f"{op}_by({x}, integers[{n}], reciprocal_{n})",
    )


@functools.lru_cache(256)
def _result(graph: Graph, arrays: _Signature) -> Macro:
    code = emit(graph, _dialect(arrays), derivative=True)
    return _returning(code, code.result, code.dscore)


def constants(problem: AttentionProblem) -> dict[str, int | str]:
    graph = problem.score_mod.graph if problem.score_mod else None
    return {
        "SCORE_MOD": graph is not None,
        "MOD_HAS_SLOPE": graph is not None and not graph.keeps_slope,
        "SCORE_MOD_RESULT": _result(graph, _signature(problem)) if graph else Macro("return {score, 1};"),
    }


def load_statements(problem: AttentionProblem, load: LoadDerivative) -> Macro:
    """SCORE_MOD_LOAD, for one of the graph's `dloads`."""
    assert problem.score_mod
    graph = problem.score_mod.graph._replace(dloads=(load,))
    code = emit(graph, _dialect(_signature(problem)), gradients_of=[load.slot])
    (gradient,) = code.gradients
    return _returning(code, gradient.offset, gradient.derivative, gradient.curvature, gradient.drift)


def term_statements(problem: AttentionProblem, loads: Sequence[LoadDerivative]) -> Macro:
    """SCORE_MOD_TERMS, for some of the graph's `dloads`."""
    assert problem.score_mod
    return _terms(problem.score_mod.graph._replace(dloads=tuple(loads)), _signature(problem))


@functools.lru_cache(256)
def _terms(graph: Graph, arrays: _Signature) -> Macro:
    code = emit(graph, _dialect(arrays), gradients_of=range(len(arrays)))
    terms = [f"{{{x.offset}, {x.derivative}, sums_{x.slot}}}" for x in code.gradients]
    return Macro(" ".join([*code.statements, f"const Term terms[] = {{{', '.join(terms)}}}; return terms[LOAD];"]))


def motion_statements(problem: AttentionProblem) -> Macro:
    """SCORE_MOD_MOTION."""
    if not problem.score_mod:
        return Macro("return {};")
    code = emit(problem.score_mod.graph, _dialect(_signature(problem)), derivative=True)
    return _returning(code, code.result, code.dscore, code.d2score, code.drift, code.slope_drift)


def _returning(code: Code, *values: str | None) -> Macro:
    return Macro(" ".join([*code.statements, f"return {{{', '.join(map(str, values))}}};"]))


def registers_per_score(problem: AttentionProblem, with_derivative: bool) -> float:
    """Beyond the score's own: for loads that are under way, and for a derivative that is not 1."""
    if not problem.score_mod:
        return 0
    return 0.5 * bool(problem.operands.captured) + (with_derivative and not problem.score_mod.graph.keeps_slope)

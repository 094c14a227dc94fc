"""Gradients of captured arrays in one walk: the host's side of `captured_terms.cuh` and `captured_exact_sums.cuh`."""

import math
from collections.abc import Sequence

from .....dtypes import itemsize
from .....expressions import Graph, LoadDerivative
from .....integers import ceil_div
from .....problems import AttentionProblem
from ...compiler import Macro, Module
from ...structs import scalar
from ..common.builder import AttentionBuilder
from ..common.score_mod import term_statements

_LIMBS, _GROUP, _ROUNDING_THREADS = 12, 16, 256  # as in captured_exact_sums.cuh
_LINES_BYTES = 32 * 20 * 4  # of a `Lines`
_BUFFERS = {"ROW": 0, "COLUMN": 1, "DIAGONAL": 1, "UNKNOWN": 2}
_FREE_BYTES, _MOST_BYTES = 2**26, 2**32


def _size(problem: AttentionProblem, slot: int) -> int:
    return math.prod(problem.operands.captured[slot].shape)


def _words(problem: AttentionProblem, slot: int) -> int:
    return (1 + ceil_div(_size(problem, slot), _GROUP) * _LIMBS) * _GROUP


def exact_slots(problem: AttentionProblem) -> list[int]:
    """The arrays with exact sums, which take 96 bytes an element: beyond 64 MiB, no more than q, k and v do."""

    def fits(nbytes: int) -> bool:
        inputs = (math.prod(x.shape) * itemsize(x.dtype) for x in problem.operands[:3])
        return nbytes <= _FREE_BYTES or (nbytes <= _MOST_BYTES and nbytes <= sum(inputs))

    return [slot for slot in problem.wants_dcaptured if problem.dtype != "float64" and fits(8 * _words(problem, slot))]


def loads_of(problem: AttentionProblem, slots: Sequence[int]) -> list[LoadDerivative]:
    return [load for load in _graph(problem).dloads if load.slot in slots] if slots else []


def exact_loads(problem: AttentionProblem) -> list[LoadDerivative]:
    return loads_of(problem, exact_slots(problem))


def _graph(problem: AttentionProblem) -> Graph:
    assert problem.score_mod
    return problem.score_mod.graph


def _line(graph: Graph, load: LoadDerivative) -> str:
    """Along which the load provably keeps to one element."""
    indices = graph.nodes[load.load].args
    inputs = graph.inputs_of(*indices)
    if inputs.isdisjoint(("score", "j")):
        return "ROW"
    if inputs.isdisjoint(("score", "i")):
        return "COLUMN"
    return "DIAGONAL" if graph.follows_distance(*indices) else "UNKNOWN"


def _buffers(problem: AttentionProblem, loads: Sequence[LoadDerivative]) -> int:
    return max((_BUFFERS[_line(_graph(problem), load)] for load in loads), default=0)


def constants(problem: AttentionProblem, loads: Sequence[LoadDerivative]) -> dict[str, int | str]:
    """Of a module that sums these loads."""
    if not loads:
        return {}
    return {
        "SCORE_MOD_TERMS": term_statements(problem, loads),
        "SCORE_MOD_LINES": Macro(", ".join(f"Line::{_line(_graph(problem), load)}" for load in loads)),
        "LINE_BUFFERS": _buffers(problem, loads),
    }


def warp_bytes(problem: AttentionProblem) -> int:
    """The shared memory of a warp that adds to all exact sums."""
    return _LINES_BYTES * _buffers(problem, exact_loads(problem))


def registers_per_score(problem: AttentionProblem) -> float:
    """What such a warp keeps until it has a logit's gradient: each offset or derivative that is the score's own."""
    kept = 0
    for load in exact_loads(problem):
        graph = _graph(problem)
        inputs = graph.inputs_of(load.derivative)
        kept += (_line(graph, load) == "UNKNOWN") + ("score" in inputs or {"i", "j"} <= inputs)
    return min(kept, 2)


def add_exact_sums(builder: AttentionBuilder, slots: Sequence[int]) -> None:
    """Before the kernels that add to them."""
    for slot in slots:
        words = builder.workspace((_words(builder.problem, slot),), "int64", cleared=True)
        builder.params["score_mod"][0][f"sums_{slot}"] = words


def add_rounding(builder: AttentionBuilder, module: Module, slots: Sequence[int]) -> None:
    """After those kernels, fill each result `dcaptured_<slot>`."""
    for slot in slots:
        shape, size = builder.problem.operands.captured[slot].shape, _size(builder.problem, slot)
        words = builder.params["score_mod"][0][f"sums_{slot}"]
        gradient = builder.named_result(f"dcaptured_{slot}", shape, "float32")
        arguments = [scalar("u64*", words), scalar("int", size), scalar("float*", gradient)]
        builder.kernel(module, "round_exact_sums", ceil_div(size, _ROUNDING_THREADS), _ROUNDING_THREADS, arguments)

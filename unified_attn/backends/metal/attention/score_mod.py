"""Writes the caller's traced function as `ua::score_mod`, which `metal/attention/common/score_function.h` declares."""

import functools

from ....expressions import Graph
from ....problems import CAPTURED, AttentionOperands, AttentionProblem
from ...emitter import Dialect, emit
from ..plan import Scalar

_SIGNATURE = "UA_INLINE ModifiedScore score_mod(const thread Arguments& args, float score, int b, int h, int i, int j)"


def scalars_of(problem: AttentionProblem, operands: AttentionOperands) -> dict[str, Scalar]:
    """The function's numbers, and the sizes of what it reads. None is compiled in."""
    if problem.score_mod is None:
        return {}
    scalars: dict[str, Scalar] = {f"int_{n}": int(x) for n, x in enumerate(problem.score_mod.integers)}
    scalars |= {f"float_{n}": float(x) for n, x in enumerate(problem.score_mod.reals)}
    for slot, array in enumerate(operands.captured):
        scalars |= {f"size_{slot}_{axis}": size for axis, size in enumerate(array.shape)}
    return scalars


@functools.cache
def definition(graph: Graph | None, derivative: bool, gradients_of: tuple[int, ...] = ()) -> str:
    """With `derivative`, it has those of the graph's derivatives and drifts that concern the score.

    The elements of the array in slot n of `gradients_of` are counted from the scalar `first_sum_<n>`.
    """
    if graph is None:
        return _function((), "score", "1.0f", "0.0f", "{}", "0.0f", "0.0f")
    types = {node.value: node.type for node in graph.nodes if node.op == "load"}
    dialect = Dialect(
        real="float",
        function=lambda name: name if name == "floor" else f"precise::{name}",
        number=lambda kind, n: f"args.{kind}_{n}",
        size=lambda slot, axis: f"args.size_{slot}_{axis}",
        load=lambda slot, offset: f"{types[slot]}(args.{CAPTURED[slot]}[{offset}])",
    )
    code = emit(graph, dialect, derivative, gradients_of)
    loads = [
        _braced(f"args.first_sum_{x.slot} + {x.offset}", x.derivative, x.curvature, x.drift) for x in code.gradients
    ]
    values = code.result, code.dscore or "1.0f", code.d2score, _braced(*loads), code.drift, code.slope_drift
    return _function(code.statements, *values)


def _braced(*values: str) -> str:
    return f"{{{', '.join(values)}}}"


def _function(statements: tuple[str, ...], *values: str) -> str:
    result = f"return {_braced(*values)};"
    body = "".join(f"  {line}\n" for line in [*statements, result])
    return f"{_SIGNATURE} {{\n{body}}}"

"""The operands, results and `Params` of a plan with tangents."""

import contextlib
import functools

from .....dtypes import accumulator
from .....problems import TANGENTS, AttentionProblem, Shape, SlopesProblem, TangentProblem
from ...device import Device
from ...packets import strides_of
from ...plan import View
from ...structs import Struct, strided
from ..common import params
from ..common.builder import AttentionBuilder
from ..passes import repack

_ROWS = ("q", "k", "v", "dout", "tq", "tk", "tv")
_RESULTS = [
    "tout",
    "tlse",
    "tdq",
    "tdk",
    "tdv",
    "dbias",
    "row_dslopes",
    "row_dsinks",
]  # the last three are tangents too
_STATISTICS = 8  # numbers in a `RowStatistics`


@functools.cache
def _params_struct(plain: Struct) -> Struct:
    return Struct(
        "Params",
        **plain.fields,
        **dict.fromkeys(("tq", "tk", "tv", "tout", "tdq", "tdk", "tdv"), strided("Element")),
        tbias=strided("const BiasElement"),
        **dict.fromkeys(("tslopes", "tsinks"), "const Wide*"),
        **dict.fromkeys(("tlse", "row_dslopes", "row_dsinks"), "Wide*"),  # like lse. Without tangents tlse is null
        statistics="struct RowStatistics*",  # like lse, in a backward pass
        **{f"{name}_parts": "f16*" for name in _ROWS},  # dense, where float32 runs as f16x2
        **{f"{name}_notes": "struct TokenNote*" for name in _ROWS},
    )


class TangentBuilder(AttentionBuilder):
    """Its `problem` is the attention whose tangents are found, with rows of whole vectors."""

    def __init__(self, given: TangentProblem | SlopesProblem, device: Device) -> None:
        problem, moves = repack.in_vectors(given.attention), isinstance(given, TangentProblem)
        names = (_RESULTS if given.backward else _RESULTS[:2]) if moves else ["row_dslopes"]
        names = [*names, *(f"dcaptured_{slot}" for slot in problem.wants_dcaptured)]
        self._begin(problem, given.operands, names, _params_struct(params.struct_for(problem)), device)
        self._given = given
        self._operands = given.operands._replace(**repack.copies_of(given.operands, _ROWS))
        self.tangents = frozenset(name for name in TANGENTS if getattr(given.operands, name))

        for name in self.tangents:
            is_dense, spec = name in ("tslopes", "tsinks"), getattr(self._operands, name)
            self.params[name] = self.operand(name) if is_dense else View(self.operand(name), strides_of(spec))
        for name, shape in self._matrices(problem).items():
            self.params[name] = self.result_view(name, shape, problem.dtype, problem.token_major)
        rows, wide = problem.operands.q.shape[:3], accumulator(problem.dtype)
        wanted = {"tlse": True, "row_dslopes": problem.operands.alibi_slopes, "row_dsinks": problem.operands.sinks}
        self.params |= {name: self.named_result(name, rows, wide) for name in names if wanted.get(name)}
        if given.backward:
            self.params["statistics"] = self.workspace((*rows, _STATISTICS), wide)

    def _matrices(self, problem: AttentionProblem) -> dict[str, Shape]:
        q, k, v = (spec.shape for spec in problem.operands[:3])
        shapes = {"tout": (*q[:3], problem.value_dim), "tdq": q, "tdk": k, "tdv": v}
        return {name: shape for name, shape in shapes.items() if name in self._names}

    def copies(self) -> contextlib.AbstractContextManager[None]:
        """The kernels that are added inside work on copies of the arrays that they could not read or write."""
        given, shapes = self._given, self._matrices(self._given.attention)
        operands = {name: (getattr(given.operands, name), getattr(self._operands, name)) for name in _ROWS}
        results = {name: (shapes[name], shape) for name, shape in self._matrices(self.problem).items()}
        return repack.through_copies(self, operands, results)

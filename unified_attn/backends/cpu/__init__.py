"""The cpu backend: NumPy on blocks that stay in cache, with matrix products on BLAS."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...arrays import NUMPY, Library
from ...dtypes import accumulator
from ...problems import (
    AttentionProblem,
    CrossEntropyProblem,
    MergeProblem,
    MseProblem,
    NormedRopeProblem,
    Problem,
    QuantizeProblem,
    RopeProblem,
    SlopesProblem,
    SoftmaxProblem,
    TangentProblem,
)
from ..base import Launch
from . import cross_entropy, mse, quantize, rope, softmax
from .attention import backward, forward, merge, tangents
from .attention.tiling import workspace_bytes

# Each is (problem, operands) -> results.
_FORWARD_AND_BACKWARD: dict[type, tuple[Callable[[Any, Any], tuple[Any, ...]], ...]] = {
    AttentionProblem: (forward.attention_forward, backward.attention_backward),
    TangentProblem: (tangents.tangent_forward, tangents.tangent_backward),
    SlopesProblem: (tangents.slopes_gradient, tangents.slopes_gradient),
    MergeProblem: (merge.merge_forward, merge.merge_backward),
    SoftmaxProblem: (softmax.softmax_forward, softmax.softmax_backward),
    RopeProblem: (rope.rope, rope.rope),
    NormedRopeProblem: (rope.normed_rope, rope.normed_rope_backward),
    MseProblem: (mse.mse_forward, mse.mse_backward),
    CrossEntropyProblem: (cross_entropy.cross_entropy_forward, cross_entropy.cross_entropy_backward),
    QuantizeProblem: (quantize.quantize,),
}


def absence() -> str | None:
    return None


def works_on(library: Library) -> bool:
    return library is NUMPY


def home() -> Library:
    return NUMPY


def prepare(problem: Problem, library: Library) -> Launch:
    function = _FORWARD_AND_BACKWARD[type(problem)][problem.backward]

    def run(operands: Any) -> tuple[Any, ...]:
        with np.errstate(all="ignore"):  # infinities and NaN are values here, as they are on a GPU
            return function(problem, operands)

    workspace = workspace_bytes(problem) if isinstance(problem, AttentionProblem) else 0
    return Launch(run, function.__name__, accumulator(problem.dtype), workspace)

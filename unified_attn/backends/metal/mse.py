"""MSE and its backward pass, on `metal/mse.metal`."""

from typing import Any

import numpy as np

from ...integers import ceil_div
from ...problems import MseOperands, MseProblem
from ..base import Launch
from .launch import Kernel, Output

_SUM = Kernel("mse.metal", "mse_sum", shared="Shared")
_ELEMENTWISE = Kernel("mse.metal", "mse_elementwise")

_THREADS = 256
_SUM_VECTORS = 16  # for each thread: chains of 16 additions keep float32 accuracy, and 2^28 elements take two launches
_ELEMENTWISE_VECTORS = 2  # two loads of each input are in flight at a time


def prepare(problem: MseProblem) -> Launch:
    (count,) = problem.operands.pred.shape
    divisor = float(count) if problem.reduction == "mean" else 1.0
    if problem.backward or problem.reduction == "none":
        return _elementwise(problem, count, divisor)

    def run(operands: MseOperands) -> tuple[Any, ...]:
        sums = _sum(operands.pred, operands.target, divisor)
        while sums.shape[0] > 1:
            sums = _sum(sums, None, divisor)
        return (sums.reshape(()),)

    return Launch(run, "mse_sum", "float32", workspace_bytes=4 * _groups(count, _SUM_VECTORS))


def _groups(count: int, vectors: int) -> int:
    return ceil_div(count, _THREADS * vectors * 4)


def _sum(pred: Any, target: Any, divisor: float) -> Any:
    """One level of the tree. Only the last divides."""
    groups = _groups(pred.shape[0], _SUM_VECTORS)
    return _SUM(
        constants={
            "kThreads": _THREADS,
            "kVectors": _SUM_VECTORS,
            "kHasTarget": target is not None,
            "kBackward": False,
        },
        views={"pred": pred, "target": target},
        outputs={"result": Output((groups,), "float32")},
        scalars={"count": np.int64(pred.shape[0]), "divisor": divisor if groups == 1 else 1.0},
        groups=(1, groups, 1),
        threads=_THREADS,
    )[0]


def _elementwise(problem: MseProblem, count: int, divisor: float) -> Launch:
    constants = {
        "kThreads": _THREADS,
        "kVectors": _ELEMENTWISE_VECTORS,
        "kHasTarget": True,
        "kBackward": problem.backward,
    }
    result = Output((count,), problem.operands.pred.dtype if problem.backward else problem.dtype)

    def run(operands: MseOperands) -> tuple[Any, ...]:
        results = _ELEMENTWISE(
            constants=constants,
            views=operands._asdict(),
            outputs={"result": result},
            scalars={"count": np.int64(count), "scale": 1 / divisor, "is_reduced": problem.reduction != "none"},
            groups=(1, _groups(count, _ELEMENTWISE_VECTORS), 1),
            threads=_THREADS,
        )
        return tuple(results)

    return Launch(run, "mse_backward" if problem.backward else "mse_elementwise", "float32")

"""MSE and its backward pass, on `metal/mse.metal`."""

import numpy as np

from ...integers import ceil_div
from ...problems import MseOperands, MseProblem
from .plan import Array, Kernel, LaunchPlan, Step, operands_of

_SUM = Kernel("mse.metal", "mse_sum", shared="Shared")
_ELEMENTWISE = Kernel("mse.metal", "mse_elementwise")

_THREADS = 256
_SUM_VECTORS = 16  # for each thread: chains of 16 additions keep float32 accuracy, and 2^28 elements take two launches
_ELEMENTWISE_VECTORS = 2  # two loads of each input are in flight at a time


def plan(problem: MseProblem) -> LaunchPlan:
    operands = operands_of(problem)
    (count,) = operands.pred.shape
    divisor = float(count) if problem.reduction == "mean" else 1.0
    if problem.backward or problem.reduction == "none":
        return _elementwise(problem, operands, divisor)
    steps = [_sum(0, divisor, operands.pred, target=operands.target)]
    while len(steps[-1].outputs) > 1:
        sums, shrunk_sums = steps[-1].outputs
        steps.append(_sum(len(steps), divisor, sums, shrunk_sums=shrunk_sums))
    return LaunchPlan("mse_sum", tuple(steps), (steps[-1].outputs[0].reshaped(),))


def _groups(count: int, vectors: int) -> int:
    return ceil_div(count, _THREADS * vectors * 4)


def _sum(
    level: int, divisor: float, pred: Array, target: Array | None = None, shrunk_sums: Array | None = None
) -> Step:
    """One level of the tree. The last divides, and the others leave two sums for each threadgroup."""
    groups = _groups(pred.shape[0], _SUM_VECTORS)
    is_last = groups == 1
    sums, shrunk = (Array(f"{name}_{level}", (groups,), "float32") for name in ("sums", "shrunk_sums"))
    return _SUM.step(
        constants={
            "kThreads": _THREADS,
            "kVectors": _SUM_VECTORS,
            "kHasTarget": target is not None,
            "kIsLastLevel": is_last,
            "kBackward": False,
        },
        views={"pred": pred, "target": target, "shrunk_sums": shrunk_sums},
        outputs={"result": sums, "shrunk_result": None if is_last else shrunk},
        scalars={"count": np.int64(pred.shape[0]), "divisor": divisor if is_last else 1.0},
        groups=(1, groups, 1),
        threads=_THREADS,
    )


def _elementwise(problem: MseProblem, operands: MseOperands, divisor: float) -> LaunchPlan:
    (count,) = operands.pred.shape
    result = Array("result", (count,), operands.pred.dtype if problem.backward else problem.dtype)
    step = _ELEMENTWISE.step(
        constants={
            "kThreads": _THREADS,
            "kVectors": _ELEMENTWISE_VECTORS,
            "kHasTarget": True,
            "kIsLastLevel": True,
            "kBackward": problem.backward,
        },
        views=operands._asdict(),
        outputs={"result": result},
        scalars={"count": np.int64(count), "scale": 1 / divisor, "is_reduced": problem.reduction != "none"},
        groups=(1, _groups(count, _ELEMENTWISE_VECTORS), 1),
        threads=_THREADS,
    )
    return LaunchPlan("mse_backward" if problem.backward else "mse_elementwise", (step,), (result,))

"""Cross-entropy and its backward pass, on `metal/cross_entropy.metal`, with softmax's teams."""

import numpy as np

from ...problems import CrossEntropyProblem
from .plan import Array, Kernel, LaunchPlan, Scalar, Step, operands_of
from .softmax import THREADS, VECTORS, choose_teams

_ROWS = Kernel("cross_entropy.metal", "cross_entropy", shared="LossShared")
_REDUCE = Kernel("loss_reduction.metal", "reduce_rows", shared="Shared")


def plan(problem: CrossEntropyProblem) -> LaunchPlan:
    operands, terms, backward = operands_of(problem), problem.terms, problem.backward
    rows, length = operands.logits.shape
    teams, is_mean = choose_teams(rows, length, 1), terms.reduction == "mean"
    result = Array("dlogits", (rows, length), problem.dtype) if backward else Array("losses", (rows,), "float32")
    reduced = Array("reduced", (1,), "float32")
    counting: dict[str, Scalar] = {
        "rows": np.int64(rows),
        "ignore_index": np.int64(terms.ignore_index),
        "is_mean": is_mean,
    }

    def walk(writes: Array | None = None, reads: Array | None = None) -> Step:
        final = None if writes else result
        return _ROWS.step(
            constants={
                "kBackward": False,
                "kColumns": False,
                "kThreads": THREADS,
                "kVectors": VECTORS,
                "kGradient": backward,
                "kSoftcap": terms.softcap is not None,
                "kSmooths": terms.label_smoothing > 0 and not backward,
                "kWritesSummaries": writes is not None,
                "kReadsSummaries": reads is not None,
            },
            views={"logits": operands.logits, "dloss": operands.dloss},
            buffers={
                "target": operands.target,
                "saved_summaries": reads,
                "divisor": reduced if backward and is_mean else None,
            },
            outputs={"summaries": writes, "losses": None, "dlogits": None} | {result.name: final},
            scalars={
                **counting,
                "length": np.int64(length),
                "segment_length": np.int64(teams.segment_length),
                "segments": teams.segments,
                "team_depth": teams.depth,
                "is_reduced": terms.reduction != "none",
                "softcap": terms.softcap or 1.0,
                "inverse_softcap": 1 / (terms.softcap or 1.0),
                "uniform": terms.label_smoothing / length,
                "at_target": 1 - terms.label_smoothing + terms.label_smoothing / length,
                "z_loss": terms.z_loss,
            },
            groups=(teams.segments if writes or backward else 1, teams.groups, 1),
            threads=THREADS,
        )

    def reduce() -> Step:
        return _REDUCE.step(
            constants={"kThreads": THREADS, "kHasLosses": not backward},
            views={},
            buffers={"target": operands.target, "losses": None if backward else result},
            outputs={"reduced": reduced},
            scalars=counting,
            groups=(1, 1, 1),
            threads=THREADS,
        )

    summaries = Array("summaries", (3 * rows * teams.segments,), "float32")
    steps = (walk(writes=summaries), walk(reads=summaries)) if teams.segments > 1 else (walk(),)
    name = f"cross_entropy{'_two_pass' * (teams.segments > 1)}{'_backward' * backward}"
    if backward:
        return LaunchPlan(name, (reduce(), *steps) if is_mean else steps, (result,))
    if terms.reduction == "none":
        return LaunchPlan(name, steps, (result,))
    return LaunchPlan(name, (*steps, reduce()), (reduced.reshaped(),))

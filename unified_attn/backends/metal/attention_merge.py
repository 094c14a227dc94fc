"""`merge_attention` on Metal, forward and backward: one launch of `metal/attention/merge.metal`."""

from typing import Any

from ...problems import MergeOperands, MergeProblem
from ..base import Launch
from .attention_arguments import ROW_TEAMS, row_team_groups
from .launch import Kernel, Output


def prepare(problem: MergeProblem) -> Launch:
    shape = parts, batch, heads, tokens, width = problem.operands.outs.shape
    stacked = parts * batch, heads, tokens, width  # a view has four axes at most
    kernel = Kernel("attention/merge.metal", "merge_backward" if problem.backward else "merge_forward")
    if problem.backward:
        outputs = {"douts": Output(stacked, problem.dtype), "dlses": Output(stacked[:3], "float32")}
    else:
        outputs = {"out": Output(shape[1:], problem.dtype, problem.token_major), "lse": Output(shape[1:4], "float32")}

    def run(operands: MergeOperands) -> tuple[Any, ...]:
        values, lses = kernel(
            constants={**ROW_TEAMS, "kDlse": operands.dlse is not None},
            views={"outs": operands.outs.reshape(stacked), "dout": operands.dout},
            buffers={"lses": operands.lses, "dlse": operands.dlse},
            outputs=outputs,
            scalars={"parts": parts, "batch": batch, "heads": heads, "tokens": tokens, "width": width},
            groups=row_team_groups(batch, heads, tokens),
            threads=ROW_TEAMS["kThreads"],
        )
        return (values.reshape(shape), lses.reshape(shape[:4])) if problem.backward else (values, lses)

    return Launch(run, kernel.function, "float32")

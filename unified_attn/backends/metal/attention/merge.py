"""Merging attention over KV splits, for `merge_attention` and for decoding: `metal/attention/passes/merge.metal`."""

from typing import NamedTuple

from ....integers import ceil_div
from ....problems import MergeProblem
from ..plan import LANES, Array, Kernel, LaunchPlan, Step, operands_of

_FORWARD = Kernel("attention/passes/merge.metal", "merge_forward")
_BACKWARD = Kernel("attention/passes/merge.metal", "merge_backward")


class RowTeams(NamedTuple):
    threads: int  # in a threadgroup, whose rows are tokens of one head
    lanes: int  # that share a row


#: Eight lanes read 64 or 128 consecutive bytes, and none of them idles from head dim 32 on.
MANY_TOKENS = RowTeams(128, 8)
FEW_TOKENS = RowTeams(LANES, LANES)


class KvSplits(NamedTuple):
    """Attention over each split. A view has at most four axes, so splits follow one another along the batch axis."""

    splits: int
    outs: Array
    lses: Array  # beside `row_sums`, each row's largest logit
    row_sums: Array | None = None


def plan(problem: MergeProblem) -> LaunchPlan:
    operands = operands_of(problem)
    shape = count, batch, heads, tokens, width = operands.outs.shape
    stacked = count * batch, heads, tokens, width
    splits = KvSplits(count, operands.outs.reshaped(*stacked), operands.lses.reshaped(*stacked[:3]))
    if not problem.backward:
        out, lse = Array("out", shape[1:], problem.dtype, problem.token_major), Array("lse", shape[1:4], "float32")
        return LaunchPlan("merge_forward", (merge_step(splits, None, out, lse, MANY_TOKENS),), (out, lse))
    douts, dlses = Array("douts", stacked, problem.dtype), Array("dlses", stacked[:3], "float32")
    step = _step(_BACKWARD, splits, MANY_TOKENS, {"douts": douts, "dlses": dlses}, None, operands.dout, operands.dlse)
    return LaunchPlan("merge_backward", (step,), (douts.reshaped(*shape), dlses.reshaped(*shape[:4])))


def merge_step(splits: KvSplits, sinks: Array | None, out: Array, lse: Array, teams: RowTeams) -> Step:
    return _step(_FORWARD, splits, teams, {"out": out, "lse": lse}, sinks, None, None)


def _step(
    kernel: Kernel,
    splits: KvSplits,
    teams: RowTeams,
    outputs: dict[str, Array],
    sinks: Array | None,
    dout: Array | None,
    dlse: Array | None,
) -> Step:
    stacked, heads, tokens, width = splits.outs.shape
    batch = stacked // splits.splits
    has = {"kRowSums": splits.row_sums is not None, "kSinks": sinks is not None, "kDlse": dlse is not None}
    return kernel.step(
        constants={"kThreads": teams.threads, "kTeamLanes": teams.lanes, **has},
        views={"outs": splits.outs, "lses": splits.lses, "row_sums": splits.row_sums, "dout": dout},
        buffers={"sinks": sinks, "dlse": dlse},
        outputs=outputs,
        scalars={"kv_splits": splits.splits, "batch": batch, "heads": heads, "tokens": tokens, "width": width},
        groups=(ceil_div(tokens * teams.lanes, teams.threads), heads, batch),
        threads=teams.threads,
    )

"""Attention's forward pass: one launch, or for decoding a long cache one over KV splits and one to merge them."""

from ....problems import AttentionProblem
from ..gpu import Gpu
from ..plan import Array, Kernel, LaunchPlan, operands_of
from . import pieces
from .arguments import TiledArguments
from .decode import MAX_KV_SPLITS, is_decoding, kv_splits, min_split_keys
from .merge import FEW_TOKENS, KvSplits, merge_step
from .passes import clamp_cu_seqlens
from .tiling import tiling_of

_FORWARD = Kernel("attention/forward.metal", "attention_forward", shared="Shared")


def plan(problem: AttentionProblem, gpu: Gpu) -> LaunchPlan:
    steps, operands = clamp_cu_seqlens(problem, operands_of(problem))
    arguments, tiling = TiledArguments(problem, operands), tiling_of("forward", problem, gpu)
    rows = batch, heads, q_len = operands.q.shape[:3]
    out = Array("out", (*rows, problem.value_dim), problem.dtype, problem.token_major)
    lse = Array("lse", rows, "float32")
    flops = pieces.score_flops(problem, tiling, products=2)

    def add_forward(splits: int, out: Array, lse: Array, row_sum: Array | None) -> None:
        cuts = {"max_kv_splits": MAX_KV_SPLITS, "min_split_keys": min_split_keys(tiling.rows)}
        step = arguments.step(
            _FORWARD,
            tiling,
            constants={"kSplitKv": row_sum is not None, "kOnlySplit": is_decoding(problem) and row_sum is None},
            buffers={},
            outputs={"out": out, "lse": lse, "row_sum": row_sum},
            scalars=cuts,
            pieces=pieces.of_queries(problem, gpu, tiling, flops, splits),
        )
        steps.append(step)

    name = f"attention_{tiling.path}" + "_decode" * is_decoding(problem)
    if is_decoding(problem) and (count := kv_splits(problem, tiling.rows)) > 1:
        split_rows = count * batch, heads, q_len
        splits = KvSplits(
            count,
            Array("split_out", (*split_rows, problem.value_dim), "float32"),
            Array("split_row_max", split_rows, "float32"),
            Array("split_row_sum", split_rows, "float32"),
        )
        add_forward(*splits)
        steps.append(merge_step(splits, operands.sinks, out, lse, FEW_TOKENS))
    else:
        add_forward(1, out, lse, None)
    return LaunchPlan(name, tuple(steps), (out, lse if problem.wants_lse else None))

"""The small launches before and after attention's main kernels: `metal/attention/passes/`."""

from typing import NamedTuple

import numpy as np

from ....integers import ceil_div
from ....problems import AttentionOperands, AttentionProblem
from ..gpu import Gpu
from ..plan import LANES, Array, Kernel, Step
from . import pieces
from .arguments import TiledArguments, stride_constants
from .tiling import MAX_THREADS, delta_tiling, tiling_of

_PACKING = Kernel("attention/passes/packing.metal", "attention_packing")
_DELTA = Kernel("attention/passes/delta.metal", "attention_delta", shared="Shared")
_LSE_RESIDUAL = Kernel("attention/passes/lse_residual.metal", "attention_lse_residual", shared="Shared")
_DSINKS = Kernel("attention/passes/dsinks.metal", "attention_dsinks", shared="Shared")


class RowTerms(NamedTuple):
    """A float32 for each query, from which the backward kernels rebuild its weights and their gradients."""

    lse: Array
    lse_residual: Array | None
    delta: Array
    delta_error: Array | None = None  # the dq kernel finds it

    @property
    def constants(self) -> dict[str, bool]:
        return {"kLseResidual": self.lse_residual is not None, "kDeltaError": self.delta_error is not None}


def clamp_cu_seqlens(problem: AttentionProblem, operands: AttentionOperands) -> tuple[list[Step], AttentionOperands]:
    """The step that packed sequences need first, and the operands for the steps after it."""
    if not problem.packed:
        return [], operands
    clamped_q = Array("clamped_q", (problem.batch + 1,), "int32")
    clamped_k = clamped_q._replace(name="clamped_k") if operands.cu_seqlens_k else None
    step = _PACKING.step(
        constants={},
        views={"cu_seqlens_q": operands.cu_seqlens_q, "cu_seqlens_k": operands.cu_seqlens_k},
        outputs={"clamped_q": clamped_q, "clamped_k": clamped_k},
        scalars={"batch": problem.batch, "q_len": problem.q_len, "kv_len": problem.kv_len},
        groups=(1, 1, 1),
        threads=2 * LANES if clamped_k else LANES,
    )
    return [step], operands._replace(cu_seqlens_q=clamped_q, cu_seqlens_k=clamped_k)


def delta_step(problem: AttentionProblem, gpu: Gpu, operands: AttentionOperands, delta: Array) -> Step:
    (batch, heads, q_len), tiling = delta.shape, delta_tiling(problem, gpu)
    has = {"kPacked": problem.packed, "kQLengths": operands.q_lengths is not None, "kDlse": operands.dlse is not None}
    return _DELTA.step(
        constants={
            "T": problem.dtype,
            "kValueDim": problem.value_dim,
            **stride_constants(problem),
            **tiling.constants,
            **has,
        },
        views={"dout": operands.dout, "out": operands.out},
        buffers={"dlse": operands.dlse, "q_lengths": operands.q_lengths, "cu_seqlens_q": operands.cu_seqlens_q},
        outputs={"delta": delta},
        scalars={"batch": problem.batch, "heads": heads, "q_len": q_len},
        groups=(ceil_div(q_len, tiling.rows), heads, batch),
        threads=tiling.threads,
        includes=tiling.includes,
    )


def lse_residual_step(problem: AttentionProblem, gpu: Gpu, arguments: TiledArguments, terms: RowTerms) -> Step:
    tiling = tiling_of("dq", problem, gpu)
    return arguments.step(
        _LSE_RESIDUAL,
        tiling,
        constants={},
        buffers={"lse": terms.lse},
        outputs={"lse_residual": terms.lse_residual},
        pieces=pieces.of_queries(problem, gpu, tiling, pieces.score_flops(problem, tiling, products=1)),
    )


def dsinks_step(sinks: Array, terms: RowTerms, dsinks: Array) -> Step:
    batch, heads, q_len = terms.lse.shape
    return _DSINKS.step(
        constants={"kThreads": MAX_THREADS, **terms.constants},
        views=terms._asdict(),
        buffers={"sinks": sinks},
        outputs={"dsinks": dsinks},
        scalars={"rows": np.int64(batch * q_len), "q_len": q_len},
        groups=(1, heads, 1),
        threads=MAX_THREADS,
    )

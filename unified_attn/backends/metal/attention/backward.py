"""Attention's backward pass: each row's terms, then a launch for each of dq, dk with dv, dbias, dsinks, dcaptured."""

from ....problems import AttentionOperands, AttentionProblem
from ..gpu import Gpu
from ..plan import Array, Kernel, LaunchPlan, Step, operands_of
from . import pieces
from .arguments import TiledArguments
from .bias_gradient import dbias_steps
from .captured_gradients import dcaptured_steps
from .passes import RowTerms, clamp_cu_seqlens, delta_step, dsinks_step, lse_residual_step
from .tiling import tiling_of

_DQ = Kernel("attention/backward_dq.metal", "attention_dq", shared="Shared")
_DKV = Kernel("attention/backward_dkv.metal", "attention_dkv", shared="Shared")


def plan(problem: AttentionProblem, gpu: Gpu) -> LaunchPlan:
    steps, operands = clamp_cu_seqlens(problem, operands_of(problem))
    arguments = TiledArguments(problem, operands)

    def for_each_row(name: str) -> Array:
        return Array(name, operands.lse.shape, "float32")

    def gradient(of: Array) -> Array:
        return Array(f"d{of.name}", of.shape, problem.dtype, problem.token_major)

    lse_residual = for_each_row("lse_residual") if operands.bias or problem.dtype == "float32" else None
    terms = RowTerms(operands.lse, lse_residual, for_each_row("delta"))
    steps.append(delta_step(problem, gpu, operands, terms.delta))
    if lse_residual:
        steps.append(lse_residual_step(problem, gpu, arguments, terms))

    dq, dk, dv = map(gradient, (operands.q, operands.k, operands.v))
    delta_error = for_each_row("delta_error")
    steps.append(_dq_step(problem, gpu, arguments, terms, operands, dq, delta_error))
    terms = terms._replace(delta_error=delta_error)
    steps.append(_dkv_step(problem, gpu, arguments, terms, dk, dv))

    dbias = dsinks = None
    if problem.wants_dbias:
        steps += dbias_steps(problem, gpu, arguments, terms)
        (dbias,) = steps[-1].outputs
    if operands.sinks:
        dsinks = Array("dsinks", (problem.heads,), "float32")
        steps.append(dsinks_step(operands.sinks, terms, dsinks))
    dcaptured: list[Array] = []
    if problem.wants_dcaptured:
        more, dcaptured = dcaptured_steps(problem, gpu, arguments, terms)
        steps += more
    name = f"attention_{tiling_of('dkv', problem, gpu).path}_backward"
    return LaunchPlan(name, tuple(steps), (dq, dk, dv, dbias, dsinks, *dcaptured))


def _dq_step(
    problem: AttentionProblem,
    gpu: Gpu,
    arguments: TiledArguments,
    terms: RowTerms,
    operands: AttentionOperands,
    dq: Array,
    delta_error: Array,
) -> Step:
    tiling = tiling_of("dq", problem, gpu)
    return arguments.step(
        _DQ,
        tiling,
        constants={**terms.constants, "kDlse": operands.dlse is not None},
        views={"out": operands.out},
        buffers={**terms._asdict(), "dlse": operands.dlse},
        outputs={"dq": dq, "found_delta_error": delta_error},
        pieces=pieces.of_queries(problem, gpu, tiling, pieces.score_flops(problem, tiling, products=3)),
    )


def _dkv_step(
    problem: AttentionProblem, gpu: Gpu, arguments: TiledArguments, terms: RowTerms, dk: Array, dv: Array
) -> Step:
    tiling = tiling_of("dkv", problem, gpu)
    return arguments.step(
        _DKV,
        tiling,
        constants=terms.constants,
        buffers=terms._asdict(),
        outputs={"dk": dk, "dv": dv},
        pieces=pieces.of_keys(problem, gpu, tiling, pieces.score_flops(problem, tiling, products=4)),
    )

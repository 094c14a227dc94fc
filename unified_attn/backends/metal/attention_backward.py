"""Attention's backward pass on Metal: delta, then a launch for each of dq, dk with dv, dbias and dsinks.

None of the four reads another's result, so MLX's laziness drops those whose gradient nobody uses.
"""

import math
from typing import Any

import numpy as np

from ...integers import ceil_div
from ...problems import AttentionOperands, AttentionProblem
from ..base import Launch
from .attention_arguments import TiledKernel, packing_bytes, with_sound_packing
from .attention_tiling import MAX_THREADS, delta_tiling, row_tiles, tiling_of
from .launch import LANES, Array, Kernel, Output

_DELTA = Kernel("attention/delta.metal", "attention_delta", shared="Shared")
_DSINKS = Kernel("attention/backward_dsinks.metal", "attention_dsinks", shared="Shared")
_FOLD = Kernel("attention/fold.metal", "attention_fold")

_BUSY_GROUPS = 256  # threadgroups that give each of the 80 cores of the largest Apple GPU a few
_MIN_SLICE_TERMS = 8  # with fewer tiles for a threadgroup to visit, folding the slices costs more than it gains


def prepare(problem: AttentionProblem) -> Launch:
    specs, batch = problem.operands, problem.operands.q.shape[0]
    by_queries, by_keys = tiling_of("dq", problem), tiling_of("dkv", problem)
    dq_kernel = TiledKernel("backward_dq.metal", "attention_dq", problem, by_queries)
    dkv_kernel = TiledKernel("backward_dkv.metal", "attention_dkv", problem, by_keys)
    query_tiles = row_tiles(problem, problem.group * problem.q_len, by_queries)
    key_tiles = row_tiles(problem, problem.kv_len, by_keys)
    dq, dk, dv = (Output(spec.shape, problem.dtype, problem.token_major) for spec in (specs.q, specs.k, specs.v))
    dbias = _BiasGradient(problem) if problem.wants_dbias else None
    lse_residual = None if specs.bias is None else _LseResidual(problem)

    def run(operands: AttentionOperands) -> tuple[Any, ...]:
        operands = with_sound_packing(problem, operands)
        row_terms = {
            "lse": operands.lse,
            "lse_residual": lse_residual(operands) if lse_residual else None,
            "delta": _delta(problem, operands),
        }

        def launch(kernel: TiledKernel, tiles: int, **outputs: Output) -> list[Array]:
            groups = tiles, problem.kv_heads, batch
            return kernel(operands, buffers=row_terms, outputs=outputs, scalars={"tiles": tiles}, groups=groups)

        return (
            *launch(dq_kernel, query_tiles, dq=dq),
            *launch(dkv_kernel, key_tiles, dk=dk, dv=dv),
            dbias(operands, row_terms) if dbias else None,
            None if operands.sinks is None else _dsinks(problem, operands, row_terms),
        )

    row_bytes = 4 * math.prod(specs.lse.shape) * (2 if lse_residual else 1)
    workspace = row_bytes + packing_bytes(problem) + (dbias.workspace_bytes if dbias else 0)
    return Launch(run, f"attention_{'matrix' if by_keys.matrix else 'plain'}_backward", "float32", workspace)


def _delta(problem: AttentionProblem, operands: AttentionOperands) -> Array:
    rows, tiling = problem.operands.lse.shape, delta_tiling(problem)
    has = {"kPacked": problem.packed, "kQLengths": operands.q_lengths is not None, "kDlse": operands.dlse is not None}
    return _DELTA(
        constants={"T": problem.dtype, "kValueDim": problem.value_dim, **tiling.constants, **has},
        views={"dout": operands.dout, "out": operands.out},
        buffers={"dlse": operands.dlse, "q_lengths": operands.q_lengths, "cu_seqlens_q": operands.cu_seqlens_q},
        outputs={"delta": Output(rows, "float32")},
        scalars={name: getattr(problem, name) for name in ("batch", "heads", "q_len")},
        groups=(ceil_div(rows[2], tiling.rows), rows[1], rows[0]),
        threads=tiling.threads,
    )[0]


def _dsinks(problem: AttentionProblem, operands: AttentionOperands, row_terms: dict[str, Array | None]) -> Array:
    batch, heads, q_len = problem.operands.lse.shape
    return _DSINKS(
        constants={"kThreads": MAX_THREADS, "kLseResidual": row_terms["lse_residual"] is not None},
        views=row_terms,
        buffers={"sinks": operands.sinks},
        outputs={"dsinks": Output((heads,), "float32")},
        scalars={"rows": np.int64(batch * q_len), "q_len": q_len},
        groups=(1, heads, 1),
        threads=MAX_THREADS,
    )[0]


class _LseResidual:
    def __init__(self, problem: AttentionProblem) -> None:
        tiling, has_sinks = tiling_of("dq", problem), problem.operands.sinks is not None
        self.kernel = TiledKernel("lse_residual.metal", "attention_lse_residual", problem, tiling, kSinks=has_sinks)
        self.groups = row_tiles(problem, problem.group * problem.q_len, tiling), problem.kv_heads, problem.batch
        self.outputs = {"lse_residual": Output(problem.operands.lse.shape, "float32")}

    def __call__(self, operands: AttentionOperands) -> Array:
        buffers, scalars = {"lse": operands.lse, "sinks": operands.sinks}, {"tiles": self.groups[0]}
        return self.kernel(operands, buffers=buffers, outputs=self.outputs, scalars=scalars, groups=self.groups)[0]


class _BiasGradient:
    """The launch of `backward_dbias.metal`, and where that leaves partial sums, of `fold.metal`."""

    def __init__(self, problem: AttentionProblem) -> None:
        tiling, bias = tiling_of("dbias", problem), problem.operands.bias
        self.kernel = TiledKernel("backward_dbias.metal", "attention_dbias", problem, tiling)
        entries = self.kernel.entries["bias_entries"]
        self.readers = None if entries is None else entries.argsort(kind="stable").astype(np.int32)
        self.shape = batch, heads, queries, keys = bias.shape
        own = batch, heads, ceil_div(queries, tiling.rows), ceil_div(keys, tiling.columns)
        score_tiles = ceil_div(problem.q_len, tiling.rows), ceil_div(problem.kv_len, tiling.columns)
        every = problem.batch, problem.heads, *score_tiles
        summed = [whole // part for whole, part in zip(every, own, strict=True)]
        terms = math.prod(summed)
        slices = max(min(_BUSY_GROUPS // math.prod(own), terms // _MIN_SLICE_TERMS), 1)
        rows = min(problem.q_len, tiling.rows) if queries == 1 else queries
        columns = min(problem.kv_len, tiling.columns) if keys == 1 else keys

        left = slices * batch, heads, rows, columns
        self.folds = left != self.shape
        self.output = Output(left, "float32" if self.folds else bias.dtype)
        self.workspace_bytes = 4 * math.prod(left) if self.folds else 0
        self.groups = own[3], own[2], slices * batch * heads
        both = {"bias_batch": batch, "bias_heads": heads, "slices": slices}
        self.scalars = {**both, "terms": terms, "dbias_rows": rows, "dbias_columns": columns}
        axes = ("summed_batch", "summed_heads", "summed_query_tiles", "summed_key_tiles")
        self.scalars |= dict(zip(axes, summed, strict=True))
        self.fold_scalars = {**both, "folded_rows": rows // queries, "folded_columns": columns // keys}

    def __call__(self, operands: AttentionOperands, row_terms: dict[str, Array | None]) -> Array:
        buffers, outputs = {**row_terms, "readers": self.readers}, {"dbias": self.output}
        (dbias,) = self.kernel(operands, buffers=buffers, outputs=outputs, scalars=self.scalars, groups=self.groups)
        if not self.folds:
            return dbias
        batch, heads, queries, keys = self.shape
        return _FOLD(
            constants={},
            views={"partials": dbias},
            outputs={"dbias": Output(self.shape, "float32")},
            scalars=self.fold_scalars,
            groups=(keys, queries, batch * heads),
            threads=LANES,
        )[0]

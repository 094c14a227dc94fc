"""The constants and `Arguments` of the kernels that walk over tiles of scores: what `metal/attention/common/` reads."""

from collections.abc import Mapping

import numpy as np

from ....problems import (
    CAPTURED,
    SCALAR,
    TANGENTS,
    AttentionOperands,
    AttentionProblem,
    Repeat,
    SlopesProblem,
    Spec,
    TangentProblem,
    entries,
)
from ..plan import Array, Kernel, Piece, Scalar, ScalarOperand, Step, Table, operands_of, scalar_operand
from . import score_mod
from .decode import is_decoding, nearby_lengths
from .kv_storage import has_aligned_tiles, kv_storage
from .pieces import PIECE_SCALARS
from .tiling import Tiling

ROW_STATISTICS = 8  # the floats of a `RowStatistics` (`metal/attention/tangents/gradients.h`)

_UNBOUNDED = 2**31 - 1
_TOKENS_PAST_THE_END = 256  # the last tiles find addresses there, and do not read them
_LARGE_SCORE_WITH_TANGENTS = 32.0  # a second derivative of a sharp head magnifies its logits' errors


def _large_score(problem: AttentionProblem) -> float:
    """The size from which a float32 score is summed again (`metal/attention/common/large_scores.h`).

    A float32 sum takes a weight past the tolerance from about 8. Other libraries' products of many rows round no better
    than ours, and there the arithmetic is what takes the time, so they are left until the error is ten times that.
    An invariant row may be a decoded one.
    """
    return 8.0 if is_decoding(problem) or problem.invariant else 64.0


def _entries_read(problem: AttentionProblem, repeats: tuple[Repeat, ...]) -> Table | None:
    """The entry of a mask or bias that each sequence reads. None where that is the sequence's own index."""
    return Table.of(entries(np.arange(problem.batch, dtype=np.int32), repeats)) if repeats else None


def stride_constants(problem: AttentionProblem, *others: Spec | None) -> dict[str, bool | str]:
    """What is known of the strides of the arrays of tokens. MLX tells strides only when it evaluates."""
    specs = problem.operands
    arrays = [x for x in (specs.q, specs.k, specs.v, specs.dout, specs.out, *others) if x]
    are_near = all(x.strides and (x.shape[2] + _TOKENS_PAST_THE_END) * abs(x.strides[2]) < 2**31 for x in arrays)
    return {
        "kUnitStrides": all(x.strides and x.strides[3] == 1 for x in arrays),
        "TokenOffset": "int32" if are_near and not nearby_lengths(problem) else "int64",
    }


class TiledArguments:
    """What the tiled kernels of one problem have in common. Each option is under the part that reads it."""

    _MAY_GATHER_STRIDES = False

    def __init__(self, problem: AttentionProblem, operands: AttentionOperands) -> None:
        self._problem = problem
        self._derivative = problem.backward
        self._graph = problem.score_mod.graph if problem.score_mod else None
        self._constants: dict[str, bool | int | str] = {}
        self._views: dict[str, Array | None] = {"q": operands.q, "dout": operands.dout}
        self._buffers: dict[str, Array | Table | None] = {}
        self._scalars: dict[str, Scalar] = {}
        for add in (self._sequence, self._kv_source, self._mask, self._block_mask):
            add(problem, operands)
        for add in (self._score_function, self._score_mod, self._dropout):
            add(problem, operands)

    def step(
        self,
        kernel: Kernel,
        tiling: Tiling,
        *,
        constants: Mapping[str, bool | int],
        views: Mapping[str, Array | None] | None = None,
        buffers: Mapping[str, Array | Table | None],
        outputs: Mapping[str, Array | None],
        scalars: Mapping[str, Scalar] | None = None,
        pieces: list[Piece],
        gradients_of: tuple[int, ...] = (),
    ) -> Step:
        constants = {**constants, "kLoadGradients": self.load_gradients(gradients_of)}
        return kernel.step(
            constants={**self._constants, **tiling.constants, **constants},
            views={**self._views, **(views or {})},
            buffers={**self._buffers, **buffers},
            outputs=outputs,
            scalars={**self._scalars, **(scalars or {})},
            groups=pieces,
            threads=tiling.threads,
            piece_scalars=PIECE_SCALARS,
            appendix=score_mod.definition(self._graph, self._derivative, gradients_of),
            includes=self._includes + tiling.includes,
            may_gather_strides=self._MAY_GATHER_STRIDES,
        )

    def load_gradients(self, slots: tuple[int, ...]) -> int:
        """How many terms a score adds to the gradients of these captured arrays."""
        return sum(load.slot in slots for load in self._graph.dloads) if self._graph else 0

    def _sequence(self, problem: AttentionProblem, operands: AttentionOperands) -> None:
        left, right = (_UNBOUNDED if side is None else side for side in problem.window)
        self._constants |= {
            "T": problem.dtype,
            "kHeadDim": problem.head_dim,
            "kValueDim": problem.value_dim,
            **stride_constants(problem),
            "kPacked": problem.packed,
            "kPackedKeys": operands.cu_seqlens_k is not None,
            "kAlignedTiles": has_aligned_tiles(problem),
            "kQLengths": operands.q_lengths is not None,
            "kKvLengths": operands.kv_lengths is not None,
            "kQOffsets": operands.q_offset is not None,
            "kSinks": operands.sinks is not None,
        }
        same_name = "q_lengths", "kv_lengths", "cu_seqlens_q", "cu_seqlens_k", "sinks"
        self._buffers |= {name: getattr(operands, name) for name in same_name} | {"q_offsets": operands.q_offset}
        self._scalars |= {name: getattr(problem, name) for name in ("batch", "heads", "group", "q_len")}
        self._scalars |= {
            "kv_len": problem.kv_len if problem.paged else ScalarOperand("k", "int32", axis=2),
            "window_left": left,
            "window_right": right,
            "has_q_offset": problem.operands.q_offset == SCALAR,
            "q_offset": scalar_operand(problem, "q_offset", "int32"),
        }

    def _kv_source(self, problem: AttentionProblem, operands: AttentionOperands) -> None:
        storage = kv_storage(problem, operands)
        self._includes = storage.includes
        self._constants |= storage.constants
        self._views |= storage.views
        self._buffers |= storage.buffers
        self._scalars |= storage.scalars

    def _mask(self, problem: AttentionProblem, operands: AttentionOperands) -> None:
        self._constants |= {"kMask": operands.mask is not None, "kMaskRepeats": bool(problem.mask_repeats)}
        self._views["mask"] = self._over_scores(operands.mask)
        self._buffers["mask_entries"] = _entries_read(problem, problem.mask_repeats)

    def _block_mask(self, problem: AttentionProblem, operands: AttentionOperands) -> None:
        blocks, bits = operands.mask_blocks, operands.mask_bits
        batch, heads, query_blocks, key_blocks = blocks.shape if blocks else (1, 1, 1, 1)
        queries, keys = problem.mask_block or (1, 1)
        self._constants |= {"kBlockMask": blocks is not None, "kMaskBits": bits is not None}
        self._buffers |= {"mask_blocks": blocks, "mask_bits": bits}
        self._scalars |= {
            "block_batch_step": np.int64(heads * query_blocks * key_blocks * (batch > 1)),
            "block_head_step": np.int64(query_blocks * key_blocks * (heads > 1)),
            "key_blocks": key_blocks,
            "block_queries": min(queries, problem.q_len),
            "block_keys": min(keys, problem.kv_len),
            "bit_blocks": bits.shape[0] if bits else 0,
        }

    def _score_function(self, problem: AttentionProblem, operands: AttentionOperands) -> None:
        slopes, softcap = operands.alibi_slopes, problem.softcap or 1.0
        self._constants |= {
            "kBias": operands.bias is not None,
            "kBiasRepeats": bool(problem.bias_repeats),
            "kAlibi": slopes is not None,
            "kSoftcap": problem.softcap is not None,
        }
        self._views["bias"] = self._over_scores(operands.bias)
        self._buffers |= {"bias_entries": _entries_read(problem, problem.bias_repeats), "alibi_slopes": slopes}
        self._scalars |= {
            "slope_step": problem.heads if slopes and slopes.shape[0] > 1 else 0,
            "scale": float(problem.scale),
            "scale_remainder": problem.scale - float(np.float32(problem.scale)),
            "large_score": _large_score(problem),
            "softcap": float(softcap),
            "scale_over_softcap": problem.scale / softcap,
        }

    def _score_mod(self, problem: AttentionProblem, operands: AttentionOperands) -> None:
        graph = self._graph
        self._constants |= {"kScoreMod": graph is not None, "kKeepsSlope": graph is None or graph.keeps_slope}
        self._buffers |= dict(zip(CAPTURED, operands.captured, strict=False))
        self._scalars |= score_mod.scalars_of(problem, operands)

    def _dropout(self, problem: AttentionProblem, operands: AttentionOperands) -> None:
        self._constants |= {"kDropout": problem.operands.seed is not None, "kDeviceSeed": operands.seed is not None}
        self._buffers["device_seed"] = operands.seed
        self._scalars |= {
            "seed": scalar_operand(problem, "seed", "uint64"),
            "keep_scale": 1 / (1 - problem.dropout),
            "drop_below": np.uint32(problem.drop_below),
        }

    def _over_scores(self, array: Array | None) -> Array | None:
        """A view with stride 0 along the axes that are broadcast."""
        if array is None:
            return None
        problem = self._problem
        first = problem.batch if array.shape[0] == 1 else array.shape[0]
        return array.broadcast(first, problem.heads, problem.q_len, problem.kv_len)


class TangentArguments(TiledArguments):
    """Those, and what `metal/attention/tangents/` reads. For the slopes' gradient, each slope has a tangent of 1."""

    _MAY_GATHER_STRIDES = True

    def __init__(self, problem: TangentProblem | SlopesProblem, operands: AttentionOperands) -> None:
        super().__init__(problem.attention, operands)
        specs, given = problem.operands, operands_of(problem)
        if isinstance(problem, SlopesProblem):
            given = given._replace(tslopes=Table.of(np.ones(specs.alibi_slopes.shape, np.float32)))
        self.given = frozenset(name for name in TANGENTS if getattr(given, name))
        self._derivative = True
        self._scalars["large_score"] = min(_large_score(problem.attention), _LARGE_SCORE_WITH_TANGENTS)
        self._constants |= {f"k{name.title()}": name in self.given for name in TANGENTS}
        self._constants["kTcaptured"] = self._graph is not None and self._graph.drift is not None
        self._constants["kRowStatistics"] = ROW_STATISTICS
        self._constants |= stride_constants(problem.attention, specs.tq, specs.tk, specs.tv)
        self._views |= {"tq": given.tq, "tk": given.tk, "tv": given.tv, "tbias": self._over_scores(given.tbias)}
        self._buffers |= {"tslopes": given.tslopes, "tsinks": given.tsinks}

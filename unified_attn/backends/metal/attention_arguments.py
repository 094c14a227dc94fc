"""The `Arguments` that Metal's attention kernels have in common."""

from collections.abc import Mapping

import numpy as np

from ...arrays import library_of
from ...integers import ceil_div
from ...problems import SCALAR, AttentionOperands, AttentionProblem, entries
from .attention_tiling import Tiling
from .launch import LANES, Array, Kernel, Output, Scalar

_PACKING = Kernel("attention/packing.metal", "attention_packing")

_UNBOUNDED = 2**31 - 1

#: For `row_team.h`. Eight lanes read 64 or 128 bytes in a run, and none of them idles from head dim 32 on.
ROW_TEAMS = {"kThreads": 128, "kTeamLanes": 8}


def row_team_groups(batch: int, heads: int, tokens: int) -> tuple[int, int, int]:
    return ceil_div(tokens * ROW_TEAMS["kTeamLanes"], ROW_TEAMS["kThreads"]), heads, batch


def with_sound_packing(problem: AttentionProblem, operands: AttentionOperands) -> AttentionOperands:
    if not problem.packed:
        return operands
    sums = Output((problem.batch + 1,), "int32")
    sound_q, sound_k = _PACKING(
        constants={},
        views={"cu_seqlens_q": operands.cu_seqlens_q, "cu_seqlens_k": operands.cu_seqlens_k},
        outputs={"sound_q": sums, "sound_k": sums},
        scalars={"batch": problem.batch, "q_len": problem.q_len, "kv_len": problem.kv_len},
        groups=(1, 1, 1),
        threads=2 * LANES,
    )
    return operands._replace(cu_seqlens_q=sound_q, cu_seqlens_k=sound_k)


def packing_bytes(problem: AttentionProblem) -> int:
    return 2 * 4 * (problem.batch + 1) if problem.packed else 0


class TiledKernel:
    """A kernel that includes `options.h`, set up for one problem."""

    def __init__(self, file: str, function: str, problem: AttentionProblem, tiling: Tiling, **constants: bool) -> None:
        specs = problem.operands
        self.kernel = Kernel(f"attention/{file}", function, shared="Shared")
        self.threads = tiling.threads
        self.scores_shape = specs.q.shape[0], problem.heads, problem.q_len, problem.kv_len
        self.entries = {
            name: entries(np.arange(problem.batch, dtype=np.int32), repeats) if repeats else None
            for name, repeats in (("mask_entries", problem.mask_repeats), ("bias_entries", problem.bias_repeats))
        }
        self.device_offsets = specs.q_offset not in (None, SCALAR)
        self.device_seed = specs.seed not in (None, SCALAR)
        self.constants: dict[str, bool | int | str] = {
            "T": problem.dtype,
            "kHeadDim": problem.head_dim,
            "kValueDim": problem.value_dim,
            **tiling.constants,
            "kPacked": problem.packed,
            "kQLengths": specs.q_lengths is not None,
            "kKvLengths": specs.kv_lengths is not None,
            "kQOffsets": self.device_offsets,
            "kMask": specs.mask is not None,
            "kBias": specs.bias is not None,
            "kMaskRepeats": bool(problem.mask_repeats),
            "kBiasRepeats": bool(problem.bias_repeats),
            "kAlibi": specs.alibi_slopes is not None,
            "kSoftcap": problem.softcap is not None,
            "kDropout": specs.seed is not None,
            "kDeviceSeed": self.device_seed,
            **constants,
        }
        left, right = (_UNBOUNDED if side is None else side for side in problem.window)
        softcap = problem.softcap or 1.0
        self.scalars: dict[str, Scalar] = {
            **{name: getattr(problem, name) for name in ("batch", "heads", "group", "q_len", "kv_len")},
            "window_left": left,
            "window_right": right,
            "has_q_offset": int(specs.q_offset == SCALAR),
            "slope_step": problem.heads if specs.alibi_slopes and specs.alibi_slopes.shape[0] > 1 else 0,
            "scale": float(problem.scale),
            "softcap": float(softcap),
            "scale_over_softcap": problem.scale / softcap,
            "keep_scale": 1 / (1 - problem.dropout),
            "drop_below": np.uint32(problem.drop_below),
        }

    def __call__(
        self,
        operands: AttentionOperands,
        *,
        buffers: Mapping[str, Array | None],
        outputs: Mapping[str, Output | None],
        scalars: Mapping[str, Scalar],
        groups: tuple[int, int, int],
    ) -> list[Array]:
        small = ("alibi_slopes", "q_lengths", "kv_lengths", "cu_seqlens_q", "cu_seqlens_k")
        return self.kernel(
            constants=self.constants,
            views={
                **{name: getattr(operands, name) for name in ("q", "k", "v", "dout")},
                "mask": self._over_scores(operands.mask),
                "bias": self._over_scores(operands.bias),
            },
            buffers={
                **{name: getattr(operands, name) for name in small},
                "q_offsets": operands.q_offset if self.device_offsets else None,
                "device_seed": operands.seed if self.device_seed else None,
                **self.entries,
                **buffers,
            },
            outputs=outputs,
            scalars={
                **self.scalars,
                "q_offset": 0 if self.device_offsets else operands.q_offset or 0,
                "seed": np.uint64(0 if self.device_seed else operands.seed or 0),
                **scalars,
            },
            groups=groups,
            threads=self.threads,
        )

    def _over_scores(self, array: Array | None) -> Array | None:
        """A view with stride 0 along the axes that are broadcast."""
        if array is None:
            return None
        batch, *rest = self.scores_shape
        return library_of(array).broadcast_to(array, (batch if array.shape[0] == 1 else array.shape[0], *rest))

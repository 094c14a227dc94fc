"""The constants of every attention module, and the values of its `Params` (`cuda/attention/common/params.cuh`)."""

import math
from collections.abc import Callable
from typing import Any

from .....problems import SCALAR, AttentionOperands, AttentionProblem, Shape
from ...packets import strides_of
from ...plan import View
from ...structs import Struct
from . import block_mask, kv_cache, score_mod
from .arguments import SIZES, params_struct

_OWN_FIELDS = AttentionOperands._fields[: AttentionOperands._fields.index("mask_blocks")]
_WITH_STRIDES = ("q", "k", "v", "out", "dout", "mask", "bias")
_AS_ARRAYS = {"q_offset": "q_offsets", "seed": "device_seed"}
_SCORES_TO_SPAN = 2**29  # searching a bias that hides nothing takes 5 µs on an H100, about 1% of so many scores
_SHARERS_TO_SPAN = 4  # heads or sequences to an entry. With fewer, reading what is hidden costs what skipping it saves


def struct_for(problem: AttentionProblem) -> Struct:
    wide = "double" if problem.dtype == "float64" else "float"
    repeats, mod = len(problem.mask_repeats + problem.bias_repeats), score_mod.struct_for(problem)
    return params_struct(wide, repeats, mod, bool(problem.mask_block), bool(problem.score_mod), kv_cache.is_in(problem))


def spanned(problem: AttentionProblem) -> str | None:
    """The operand in which a pass looks for the keys that each block of queries sees."""
    bias, scores = problem.operands.bias, problem.batch * problem.heads * problem.q_len * problem.kv_len
    if problem.operands.mask:
        return "mask"
    if not bias or problem.q_len <= 64 or bias.shape[3] <= 512:  # the decode and short families' sizes
        return None
    return "bias" if scores >= max(_SCORES_TO_SPAN, _SHARERS_TO_SPAN * math.prod(bias.shape)) else None


def constants(problem: AttentionProblem) -> dict[str, int | str]:
    """What `params.cuh` expects of a module: the dtype, and which options are on."""
    operands, (left, right) = problem.operands, problem.window
    return {
        "Element": problem.dtype,
        "BiasElement": operands.bias.dtype if operands.bias else problem.dtype,
        "PACKED": problem.packed,
        "LENGTHS": bool(operands.q_lengths or operands.kv_lengths),
        "OFFSET": operands.q_offset is not None,
        "BOUND_LEFT": left is not None,
        "BOUND_RIGHT": right is not None,
        "MASK": operands.mask is not None,
        "MASK_OF_KEYS": operands.mask is not None and operands.mask.shape[2] == 1,
        "SPARSE": problem.mask_block is not None,
        "BLOCKS_ARE_CELLS": block_mask.blocks_are_cells(problem),
        "BIAS": operands.bias is not None,
        "BIAS_OF_KEYS": operands.bias is not None and operands.bias.shape[2] == 1,
        "BIAS_SPANS": spanned(problem) == "bias",
        "MASK_REPEATS": len(problem.mask_repeats),
        "BIAS_REPEATS": len(problem.bias_repeats),
        "SOFTCAP": problem.softcap is not None,
        "ALIBI": operands.alibi_slopes is not None,
        "SINKS": operands.sinks is not None,
        "DROPOUT": problem.dropout > 0,
        "POSITIVE_SCALE": problem.scale > 1e-37,  # one that float32 rounds to 0 must not meet an infinity either
        "INVARIANT": problem.invariant and not problem.backward,
        **score_mod.constants(problem),
        **kv_cache.constants(problem),
    }


def result_shapes(problem: AttentionProblem) -> dict[str, Shape]:
    """`out`, or `dq`, `dk` and `dv`."""
    q, k, v = problem.operands[:3]
    if problem.backward:
        return {"dq": q.shape, "dk": k.shape, "dv": v.shape}
    return {"out": (*q.shape[:3], problem.value_dim)}


def sizes_and_options(problem: AttentionProblem) -> dict[str, Any]:
    """The fields of `Params` that hold no address."""
    slopes, (left, right) = problem.operands.alibi_slopes, problem.window
    return {name: getattr(problem, name) for name in SIZES} | {
        "repeats": problem.mask_repeats + problem.bias_repeats,
        "slope_batch_stride": problem.heads if slopes and slopes.shape[0] > 1 else 0,
        "window_left": left,
        "window_right": right,
        "drop_below": problem.drop_below,
        "scale": problem.scale,
        "scale_log2": problem.scale * math.log2(math.e),
        "softcap": problem.softcap,
        "scale_over_softcap": problem.softcap and problem.scale / problem.softcap,
        "keep_scale": 1 / (1 - problem.dropout),
    }


def operand_fields(problem: AttentionProblem, stand_in: Callable[[str], Any]) -> dict[str, Any]:
    """The fields of `Params` that hold the operands. `stand_in` gives what stands for one in an argument."""
    fields: dict[str, Any] = {}
    for name, spec in zip(_OWN_FIELDS, problem.operands, strict=False):
        if spec and name in _WITH_STRIDES:
            fields[name] = View(stand_in(name), strides_of(spec))
        elif spec:
            fields[name if spec is SCALAR else _AS_ARRAYS.get(name, name)] = stand_in(name)
    if problem.mask_block:
        fields["block_mask"] = (block_mask.fields(problem, stand_in),)
    if kv_cache.is_in(problem):
        fields["cache"] = (kv_cache.fields(problem, stand_in),)
    if problem.score_mod:
        fields["score_mod"] = (score_mod.fields(problem, stand_in),)
    return fields

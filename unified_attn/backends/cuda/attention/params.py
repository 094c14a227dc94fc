"""The constants and the argument that all attention kernels share (`cuda/attention/common/params.cuh`)."""

import ctypes
import functools
import math
from ctypes import c_double, c_float, c_int32, c_int64, c_uint32, c_uint64
from typing import Any

from ....problems import SCALAR, AttentionOperands, AttentionProblem, Shape, Spec, dense_strides
from ..packets import strides_of


class Strided(ctypes.Structure):
    _fields_ = (("data", c_uint64), ("strides", c_int64 * 4))


_STRIDED = ("q", "k", "v", "out", "dout", "dq", "dk", "dv", "mask", "bias", "dbias")
_POINTERS = (
    *("lse", "dlse", "delta", "lse_residuals", "alibi_slopes", "sinks", "mask_spans"),
    *("q_lengths", "kv_lengths", "q_offsets", "cu_seqlens_q", "cu_seqlens_k", "device_seed"),
    *("tile_counters", "head_notes"),
)
_AS_ARRAYS = {"q_offset": "q_offsets", "seed": "device_seed"}
_SIZES = ("batch", "heads", "kv_heads", "group", "q_len", "kv_len", "head_dim", "value_dim")
_INTS = (*_SIZES, "slope_batch_stride", "q_offset", "window_left", "window_right")
_SCORES_TO_SPAN = 2**29  # searching a bias that hides nothing takes 5 µs on an H100, about 1% of so many scores
_SHARERS_TO_SPAN = 4  # heads or sequences to an entry. With fewer, reading what is hidden costs what skipping it saves


@functools.cache
def _params_type(wide: Any, repeats: int) -> Any:
    class Params(ctypes.Structure):
        _fields_ = (
            ("repeats", c_uint32 * 2 * repeats),
            *((name, Strided) for name in _STRIDED),
            *((name, c_uint64) for name in (*_POINTERS, "seed")),
            *((name, c_int64) for name in ("span_batch_stride", "span_head_stride")),
            *((name, c_int32) for name in _INTS),
            ("drop_below", c_uint32),
            *((name, wide) for name in ("scale", "scale_log2", "softcap", "scale_over_softcap", "keep_scale")),
        )

    return Params


def _type_for(problem: AttentionProblem) -> Any:
    repeats = len(problem.mask_repeats + problem.bias_repeats)
    return _params_type(c_double if problem.dtype == "float64" else c_float, repeats)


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
        "BIAS": operands.bias is not None,
        "BIAS_SPANS": spanned(problem) == "bias",
        "MASK_REPEATS": len(problem.mask_repeats),
        "BIAS_REPEATS": len(problem.bias_repeats),
        "SOFTCAP": problem.softcap is not None,
        "ALIBI": operands.alibi_slopes is not None,
        "SINKS": operands.sinks is not None,
        "DROPOUT": problem.dropout > 0,
        "POSITIVE_SCALE": problem.scale > 1e-37,  # one that float32 rounds to 0 must not meet an infinity either
        "PARAMS_BYTES": ctypes.sizeof(_type_for(problem)),
    }


def result_shapes(problem: AttentionProblem) -> dict[str, Shape]:
    """`out`, or `dq`, `dk` and `dv`."""
    q, k, v = problem.operands[:3]
    if problem.backward:
        return {"dq": q.shape, "dk": k.shape, "dv": v.shape}
    return {"out": (*q.shape[:3], problem.value_dim)}


def new_params(problem: AttentionProblem) -> Any:
    """With everything that is the same in each call filled in, the strides of the results included."""
    params, specs = _type_for(problem)(), problem.operands._asdict()
    for name in _STRIDED:
        if spec := specs.get(name):
            getattr(params, name).strides = strides_of(spec)
    for name, shape in result_shapes(problem).items():
        result = Spec(shape, problem.dtype, dense_strides(shape, problem.token_major))
        getattr(params, name).strides = strides_of(result)
    if problem.wants_dbias:
        params.dbias.strides = strides_of(specs["bias"]._replace(strides=dense_strides(specs["bias"].shape)))
    params.repeats[:] = problem.mask_repeats + problem.bias_repeats
    for name in _SIZES:
        setattr(params, name, getattr(problem, name))
    if (slopes := specs["alibi_slopes"]) and slopes.shape[0] > 1:
        params.slope_batch_stride = problem.heads
    params.window_left, params.window_right = (side or 0 for side in problem.window)
    params.scale, params.scale_log2 = problem.scale, problem.scale * math.log2(math.e)
    if problem.softcap:
        params.softcap, params.scale_over_softcap = problem.softcap, problem.scale / problem.softcap
    params.drop_below, params.keep_scale = problem.drop_below, 1 / (1 - problem.dropout)
    return params


def places(params: Any, problem: AttentionProblem) -> dict[str, tuple[Any, str]]:
    """Where in `params` the address of each operand goes, or its value if it is an int."""
    found = {}
    for name, spec in zip(AttentionOperands._fields, problem.operands, strict=True):
        if spec and name in _STRIDED:
            found[name] = getattr(params, name), "data"
        elif spec:
            found[name] = params, name if spec is SCALAR else _AS_ARRAYS.get(name, name)
    return found

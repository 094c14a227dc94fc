"""Calls that between them reach every family of CUDA kernels, on any architecture. Their arrays take no memory."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import unified_attn as ua

from ..dtypes import accumulator, numpy_dtype
from ..functions.structures import parse
from ..functions.tracer import trace_mask
from ..plans import prepared
from ..problems import (
    SCALAR,
    TANGENTS,
    AttentionProblem,
    MaskBuildingProblem,
    Problem,
    Shape,
    SlopesProblem,
    Spec,
    TangentOperands,
    TangentProblem,
    dense_strides,
)


class Sample(NamedTuple):
    op: str
    dtype: str
    case: str
    problem: Problem | MaskBuildingProblem


def _array(dtype: str, *shape: int) -> Any:
    return np.broadcast_to(np.zeros((), numpy_dtype(dtype)), shape)


def _sample(dtype: str, case: str, op: Callable[..., Any], *args: Any, **options: Any) -> Sample:
    """With the problem that dense arrays on a GPU would make."""
    problem: Any = prepared(op, *args, **options, backend="cpu").problem
    specs = [x if x in (None, SCALAR) else Spec(x.shape, x.dtype, dense_strides(x.shape)) for x in problem.operands]
    return Sample(op.__name__, dtype, case, replace(problem, operands=type(problem.operands)(*specs)))


def _score_options(heads: int) -> dict[str, Any]:
    per_head = [1.0] * heads
    return {"window": (999, 5), "softcap": 3.0, "alibi_slopes": per_head, "sinks": per_head, "dropout": 0.1, "seed": 1}


def _attention(dtype: str, sizes: Shape, options: bool = False, bias: bool = True) -> list[Sample]:
    """Forward and backward."""
    batch, heads, queries, keys, dim = sizes
    q, k = _array(dtype, batch, heads, queries, dim), _array(dtype, batch, (heads + 1) // 2, keys, dim)
    lse = _array(accumulator(dtype), batch, heads, queries)
    case, given = f"{queries} x {keys} x {dim}", {}
    if options:
        case += ", all options" if bias else ", all options but a bias"
        given = _score_options(heads) | {"q_offset": [3] * batch, "kv_lengths": [5] * batch}
        given |= {"mask": _array("bool", batch, 1, queries if bias else 1, keys)}  # or it becomes blocks
        given |= {"bias": _array(dtype, heads, queries, keys)} if bias else {}
    return [
        _sample(dtype, case, ua.attention, q, k, k, **given),
        _sample(dtype, case, ua.attention_backward, q, q, k, k, q, lse, **given, bias_grad=options and bias),
    ]


def _flex(dtype: str, sizes: Shape) -> list[Sample]:
    """Forward and backward, with a sparse mask and a score function that reads a table."""
    batch, heads, queries, keys, dim = sizes
    q, k = _array(dtype, batch, heads, queries, dim), _array(dtype, batch, heads, keys, dim)
    lse, table = _array(accumulator(dtype), batch, heads, queries), ua.capture(_array("float32", heads, 256))
    case = f"{queries} x {keys} x {dim}, block mask, score function"
    given = {
        "mask": ua.block_mask(lambda b, h, i, j: (j < 9) | (abs(i - j) < 200), queries, keys),
        "score_mod": lambda score, b, h, i, j: np.tanh(score) + table[h, (i - j) // 2],
    }
    return [
        _sample(dtype, case, ua.attention, q, k, k, **given),
        _sample(dtype, case, ua.attention_backward, q, q, k, k, q, lse, **given),
    ]


def _cache_samples() -> Iterator[Sample]:
    pages, table = _array("float16", 512, 2, 16, 128), _array("int32", 2, 256)
    scales = _array("float16", 512, 2, 16, 2)
    for case, queries, k in (
        ("pages", 1, pages),
        ("int4 pages", 1, ua.Quantized("int4", _array("int32", 512, 2, 16, 16), scales, scales)),
        ("fp8 pages", 2048, ua.Quantized("fp8", _array("uint8", 512, 2, 16, 128), scales[..., :1])),
    ):
        q = _array("float16", 2, 8, queries, 128)
        yield _sample("float16", f"{queries} x 4096 x 128, {case}", ua.attention, q, k, k, block_table=table)
    for name in ("int4", "fp8"):
        yield _sample("float16", name, ua.quantize, pages, name)


def _attention_samples() -> Iterator[Sample]:
    for dtype, sizes in (
        ("bfloat16", (4, 16, 2048, 2048, 128)),
        ("float16", (4, 16, 2048, 2048, 256)),
        ("float32", (4, 16, 2048, 2048, 64)),
        ("float64", (4, 16, 2048, 2048, 32)),
        ("float16", (1, 8, 4, 4096, 64)),
        ("bfloat16", (1, 2, 1024, 1024, 512)),
        ("float32", (256, 4, 32, 32, 16)),
        ("float32", (1, 8, 4, 4096, 256)),
    ):
        for options in (False, True):
            yield from _attention(dtype, sizes, options)
    for options in (False, True):
        yield _attention("float32", (4, 16, 2048, 2048, 30), options)[0]  # rows that must be copied first
    yield _attention("float16", (1, 8, 1024, 1024, 64))[0]  # too few queries to fill a GPU
    yield from _attention("float16", (1, 2, 256, 16384, 64))  # and far too few
    yield from _attention("float32", (1, 1, 4096, 4096, 512))
    yield _attention("float32", (64, 1, 64, 64, 512))[1]  # many short heads, whose dq has a kernel of its own
    q = _array("bfloat16", 4, 16, 1024, 64)
    yield _sample("bfloat16", "1024 x 1024 x 64, dense mask", ua.attention, q, q, q, mask=np.eye(1024, dtype=bool))
    yield _attention("bfloat16", (4, 32, 4096, 4096, 128))[1]  # long and many enough to be fused on Hopper
    yield _attention("float16", (4, 16, 2048, 2048, 256), options=True, bias=False)[1]  # dK and dV in one kernel there
    yield _attention("bfloat16", (96, 8, 256, 256, 64))[0]  # four consumers there
    yield from _cache_samples()
    yield from _flex("bfloat16", (4, 16, 2048, 2048, 128))
    yield from _flex("float32", (4, 16, 2048, 2048, 64))

    x, lse, ends = _array("bfloat16", 8192, 8, 64), _array("float32", 8, 8192), [0, 1000, 8192]
    case, given = "packed, causal", {"causal": True, "deterministic": False}
    yield _sample("bfloat16", case, ua.varlen_attention, x, x, x, ends, ends, **given)
    yield _sample("bfloat16", case, ua.varlen_attention_backward, x, x, x, x, x, lse, ends, ends, **given)


def with_tangents(problem: AttentionProblem, tangents: Collection[str] = TANGENTS) -> TangentProblem | SlopesProblem:
    """Along those of `tangents` whose arrays it has. With none, it is the gradient of the slopes."""
    own = problem.operands._replace(out=None, lse=None)
    arrays = zip(TANGENTS, (own.q, own.k, own.v, own.bias, own.alibi_slopes, own.sinks), strict=True)
    operands = TangentOperands._make([*own, *(spec if name in tangents else None for name, spec in arrays)])
    kind = TangentProblem if tangents else SlopesProblem
    return kind(operands, problem.backward, problem.dtype, replace(problem, operands=own))


def _tangent_samples() -> Iterator[Sample]:
    plain = _attention("bfloat16", (4, 16, 2048, 2048, 128))[0]
    forward, backward = _attention("float16", (4, 16, 2048, 2048, 32), options=True)
    flex = _flex("bfloat16", (4, 16, 2048, 2048, 64))[1]
    for sample, tangents in [*((x, TANGENTS) for x in (plain, forward, backward, flex)), (backward, ())]:
        assert isinstance(sample.problem, AttentionProblem)
        case = f"{sample.case}, {'tangent' if tangents else 'slopes'}"
        yield sample._replace(case=case, problem=with_tangents(sample.problem, tangents))


def _other_samples() -> Iterator[Sample]:
    outs, lses = _array("float16", 3, 2, 4, 64, 64), _array("float32", 3, 2, 4, 64)
    yield _sample("float16", "3 parts", ua.merge_attention, outs, lses)
    for dtype, length in (
        ("float64", 32),
        ("bfloat16", 197),
        ("float16", 4096),
        ("bfloat16", 50257),
        ("float32", 2**22),
    ):
        x, case = _array(dtype, 8, length), f"rows of {length}"
        yield _sample(dtype, case, ua.softmax, x)
        yield _sample(dtype, case, ua.softmax_backward, x, x)
    x, table = _array("bfloat16", 2, 4, 64, 64), _array("float32", 64, 32)
    yield _sample("bfloat16", "from a base", ua.rope, x)
    yield _sample("bfloat16", "tables, interleaved", ua.rope_backward, x, cos=table, sin=table, interleaved=True)
    norm = {"norm_eps": 1e-6, "norm_weight": _array("bfloat16", 64), "interleaved": False}
    yield _sample("bfloat16", "a norm, fractional positions", ua.rope, x, [0.5] * 64, **norm)
    yield _sample("bfloat16", "a norm, tables", ua.rope_backward, x, x=x, cos=table, sin=table, **norm)
    x = _array("float32", 2**20)
    yield _sample("float32", "mean", ua.mse_loss, x, x)
    yield _sample("float32", "not reduced", ua.mse_loss_backward, x, x, x, reduction="none")
    terms = {"label_smoothing": 0.1, "softcap": 30.0}
    for dtype, length, options in (("float64", 256, {}), ("float16", 50257, terms), ("bfloat16", 151936, {})):
        x, case = _array(dtype, 8, length), f"{length} classes" + ", smoothed, capped" * bool(options)
        yield _sample(dtype, case, ua.cross_entropy, x, [0] * 8, **options)
        yield _sample(dtype, case, ua.cross_entropy_backward, 1.0, x, [0] * 8, **options)


def _mask_sample() -> Sample:
    document = ua.capture(_array("int32", 4096))
    trace = trace_mask(lambda b, h, i, j: (document[i] == document[j]) & (abs(i // 64 - j // 64) < 2.5))
    numbers = len(trace.integers), len(trace.reals)
    problem = MaskBuildingProblem((("int32", 1),), parse(trace.structure), *numbers, (1, 1, 64, 64), "count")
    return Sample("block_mask", "float32", "4096 x 4096, documents", problem)


def samples() -> list[Sample]:
    return [*_attention_samples(), *_tangent_samples(), *_other_samples(), _mask_sample()]

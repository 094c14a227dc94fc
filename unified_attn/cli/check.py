"""Run each op on each backend, and compare it with the float64 oracle."""

import argparse
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import unified_attn as ua

from ..backends import NAMES
from ..dtypes import FLOATS, accumulator, numpy_dtype
from . import check_compile, check_report
from .accuracy import relative_error, tolerance
from .output import table, with_progress

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Check(NamedTuple):
    backend: str
    op: str
    dtype: str

    def __str__(self) -> str:
        return " ".join(self)


def _calls(dtype: str) -> dict[str, Callable[[], Call]]:
    """Sizes are ragged, and span several tiles. A backward pass gets the oracle's forward results."""
    generator = np.random.default_rng(0)

    def normal(*shape: int, dtype: str = dtype) -> Any:
        return generator.standard_normal(shape).astype(numpy_dtype(dtype))

    def attention(backward: bool, *cu_seqlens: list[int], **options: Any) -> Call:
        shapes = [(300, 4, 64), (333, 2, 64)] if cu_seqlens else [(1, 4, 300, 64), (1, 2, 333, 64)]
        dout, q, k, v = (normal(*shape) for shape in shapes for _ in range(2))
        options["causal"] = True
        if not backward:
            return (q, k, v, *cu_seqlens), options
        forward: Any = ua.oracle.varlen_attention if cu_seqlens else ua.oracle.attention
        out, lse = forward(q, k, v, *cu_seqlens, **options, return_lse=True)
        return (dout, q, k, v, out.astype(q.dtype), lse.astype(accumulator(dtype)), *cu_seqlens), options

    def with_functions(backward: bool) -> Call:
        by_distance = ua.capture(normal(4, 99))
        return attention(
            backward,
            mask=lambda b, h, i, j: (j < 9) | (abs(i - j) < 70),
            score_mod=lambda score, b, h, i, j: np.tanh(score) + by_distance[h, i - j],
        )

    def from_a_cache() -> Call:
        k, v = (ua.oracle.quantize(normal(30, 2, 16, 64), "int8") for _ in "kv")
        table = generator.permutation(30).reshape(2, 15)
        return (normal(2, 4, 1, 64), k, v), {"block_table": table, "kv_lengths": [230, 17]}

    def loss(*dloss: float, linear: bool = False) -> Call:
        scores = (normal(9, 64), (normal(1001, 64) / 8).astype(numpy_dtype(dtype))) if linear else (normal(9, 1001),)
        return (*dloss, *scores, np.array([0, 1000, -100, *range(100, 700, 100)])), {"label_smoothing": 0.1}

    packing = [0, 17, 300], [0, 40, 333]
    return {
        "attention": lambda: attention(False),
        "attention_backward": lambda: attention(True),
        "attention (mask, score_mod)": lambda: with_functions(False),
        "attention_backward (mask, score_mod)": lambda: with_functions(True),
        "attention (int8 pages)": from_a_cache,
        "varlen_attention": lambda: attention(False, *packing),
        "varlen_attention_backward": lambda: attention(True, *packing),
        "merge_attention": lambda: ((normal(3, 4, 33, 64), normal(3, 4, 33, dtype=accumulator(dtype))), {}),
        "softmax": lambda: ((normal(9, 1001),), {}),
        "softmax_backward": lambda: (
            (normal(9, 1001), ua.oracle.softmax(normal(9, 1001)).astype(numpy_dtype(dtype))),
            {},
        ),
        "rope": lambda: ((normal(2, 3, 33, 64),), {"offset": 10**7}),
        "rope with a norm": lambda: ((normal(2, 3, 33, 64),), {"norm_eps": 1e-6, "norm_weight": normal(64)}),
        "rope_backward with a norm": lambda: (
            (normal(2, 3, 33, 64),),
            {"x": normal(2, 3, 33, 64), "norm_eps": 1e-6, "norm_weight": normal(64)},
        ),
        "rope_backward": lambda: ((normal(2, 3, 33, 64),), {"offset": 10**7}),
        "mse_loss": lambda: ((normal(100_003), normal(100_003)), {}),
        "mse_loss_backward": lambda: ((1.0, normal(1003), normal(1003)), {"reduction": "sum"}),
        "cross_entropy": loss,
        "cross_entropy_backward": lambda: loss(64.0),
        "linear_cross_entropy": lambda: loss(linear=True),
        "linear_cross_entropy_backward": lambda: loss(64.0, linear=True),
    }


def _arrays(result: Any) -> list[Any]:
    parts = (*result, *(getattr(result, "dcaptured", None) or ())) if isinstance(result, tuple) else (result,)
    return [x for x in parts if x is not None]


def _outcome(check: Check) -> list[str]:
    """The error, the tolerance, the kernel and the verdict."""
    args, options = _calls(check.dtype)[check.op]()
    op = check.op.split()[0]
    allowed = tolerance(check.dtype, op.endswith("backward"))
    try:
        plan = ua.plan(getattr(ua, op), *args, **options, backend=check.backend)
        error = relative_error(_arrays(plan(*args)), _arrays(getattr(ua.oracle, op)(*args, **options)))
    except ua.BackendUnavailableError:
        raise
    except Exception as failure:  # one broken kernel must not hide the state of the others
        return ["", f"{allowed:.1e}", "", f"FAILED: {failure!r}"]
    return [f"{error:.1e}", f"{allowed:.1e}", plan.kernel, "ok" if error <= allowed else "FAILED"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--backend", choices=NAMES, help="default: all that are available")
    where.add_argument(
        "--compile", metavar="ARCHS", help="only compile the CUDA kernels, for GPUs such as sm_86,sm_90; needs no GPU"
    )
    parser.add_argument("--dtype", choices=FLOATS, help="default: all that the backend has")
    parser.add_argument(
        "--report", type=Path, metavar="FILE", help="also time the ops, and write it all as Markdown for an issue"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.report and arguments.compile is not None:
        raise ValueError("--report runs the kernels, so it does not go with --compile")
    if arguments.report and (arguments.report.is_dir() or not arguments.report.parent.is_dir()):
        raise ValueError(f"--report needs the name of a file in a folder that exists, got {arguments.report}")
    if arguments.compile is not None:
        return check_compile.run(arguments.compile, arguments.dtype)
    backends = [arguments.backend] if arguments.backend else ua.available_backends()
    checks = [
        Check(backend, op, dtype)
        for backend in backends
        for op in _calls("float32")
        for dtype in ([arguments.dtype] if arguments.dtype else FLOATS)
        if arguments.dtype or (backend, dtype) != ("metal", "float64")
    ]
    with warnings.catch_warnings(record=True) as caught:
        rows = [[*check, *_outcome(check)] for check in with_progress(checks, "check")]
    warned = list(dict.fromkeys(str(warning.message) for warning in caught))
    for message in warned:
        print(f"warning: {message}", file=sys.stderr)
    failures = sum(row[-1] != "ok" for row in rows)
    verdict = f"{failures} of {len(rows)} checks FAILED" if failures else f"All {len(rows)} checks passed"
    checked = f"{table(['backend', 'op', 'dtype', 'error', 'tolerance', 'kernel', 'result'], rows)}\n\n{verdict}"
    print(checked, flush=True)
    if arguments.report:
        timed = check_report.write(arguments.report, backends, checked, warned)
        failures += not timed
        print(f"Wrote {arguments.report}" + ("" if timed else ", in which a timing FAILED"))
    return int(failures > 0)

"""Every op as a function of each of its float operands, and what the oracle says that a transform of it must give.

A transform is reduced to numbers: the value, the slope or the curvature of one loss, along fixed random directions.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import unified_attn as ua

VALUE, MAPPED, TRACED, REVERSE, FORWARD, SECOND = "value", "mapped", "traced", "reverse", "forward", "second"
TWICE_FORWARD, THIRD = "twice forward", "third"  # a second derivative that is taken through one of these
CONSTANT = frozenset({VALUE, MAPPED, TRACED})
FIRST_REVERSE, FIRST = CONSTANT | {REVERSE}, CONSTANT | {REVERSE, FORWARD}
ATTENTION, EVERYTHING = FIRST | {SECOND}, FIRST | {SECOND, TWICE_FORWARD, THIRD}

QKV = {"q": (2, 2, 3, 8), "k": (2, 1, 4, 8), "v": (2, 1, 4, 8)}
TOKENS_FIRST = {"q": (2, 3, 2, 8), "k": (2, 4, 1, 8), "v": (2, 4, 1, 8)}
PACKED = {"q": (6, 2, 8), "k": (7, 1, 8), "v": (7, 1, 8)}
SUMS = [0, 2, 5], [0, 4, 7]
OF_SCORES = {"bias": (2, 3, 4), "sinks": (2,), "alibi_slopes": (2,)}
OF_FUNCTIONS = {"table": (2, 5)}
X = (2, 2, 3, 8)
LINEAR = dict.fromkeys(("dout", "dlse"), EVERYTHING)  # a backward pass is linear in these
LOSS = {"target": [4, -100, 0], "label_smoothing": 0.1, "softcap": 2.0, "z_loss": 0.1}
HEAD = {"hidden": (3, 4), "weight": (5, 4), "bias": (5,)}
NORMED = {"x": X, "norm_weight": (8,)}
TABLES = {"cos": (3, 3), "sin": (3, 3)}


class Case(NamedTuple):
    call: Callable  # (`ua` or `ua.oracle`, **arrays) -> an array or a tuple of them
    shapes: dict
    gives: frozenset  # what must work. All else must raise `UnsupportedError`
    exceptions: dict = {}  # noqa: RUF012  (`gives` of single operands)
    library: str | None = None  # of a drop-in
    reference: Callable | None = None  # of a drop-in: (`ua.oracle`, **arrays)


def calling(name, *args, **options):
    return lambda ops, **arrays: getattr(ops, name)(*args, **arrays, **options)


def packed(name, **options):
    return calling(name, cu_seqlens_q=SUMS[0], cu_seqlens_k=SUMS[1], **options)


def with_its_forward(name, make):
    def call(ops, dout, dlse, **arrays):
        out, lse = make(name, return_lse=True)(ops, **arrays)
        return tuple(make(f"{name}_backward", dout=dout, out=out, lse=lse, dlse=dlse)(ops, **arrays))[:3]

    return call


def scaled(**options):
    return lambda ops, scale, **arrays: ops.attention(**arrays, scale=float(scale), **options)


def with_functions(call, **options):
    def case(ops, table, **arrays):
        def score_mod(score, b, h, i, j):
            return (score / 2).tanh() + ua.capture(table)[h, i - j] * (b + 1)

        return call(score_mod=score_mod, **options)(ops, **arrays)

    return case


def sdpa(_, q, k, v, bias, scale=None):
    return ua.torch.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True)


def flash_varlen(_, q, k, v, alibi_slopes):
    return ua.torch.flash_attn_varlen_func(q, k, v, *SUMS, 3, 4, causal=True, alibi_slopes=alibi_slopes)


def mlx_rope(_, x, scale, base=None, freqs=None):
    base, freqs = (None if x is None else 2 + x * x for x in (base, freqs))
    return ua.mlx.rope(x, 8, traditional=False, base=base, scale=scale, offset=1, freqs=freqs)


def like_mlx_rope(ops, x, scale, base=None, freqs=None):
    periods = (2 + base * base) ** (np.arange(4) / 4) if freqs is None else 2 + freqs * freqs
    return ops.rope(x, interleaved=False, offset=1, freqs=scale / periods)


CASES = {
    "attention": Case(
        calling("attention", causal=True, kv_lengths=[4, 3], softcap=4.0, return_lse=True),
        QKV | OF_SCORES,
        ATTENTION,
    ),
    "attention-plain": Case(calling("attention"), QKV, ATTENTION),
    "attention-dropout": Case(
        calling("attention", layout="bthd", q_offset=[0, 2], dropout=0.25, seed=3),
        TOKENS_FIRST | {"alibi_slopes": (2, 2)},
        ATTENTION,
    ),
    "attention-scale": Case(calling("attention"), QKV | {"scale": ()}, ATTENTION),
    "varlen": Case(
        packed("varlen_attention", window=(1, 1)), PACKED | {"sinks": (2,), "alibi_slopes": (2, 2)}, ATTENTION
    ),
    "attention-functions": Case(
        with_functions(functools.partial(calling, "attention"), mask=lambda b, h, i, j: j <= i + b + 1),
        QKV | OF_FUNCTIONS | OF_SCORES,
        ATTENTION,
        {"table": FIRST_REVERSE},
    ),
    "varlen-functions": Case(
        with_functions(functools.partial(packed, "varlen_attention")),
        PACKED | OF_FUNCTIONS | {"alibi_slopes": (2,)},
        ATTENTION,
        {"table": FIRST_REVERSE},
    ),
    "merge": Case(calling("merge_attention"), {"outs": (2, *X), "lses": (2, *X[:3])}, EVERYTHING),
    "weights": Case(calling("attention_weights"), {"q": QKV["q"], "k": QKV["k"]} | OF_SCORES, CONSTANT),
    "softmax": Case(calling("softmax", axis=1), {"x": (2, 5, 3)}, EVERYTHING),
    "rope": Case(calling("rope", offset=[1, 2]), {"x": X, "freqs": (4,)}, EVERYTHING),
    "rope-tables": Case(calling("rope", interleaved=False, rotary_dim=6), {"x": X} | TABLES, EVERYTHING),
    "rope-picked": Case(
        calling("rope", positions=[4, 0], offset=[0, 1], layout="bthd", rotary_dim=6),
        {"x": X} | dict.fromkeys(TABLES, (1, 6, 3, 6)),
        EVERYTHING,
    ),
    "rope-norm": Case(calling("rope", positions=[0.5, 2, 7], norm_eps=0.5), NORMED | {"freqs": (4,)}, EVERYTHING),
    "mse": Case(calling("mse_loss"), {"pred": (3, 4), "target": (3, 4)}, EVERYTHING),
    "mse-none": Case(calling("mse_loss", reduction="none"), {"pred": (3, 4), "target": (3, 4)}, EVERYTHING),
    "cross_entropy": Case(calling("cross_entropy", **LOSS), {"logits": (3, 5)}, EVERYTHING),
    "cross_entropy-none": Case(
        calling("cross_entropy", target=[4, 1, 0], reduction="none"), {"logits": (3, 5)}, EVERYTHING
    ),
    "cross_entropy_backward": Case(
        calling("cross_entropy_backward", **LOSS, reduction="none"), {"dloss": (3,), "logits": (3, 5)}, EVERYTHING
    ),
    "linear_cross_entropy": Case(calling("linear_cross_entropy", **LOSS), HEAD, EVERYTHING),
    "attention_backward": Case(
        with_its_forward("attention", calling), {"dout": X, "dlse": X[:3]} | QKV | OF_SCORES, FIRST, LINEAR
    ),
    "varlen_backward": Case(
        with_its_forward("varlen_attention", packed), {"dout": PACKED["q"], "dlse": (2, 6)} | PACKED, FIRST, LINEAR
    ),
    "softmax_backward": Case(calling("softmax_backward"), {"dy": (3, 5), "y": (3, 5)}, EVERYTHING),
    "rope_backward": Case(
        calling("rope_backward", positions=[2, 0], layout="bthd", rotary_dim=6), {"dy": X, "freqs": (3,)}, EVERYTHING
    ),
    "rope_backward-tables": Case(calling("rope_backward", rotary_dim=6), {"dy": X} | TABLES, EVERYTHING),
    "rope_backward-norm": Case(
        calling("rope_backward", offset=1, interleaved=False, rotary_dim=6, norm_eps=0.5),
        {"dy": X} | NORMED | dict.fromkeys(TABLES, (2, 5, 6)),
        EVERYTHING,
    ),
    "mse_backward": Case(calling("mse_loss_backward"), {"dloss": (), "pred": (3, 4), "target": (3, 4)}, EVERYTHING),
    "mse_backward-none": Case(
        calling("mse_loss_backward", reduction="none"), dict.fromkeys(("dloss", "pred", "target"), (3, 4)), EVERYTHING
    ),
    "sdpa": Case(sdpa, QKV | {"bias": (3, 4)}, ATTENTION, {}, "torch", calling("attention")),
    "sdpa-scale": Case(sdpa, QKV | {"bias": (3, 4), "scale": ()}, frozenset({VALUE}), {}, "torch", scaled()),
    "flash": Case(
        lambda _, **arrays: ua.torch.flash_attn_func(**arrays),
        TOKENS_FIRST | {"alibi_slopes": (2,)},
        ATTENTION,
        library="torch",
        reference=calling("attention", layout="bthd"),
    ),
    "flash-scale": Case(
        lambda _, scale, **arrays: ua.torch.flash_attn_func(**arrays, softmax_scale=scale),
        TOKENS_FIRST | {"scale": ()},
        frozenset({VALUE}),
        library="torch",
        reference=scaled(layout="bthd"),
    ),
    "flash-varlen": Case(
        flash_varlen,
        PACKED | {"alibi_slopes": (2,)},
        ATTENTION,
        library="torch",
        reference=packed("varlen_attention", causal=True),
    ),
    "mx.sdpa": Case(
        lambda _, bias, **arrays: ua.mlx.scaled_dot_product_attention(**arrays, mask=bias),
        QKV | {"bias": (3, 4), "sinks": (2,), "scale": ()},
        ATTENTION,
        {"scale": ATTENTION - {MAPPED, TRACED}},
        "mlx",
        scaled(),
    ),
    "mx.rope": Case(mlx_rope, {"x": X, "scale": (), "base": ()}, EVERYTHING, {}, "mlx", like_mlx_rope),
    "mx.rope-freqs": Case(mlx_rope, {"x": X, "scale": (), "freqs": (4,)}, EVERYTHING, {}, "mlx", like_mlx_rope),
}


# By the end of a case's name.
VARIED = {"scale": ["scale"], "functions": ["q", "table", "alibi_slopes"], "picked": ["sin"]}


def operands_for(library):
    """Pairs of a case and one of its operands."""
    return [
        (name, operand)
        for name, case in CASES.items()
        for operand in VARIED.get(name.rpartition("-")[2], case.shapes)
        if case.library in (None, library)
    ]


def normal(shape, seed):
    """Values that float32 holds."""
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), np.float32).astype(np.float64)


class Probe:
    """One case as a loss of one operand, at `x`. `other` is a second point; `t` and `u` are directions."""

    def __init__(self, name, operand):
        self.case, self.operand = CASES[name], operand
        self.gives = self.case.exceptions.get(operand, self.case.gives)
        self.arrays = {name: normal(shape, seed) for seed, (name, shape) in enumerate(self.case.shapes.items())}
        self.x = self.arrays[operand]
        self.other, self.t, self.u = (normal(self.x.shape, seed) for seed in (31, 32, 33))

    def results(self, put, ops=ua):
        """The case as a function of the operand. `put` makes an array of the library that is tested."""
        call = self.case.call if ops is ua else self.case.reference or self.case.call
        arrays, operand = {name: put(x) for name, x in self.arrays.items()}, self.operand

        def function(x):
            results = call(ops, **{**arrays, operand: x})
            return results if isinstance(results, tuple) else (results,)

        return function

    def loss(self, put, ops=ua):
        """It is curved even where the op is linear."""
        results = self.results(put, ops)
        weights = [put(normal(np.shape(x), 40)) for x in self._oracle_results]
        return lambda x: sum([(y * (weight + y / 2)).sum() for y, weight in zip(results(x), weights, strict=True)])

    @functools.cached_property
    def _oracle_results(self):
        return self.results(lambda x: x.item() if x.ndim == 0 else x, ua.oracle)(self.x)

    def expected(self, order, x):
        """The loss, its slope along `t`, or its curvature along `t` and `u`, by differences of the oracle."""
        loss, step = self.loss(np.asarray, ua.oracle), 1e-4
        for direction in (self.t, self.u)[:order]:
            loss = functools.partial(_difference, loss, step * direction, step)
        return loss(x)

    def check(self, needs, order, run, tolerance):
        """`run()` gives the quantity of that order at `other`; or at `x` and at `other`, if it is mapped."""
        if not needs <= self.gives:
            with pytest.raises(ua.UnsupportedError):
                run()
            return
        actual = run()
        expected = [self.expected(order, x) for x in ((self.x, self.other) if np.ndim(actual) else (self.other,))]
        assert np.abs(expected).min() > 10 * tolerance, "zeros would pass"
        np.testing.assert_allclose(np.ravel(actual), expected, rtol=tolerance, atol=tolerance)


def _difference(function, change, step, x):
    return (function(np.asarray(x + change)) - function(np.asarray(x - change))) / (2 * step)

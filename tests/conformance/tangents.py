"""Attention's tangent ops, which only the rules of derivatives call, held against the oracle."""

import numpy as np

from unified_attn import bindings, oracle
from unified_attn.ops.attention import describe_attention, describe_varlen_attention
from unified_attn.ops.attention_op import ATTENTION_TANGENT, BACKWARD_TANGENT, SLOPES_GRADIENT, tangent_call
from unified_attn.oracle_tangents import Tangents
from unified_attn.problems import AttentionOperands

from .checks import GRADIENT, assert_close, norm
from .inputs import normal

MOVING = ("q", "k", "v", "bias", "alibi_slopes", "sinks")


def random_tangents(q, k, v, options, moving=MOVING):
    """By the name of their array. A slope's is small, as slopes are."""
    arrays = {"q": q, "k": k, "v": v, **options}
    found = {}
    for seed, name in enumerate(moving, 100):
        if (x := arrays.get(name)) is not None:
            found[name] = (normal(x.dtype, x.shape, seed=seed)[0] / (64 if name == "alibi_slopes" else 1)).astype(
                x.dtype
            )
    return found


def run_tangents(target, op, q, k, v, dout, tangents, *cu_seqlens, dlse=None, captured_grad=(), **options):
    """The op's results by name, without those that are None."""

    def call(q, k, v, dout, dlse, moved, *cu_seqlens, **options):
        describe = describe_varlen_attention if cu_seqlens else describe_attention
        _, operands, settings, backend, _ = describe(q, k, v, *cu_seqlens, **options)
        by_slot = dict(zip(map(AttentionOperands._fields.index, tangents), moved, strict=True))
        operands, settings = tangent_call(operands, settings, by_slot, dout, dlse)
        wants_dbias = op is BACKWARD_TANGENT and options.get("bias") is not None
        settings = settings._replace(bias_grad=wants_dbias, captured_grad=captured_grad)
        return bindings.apply(op, operands, settings, backend)

    if op is ATTENTION_TANGENT:
        dout, dlse, captured_grad = None, None, ()
    results = target.call(call, q, k, v, dout, dlse, list(tangents.values()), *cu_seqlens, **options)
    return {name: x for name, x in zip(op.results, results, strict=True) if x is not None}


def expected_tangents(q, k, v, dout, tangents, *cu_seqlens, dlse=None, layout="bhtd", **options):
    """Of `[B, H, T, D]` or packed arrays, by name; and the size of the terms of the results that are long sums."""
    layout = "bthd" if cu_seqlens else layout
    main = {"q": q, "k": k, "v": v, "dout": dout}
    main |= {f"t{name}": tangents.get(name, np.zeros(main[name].shape)) for name in "qkv"}
    x = {name: oracle._heads_first(array, layout) for name, array in main.items()}
    tbias, tslopes, tsinks = (np.asarray(tangents.get(name, 0)).astype(np.float64) for name in MOVING[3:])
    rows = (*x["q"].shape[:-1], 1)
    dlse = np.zeros(rows) if dlse is None else dlse[..., None]
    like = {"tout": "dout", "tdq": "q", "tdk": "k", "tdv": "v"}
    found = {name: np.zeros(x[of].shape) for name, of in like.items()}
    found |= {name: np.zeros(rows) for name in ("tlse", "tdsinks", "dslopes", "tdslopes")}
    sizes, everything = {}, slice(None)

    calls = [(everything, everything, oracle._Attention(x["q"], x["k"], **options))] if not cu_seqlens else None
    parts = list(calls or oracle._sequences(x["q"], x["k"], *cu_seqlens, options))
    for b, (i, j, call) in enumerate(parts):
        own = tslopes[b] if cu_seqlens and tslopes.ndim == 2 else tslopes
        arrays = [x[name][..., tokens, :] for name, tokens in (("v", j), ("tq", i), ("tk", j), ("tv", j))]
        moved = Tangents(call, *arrays, tbias, own[..., None, None], tsinks[..., None, None])
        part = moved.of_gradients(x["dout"][..., i, :], dlse[..., i, :]) | {"tout": moved.tout, "tlse": moved.tlse}
        for name in ("dslopes", "tdslopes"):
            part[name] = -(part[name.replace("slopes", "scores")] * call.distances).sum(-1, keepdims=True)
        for name, array in found.items():
            array[..., j if name in ("tdk", "tdv") else i, :] = part[name]
    if options.get("bias") is not None:
        found["tdbias"] = oracle._sum_to(part["tdscores"], options["bias"].shape)
        sizes["tdbias"] = norm(part["tdscores"]) if options["bias"].shape[-1:] in [(), (1,)] else 0

    for name, of in (("dslopes", "alibi_slopes"), ("tdslopes", "alibi_slopes"), ("tdsinks", "sinks")):
        terms = found.pop(name)[..., 0]
        if options.get(of) is not None:
            sums = np.stack([terms[:, i].sum(-1) for i, _, _ in parts]) if cu_seqlens else terms.sum(-1)
            found[name], sizes[name] = oracle._sum_to(sums, options[of].shape), norm(terms)
    found |= {name: oracle._in_layout(found[name], layout, q.ndim) for name in like}
    return found | {"tlse": found["tlse"][..., 0]}, sizes


def check_tangents(target, q, k, v, dout, *cu_seqlens, tangents=None, **options):
    """Each op that applies, within twice the gradients' tolerance. Returns the results of the backward tangent."""
    tangents = random_tangents(q, k, v, options) if tangents is None else tangents
    expected, sizes = expected_tangents(q, k, v, dout, tangents, *cu_seqlens, **options)
    ops = [SLOPES_GRADIENT] * (options.get("alibi_slopes") is not None) + [ATTENTION_TANGENT, BACKWARD_TANGENT]
    scale = max(norm(expected[name]) for name in ("tout", "tdv"))
    for op in ops:
        found = run_tangents(
            target, op, q, k, v, dout, {} if op is SLOPES_GRADIENT else tangents, *cu_seqlens, **options
        )
        assert list(found) == [name for name in op.results if name in expected]
        for name, x in found.items():
            # With one key to a row some cancel to zero, and what is left is rounding on the scale of the others.
            floor = scale if norm(expected[name]) < 1e-9 * scale else sizes.get(name, 0)
            tolerance = 2 * max(GRADIENT[q.dtype], GRADIENT[x.dtype])
            assert_close(x, expected[name], tolerance, f"{op.name}'s {name}", floor)
        assert all(found[name].dtype == q.dtype for name in ("tout", "tdq", "tdk", "tdv") if name in found)
    return found

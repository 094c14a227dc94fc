"""Every op and its backward pass in plain float64 NumPy: the meaning that all backends are checked against.

Written to be read, not to be fast: attention holds the whole score matrix. Arguments are those of the public
functions, and are trusted rather than validated. Arguments that only choose how a result is computed (`backend`,
`deterministic`, `invariant`, `tiles`) are accepted and have no effect. No arithmetic here is shared with the facade or
a backend.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from decimal import Context, Decimal, localcontext
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .oracle_caches import dequantize, gathered, quantize, values_of
from .oracle_functions import ModifiedScores, visible_under
from .oracle_losses import cross_entropy, cross_entropy_backward, linear_cross_entropy, linear_cross_entropy_backward
from .oracle_tangents import Tangents

__all__ = [
    "attention",
    "attention_backward",
    "attention_jvp",
    "attention_weights",
    "cross_entropy",
    "cross_entropy_backward",
    "dequantize",
    "linear_cross_entropy",
    "linear_cross_entropy_backward",
    "merge_attention",
    "mse_loss",
    "mse_loss_backward",
    "quantize",
    "rope",
    "rope_backward",
    "softmax",
    "softmax_backward",
    "varlen_attention",
    "varlen_attention_backward",
]

_Array = NDArray[Any]


class _Five(NamedTuple):
    dq: _Array
    dk: _Array
    dv: _Array
    dbias: _Array | None
    dsinks: _Array | None


class _Gradients(_Five):
    dcaptured: tuple[_Array | None, ...] = ()

    def with_captured(self, dcaptured: tuple[_Array | None, ...], wanted: bool = True) -> _Gradients:
        self.dcaptured = dcaptured if wanted else (None,) * len(dcaptured)
        return self


def _float64(x: Any) -> _Array:
    return np.asarray(x).astype(np.float64)


def _int64(x: Any) -> _Array:
    return np.asarray(x).astype(np.int64)


def _deliver(result: _Array, out: _Array | None) -> _Array:
    if out is None:
        return result
    out[...] = result
    return out


# Softmax and MSE


def _softmax_and_lse(x: _Array, axis: int) -> tuple[_Array, _Array]:
    """A row of only -inf gives zeros and lse = -inf. `lse` keeps the axis."""
    peak = x.max(axis, keepdims=True, initial=-np.inf)
    with np.errstate(all="ignore"):
        exps = np.exp(x - np.where(peak == -np.inf, 0, peak))
        total = exps.sum(axis, keepdims=True)
        return exps / np.where(total == 0, 1, total), peak + np.log(total)


def softmax(x: Any, axis: int = -1, *, out: _Array | None = None, backend: str | None = None) -> _Array:
    """exp(x) / sum(exp(x)) along `axis`."""
    return _deliver(_softmax_and_lse(_float64(x), axis)[0], out)


def softmax_backward(dy: Any, y: Any, axis: int = -1, *, backend: str | None = None) -> _Array:
    """The gradient of `softmax`, given its result `y`."""
    dy, y = _float64(dy), _float64(y)
    return y * (dy - (dy * y).sum(axis, keepdims=True))


def mse_loss(pred: Any, target: Any, *, reduction: str = "mean", backend: str | None = None) -> _Array:
    """(pred - target)^2, averaged, summed or left as it is."""
    squares = (_float64(pred) - _float64(target)) ** 2
    if reduction == "none":
        return np.asarray(squares)
    with np.errstate(invalid="ignore"):  # the mean of nothing is NaN
        return np.asarray(squares.sum() / {"mean": squares.size, "sum": 1}[reduction])


def mse_loss_backward(
    dloss: Any, pred: Any, target: Any, *, reduction: str = "mean", backend: str | None = None
) -> _Array:
    """The gradient of `mse_loss` with respect to `pred`."""
    difference = _float64(pred) - _float64(target)
    return np.asarray(2 * difference * _float64(dloss) / {"mean": difference.size, "sum": 1, "none": 1}[reduction])


# Layouts: everything below computes on [..., H, T, D]


def _heads_first(x: Any, layout: str, head_dim: int | None = None) -> _Array:
    """`head_dim` is given when the heads are packed into the last axis."""
    x = _float64(x)
    if head_dim is not None:
        return x.reshape(*x.shape[:-1], x.shape[-1] // head_dim, head_dim).swapaxes(-2, -3)
    if x.ndim == 2:
        return x[None]
    return x.swapaxes(-2, -3) if layout == "bthd" else x


def _in_layout(x: _Array, layout: str, ndim: int, packed: bool = False) -> _Array:
    if packed:
        return x.swapaxes(-2, -3).reshape(*x.shape[:-3], x.shape[-2], x.shape[-3] * x.shape[-1])
    if ndim == 2:
        return x[0]
    return x.swapaxes(-2, -3) if layout == "bthd" else x


def _per_sequence(values: _Array, batch_shape: tuple[int, ...], trailing: tuple[int, ...]) -> _Array:
    """Shapes a value that is shared, or given once per sequence, to [*batch_shape, *trailing]."""
    shared = values.size == math.prod(trailing)
    return values.reshape(trailing if shared else (*batch_shape, *trailing))


# RoPE

_TWO_PI = Decimal("6.28318530717958647692528676655900576839433879875021")
_TURN = 2**128


def _angles(positions: _Array, base: float, rotary_dim: int, freqs: Any) -> _Array:
    """position * frequency modulo 2 pi, as [..., pairs], within 1e-15 at any position.

    In float64 that product is off by 1e-9 at position 10^7. So each frequency is worked out to 50 digits and held as
    a whole number of 2^-128 turns; Python's fractions multiply it exactly, and whole turns are dropped before rounding.
    """
    with localcontext(Context(prec=50)):
        if freqs is None:
            exact = [Decimal(float(base)) ** (Decimal(-2 * i) / rotary_dim) for i in range(rotary_dim // 2)]
        else:
            exact = [Decimal(frequency) for frequency in _float64(freqs).tolist()]
        steps = np.array([int(frequency / _TWO_PI * _TURN) for frequency in exact], dtype=object)
    return (positions[..., None] * steps % _TURN / _TURN).astype(np.float64) * math.tau


def _exactly(x: Any) -> _Array:
    """As Python's numbers."""
    x = np.asarray(x)
    return x.astype(object) if x.dtype.kind in "iu" else np.vectorize(Fraction, [object])(_float64(x))


def _table_rows(table: Any, x: _Array, ndim: int, layout: str, rows: _Array) -> _Array:
    """[..., H or 1, T, width] for `x`, which is [..., H, T, D] and came with `ndim` axes. A missing row is NaN."""
    table, batch_shape = _float64(table), x.shape[:-3]
    has_heads = table.ndim == ndim > 2 and table.shape[:-1] != (1, x.shape[-2])
    table = _heads_first(table, layout) if has_heads else table[..., None, :, :]
    table = _per_sequence(table, batch_shape, table.shape[-3:])
    table = np.broadcast_to(table, (*batch_shape, *table.shape[-3:]))
    rows = np.broadcast_to(rows[..., None], (*batch_shape, 1, x.shape[-2], 1))
    present = rows.clip(0, table.shape[-2] - 1)
    return np.where(rows == present, np.take_along_axis(table, present, -2), np.nan)


def _rotate(
    x: Any,
    positions: Any,
    direction: int,
    *,
    base: float = 10000.0,
    interleaved: bool = True,
    offset: Any = 0,
    rotary_dim: int | None = None,
    freqs: Any = None,
    cos: Any = None,
    sin: Any = None,
    layout: str = "bhtd",
    out: _Array | None = None,
    backend: str | None = None,
) -> _Array:
    heads = _heads_first(x, layout)
    batch_shape, (tokens, head_dim) = heads.shape[:-3], heads.shape[-2:]
    rotary_dim = head_dim if rotary_dim is None else rotary_dim
    pairs = rotary_dim // 2
    positions = _per_sequence(_exactly(np.arange(tokens) if positions is None else positions), batch_shape, (1, tokens))
    positions = positions + _per_sequence(_int64(offset), batch_shape, (1, 1)).astype(object)
    if cos is None:
        angles = _angles(positions, base, rotary_dim, freqs)
        cos, sin = np.cos(angles), np.sin(angles)
    else:
        cos, sin = (_table_rows(table, heads, np.ndim(x), layout, _int64(positions)) for table in (cos, sin))
        if cos.shape[-1] != pairs:  # each angle twice
            cos, sin = (table[..., ::2] if interleaved else table[..., :pairs] for table in (cos, sin))
    first = np.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    turned = heads.copy()
    turned[..., first] = heads[..., first] * cos - direction * heads[..., second] * sin
    turned[..., second] = heads[..., second] * cos + direction * heads[..., first] * sin
    return _deliver(_in_layout(turned, layout, np.ndim(x)), out)


def _root_mean_square(x: _Array, eps: float) -> _Array:
    return np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps)


def rope(
    x: Any, positions: Any = None, *, norm_eps: float | None = None, norm_weight: Any = None, **options: Any
) -> _Array:
    """Turns pair i of the token at position p by p * base ** (-2i / rotary_dim), after any RMS norm of each head."""
    if norm_eps is not None:
        x = _float64(x) / _root_mean_square(_float64(x), norm_eps) * _float64(1 if norm_weight is None else norm_weight)
    return _rotate(x, positions, 1, **options)


class _RopeGradients(NamedTuple):
    dx: _Array
    dnorm_weight: _Array | None


def rope_backward(
    dy: Any,
    positions: Any = None,
    *,
    x: Any = None,
    norm_eps: float | None = None,
    norm_weight: Any = None,
    **options: Any,
) -> Any:
    """The transpose of `rope`, or with a norm the gradients of `x` and `norm_weight`."""
    dnormed = _rotate(dy, positions, -1, **options)
    if norm_eps is None:
        return dnormed
    x, dscaled = _float64(x), dnormed * _float64(1 if norm_weight is None else norm_weight)
    rms = _root_mean_square(x, norm_eps)
    drms = -(dscaled * x).sum(-1, keepdims=True) / rms**2
    dweight = (dnormed * x / rms).reshape(-1, x.shape[-1]).sum(0)
    return _RopeGradients(dscaled / rms + drms * x / (rms * x.shape[-1]), None if norm_weight is None else dweight)


# Attention


def _mix(x: _Array) -> _Array:
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def _kept(shape: tuple[int, ...], dropout: float, seed: int, first_sequence: int) -> _Array:
    """Dropout's kept set for scores of `shape`. All arithmetic wraps in uint32."""
    b, h, i, j = np.indices((math.prod(shape[:-3]), *shape[-3:]), dtype=np.uint32, sparse=True)
    seed_high, seed_low = np.array(divmod(int(seed) % 2**64, 2**32), dtype=np.uint32)[:, None]

    def spread(salt: int, n: _Array) -> _Array:
        key = _mix(_mix(_mix(_mix(np.uint32(salt) + seed_low) + seed_high) + b + np.uint32(first_sequence)) + h)
        t = key + n * np.uint32(0x9E3779B9)
        return (t ^ (t >> 15)) | 1

    return (spread(0x243F6A88, i) * spread(0xB7E15162, j) >= math.floor(dropout * 2**32)).reshape(shape)


class _Attention:
    """The weights of one call on [..., H, T, D] arrays, and the gradients that flow through them."""

    def __init__(
        self,
        q: _Array,
        k: _Array,
        first_sequence: int = 0,
        *,
        scale: float | None = None,
        causal: bool = False,
        q_offset: Any = None,
        window: tuple[int | None, int | None] | None = None,
        mask: Any = None,
        bias: Any = None,
        score_mod: Any = None,
        softcap: float | None = None,
        alibi_slopes: Any = None,
        sinks: Any = None,
        q_lengths: Any = None,
        kv_lengths: Any = None,
        dropout: float = 0.0,
        seed: int | None = None,
        deterministic: bool = True,
        invariant: bool = False,
        tiles: Any = None,
        backend: str | None = None,
    ) -> None:
        batch_shape, (heads, queries, head_dim), keys = q.shape[:-3], q.shape[-3:], k.shape[-2]
        shape = (*batch_shape, heads, queries, keys)

        def per_sequence(values: Any, default: Any) -> Any:
            return default if values is None else _per_sequence(_int64(values), batch_shape, (1, 1, 1))

        q_len = np.clip(per_sequence(q_lengths, queries), 0, queries)
        kv_len = np.clip(per_sequence(kv_lengths, keys), 0, keys)
        i, j = np.arange(queries)[:, None], np.arange(keys)
        p = i + per_sequence(q_offset, kv_len - q_len)
        left, right = window or (None, None)

        visible = np.ones(shape, bool) & (i < q_len) & (j < kv_len)
        if causal:
            visible &= j <= p
        if left is not None:
            visible &= p - j <= left
        if right is not None:
            visible &= j - p <= right
        if mask is not None:
            visible &= visible_under(mask, shape)
        if bias is not None:
            visible &= _float64(bias) != -np.inf

        # 0 * NaN is NaN, so queries and keys that take no part are replaced by zeros.
        self.visible, self.in_length, self.kv_heads = visible, i < q_len, k.shape[-3]
        self.q, self.k = self.of_queries(q), self.of_keys(k)
        self.scale, self.distances = head_dim**-0.5 if scale is None else scale, np.abs(p - j)

        with np.errstate(all="ignore"):
            scores = self.scale * (self.q @ self.k.swapaxes(-1, -2))
            self.softcap_slope, self.softcap_curvature = 1.0, 0.0
            if softcap:
                tanh = np.tanh(scores / softcap)
                scores, self.softcap_slope = softcap * tanh, 1 - tanh**2
                self.softcap_curvature = -2 / softcap * tanh * self.softcap_slope
            if bias is not None:
                scores = scores + _float64(bias)
            if alibi_slopes is not None:
                scores = scores - _per_sequence(_float64(alibi_slopes), batch_shape, (heads, 1, 1)) * self.distances

        self.modified = None if score_mod is None else ModifiedScores(score_mod, scores, first_sequence)
        if self.modified:
            scores = self.modified.logits
            visible &= scores != -np.inf

        sink = -np.inf if sinks is None else _float64(sinks).reshape(heads, 1, 1)
        logits = np.concatenate([np.where(visible, scores, -np.inf), np.broadcast_to(sink, (*shape[:-1], 1))], -1)
        probabilities, lse = _softmax_and_lse(logits, -1)
        self.probabilities, self.lse = probabilities[..., :-1], lse[..., 0]
        self.sink_probability = None if sinks is None else probabilities[..., -1:]

        self.dropout_factor: Any = 1.0
        if dropout:
            if seed is None:
                raise ValueError("the oracle needs a seed to know which weights dropout keeps")
            self.dropout_factor = _kept(shape, dropout, seed, first_sequence) / (1 - dropout)
        self.weights = self.probabilities * self.dropout_factor

    def of_queries(self, x: _Array) -> _Array:
        return np.where(self.visible.any(-1)[..., None], x, 0)

    def of_keys(self, x: _Array) -> _Array:
        """Gives each query head the KV head that it reads."""
        x = np.repeat(x, self.visible.shape[-3] // max(self.kv_heads, 1), axis=-3)
        return np.where(self.visible.any(-2)[..., None], x, 0)

    def sum_groups(self, x: _Array) -> _Array:
        group = x.shape[-3] // max(self.kv_heads, 1)
        return x.reshape(*x.shape[:-3], self.kv_heads, group, *x.shape[-2:]).sum(-3)

    def output(self, v: _Array) -> _Array:
        return self.weights @ self.of_keys(v)

    def gradients(self, dout: _Array, v: _Array, dlse: Any) -> _Gradients:
        """`dbias` has the shape of the scores."""
        dout = self.of_queries(dout)
        dprobabilities = (dout @ self.of_keys(v).swapaxes(-1, -2)) * self.dropout_factor
        # A score's gradient is p * (dp - delta), where delta = sum(p * dp) - dlse. If one key has nearly all the weight
        # that difference cancels even in float64, so both of its terms are counted from that key's dp.
        origin = np.where(self.probabilities > 0.5, dprobabilities, 0).sum(-1, keepdims=True)
        dprobabilities = dprobabilities - origin
        delta = (self.probabilities * dprobabilities).sum(-1, keepdims=True)
        if self.sink_probability is not None:
            delta = delta - self.sink_probability * origin
        if dlse is not None:
            delta = delta - np.where(self.in_length, _float64(dlse).reshape(delta.shape), 0)
        dscores = np.where(self.visible, self.probabilities * (dprobabilities - delta), 0)
        dcaptured = self.modified.dcaptured(dscores) if self.modified else ()
        dscores = self.modified.dscores(dscores) if self.modified else dscores
        dproducts = np.where(self.visible, dscores * self.softcap_slope * self.scale, 0)
        dsinks = None
        if self.sink_probability is not None:
            dsinks = _sum_to(-self.sink_probability * (origin + delta), (delta.shape[-3], 1, 1)).ravel()
        dk = self.sum_groups(dproducts.swapaxes(-1, -2) @ self.q)
        dv = self.sum_groups(self.weights.swapaxes(-1, -2) @ dout)
        return _Gradients(dproducts @ self.k, dk, dv, dscores, dsinks).with_captured(dcaptured)


def _sum_to(x: _Array, shape: tuple[int, ...]) -> _Array:
    """Sums over the axes along which an array of `shape` was broadcast."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    return x.sum(tuple(axis for axis, size in enumerate(padded) if size == 1), keepdims=True).reshape(shape)


def _split_heads(q: Any, k: Any, v: Any, layout: str, num_heads: int | None) -> tuple[_Array, _Array, _Array]:
    head_dim = value_dim = None
    if num_heads is not None:
        head_dim = np.shape(q)[-1] // num_heads
        value_dim = np.shape(v)[-1] // (np.shape(k)[-1] // head_dim)
    return _heads_first(q, layout, head_dim), _heads_first(k, layout, head_dim), _heads_first(v, layout, value_dim)


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    layout: str = "bhtd",
    num_heads: int | None = None,
    block_table: Any = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """softmax(scale * q k^T) v with every option. Lengths are clamped to the arrays, as kernels clamp them."""
    ndim, packed = np.ndim(q), num_heads is not None
    q, k, v = _split_heads(q, values_of(k), values_of(v), layout, num_heads)
    if block_table is not None:
        k, v = (gathered(x, block_table, q.shape[:-3]) for x in (k, v))
    call = _Attention(q, k, **options)
    out = _in_layout(call.output(v), layout, ndim, packed)
    return (out, call.lse[0] if ndim == 2 and not packed else call.lse) if return_lse else out


def attention_jvp(
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    layout: str = "bhtd",
    num_heads: int | None = None,
    return_lse: bool = False,
    **options: Any,
) -> tuple[Any, Any]:
    """`attention`, and how it moves along the tangents of q, k and v."""
    ndim, packed = np.ndim(primals[0]), num_heads is not None
    tq, tk, tv = (np.zeros(np.shape(x)) if t is None else t for x, t in zip(primals, tangents, strict=True))
    q, k, v = _split_heads(primals[0], primals[1], primals[2], layout, num_heads)
    call = _Attention(q, k, **options)
    moved = Tangents(call, v, *_split_heads(tq, tk, tv, layout, num_heads))
    out, tout = (_in_layout(x, layout, ndim, packed) for x in (call.output(v), moved.tout))
    lse, tlse = (x[0] if ndim == 2 and not packed else x for x in (call.lse, moved.tlse[..., 0]))
    return ((out, lse), (tout, tlse)) if return_lse else (out, tout)


def attention_weights(q: Any, k: Any, *, layout: str = "bhtd", num_heads: int | None = None, **options: Any) -> _Array:
    """The [..., H, Tq, Tk] weights by which `attention` multiplies the values."""
    weights = _Attention(*_split_heads(q, k, k, layout, num_heads)[:2], **options).weights
    return weights[0] if np.ndim(q) == 2 and num_heads is None else weights


def attention_backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    *,
    dlse: Any = None,
    bias_grad: bool = False,
    captured_grad: bool = True,
    layout: str = "bhtd",
    num_heads: int | None = None,
    **options: Any,
) -> _Gradients:
    """The gradients of `attention`. `out` and `lse` are not read, so that their rounding cannot reach the result."""
    ndim, packed = np.ndim(q), num_heads is not None
    q, k, v = _split_heads(q, k, v, layout, num_heads)
    dout = _heads_first(dout, layout, v.shape[-1] if packed else None)
    dq, dk, dv, dscores, dsinks = found = _Attention(q, k, **options).gradients(dout, v, dlse)
    dq, dk, dv = (_in_layout(gradient, layout, ndim, packed) for gradient in (dq, dk, dv))
    dbias = _sum_to(np.asarray(dscores), np.shape(options["bias"])) if bias_grad else None
    return _Gradients(dq, dk, dv, dbias, dsinks).with_captured(found.dcaptured, captured_grad)


def merge_attention(outs: Sequence[Any], lses: Sequence[Any], *, layout: str = "bhtd") -> tuple[_Array, _Array]:
    """Attention over the union of disjoint sets of keys, from the result over each."""
    shares, lse = _softmax_and_lse(np.stack([_float64(part) for part in lses]), 0)
    out = sum(
        share[..., None] * np.where(share[..., None] == 0, 0, _heads_first(part, layout))
        for share, part in zip(shares, outs, strict=True)
    )
    return _in_layout(np.asarray(out), layout, np.ndim(outs[0])), lse[0]


def _sequences(
    q: _Array, k: _Array, cu_seqlens_q: Any, cu_seqlens_k: Any, options: dict[str, Any]
) -> Iterator[tuple[slice, slice, _Attention]]:
    """Each packed sequence on its own: its queries, its keys and their attention."""
    q_starts, k_starts = (np.maximum(_int64(starts), 0).tolist() for starts in (cu_seqlens_q, cu_seqlens_k))
    for b in range(len(q_starts) - 1):
        queries, keys = slice(*q_starts[b : b + 2]), slice(*k_starts[b : b + 2])
        own = dict(options)
        for name, shared_ndim in (("q_offset", 0), ("alibi_slopes", 1)):
            if np.ndim(own.get(name, 0)) > shared_ndim:
                own[name] = own[name][b]
        yield queries, keys, _Attention(q[:, queries], k[:, keys], b, **own)


def varlen_attention(
    q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, *, return_lse: bool = False, **options: Any
) -> Any:
    """`attention` within each packed sequence. Tokens of no sequence give zeros and lse = -inf."""
    q, k, v = (_heads_first(values_of(x), "bthd") for x in (q, k, v))
    if (table := options.pop("block_table", None)) is not None:
        k, v = (gathered(x, table, (len(table),)) for x in (k, v))
        lengths = options.pop("kv_lengths", None)
        lengths = np.full(len(table), k.shape[2]) if lengths is None else _int64(lengths).clip(0, k.shape[2])
        k, v = (x.swapaxes(0, 1)[:, np.arange(x.shape[2]) < lengths[:, None]] for x in (k, v))
        cu_seqlens_k = np.cumsum([0, *lengths])
    out, lse = np.zeros((*q.shape[:2], v.shape[-1])), np.full(q.shape[:2], -np.inf)
    for queries, keys, call in _sequences(q, k, cu_seqlens_q, cu_seqlens_k, options):
        out[:, queries], lse[:, queries] = call.output(v[:, keys]), call.lse
    return (out.swapaxes(0, 1), lse) if return_lse else out.swapaxes(0, 1)


def varlen_attention_backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    *,
    dlse: Any = None,
    captured_grad: bool = True,
    **options: Any,
) -> _Gradients:
    """The gradients of `varlen_attention`. `out` and `lse` are not read."""
    dout, q, k, v = (_heads_first(x, "bthd") for x in (dout, q, k, v))
    dq, dk, dv = np.zeros_like(q), np.zeros_like(k), np.zeros_like(v)
    dsinks = None if options.get("sinks") is None else np.zeros(len(q))
    parts = []
    for queries, keys, call in _sequences(q, k, cu_seqlens_q, cu_seqlens_k, options):
        part = call.gradients(dout[:, queries], v[:, keys], None if dlse is None else _float64(dlse)[:, queries])
        dq[:, queries], dk[:, keys], dv[:, keys] = part.dq, part.dk, part.dv
        if dsinks is not None and part.dsinks is not None:
            dsinks += part.dsinks
        parts.append(part.dcaptured)
    dcaptured = tuple(None if each[0] is None else np.asarray(np.sum(each, 0)) for each in zip(*parts, strict=True))
    gradients = _Gradients(dq.swapaxes(0, 1), dk.swapaxes(0, 1), dv.swapaxes(0, 1), None, dsinks)
    return gradients.with_captured(dcaptured, captured_grad)

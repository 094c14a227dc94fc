"""Tangents of both passes, and the slopes' gradient. Names are those of `TangentProblem`, and sums are in float64."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ....problems import SlopesProblem, TangentProblem, without_tangents
from ..blocks import Array, divisor, shift, wide_dtype, zeros
from .online_softmax import OnlineSoftmax
from .products import per_key, per_query
from .query_tile import QueryTile, query_tiles
from .score_function import Slopes
from .sequence_group import SequenceGroup, sequence_groups
from .tile_walk import Tile


class _Scores(NamedTuple):
    """A tile of them. All is 0 for a hidden key."""

    tile: Tile
    k: Array
    v: Array
    tk: Array
    tv: Array
    given: Array | None  # to the user's function
    slopes: Slopes
    kept: Array | float
    ts: Array
    tu: Array
    tz: Array
    p: Array


class _MovingRows:
    """A tile of queries, with its softmax and its tangents."""

    def __init__(self, operands: Any, group: SequenceGroup, rows: QueryTile) -> None:
        self.rows, self._operands, self._group = rows, operands, group
        self.q = rows.q.astype(np.float64)
        self.tq = np.zeros_like(self.q) if operands.tq is None else self.load(operands.tq)
        self.tsinks = 0.0 if operands.tsinks is None else operands.tsinks[group.heads, None, None].astype(np.float64)

        softmax = OnlineSoftmax(rows.sinks, np.dtype(np.float64))
        for tile in rows.key_tiles():
            softmax.update(rows.logits(tile, rows.seams.kv.keys(tile)))
        self._max, self._log_sum = shift(softmax.row_max).astype(np.float64), shift(softmax.lse_above_max())
        self.p_sink = np.exp(rows.sinks - self._max - self._log_sum)

        total, self.tlse = self.p_sink.copy(), self.p_sink * self.tsinks
        self.out, moved = (np.zeros((*self.q.shape[:3], rows.problem.value_dim)) for _ in range(2))
        for x in self.scores(normalized=False):
            total += x.p.sum(-1, keepdims=True)
            self.tlse += (x.p * x.tz).sum(-1, keepdims=True)
            weights = x.kept * x.p
            self.out += self.per_query(weights, x.v)
            moved += self.per_query(weights * x.tz, x.v) + self.per_query(weights, x.tv)
        # The softmax took its exponentials in the wide type. A sum of exactly 1 lets a sharp row's terms cancel.
        self._total = divisor(total)
        self.p_sink, self.tlse, self.out = (x / self._total for x in (self.p_sink, self.tlse, self.out))
        self.tout = moved / self._total - self.tlse * self.out

    def load(self, x: Array) -> Array:
        return self.rows.load(x).astype(np.float64)

    def per_query(self, x: Array, of_keys: Array) -> Array:
        return per_query(self.rows.problem, x, of_keys)

    def scores(self, normalized: bool = True) -> Iterator[_Scores]:
        rows, operands, seams = self.rows, self._operands, self.rows.seams
        for tile in rows.key_tiles():
            keys, index = seams.kv.keys(tile), self._group.of_keys(tile.keys)
            logits = rows.logits(tile, keys)
            above_max = logits.rounded - self._max + (0 if logits.remainders is None else logits.remainders)
            p = np.exp(above_max - self._log_sum) / (self._total if normalized else 1)
            k, v = keys.astype(np.float64), seams.kv.values(tile).astype(np.float64)
            tk = np.zeros_like(k) if operands.tk is None else operands.tk[index].astype(np.float64)
            tv = np.zeros_like(v) if operands.tv is None else operands.tv[index].astype(np.float64)

            def seen(x: Array | float, p: Array = p) -> Any:
                return x if isinstance(x, float) else np.where(p != 0, x, 0)

            slopes = Slopes(*map(seen, seams.score_function.slopes(tile, logits.saved)))
            products = self.per_query(self.tq, k.swapaxes(2, 3)) + self.per_query(self.q, tk.swapaxes(2, 3))
            ts = seen(rows.problem.scale * products)
            tu = slopes.cap * ts + seen(seams.score_function.added_tangent(tile, operands.tbias, operands.tslopes))
            tz, kept = slopes.function * tu + slopes.drift, seams.dropout.factors(tile)
            yield _Scores(tile, k, v, tk, tv, logits.saved.scores, slopes, kept, ts, tu, tz, p)


class _MovingGradients:
    """What the rows' `dout` makes of their scores."""

    def __init__(self, operands: Any, moving: _MovingRows) -> None:
        self._moving, self.dout = moving, moving.load(operands.dout)
        self.delta, self.tdelta = ((self.dout * x).sum(-1, keepdims=True) for x in (moving.out, moving.tout))
        if operands.dlse is not None:
            self.delta -= operands.dlse[moving.rows.index][..., None]

    def of(self, x: _Scores) -> tuple[Array, Array, Array]:
        """`tp`, `dz` and `tdz`."""
        dp, tdp = (x.kept * self._moving.per_query(self.dout, v.swapaxes(2, 3)) for v in (x.v, x.tv))
        tp = x.p * (x.tz - self._moving.tlse)
        return tp, x.p * (dp - self.delta), tp * (dp - self.delta) + x.p * (tdp - self.tdelta)

    def against_distances(self, x: _Scores, du: Array) -> Array:
        total: Array = -(du * self._moving.rows.seams.score_function.distances(x.tile, np.float64)).sum(-1)
        return total


def _groups(
    problem: TangentProblem | SlopesProblem, operands: Any
) -> Iterator[tuple[SequenceGroup, Iterator[_MovingRows]]]:
    own = without_tangents(operands)
    for group in sequence_groups(problem.attention, own):
        yield group, (_MovingRows(operands, group, rows) for rows in query_tiles(problem.attention, own, group))


def _new_tangents(problem: TangentProblem, operands: Any) -> tuple[Array, Array]:
    attention, rows = problem.attention, operands.q.shape[:3]
    tlse = np.zeros(rows, wide_dtype(problem.dtype))
    if not attention.packed and operands.tsinks is not None:
        tlse[...] = np.where(operands.sinks > -np.inf, operands.tsinks, 0)[:, None]  # stays in the rows past a length
    return zeros((*rows, attention.value_dim), problem.dtype, attention.token_major), tlse


def tangent_forward(problem: TangentProblem, operands: Any) -> tuple[Array, Array]:
    tout, tlse = _new_tangents(problem, operands)
    for _, tiles in _groups(problem, operands):
        for moving in tiles:
            tout[moving.rows.index], tlse[moving.rows.index] = moving.tout, moving.tlse[..., 0]
    return tout, tlse


def tangent_backward(problem: TangentProblem, operands: Any) -> tuple[Any, ...]:
    attention, scale = problem.attention, problem.attention.scale
    tout, tlse = _new_tangents(problem, operands)
    tdq, tdk, tdv = (zeros(x.shape, problem.dtype, attention.token_major) for x in operands[:3])
    tdbias = np.zeros(operands.bias.shape, tlse.dtype) if attention.wants_dbias else None
    tdslopes, tdsinks = (None if x is None else np.zeros_like(tlse) for x in (operands.alibi_slopes, operands.sinks))
    captured = without_tangents(operands).captured
    tdcaptured = {slot: np.zeros(captured[slot].shape) for slot in attention.wants_dcaptured}

    for group, tiles in _groups(problem, operands):
        all_keys = (len(group.sequences), group.kv_heads.stop - group.kv_heads.start, group.kv_len)
        group_tdk, group_tdv = (np.zeros((*all_keys, dim)) for dim in (attention.head_dim, attention.value_dim))
        for moving in tiles:
            gradients, index = _MovingGradients(operands, moving), moving.rows.index
            rows_tdq, rows_tdslopes = np.zeros_like(moving.q), np.zeros(moving.q.shape[:3])
            for x in moving.scores():
                tp, dz, tdz = gradients.of(x)
                du = dz * x.slopes.function
                tdu = tdz * x.slopes.function + dz * (x.slopes.function_curvature * x.tu + x.slopes.slope_drift)
                ds, tds = du * x.slopes.cap, tdu * x.slopes.cap + du * x.slopes.cap_curvature * x.ts
                rows_tdq += moving.per_query(tds, x.k) + moving.per_query(ds, x.tk)
                group_tdk[:, :, x.tile.keys] += per_key(attention, tds, moving.q) + per_key(attention, ds, moving.tq)
                group_tdv[:, :, x.tile.keys] += per_key(attention, x.kept * tp, gradients.dout)
                if tdbias is not None:
                    moving.rows.seams.score_function.add_to_dbias(tdbias, tdu, x.tile)
                if tdslopes is not None:
                    rows_tdslopes += gradients.against_distances(x, tdu)
                if (traced := moving.rows.seams.score_function.traced) and x.given is not None:
                    traced.add_tangents_of_gradients(tdcaptured, dz, tdz, x.tu, x.given, x.tile)
            tout[index], tlse[index], tdq[index] = moving.tout, moving.tlse[..., 0], scale * rows_tdq
            if tdslopes is not None:
                tdslopes[index] = rows_tdslopes
            if tdsinks is not None:
                terms = (moving.tsinks - moving.tlse) * gradients.delta + gradients.tdelta
                tdsinks[index] = -(moving.p_sink * terms)[..., 0]
        keys = group.of_keys(slice(0, group.kv_len))
        tdk[keys], tdv[keys] = scale * group_tdk, group_tdv
    return tout, tlse, tdq, tdk, tdv, tdbias, tdslopes, tdsinks, *(x.astype(tlse.dtype) for x in tdcaptured.values())


def slopes_gradient(problem: SlopesProblem, operands: Any) -> tuple[Array]:
    dslopes = np.zeros(operands.q.shape[:3], wide_dtype(problem.dtype))
    for _, tiles in _groups(problem, operands):
        for moving in tiles:
            gradients = _MovingGradients(operands, moving)
            dslopes[moving.rows.index] = sum(
                gradients.against_distances(x, gradients.of(x)[1] * x.slopes.function) for x in moving.scores()
            )
    return (dslopes,)

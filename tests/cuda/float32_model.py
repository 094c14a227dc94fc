"""The float32 attention kernels on `mma.sync`, as the order of their products and roundings on given tensor cores.

It covers one head and no options. Operands are `[..., rows, depth]`, and a product is `left @ right.T`.
"""

from typing import NamedTuple

import numpy as np

from tests.cuda.tensor_cores import TensorCores, tf32

_LOG2_E = np.float32(np.log2(np.e))


def _rounded(x):
    return np.asarray(x).astype(np.float32)


def _zeros(left, right):
    return np.zeros((*left.shape[:-1], right.shape[-2]), np.float32)


def _in_order(terms):
    """The sum along the first axis, as one chain of float32 additions."""
    return np.cumsum(terms, axis=0, dtype=np.float32)[-1]


def _runs(x, length):
    """`[rows, depth]` as `[runs, rows, length]`."""
    return x.reshape(len(x), -1, length).swapaxes(0, 1)


class Float16Pairs(NamedTuple):
    """`attention/common/f16x2.cuh`, and the products of `attention/sm80/tiles.cuh`."""

    cores: TensorCores
    block_q: int
    block_kv: int

    @staticmethod
    def _parts(x, axis=None):
        descale = np.ldexp(np.float32(1), np.frexp(np.abs(x).max(axis, keepdims=True))[1] - 15)
        high = (x / descale).astype(np.float16)
        return high, (x / descale - high).astype(np.float16), descale

    def _product(self, left, right, left_axis=None):
        left_high, left_low, left_descale = self._parts(left, left_axis)
        right_high, right_low, right_descale = self._parts(right)
        depth, sums = left.shape[-1], {"large": _zeros(left, right), "small": _zeros(left, right)}
        low = "small" if depth > 32 else "large"
        steps = (low, left_low, right_high), (low, left_high, right_low), ("large", left_high, right_high)
        for first in range(0, depth, 16):
            for name, a, b in steps:
                sums[name] = self.cores.multiply_add(sums[name], a[..., first : first + 16], b[..., first : first + 16])
        return (sums["large"] + sums["small"]) * left_descale * right_descale

    def scores(self, q, k):
        steps = self._product(_runs(q, 16), _runs(k, 16))
        return sum(_in_order(half) for half in np.split(steps, [len(steps) // 2]) if len(half))

    def over_channels(self, left, right):
        return self._product(left, right)

    def weighted_values(self, weights, values):
        return _in_order(self._product(_runs(weights, self.block_kv), _runs(values, self.block_kv), left_axis=-1))

    def over_keys(self, left, right):
        return _in_order(self._product(_runs(left, self.block_kv), _runs(right, self.block_kv)))

    def over_queries(self, left, right):
        return _in_order(self._product(_runs(left, self.block_q), _runs(right, self.block_q)))


class Tf32Triples(NamedTuple):
    """`core/tf32.cuh` and `row_products`. Kernels that share the keys among warps or blocks have shorter chains."""

    cores: TensorCores

    @staticmethod
    def _parts(x):
        high = tf32((x.view(np.int32) + 0x1000).view(np.float32))
        return high, x - high

    def _product(self, left, right):
        (left_high, left_low), (right_high, right_low) = self._parts(_runs(left, 8)), self._parts(_runs(right, 8))
        terms = _zeros(left_high, right_high)
        for a, b in (left_low, right_high), (left_high, right_low), (left_high, right_high):
            terms = self.cores.multiply_add(terms, a, b)
        return _in_order(terms)

    def over_channels(self, left, right):
        parts = [np.s_[:, first : first + 32] for first in range(0, left.shape[1], 32)]
        return _in_order([self._product(left[part], right[part]) for part in parts])

    scores = over_channels
    weighted_values = over_keys = over_queries = _product


def _exp2(x):
    return _rounded(np.exp2(_rounded(x), dtype=np.float64))


def _logits(products, q, k):
    return products.scores(q, k) * _rounded(q.shape[1] ** -0.5)


def forward(products, q, k, v):
    logits = _logits(products, q, k)
    row_max = logits.max(axis=1, keepdims=True)
    weights = _exp2(logits * np.float64(_LOG2_E) - row_max * _LOG2_E)  # one FMA
    total = weights.sum(axis=1, keepdims=True)
    return products.weighted_values(weights, v.T) * (1 / total), (row_max + np.log(total))[:, 0]


def backward(products, dout, q, k, v, out, lse):
    scale = q.shape[1] ** -0.5
    weights = _exp2((_logits(products, q, k) - lse[:, None]) * _LOG2_E)
    dscores = weights * (products.over_channels(dout, v) - (dout * out).sum(axis=1, keepdims=True))
    dq, dk = products.over_keys(dscores, k.T), products.over_queries(dscores.T, q.T)
    return dq * _rounded(scale), dk * _rounded(scale), products.over_queries(weights.T, dout.T)

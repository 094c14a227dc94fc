"""Seeded inputs: unit-normal arrays, the same values under other strides, and values for attention's options."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import unified_attn as ua

FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))
DTYPES = [FLOAT16, BFLOAT16, FLOAT32, FLOAT64]


def normal(dtype, *shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.standard_normal(shape)).astype(dtype) for shape in shapes]


def int32(values):
    return np.array(values, np.int32)


class Reading:
    """A mask or score function whose last arguments are captured arrays, which a target moves to its device."""

    def __init__(self, function, *arrays):
        self.function, self.arrays = function, arrays

    def on(self, put):
        return Reading(self.function, *map(put, self.arrays))

    def __call__(self, *inputs):
        return self.function(*inputs, *map(ua.capture, self.arrays))


def inside(x, shape, index):
    """`x` as `buffer[index]`. The rest of the buffer is NaN (or True), which shows if it is read."""
    view = np.full(shape, np.nan if x.dtype in DTYPES else 1, x.dtype)[index]
    view[...] = x
    return view


def swapped(x, first, second):
    return x.swapaxes(first, second).copy().swapaxes(first, second)


# Each gives the values of an array with two or more axes, laid out in memory in another way.
VIEWS = {
    "transposed": lambda x: swapped(x, -1, -2),
    "outer-axes-swapped": lambda x: swapped(x, max(-3, -x.ndim), -2),
    "misaligned": lambda x: inside(x.ravel(), x.size + 1, np.s_[1:]).reshape(x.shape),
    "odd-row-pitch": lambda x: inside(x, (*x.shape[:-1], x.shape[-1] + 3), np.s_[..., : x.shape[-1]]),
    "slice-of-fused": lambda x: inside(x, (*x.shape[:-1], 3, x.shape[-1]), np.s_[..., 1, :]),
    "prefix": lambda x: inside(x, (*x.shape[:-2], x.shape[-2] + 9, x.shape[-1]), np.s_[..., : x.shape[-2], :]),
    "every-other": lambda x: inside(x, (*x.shape[:-1], 2 * x.shape[-1]), np.s_[..., ::2]),
    "rows-reversed": lambda x: inside(x, x.shape, np.s_[..., ::-1, :]),
    "reversed": lambda x: inside(x, x.shape, np.s_[..., ::-1]),
}


class Shape(NamedTuple):
    """An attention problem. The default has more than one tile each way, with ragged ends, on every kernel."""

    batch: int = 2
    heads: int = 2
    kv_heads: int = 1
    queries: int = 131
    keys: int = 150
    head_dim: int = 64
    value_dim: int | None = None

    def __str__(self):
        dims = f"d{self.head_dim}" + (f"v{self.value_dim}" if self.value_dim else "")
        return f"b{self.batch}h{self.heads}g{self.kv_heads}q{self.queries}k{self.keys}{dims}"

    @property
    def scores(self):
        return (self.batch, self.heads, self.queries, self.keys)

    def arrays(self, dtype, seed=0):
        """Unit-normal q, k, v and dout as [B, H, T, D]."""
        q, k = (self.batch, self.heads, self.queries), (self.batch, self.kv_heads, self.keys)
        value_dim = self.value_dim or self.head_dim
        return normal(dtype, (*q, self.head_dim), (*k, self.head_dim), (*k, value_dim), (*q, value_dim), seed=seed)


# Sizes choose the kernel, so each of these is about the smallest that reaches its kind.
LONG = Shape()
SMALL = Shape(queries=67, keys=131)  # the kernels of LONG, at less cost
FEW_QUERIES = Shape(2, 2, 2, 20, 600)  # keys split among blocks, backward too
DECODING = Shape(3, 8, 2, 2, 300, 128)
SHORT = Shape(5, 4, 4, 29, 32, 16)


def one_head(queries=131, keys=150, head_dim=64, value_dim=None):
    return Shape(1, 1, 1, queries, keys, head_dim, value_dim)


OPTIONS = [
    "scale",
    "causal",
    "q_offset",
    "window",
    "mask",
    "bias",
    "softcap",
    "alibi_slopes",
    "sinks",
    "q_lengths",
    "kv_lengths",
    "dropout",
    "dlse",
]
VARLEN_OPTIONS = [name for name in OPTIONS if name not in ("mask", "bias", "q_lengths", "kv_lengths")]


def option_values(names, shape, dtype, seed=0):
    """Values for the named options that each change the result, and together still leave keys to see."""
    rng = np.random.default_rng(seed)
    statistics = FLOAT64 if dtype == FLOAT64 else FLOAT32
    batch, heads, queries, keys = shape.scores
    values = {
        "scale": 0.9 * shape.head_dim**-0.5,
        "causal": True,
        "q_offset": int32(rng.integers(keys // 4, keys // 2 + 1, batch)),
        "window": (keys // 2, keys // 8),
        "mask": rng.random((batch, 1, queries, keys)) < 0.8,
        "bias": rng.standard_normal((heads, queries, keys)).astype(dtype),
        "softcap": 3.0,
        "alibi_slopes": np.geomspace(2**-5, 2**-8, heads).astype(FLOAT32),
        "sinks": (2 + rng.standard_normal(heads)).astype(FLOAT32),
        "q_lengths": int32(rng.integers((queries + 1) // 2, queries + 1, batch)),
        "kv_lengths": int32(rng.integers((keys + 1) // 2, keys + 1, batch)),
        "dropout": 0.2,
        "dlse": rng.standard_normal((batch, heads, queries)).astype(statistics),
    }
    options = {name: values[name] for name in names}
    if "dropout" in options:
        options["seed"] = 0x1234_5678_9ABC_DEF0 + seed
    return options

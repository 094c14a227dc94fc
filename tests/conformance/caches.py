"""Paged and quantized forms of the same keys and values, and rows that are hard to quantize."""

import numpy as np

import unified_attn as ua

from .inputs import DTYPES, FLOAT32, int32, normal


def each_array(function, x):
    """Of an array, or of the parts of a `Quantized`."""
    if isinstance(x, ua.Quantized):
        return ua.Quantized(x.format, *[part if part is None else function(part) for part in x[1:]])
    return function(x)


def quantized(x, format, group_size=32):
    """With fp8 as bytes, which every library has. A `format` of None leaves `x` as it is."""
    if format is None:
        return x
    found = ua.quantize(x, format, group_size, backend="cpu")
    return found._replace(data=found.data.view(np.uint8)) if format == "fp8" else found


def paged(k, v, page_size, lengths=None, seed=0):
    """From `[B, H, T, D]` to shuffled pages and their table.

    All that no sequence owns is NaN, or all ones, and the entries past a length are far out of range.
    """
    batch, _, tokens, _ = (k.data if isinstance(k, ua.Quantized) else k).shape
    lengths = [tokens] * batch if lengths is None else lengths
    width = -(-tokens // page_size)
    table = np.random.default_rng(seed).permutation(batch * width + 2)[: batch * width].reshape(batch, width)

    def scattered(x):
        pages = np.empty((batch * width + 2, x.shape[1], page_size, x.shape[3]), x.dtype)
        pages[...] = np.nan if x.dtype in DTYPES else np.iinfo(x.dtype).max
        for b, length in enumerate(lengths):
            j = np.arange(length)
            pages[table[b, j // page_size], :, j % page_size] = x[b, :, :length].swapaxes(0, 1)
        return pages

    is_used = np.arange(width) * page_size < np.array(lengths)[:, None]
    unused = np.where(np.arange(width) % 2, 2**31 - 1, -(2**31))
    return each_array(scattered, k), each_array(scattered, v), int32(np.where(is_used, table, unused))


def tokens_first(x):
    """From layout "bhtd" to "bthd", in memory too."""
    return each_array(lambda part: np.ascontiguousarray(part.swapaxes(-2, -3)), x)


def packed(x, lengths):
    """From `[B, H, T, D]` to `[total, H, D]`."""
    return each_array(lambda part: np.concatenate([part[b, :, :n].swapaxes(0, 1) for b, n in enumerate(lengths)]), x)


def running_sums(lengths):
    return int32(np.cumsum([0, *lengths]))


def hard_rows(dtype, dim=128):
    """Of many sizes, of one sign, constant, zero, and with ties."""
    x = normal(FLOAT32, (40, dim))[0] * np.geomspace(1e-4, 1e3, 40, dtype=FLOAT32)[:, None]
    x[1], x[2], x[3], x[4], x[5] = abs(x[20]) + 3, -abs(x[20]) - 3, 0, 2.5, -1e-8
    x[6], x[7], x[8] = np.arange(dim) % 31 / 2, np.resize([-255, 0, -0.5, -1.5, -126.5], dim), np.arange(dim) * 3.5
    x[9] = np.resize([448, 17, 19, -0.0, 2**-10, -3 * 2**-10, 1e-9], dim)
    return x.astype(dtype)

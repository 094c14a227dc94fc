"""The oracle's part for paged and quantized keys and values."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .ops.quantized import Quantized

_Array = NDArray[Any]
_BITS = {"int8": 8, "int4": 4}


def _e4m3() -> _Array:
    """The value of each byte: a sign, 4 bits of exponent with a bias of 7, and 3 of mantissa."""
    exponent, mantissa = np.divmod(np.arange(127), 8)
    positive = np.append(
        np.where(exponent == 0, mantissa, 8 + mantissa) * 2.0 ** (np.maximum(exponent, 1) - 10), np.nan
    )
    return np.concatenate([positive, -positive])


def dequantize(quantized: Any, dtype: Any = None) -> _Array:
    """scale * integer + bias, or scale * e4m3."""
    data, scales = np.asarray(quantized.data), np.asarray(quantized.scales).astype(np.float64)
    if quantized.format == "fp8":
        return np.asarray(_e4m3()[data.view(np.uint8)] * scales)
    bits, biases = _BITS[quantized.format], np.asarray(quantized.biases).astype(np.float64)
    word, place = np.divmod(np.arange(data.shape[-1] * 32 // bits), 32 // bits)
    group = np.arange(len(word)) * scales.shape[-1] // len(word)
    integers = data.astype(np.int64)[..., word] // 2 ** (bits * place) % 2**bits
    return np.asarray(scales[..., group] * integers + biases[..., group])


def quantize(x: Any, format: str = "int8", group_size: int = 64, *, backend: str | None = None) -> Quantized:
    """A group at a time. Unlike the rest of the oracle it works in float32, whose roundings are part of the result."""
    x = np.asarray(x)
    lead, dim = x.shape[:-1], x.shape[-1]
    groups = x.astype(np.float32).reshape(-1, dim if format == "fp8" else group_size)
    with np.errstate(all="ignore"):
        parts = [_to_e4m3(group) if format == "fp8" else _to_integers(group, _BITS[format]) for group in groups]
    codes, scales, biases = (np.array([part[n] for part in parts]) for n in range(3))
    scales = np.where(np.isfinite(groups).all(-1), scales, np.nan).reshape(*lead, dim // groups.shape[1])
    if format == "fp8":
        data = codes.astype(np.uint8).reshape(x.shape).view(ml_dtypes.float8_e4m3fn)
        return Quantized(format, data, scales.astype(np.float64 if x.dtype == np.float64 else np.float32))
    count = 32 // _BITS[format]
    words = codes.reshape(*lead, dim // count, count) @ 2 ** (_BITS[format] * np.arange(count, dtype=np.int64))
    return Quantized(
        format, words.astype(np.uint32), scales.astype(x.dtype), biases.reshape(scales.shape).astype(x.dtype)
    )


def _to_integers(group: _Array, bits: int) -> tuple[_Array, Any, Any]:
    low, high, top = group.min(), group.max(), np.float32(2**bits - 1)
    step = max((high - low) / top, np.float32(1e-7))
    edge, step = (low, step) if abs(low) > abs(high) else (high, -step)
    steps = np.rint(edge / step)
    scale, bias = (edge / steps, edge) if steps != 0 else (step, np.float32(0))
    return np.rint((group - bias) / scale).clip(0, top).astype(np.int64), scale, bias


def _to_e4m3(row: _Array) -> tuple[_Array, Any, Any]:
    scale = max(np.abs(row).max() / np.float32(448), np.float32(2.0**-100))
    evens_first = np.r_[0:127:2, 1:127:2]  # so that they win ties
    nearest = np.abs(np.abs(row / scale)[:, None] - _e4m3()[evens_first]).argmin(-1)
    return evens_first[nearest] + 128 * np.signbit(row), scale, 0


def values_of(x: Any) -> Any:
    return dequantize(x) if isinstance(x, Quantized) else x


def gathered(pages: _Array, block_table: Any, batch_shape: tuple[int, ...]) -> _Array:
    """From [pages, H, page_size, D] to [*batch_shape, H, T, D]."""
    count, heads, page_size, dim = pages.shape
    table = np.asarray(block_table).astype(np.int64).clip(0, count - 1)
    table = table.reshape(*batch_shape, table.shape[-1])
    return pages[table].swapaxes(-4, -3).reshape(*batch_shape, heads, table.shape[-1] * page_size, dim)

"""Quantizing rows, and the way back."""

import ml_dtypes
import numpy as np

from ...dtypes import numpy_dtype
from ...problems import KV_BITS, QuantizeOperands, QuantizeProblem
from .blocks import Array, spans_of

_E4M3 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


def quantize(problem: QuantizeProblem, operands: QuantizeOperands) -> tuple[Array, Array, Array | None]:
    rows, dim = operands.x.shape
    is_affine, bits = problem.format != "fp8", KV_BITS[problem.format]
    octets = np.empty((rows, dim * bits // 8), np.uint8)
    scales = np.empty((rows, dim // problem.group_size), numpy_dtype(problem.dtype if is_affine else "float32"))
    biases = np.empty_like(scales)
    for span in spans_of(rows, dim):
        groups = np.ascontiguousarray(operands.x[span], np.float32).reshape(-1, scales.shape[1], problem.group_size)
        if is_affine:
            integers, scale, biases[span, :, None] = _affine(groups, 2**bits - 1)
            integers = integers.reshape(-1, dim)
            octets[span] = integers if bits == 8 else integers[:, ::2] | integers[:, 1::2] << 4
        else:
            scale = np.maximum(np.abs(groups).max(-1, keepdims=True) / np.float32(448), np.float32(2.0**-100))
            octets[span] = (groups / scale).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)[:, 0]
        scales[span] = np.where(np.isfinite(groups).all(-1), scale[..., 0], np.nan)
    return (octets.view(np.int32), scales, biases) if is_affine else (octets, scales, None)


def _affine(groups: Array, top: int) -> tuple[Array, Array, Array]:
    """The end of a group that is farther from 0 is exact, and so is 0 if the group spans it."""
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    step = np.maximum((high - low) / np.float32(top), np.float32(1e-7))
    from_low = np.abs(low) > np.abs(high)
    edge, step = np.where(from_low, low, high), np.where(from_low, step, -step)
    steps = np.rint(edge / step)
    scale, bias = np.where(steps != 0, edge / steps, step), np.where(steps != 0, edge, np.float32(0))
    return np.rint((groups - bias) / scale).clip(0, top).astype(np.uint8), scale, bias


def dequantized(format: str, data: Array, scales: Array, biases: Array | None) -> Array:
    """Dense, and of the dtype of `scales`."""
    octets = np.ascontiguousarray(data).view(np.uint8)
    if biases is None:
        return np.multiply(_E4M3.take(octets), scales, order="C")
    values = np.empty((*octets.shape, 8 // KV_BITS[format]), scales.dtype)
    if format == "int8":
        values[..., 0] = octets
    else:
        values[..., 0], values[..., 1] = octets & 15, octets >> 4
    groups = values.reshape(*scales.shape, -1)
    groups *= scales[..., None]
    groups += biases[..., None]
    return values.reshape(*octets.shape[:-1], -1)

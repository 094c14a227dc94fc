"""`Quantized`, what makes one valid, and `dequantize`. Dynamo traces this module."""

from typing import Any, NamedTuple

from ..arrays import Library, library_of
from ..dtypes import FLOATS, accumulator, float_name
from ..problems import GROUP_SIZES, KV_BITS, Shape
from . import scalars
from .arithmetic import brought

FORMATS = tuple(KV_BITS)


class Quantized(NamedTuple):
    """Keys or values in fewer bits. It only holds the arrays, which may be views of a larger cache."""

    format: str  # "int8", "int4" or "fp8"
    data: Any  # 32-bit words, lowest bits first; for "fp8", float8_e4m3fn or uint8
    scales: Any  # one for each group of the last axis; for "fp8" they broadcast against `data`, with a last axis of 1
    biases: Any = None  # like `scales`; None for "fp8"

    @property
    def shape(self) -> Shape:
        """Of the values."""
        return (*self.data.shape[:-1], elements_in(self.format, self.data.shape[-1]))


def elements_in(format: str, stored: int) -> int:
    """Of a last axis of `data`."""
    return stored if format == "fp8" else stored * (32 // KV_BITS[format])


def shape_of(name: str, format: str, data: Shape, dtype: str, scales: Shape | None, biases: Shape | None) -> Shape:
    """The shape of the values, from those of the parts and the dtype of `data`. Raises unless they fit together."""
    dtypes = ("float8_e4m3fn", "uint8") if format == "fp8" else ("uint32", "int32")
    if dtype not in dtypes:
        raise TypeError(f"{name}.data must have dtype {' or '.join(dtypes)} in format {format!r}, got {dtype}")
    if not data:
        raise ValueError(f"{name}.data must have at least one axis, got none")
    if scales is None:
        raise TypeError(f"{name}.scales must be an array, got None")
    width = elements_in(format, data[-1])
    if format == "fp8":
        if biases is not None:
            raise ValueError(f"{name}.biases must be None in format 'fp8', got shape {biases}")
        pairs = zip(scales[::-1], (*data[:-1], 1)[::-1], strict=False)
        if len(scales) > len(data) or any(size != 1 and size != full for size, full in pairs):
            raise ValueError(f"{name}.scales must broadcast to shape {(*data[:-1], 1)}, got shape {scales}")
    elif not scales or scales[:-1] != data[:-1] or not any(scales[-1] * size == width for size in GROUP_SIZES):
        raise ValueError(
            f"{name}.scales must have an entry for each group of 32, 64 or 128 elements of the last axis, "
            f"of values of shape {(*data[:-1], width)}, got shape {scales}"
        )
    elif biases != scales:
        raise ValueError(f"{name}.biases must have the shape of {name}.scales, {scales}, got {biases}")
    return (*data[:-1], width)


def dequantize(quantized: Quantized, dtype: Any = None) -> Any:
    """The values as an array, computed in at least float32. `dtype` is that of the scales unless given."""
    if not isinstance(quantized, Quantized):
        raise TypeError(f"quantized must be a Quantized, got {type(quantized).__name__}")
    format, data, scales, biases = quantized
    scalars.choice("quantized.format", format, FORMATS)
    if not hasattr(data, "dtype"):
        raise TypeError(f"quantized.data must be an array, got {type(data).__name__}")
    library = library_of(data)
    own = library_of(scales).dtype(scales) if hasattr(scales, "dtype") else "float32"
    own = own if own in FLOATS else "float32"
    result = own if dtype is None else float_name(dtype)
    wide = accumulator(own if result != "float64" else result)
    scales, biases = [x if x is None else brought(library, x, wide) for x in (scales, biases)]
    shapes = [x if x is None else tuple(x.shape) for x in (scales, biases)]
    shape = shape_of("quantized", format, tuple(data.shape), library.dtype(data), shapes[0], shapes[1])

    with library.on_device_for(wide):
        if format == "fp8":
            return library.astype(_from_e4m3(library, data, wide) * scales, result)
        bits, groups = KV_BITS[format], scales.shape[-1]
        integers = (library.view(data, "int32")[..., None] >> library.arange(32 // bits) * bits) & (2**bits - 1)
        integers = library.astype(integers, wide).reshape((*shape[:-1], groups, shape[-1] // max(groups, 1)))
        return library.astype((integers * scales[..., None] + biases[..., None]).reshape(shape), result)


def _from_e4m3(library: Library, data: Any, wide: str) -> Any:
    """Not every library has the type. Its bits, moved into a float16, are the value over 256."""
    octets = library.astype(library.view(data, "uint8"), "int16")
    magnitudes = octets & 127
    halves = (magnitudes << 7) | ((magnitudes + 1) >> 7 << 14)  # 127 is NaN
    return library.astype(library.view(halves, "float16"), wide) * library.astype(256 - (octets >> 7) * 512, wide)

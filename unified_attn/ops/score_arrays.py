"""`mask` and `bias`: arrays that broadcast against the scores. They keep their axes of one, and so stay small."""

import itertools
import math

from ..arrays import NUMPY, library_of
from ..dispatch import Step
from ..dtypes import FLOATS, accumulator, is_integer
from ..problems import Repeat, Shape, Spec
from .operands import Operands, gradient_dtype, reshaper


def read_mask(operands: Operands, lead: Shape, scores: Shape) -> tuple[Repeat, ...]:
    spec, on_host = operands.small("mask")
    if spec.dtype in FLOATS:
        raise TypeError(f"mask must be boolean or integer, got {spec.dtype}: pass values to add to the scores as bias")
    if spec.dtype != "bool" and not is_integer(spec.dtype):
        raise TypeError(f"mask must be boolean or integer, got {spec.dtype}")
    return _read(operands, "mask", spec, on_host, lead, scores, "bool", shrink=True)


def read_bias(
    operands: Operands, lead: Shape, scores: Shape, dtype: str, wants_gradient: bool
) -> tuple[tuple[Repeat, ...], Step | None]:
    """Also returns what gives the canonical gradient the shape and dtype of the bias, if it is wanted."""
    library, wide = operands.library, accumulator(dtype)
    spec, on_host = operands.small("bias")
    if spec.dtype == "bool":
        raise TypeError("bias must hold numbers, got dtype bool: pass what hides keys as mask")
    if spec.dtype not in FLOATS and not is_integer(spec.dtype):
        raise TypeError(f"bias must hold integers or floats, got dtype {spec.dtype}")
    kept, has_tangent = dtype if spec.dtype == dtype else wide, getattr(operands.given, "tbias", None) is not None
    repeats = _read(operands, "bias", spec, on_host, lead, scores, kept, not (wants_gradient or has_tangent))
    if has_tangent:
        _read(operands, "tbias", *operands.numbers("tbias", [spec.shape]), lead, scores, kept, shrink=False)
    if not wants_gradient:
        return repeats, None
    result_dtype = gradient_dtype(library, spec.dtype, wide)
    return repeats, lambda dbias: library.astype(library.reshape(dbias, spec.shape), result_dtype)


def _read(
    operands: Operands, name: str, spec: Spec, on_host: bool, lead: Shape, scores: Shape, dtype: str, shrink: bool
) -> tuple[Repeat, ...]:
    """`shrink` cuts the axes along which it is a broadcast view."""
    library, full = operands.library, lead + scores
    extra = max(len(spec.shape) - len(full), 0)
    padded = (1,) * (len(full) - len(spec.shape)) + spec.shape[extra:]
    if math.prod(spec.shape[:extra]) != 1 or any(
        size not in (1, most) for size, most in zip(padded, full, strict=True)
    ):
        raise ValueError(f"{name} must broadcast against the scores, shape {full}, got shape {spec.shape}")

    source = NUMPY if on_host else library
    operands.then(name, reshaper(source, spec.shape, padded))
    shape = padded
    has_strides = library_of(getattr(operands.given, name)).name != "mlx"  # or else the next call's may differ unseen
    if shrink and has_strides and 0 not in padded:
        shape = tuple(source.unbroadcast(operands.current(name)).shape)
        operands.then(name, source.unbroadcast if shape != padded else None)
    operands.convert(name, spec, on_host, dtype)
    operands.then(name, reshaper(library, shape, (math.prod(shape[:-3]), *shape[-3:])))
    return _repeats(shape[:-3], lead) if math.prod(shape[:-3]) > 1 else ()


def _repeats(own: Shape, lead: Shape) -> tuple[Repeat, ...]:
    """One for each run of neighbouring batch axes that `own` lacks."""
    axes = (axis for axis, size in enumerate(lead) if size != 1)
    runs = (list(run) for lacks, run in itertools.groupby(axes, lambda axis: own[axis] == 1) if lacks)
    return tuple(Repeat(math.prod(lead[axis] for axis in run), math.prod(lead[run[-1] + 1 :])) for run in runs)

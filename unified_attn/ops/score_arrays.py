"""`mask` and `bias`: arrays that broadcast against the scores. They keep their axes of one, and so stay small."""

import math
from typing import Any

from ..arrays import NUMPY, library_of
from ..dispatch import Step
from ..dtypes import FLOATS, accumulator, is_integer
from ..problems import Shape, Spec
from .operands import Operands, gradient_dtype, reshaper


def read_mask(operands: Operands, lead: Shape, scores: Shape) -> None:
    spec, on_host = operands.small("mask")
    if spec.dtype in FLOATS:
        raise TypeError(f"mask must be boolean or integer, got {spec.dtype}: pass values to add to the scores as bias")
    if spec.dtype != "bool" and not is_integer(spec.dtype):
        raise TypeError(f"mask must be boolean or integer, got {spec.dtype}")
    _read(operands, "mask", spec, on_host, lead, scores, "bool", shrink=True)


def read_bias(operands: Operands, lead: Shape, scores: Shape, dtype: str, wants_gradient: bool) -> Step | None:
    """Returns what gives the canonical gradient the shape and dtype of the bias, if it is wanted."""
    library, wide = operands.library, accumulator(dtype)
    spec, on_host = operands.small("bias")
    if spec.dtype == "bool":
        raise TypeError("bias must hold numbers, got dtype bool: pass what hides keys as mask")
    if spec.dtype not in FLOATS and not is_integer(spec.dtype):
        raise TypeError(f"bias must hold integers or floats, got dtype {spec.dtype}")
    padded = _read(
        operands, "bias", spec, on_host, lead, scores, dtype if spec.dtype == dtype else wide, not wants_gradient
    )
    if not wants_gradient:
        return None
    own_lead = padded[:-3]
    summed = tuple(axis for axis, size in enumerate(own_lead) if size != lead[axis]) if math.prod(own_lead) > 1 else ()
    result_dtype = gradient_dtype(library, spec.dtype, wide)

    def finish(dbias: Any) -> Any:
        if summed:
            dbias = library.astype(library.reshape(dbias, lead + padded[-3:]), wide).sum(summed)
        return library.astype(library.reshape(dbias, spec.shape), result_dtype)

    return finish


def _read(
    operands: Operands, name: str, spec: Spec, on_host: bool, lead: Shape, scores: Shape, dtype: str, shrink: bool
) -> Shape:
    """Returns the shape padded to the scores' rank. `shrink` cuts the axes along which it is a broadcast view."""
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
    if math.prod(shape[:-3]) != 1 and shape[:-3] != lead:  # some batch axes only: one flat axis cannot say that
        shape = lead + shape[-3:]
        operands.then(name, lambda x: library.broadcast_to(x, shape))
    operands.then(name, reshaper(library, shape, (math.prod(shape[:-3]), *shape[-3:])))
    return padded

"""One adapter per array library, which knows its memory. Each is imported once its library's array has been seen."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from .base import Library
from .numpy import NUMPY

__all__ = ["NUMPY", "Library", "library_of", "signature_of"]

_finders: dict[type, Callable[[Any], Library]] = {}


def library_of(x: Any) -> Library:
    """The library and device that hold `x`. Lists, and whatever is no array at all, count as NumPy's."""
    if hasattr(x, "is_mps"):  # a tensor. Dynamo can trace this question, but not a look into `sys.modules`
        import torch

        if torch.compiler.is_dynamo_compiling():  # it must not see the table below: each new entry would recompile
            from .torch import traced_library_of

            return traced_library_of(x)
    find = _finders.get(type(x))
    if find is None:
        find = _finders[type(x)] = _finder(type(x))
    return find(x)


def signature_of(x: Any) -> Hashable:
    """The part of a plan's key that stands for any one operand. An array's starts with its shape and strides."""
    if type(x) is int:
        return int
    library = library_of(x)
    if library is not NUMPY:
        shape, dtype, strides, aligned = library.spec(x)
        return shape, strides, dtype, aligned, library
    array = np.asarray(x)
    signature: tuple[Any, ...] = array.shape, array.strides, array.dtype, type(x)
    return signature


def _finder(kind: type) -> Callable[[Any], Library]:
    ancestors = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
    if ("torch", "Tensor") in ancestors:
        from . import torch

        return torch.finder(kind)
    if ("cupy", "ndarray") in ancestors:
        from . import cupy

        return cupy.library_of
    if ("mlx", "array") in ancestors:
        from . import mlx

        return mlx.library_of
    return lambda x: NUMPY

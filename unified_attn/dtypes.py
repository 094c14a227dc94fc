"""Element types. Below the adapters a dtype is its NumPy name, such as "bfloat16"."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

FLOATS = ("float16", "bfloat16", "float32", "float64")
HALVES = ("float16", "bfloat16")


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name) if name in ("bfloat16", "float8_e4m3fn") else name)


def float_name(dtype: Any) -> str:
    """Of a dtype as NumPy, PyTorch, MLX or a string spells it."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).rpartition(".")[2]
    if name not in FLOATS:
        raise TypeError(f"dtype must be one of {', '.join(FLOATS)}, got {dtype!r}")
    return name


@functools.cache
def itemsize(name: str) -> int:
    return numpy_dtype(name).itemsize


def is_integer(name: str) -> bool:
    return name.startswith(("int", "uint"))


def accumulator(name: str) -> str:
    """The type in which sums over elements of this type are kept."""
    return "float64" if name == "float64" else "float32"


def promote(a: str, b: str) -> str:
    """The narrowest float type that holds both."""
    if a == b:
        return a
    return "float64" if "float64" in (a, b) else "float32"

"""Checks of the options that are plain Python values."""

import numbers
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from ..arrays import NUMPY, library_of
from ..errors import UnsupportedArgumentError


def _unwrapped(value: Any) -> Any:
    """A NumPy scalar or 0-d array as Python's. Not a tensor: it is hashed by identity, so a plan would go stale."""
    return value.item() if isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0 else value


def refuse_array(name: str) -> NoReturn:
    raise UnsupportedArgumentError(
        f"{name} must be a number, got an array: pass {name}.item(), which has no derivative"
    )


def integer(name: str, value: Any) -> int:
    value = _unwrapped(value)
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return int(value)


def real(name: str, value: Any, dtype: str = "float64") -> float:
    """`dtype` is the type in which kernels will hold it."""
    value = _unwrapped(value)
    if library_of(value) is not NUMPY:
        refuse_array(name)
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not abs(value if isinstance(value, int) else float(value)) <= float(np.finfo(dtype).max):
        raise ValueError(f"{name} must be finite in {dtype}, got {value!r}")
    return float(value)


def positive(name: str, value: Any, dtype: str = "float64") -> float:
    number = real(name, value, dtype)
    if number < float(np.finfo(dtype).tiny):
        raise ValueError(f"{name} must be positive in {dtype}, got {value!r}")
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(_unwrapped(value), int) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value

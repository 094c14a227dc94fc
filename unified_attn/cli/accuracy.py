"""How far a result may be from the oracle's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import library_of

_FORWARD = {"float64": 1e-13, "float32": 2e-6, "float16": 6e-4, "bfloat16": 5e-3}
_GRADIENT = {"float64": 1e-12, "float32": 5e-6, "float16": 1.2e-3, "bfloat16": 1e-2}


def tolerance(dtype: str, backward: bool) -> float:
    return (_GRADIENT if backward else _FORWARD)[dtype]


def on_host(x: Any) -> NDArray[np.float64]:
    return library_of(x).to_numpy(x).astype(np.float64)


def relative_error(results: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest relative L2 error, or the absolute one where nothing but rounding is expected. NaN stays NaN."""
    errors = []
    for result, reference in zip(results, expected, strict=True):
        size = np.linalg.norm(np.ravel(reference))
        errors.append(np.linalg.norm(np.ravel(on_host(result) - reference)) / (size if size > 1e-12 else 1))
    return float(np.max(errors))

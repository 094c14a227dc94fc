"""The rows of a large attention call that the oracle checks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...arrays import Library

PROBED_ROWS = 16


def probed_rows(tokens: int) -> NDArray[Any]:
    return np.arange(tokens - 1, -1, -max(tokens // PROBED_ROWS, 1))


def only_in_rows(library: Library, dout: Any, rows: Any, tokens: int) -> Any:
    """`dout`, with zeros for all other tokens."""
    kept = np.zeros((tokens, 1), np.float32)
    kept[rows] = 1
    return dout * library.astype(library.from_numpy(kept), library.dtype(dout))

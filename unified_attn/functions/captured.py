"""What must hold for the arrays that a traced function reads."""

from typing import Any

import numpy as np

from ..arrays import NUMPY, Library, library_of
from ..dtypes import is_integer
from ..errors import UnsupportedError
from .evaluation import INT_MAX, INT_MIN


def check_readable(x: Any) -> None:
    """Integers on a device are not looked at: they wrap around."""
    if 0 in x.shape:
        raise ValueError(f"a captured array must not be empty, got shape {tuple(x.shape)}")
    library = library_of(x)
    dtype = library.dtype(x)
    if library.device == "cpu" and is_integer(dtype) and np.iinfo(dtype).max > INT_MAX:
        values = library.to_numpy(x)
        for value in (int(values.min()), int(values.max())):
            if not INT_MIN <= value <= INT_MAX:
                raise ValueError(f"the integers of a captured array must fit in 32 bits, got {value}")


def brought_to(library: Library, x: Any) -> Any:
    """An array of any library and device, as one of `library`."""
    source = library_of(x)
    if source is library:
        return np.asarray(x) if library is NUMPY else x
    if library.is_capturing():
        raise UnsupportedError(
            f"the mask has {source}, which cannot be copied while a CUDA graph is captured: "
            f"give it {library}, made before the capture"
        )
    return library.from_numpy(source.to_numpy(x))

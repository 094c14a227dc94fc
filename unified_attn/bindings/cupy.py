"""Our ops on CuPy arrays. CuPy has no autograd, and allocates on the current GPU wherever the operands are."""

from typing import Any

import cupy

from ..arrays.cupy import library_of
from ..dispatch import Results, execute
from ..ops.definition import Op


def apply(op: Op, operands: tuple[Any, ...], options: Any, backend: str | None) -> Results:
    library = library_of(operands[0])
    if cupy.cuda.runtime.getDevice() == library.index:
        return execute(op, library, operands, options, backend)
    with cupy.cuda.Device(library.index):
        return execute(op, library, operands, options, backend)

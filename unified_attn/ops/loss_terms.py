"""What `cross_entropy` and `linear_cross_entropy` share: the checks of their options, targets and `dloss`."""

import math
from typing import Any

from numpy.typing import NDArray

from ..dtypes import accumulator, is_integer
from ..problems import LossTerms, Shape
from . import scalars
from .mse import read_dloss
from .operands import Operands

_INT64 = -(2**63), 2**63 - 1
_MAX_CLASSES = 2**30


def read_terms(options: Any, dtype: str) -> LossTerms:
    wide = accumulator(dtype)
    terms = LossTerms(
        scalars.choice("reduction", options.reduction, ("mean", "sum", "none")),
        scalars.integer("ignore_index", options.ignore_index),
        scalars.real("label_smoothing", options.label_smoothing),
        None if options.softcap is None else scalars.positive("softcap", options.softcap, wide),
        scalars.real("z_loss", options.z_loss, wide),
    )
    if not _INT64[0] <= terms.ignore_index <= _INT64[1]:
        raise ValueError(f"ignore_index must fit in int64, got {terms.ignore_index}")
    if not 0 <= terms.label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {terms.label_smoothing}")
    if terms.z_loss < 0:
        raise ValueError(f"z_loss must not be negative, got {terms.z_loss}")
    return terms


def read_rows(operands: Operands, lead: Shape, classes: int, terms: LossTerms, dtype: str, backward: bool) -> None:
    """The operands that have an entry for each row: the target, and `dloss`."""
    library, rows, wide = operands.library, math.prod(lead), accumulator(dtype)
    if not 0 < classes <= _MAX_CLASSES:
        raise ValueError(f"the number of classes must be between 1 and {_MAX_CLASSES}, got {classes}")
    given = Operands(library, operands.given).small("target")[0]
    if not is_integer(given.dtype) and 0 not in given.shape:
        raise TypeError(f"target must hold the indices of classes as integers, got dtype {given.dtype}")

    def check(target: NDArray[Any]) -> None:
        wrong = target[((target < 0) | (target >= classes)) & (target != terms.ignore_index)]
        if wrong.size:
            allowed = f"between 0 and {classes - 1}, or ignore_index ({terms.ignore_index})"
            raise ValueError(f"target must be {allowed}, got {wrong[0]}")

    operands.integers("target", [lead], (rows,), "int64", _INT64, check)
    if backward:
        read_dloss(operands, lead if terms.reduction == "none" else None, wide)
        operands.then("dloss", lambda x: library.astype(x, wide))

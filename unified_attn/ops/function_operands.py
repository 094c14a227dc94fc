"""The operands that a sparse mask and a score function add to a call, and the gradients of captured arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..dispatch import Results
from ..dtypes import FLOATS, accumulator, is_integer
from ..expressions import MAX_CAPTURED, ScoreMod
from ..functions.captured import check_readable
from ..functions.derivatives import with_unit_slope
from ..functions.structures import parse_with_derivatives
from ..problems import CAPTURED, Shape
from .operands import Operands, gradient_dtype


def read_block_mask(operands: Operands, sizes: Shape, scores: Shape) -> tuple[int, int]:
    """`sizes` are the mask's shape and then its block's. Returns the latter."""
    if sizes[2:4] != scores[2:] or any(size not in (1, most) for size, most in zip(sizes, scores[:2], strict=False)):
        raise ValueError(f"mask must be made for scores of shape {scores}, got a BlockMask of shape {sizes[:4]}")
    for name in ("mask_blocks", "mask_bits"):
        if operands.has(name):
            operands.convert(name, *operands.small(name), "int32")
            operands.then(name, operands.library.dense)
    return sizes[4], sizes[5]


def read_score_mod(
    operands: Operands, options: Any, dtype: str
) -> tuple[ScoreMod, tuple[int, ...], Callable[[Sequence[Any]], Results]]:
    """Also returns the slots whose gradients kernels compute, and what makes a result for each slot of those."""
    library, wide, specs = operands.library, accumulator(dtype), []
    for name in filter(operands.has, CAPTURED):
        spec, on_host = operands.small(name)
        if not 0 < math.prod(spec.shape) < 2**31:
            raise ValueError(f"a captured array must have between 1 and 2^31 - 1 elements, got shape {spec.shape}")
        if on_host and is_integer(spec.dtype):
            operands.then(name, _checked)
        kept = spec.dtype if spec.dtype in ("bool", dtype) else "int32" if is_integer(spec.dtype) else wide
        operands.convert(name, spec, on_host, kept)
        operands.then(name, library.dense)
        specs.append(spec)

    graph = parse_with_derivatives(options.structure)
    graph = with_unit_slope(graph) if options.unit_slope else graph
    wanted = [slot for slot in options.captured_grad if specs[slot].dtype in FLOATS]
    computed = tuple(sorted({entry.slot for entry in graph.dloads}.intersection(wanted)))

    def finish(gradients: Sequence[Any]) -> Results:
        found = dict(zip(computed, gradients, strict=True))
        results = [None] * MAX_CAPTURED
        for slot in wanted:
            shape, kind = specs[slot].shape, gradient_dtype(library, specs[slot].dtype, wide)
            results[slot] = library.astype(found[slot], kind) if slot in found else library.full(shape, 0, kind)
        return tuple(results)

    return ScoreMod(graph, options.structure_integers, options.structure_reals), computed, finish


def _checked(x: Any) -> Any:
    check_readable(x)
    return x

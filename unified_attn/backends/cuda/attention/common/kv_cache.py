"""The host's side of `cuda/attention/common/kv_cache.cuh`."""

from collections.abc import Callable
from typing import Any

from .....dtypes import HALVES, itemsize
from .....problems import KV_BITS, AttentionProblem, Spec
from ...divisor import divisor
from ...packets import strides_of
from ...plan import View

_WHOLE_ROW = 30  # as a shift from a column to its group


def is_in(problem: AttentionProblem) -> bool:
    """Whether its keys and values are paged or quantized."""
    return problem.paged or problem.kv_format is not None


def has_vectors_of_codes(problem: AttentionProblem) -> bool:
    """Whether it is quantized, for 16-bit elements, with each 32 codes in aligned vectors."""
    if not problem.kv_format or problem.dtype not in HALVES or problem.head_dim % 32 or problem.value_dim % 32:
        return False
    return _is_aligned(problem, 16)


def groups(problem: AttentionProblem) -> tuple[int, int]:
    """How many scales a key has, and how many a value."""
    keys, values = (x.shape[3] if x else 1 for x in (problem.operands.k_scales, problem.operands.v_scales))
    return keys, values


def is_in_vectors(problem: AttentionProblem) -> bool:
    """Whether each 16 bytes of elements can be read at once: as they are, or from aligned words."""
    return _is_aligned(problem, 4 if problem.kv_format else 16)


def _is_aligned(problem: AttentionProblem, alignment: int) -> bool:
    def fits(spec: Spec, dim: int) -> bool:
        *outer, last = strides_of(spec)
        is_aligned = (spec.aligned or itemsize(spec.dtype) == alignment) and not any(
            stride * itemsize(spec.dtype) % alignment for stride in outer
        )
        return is_aligned and (last == 1 or spec.shape[3] == 1) and dim * itemsize(problem.dtype) % 16 == 0

    has_words = problem.dtype != "float64" or problem.kv_format != "fp8"  # two bytes are no word
    return has_words and fits(problem.operands.k, problem.head_dim) and fits(problem.operands.v, problem.value_dim)


def constants(problem: AttentionProblem) -> dict[str, int | str]:
    scales = problem.operands.k_scales
    return {
        "PAGED": problem.paged,
        "QUANTIZED_BITS": KV_BITS[problem.kv_format] if problem.kv_format else 0,
        "FP8": problem.kv_format == "fp8",
        "ScaleElement": scales.dtype if scales else problem.dtype,
    }


def fields(problem: AttentionProblem, stand_in: Callable[[str], Any]) -> dict[str, Any]:
    """The value of a `KvCache`."""
    operands = problem.operands

    def view(name: str) -> View | None:
        return (spec := getattr(operands, name)) and View(stand_in(name), strides_of(spec))

    def stored(name: str, dim: int, count: int) -> dict[str, Any]:
        shift = (dim // count).bit_length() - 1 if count > 1 else _WHOLE_ROW
        return {
            "data": view(name),
            "scales": view(f"{name}_scales"),
            "biases": view(f"{name}_biases"),
            "group_shift": shift,
        }

    dims = problem.head_dim, problem.value_dim
    values: dict[str, Any] = dict(zip("kv", map(stored, "kv", dims, groups(problem)), strict=True))
    if problem.paged:
        (pages, _, page_size, _), columns = operands.k.shape, operands.block_table.shape[1]
        values |= {
            "table": stand_in("block_table"),
            "page_size": divisor(page_size),
            "table_columns": columns,
            "pages": pages,
        }
    return values

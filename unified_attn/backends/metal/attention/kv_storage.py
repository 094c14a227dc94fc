"""How keys and values are stored: the files of `metal/attention/kv/` that read them, and their arguments."""

from typing import NamedTuple

from ....problems import KV_BITS, AttentionOperands, AttentionProblem
from ..plan import Array, Scalar
from ..shader import Includes

_DENSE = (("KV_STORAGE", "attention/kv/dense.h"),)
_FORMATS = {None: "unquantized", "int8": "affine", "int4": "affine", "fp8": "fp8"}


class KvStorage(NamedTuple):
    includes: Includes
    constants: dict[str, bool | int | str]
    views: dict[str, Array | None]
    buffers: dict[str, Array | None]
    scalars: dict[str, Scalar]


def has_aligned_tiles(problem: AttentionProblem) -> bool:
    """Whether tiles of keys start at multiples of their size, wherever the visible keys do."""
    return problem.invariant and not problem.backward


def kv_storage(problem: AttentionProblem, operands: AttentionOperands) -> KvStorage:
    """An aligned tile may start before the visible keys, which only the reader of caches leaves out."""
    views = {"k": operands.k, "v": operands.v}
    if not (problem.paged or problem.kv_format or has_aligned_tiles(problem)):
        return KvStorage(_DENSE, {}, views, {}, {})
    table = operands.block_table
    pages, _, page_size, _ = operands.k.shape if table else (1, 1, 1, 1)
    storage = KvStorage(
        (("KV_STORAGE", "attention/kv/cache.h"), ("KV_FORMAT", f"attention/kv/{_FORMATS[problem.kv_format]}.h")),
        {"kPaged": problem.paged},
        views,
        {"block_table": table},
        {
            "table_width": table.shape[1] if table else 0,
            "pages": pages,
            "page_size": page_size,
            "page_size_log2": page_size.bit_length() - 1 if page_size.bit_count() == 1 else -1,
        },
    )
    if problem.kv_format is None:
        return storage
    storage.constants["KvScale"] = operands.k_scales.dtype
    storage.views.update(k_scales=operands.k_scales, v_scales=operands.v_scales)
    if problem.kv_format == "fp8":
        storage.scalars.update(k_scale_axes=_axes_of(operands.k_scales), v_scale_axes=_axes_of(operands.v_scales))
        return storage
    storage.views.update(k_biases=operands.k_biases, v_biases=operands.v_biases)
    storage.constants.update(
        kKvBits=KV_BITS[problem.kv_format],
        kKeyGroup=problem.head_dim // operands.k_scales.shape[3],
        kValueGroup=problem.value_dim // operands.v_scales.shape[3],
        KeyWord=operands.k.dtype,
        ValueWord=operands.v.dtype,
    )
    return storage


def _axes_of(scales: Array) -> int:
    """A bit for each axis along which they are not broadcast."""
    return sum(1 << axis for axis, size in enumerate(scales.shape) if size > 1)

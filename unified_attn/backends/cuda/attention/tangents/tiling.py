"""The tiles of the kernels with tangents. They are chosen by registers and shared memory."""

from collections.abc import Set
from typing import NamedTuple

from .....dtypes import accumulator, itemsize
from .....integers import ceil_div
from .....problems import AttentionProblem
from ...device import Device

_WIDEST_ROW = 512  # bytes, on tensor cores: the smallest tiles then fit in 64 KB
_SLICE = 128  # columns of a result that one block sums there
_REGISTERS = 192  # for sums and scores. The rest hold operands and addresses
_WGMMA_REGISTERS = 224  # where operands stay in shared memory
_STATISTICS_BYTES = 32  # of a query


class Tiling(NamedTuple):
    rows: int  # the queries or keys that a block owns
    columns: int  # of the other side, in a step
    threads: int
    stages: int
    shared_bytes: int


def on_tensor_cores(problem: AttentionProblem, device: Device) -> bool:
    """All kernels of a call agree on it, so that they round the scores alike."""
    row = max(problem.head_dim, problem.value_dim) * itemsize(problem.dtype)
    return device.multiplies(problem.dtype) and row <= _WIDEST_ROW


def on_wgmma(problem: AttentionProblem, device: Device) -> bool:
    """Narrower heads would leave most of a panel empty, and float16's backward kernels would spill."""
    has_dtype = problem.dtype == "bfloat16" or (problem.dtype == "float16" and not problem.backward)
    return device.arch == 90 and has_dtype and 32 < max(problem.head_dim, problem.value_dim) <= _SLICE


def _summed(kernel: str, problem: AttentionProblem) -> tuple[int, ...]:
    """The columns of each of its sums."""
    both = problem.head_dim, problem.value_dim
    return {"forward": (problem.value_dim,) * 2, "queries": both, "keys": both}.get(kernel, ())


def slices(kernel: str, problem: AttentionProblem, device: Device) -> int:
    """The blocks that share the columns of a tile's results."""
    return ceil_div(max(_summed(kernel, problem), default=1), _SLICE) if on_tensor_cores(problem, device) else 1


def tiling_for(kernel: str, problem: AttentionProblem, tangents: Set[str], device: Device) -> Tiling:
    """`kernel` is the name of its source file."""
    if not on_tensor_cores(problem, device):
        return _simt_tiling(problem)
    wgmma = on_wgmma(problem, device)
    width, alignment = (64, 1024) if wgmma else (16, 128)
    dims = problem.head_dim, problem.value_dim
    head, value = (ceil_div(dim, width) * width * itemsize(problem.dtype) for dim in dims)

    def queries(count: int) -> int:
        statistics = ceil_div(_STATISTICS_BYTES * (1 if kernel == "statistics" else count), alignment) * alignment
        return count * head * (1 + ("tq" in tangents)) + (count * value + statistics) * problem.backward

    def keys(count: int) -> int:
        return count * (head * (1 + ("tk" in tangents)) + value * (1 + ("tv" in tangents)))

    own, walked = (keys, queries) if kernel == "keys" else (queries, keys)

    def tiling(rows: int, columns: int, stages: int) -> Tiling:
        sums = 4 * rows * (columns + 1) if kernel == "bias" else 0
        return Tiling(rows, columns, 2 * rows, stages, max(own(rows) + stages * walked(columns), sums))

    # More warps come first, as they share each tile that is fetched; then a second stage, and then longer steps.
    length = problem.kv_len if kernel == "keys" else problem.q_len
    candidates = (
        tiling(rows, columns, stages)
        for rows in (128, 64, 32, 16)
        if rows <= 64 or (kernel != "bias" and length > 64)
        for stages in ((1,) if kernel == "bias" else (2, 1))
        for columns in (64, 32, 16)
        if columns <= _longest_step(kernel, problem, _WGMMA_REGISTERS if wgmma else _REGISTERS)
    )
    return next(x for x in candidates if x.shared_bytes <= device.shared_bytes)


def _longest_step(kernel: str, problem: AttentionProblem, registers: int) -> int:
    """That leaves a thread registers for its sums. It has half of their columns, and half of a step's."""
    if kernel == "captured":  # which keeps the scores beside their gradients, and has long code for each
        return 16
    operands, sums = problem.operands, sum(min(dim, _SLICE) for dim in _summed(kernel, problem))
    has_options = operands.bias or problem.score_mod or problem.softcap or problem.dropout or operands.alibi_slopes
    per_score = (4 if problem.backward else 3) * (2 if problem.dtype == "float32" else 1) + 3 * bool(has_options)
    return max((2 * registers - sums) // per_score, 16)


def _simt_tiling(problem: AttentionProblem) -> Tiling:
    rows = 16 if problem.dtype == "float64" or max(problem.head_dim, problem.value_dim) > 256 else 32
    pitch = 64 * itemsize(accumulator(problem.dtype)) + 16  # as in `SimtProducts`
    return Tiling(rows, 64, 256, 1, (rows + 64) * pitch)

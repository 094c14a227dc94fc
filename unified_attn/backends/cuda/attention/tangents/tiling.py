"""The tiles of the kernels with tangents. They are chosen by registers and shared memory."""

from collections.abc import Set
from typing import Literal, NamedTuple

from .....dtypes import accumulator, itemsize
from .....integers import ceil_div
from .....problems import AttentionProblem
from ...device import Device

_WIDEST_ROW = 512  # bytes, on tensor cores: the smallest tiles then fit in 64 KB
_SLICE = 128  # columns of a result that one block sums there
_REGISTERS = 192  # for sums and scores. The rest hold operands and addresses
_WGMMA_REGISTERS = 224  # where operands stay in shared memory
_STATISTICS_BYTES = 32  # of a query
_NOTES_BYTES = 16  # of a token that is walked in f16x2

Form = Literal["plain", "mma", "hopper", "hopper-split"]  # of the tiles: SIMT, mma.sync, wgmma, and f16x2 on wgmma


class Tiling(NamedTuple):
    rows: int  # the queries or keys that a block owns
    columns: int  # of the other side, in a step
    threads: int
    stages: int
    shared_bytes: int


def form_for(problem: AttentionProblem, device: Device) -> Form:
    """All kernels of a call agree on it, so that they round the scores alike."""
    widest = max(problem.head_dim, problem.value_dim)
    if not device.multiplies(problem.dtype) or widest * itemsize(problem.dtype) > _WIDEST_ROW:
        return "plain"
    if device.arch != 90 or not 32 < widest <= _SLICE:  # narrower heads would leave most of a panel empty
        return "mma"
    if problem.dtype == "float32":
        return "hopper-split" if _suits_f16x2(problem) else "mma"
    return "mma" if problem.dtype == "float16" and problem.backward else "hopper"  # those kernels would spill


def _suits_f16x2(problem: AttentionProblem) -> bool:
    """Its passes pay where each element is used often. Sums over heads could not leave some heads to another form."""
    is_large = min(problem.head_dim, problem.value_dim) > 32 and min(problem.q_len, problem.kv_len) > 64
    return is_large and not problem.wants_dbias and not problem.wants_dcaptured


def _summed(kernel: str, problem: AttentionProblem) -> tuple[int, ...]:
    """The columns of each of its sums."""
    both = problem.head_dim, problem.value_dim
    return {"forward": (problem.value_dim,) * 2, "queries": both, "keys": both}.get(kernel, ())


def slices(kernel: str, problem: AttentionProblem, form: Form) -> int:
    """The blocks that share the columns of a tile's results."""
    return ceil_div(max(_summed(kernel, problem), default=1), _SLICE) if form != "plain" else 1


def tiling_for(kernel: str, problem: AttentionProblem, tangents: Set[str], form: Form, device: Device) -> Tiling:
    """`kernel` is the name of its source file."""
    if form == "plain":
        return _simt_tiling(problem)
    split = form == "hopper-split"
    width, alignment = (16, 128) if form == "mma" else (64, 1024)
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
        notes = ceil_div(stages * columns * _NOTES_BYTES, alignment) * alignment * split
        return Tiling(rows, columns, 2 * rows, stages, max(own(rows) + stages * walked(columns) + notes, sums))

    # More warps come first, as they share each tile that is fetched; then a second stage, and then longer steps.
    length = problem.kv_len if kernel == "keys" else problem.q_len
    shortest = 32 if split else 16  # with fewer, f16x2 would mostly wait for its left operands
    candidates = (
        tiling(rows, columns, stages)
        for rows in (128, 64, 32, 16)
        if rows <= 64 or (kernel != "bias" and length > 64)
        for stages in ((1,) if kernel == "bias" else (2,) if split and problem.backward else (2, 1))
        for columns in (64, 32, 16)
        if shortest <= columns <= max(_longest_step(kernel, problem, form), shortest)
    )
    return next(x for x in candidates if x.shared_bytes <= device.shared_bytes)


def _longest_step(kernel: str, problem: AttentionProblem, form: Form) -> int:
    """That leaves a thread registers for its sums. It has half of their columns, and half of a step's."""
    if kernel == "captured":  # which keeps the scores beside their gradients, and has long code for each
        return 16
    operands, sums = problem.operands, sum(min(dim, _SLICE) for dim in _summed(kernel, problem))
    has_options = operands.bias or problem.score_mod or problem.softcap or problem.dropout or operands.alibi_slopes
    per_score = (4 if problem.backward else 3) * (2 if problem.dtype == "float32" else 1) - (form == "hopper-split")
    registers = _REGISTERS if form == "mma" else _WGMMA_REGISTERS
    return (2 * registers - sums) // (per_score + 3 * bool(has_options))


def _simt_tiling(problem: AttentionProblem) -> Tiling:
    rows = 16 if problem.dtype == "float64" or max(problem.head_dim, problem.value_dim) > 256 else 32
    pitch = 64 * itemsize(accumulator(problem.dtype)) + 16  # as in `SimtProducts`
    return Tiling(rows, 64, 256, 1, (rows + 64) * pitch)

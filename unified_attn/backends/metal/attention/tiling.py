"""The tiles of attention's kernels. `metal/attention/common/fragment.h` explains the terms."""

from collections.abc import Set
from typing import NamedTuple

from ....errors import UnsupportedError
from ....integers import ceil_div
from ....problems import AttentionProblem
from ....tile_sizes import TileSizes, check_fit
from ..gpu import Gpu, TunedTile
from ..plan import LANES
from ..shader import Includes
from .decode import has_few_queries

MAX_THREADS = 256  # what a kernel may count on however many registers it takes
MAX_SHARED_BYTES = 32 * 1024
# By the bytes of an element. At 512, two float32 tiles of eight tokens are already more than threadgroup memory holds.
# 576 is the width of DeepSeek's latent attention; the forward kernel's rows would outgrow the registers soon after.
MAX_MATRIX_DIM = {4: 256, 2: 576}
MAX_TENSOR_DIM = 128  # a lane has half of a row, so the dkv kernel's take 192 registers even here

_MATRIX_ROWS, _TENSOR_ROWS = 8, 16
_TILE_ROWS = 32  # as in MLX's kernel: more would waste more on the diagonal and on short sequences
_SHARED_BYTES_PER_THREAD = 104  # MLX's kernel takes 76 at head dim 64 and 116 at 128. More would cost occupancy
_ROWS = (8, 16, 32, 64)
_COLUMNS = (8, 16, 32)
_FOLDERS = {"tensor": "tensor", "matrix": "simdgroup", "plain": "simt"}


class Budget(NamedTuple):
    resident_registers: int  # for the rows. Scores, addresses and the matrices in flight come on top
    columns: int


_ROOMY = Budget(64, 32)  # half of a thread's 128 registers
# On M1 and M2 a core holds 512 threads of up to 104 registers. The backward kernels have twice the scores in flight.
_TIGHT = Budget(48, 16)


class Tiling(NamedTuple):
    matrix: bool
    rows: int
    columns: int
    dim_slices: int  # SIMD groups that share a row's head dim
    tensors: bool = False  # the matrices are those of Metal 4's tensor operations

    @property
    def path(self) -> str:
        return "tensor" if self.tensors else "matrix" if self.matrix else "plain"

    @property
    def threads(self) -> int:
        simdgroup_rows = _TENSOR_ROWS if self.tensors else _MATRIX_ROWS if self.matrix else 1
        return self.rows // simdgroup_rows * self.dim_slices * LANES

    @property
    def includes(self) -> Includes:
        return (("TILE_PRODUCTS", f"attention/{_FOLDERS[self.path]}/{self.path}_tile.h"),)

    @property
    def constants(self) -> dict[str, bool | int]:
        return {
            "kMatrix": self.matrix,
            "kTensors": self.tensors,
            "kTileRows": self.rows,
            "kTileColumns": self.columns,
            "kDimSlices": self.dim_slices,
        }

    def padded(self, dim: int) -> int:
        step = 32 if self.tensors else 16 * self.dim_slices
        return ceil_div(dim, step) * step


_PLAIN = Tiling(matrix=False, rows=4, columns=LANES, dim_slices=1)
TENSOR_TILING = Tiling(matrix=True, rows=64, columns=32, dim_slices=1, tensors=True)  # as in MLX's kernel for M5


class Footprint(NamedTuple):
    """What a kernel on the matrix path keeps for each of its rows, and the tiles that pass by."""

    item_bytes: int
    operands: tuple[int, ...]  # the widths of its rows of inputs
    accumulators: tuple[int, ...]  # and of results
    tiles: tuple[int, ...]

    @classmethod
    def of(cls, kernel: str, dtype: str, head_dim: int, value_dim: int) -> "Footprint":
        both = head_dim, value_dim
        operands, accumulators = {
            "forward": ((head_dim,), (value_dim,)),
            "dq": (both, (head_dim,)),
            "dkv": (both, both),
            "dbias": (both, ()),
        }[kernel]
        return cls(4 if dtype == "float32" else 2, operands, accumulators, both)

    @classmethod
    def of_tangents(cls, kernel: str, dtype: str, head_dim: int, value_dim: int, given: Set[str]) -> "Footprint":
        """`given` names the tangents."""
        q, k = ((head_dim,) * (1 + (name in given)) for name in ("tq", "tk"))
        v = (value_dim,) * (1 + ("tv" in given))
        operands, accumulators = {
            "tout": (q, (value_dim, value_dim)),
            "statistics": ((*q, value_dim), ()),
            "tdq": ((*q, value_dim), (head_dim,)),
            "tdkv": (k + v, (head_dim, value_dim)),
            "tdbias": ((*q, value_dim), ()),
        }[kernel]
        return cls(4 if dtype == "float32" else 2, operands, accumulators, (head_dim, head_dim, value_dim))

    @property
    def fits_matrices(self) -> bool:
        return max(self.tiles) <= MAX_MATRIX_DIM[self.item_bytes]

    def operand_registers(self, tiling: Tiling) -> int:
        return sum(map(tiling.padded, self.operands)) * self.item_bytes // (16 * tiling.dim_slices)

    def accumulator_registers(self, tiling: Tiling) -> int:
        return sum(map(tiling.padded, self.accumulators)) // (4 * tiling.dim_slices)

    def shared_bytes(self, tiling: Tiling) -> int:
        """At least `sizeof(Shared)`, and within 64 bytes of it."""
        tiles = sum(tiling.columns * (tiling.padded(dim) * self.item_bytes + 16) for dim in self.tiles)
        partial_scores = 4 * tiling.dim_slices * tiling.rows * tiling.columns if tiling.dim_slices > 1 else 0
        return tiles + len(self.tiles) * partial_scores + 64


def choose(footprint: Footprint, rows: int = _TILE_ROWS, budget: Budget = _ROOMY) -> Tiling:
    """The fewest slices that fit in registers, and then the widest tile that leaves room for other threadgroups.

    A tile of few rows gets more slices, so that four SIMD groups still share the loading.
    """
    if not footprint.fits_matrices:
        return _PLAIN
    for dim_slices in (1, 2, 4):
        tiling = Tiling(True, min(rows, MAX_THREADS // LANES // dim_slices * _MATRIX_ROWS), _COLUMNS[0], dim_slices)
        registers = footprint.operand_registers(tiling) + footprint.accumulator_registers(tiling)
        if registers <= budget.resident_registers and tiling.threads >= 4 * LANES:
            break
    # Eight columns pay for a softmax step too often, so 16 are worth any memory that they fit in.
    budgets = {32: _SHARED_BYTES_PER_THREAD * tiling.threads, 16: MAX_SHARED_BYTES}
    wider = (tiling._replace(columns=columns) for columns in budgets if columns <= budget.columns)
    return next((x for x in wider if footprint.shared_bytes(x) <= budgets[x.columns]), tiling)


def _tuned(problem: AttentionProblem, gpu: Gpu) -> dict[str, TunedTile]:
    """By kernel."""
    kind = problem.dtype, problem.head_dim, problem.value_dim
    return {x.kernel: x for x in gpu.tiles if (x.dtype, x.head_dim, x.head_dim) == kind}


def suits_tensors(problem: AttentionProblem, gpu: Gpu) -> bool:
    """One answer for all kernels of both passes, which must find the same logits."""
    if problem.dtype == "float32" or max(problem.head_dim, problem.value_dim) > MAX_TENSOR_DIM:
        return False
    return not (has_few_queries(problem) or problem.invariant or problem.tiles or _tuned(problem, gpu))


def tiling_of(kernel: str, problem: AttentionProblem, gpu: Gpu) -> Tiling:
    if not gpu.has_matrices:
        if problem.tiles:
            raise UnsupportedError("tiles cannot be chosen on a GPU whose matrices failed their check: leave it out")
        return _PLAIN
    if gpu.has_tensors and suits_tensors(problem, gpu):
        return TENSOR_TILING
    footprint = Footprint.of(kernel, problem.dtype, problem.head_dim, problem.value_dim)
    if kernel == "forward" and problem.tiles:
        return _as_asked(footprint, choose(footprint), problem.tiles)
    if kernel == "forward" and problem.invariant:
        return _invariant(footprint, problem)
    if kernel == "forward" and has_few_queries(problem):
        return _for_few_queries(footprint, problem)
    default = default_tiling(kernel, footprint, gpu)
    if tuned := _tuned(problem, gpu).get(kernel):
        return _as_asked(footprint, default, TileSizes(tuned.rows, tuned.columns))
    return default


def default_tiling(kernel: str, footprint: Footprint, gpu: Gpu) -> Tiling:
    return choose(footprint, budget=_TIGHT if gpu.has_fixed_registers and kernel in ("dq", "dkv") else _ROOMY)


def tangent_tiling(kernel: str, problem: AttentionProblem, gpu: Gpu, given: Set[str]) -> Tiling:
    """Three of the widest tiles leave room for the partial scores of only eight rows."""
    if not gpu.has_matrices:
        return _PLAIN
    footprint = Footprint.of_tangents(kernel, problem.dtype, problem.head_dim, problem.value_dim, given)
    tiling = choose(footprint)
    fits = not tiling.matrix or footprint.shared_bytes(tiling) <= MAX_SHARED_BYTES
    return tiling if fits else choose(footprint, _MATRIX_ROWS)


def candidates(kernel: str, dtype: str, head_dim: int, gpu: Gpu) -> list[TunedTile]:
    """The tiles that fit, the default first. There are none on the plain path."""
    footprint = Footprint.of(kernel, dtype, head_dim, head_dim)
    default = default_tiling(kernel, footprint, gpu)
    others = (default._replace(rows=rows, columns=columns) for rows in _ROWS[1:] for columns in _COLUMNS)
    return [
        TunedTile(kernel, dtype, head_dim, x.rows, x.columns)
        for x in dict.fromkeys([default, *others])
        if x.matrix and x.threads <= MAX_THREADS and footprint.shared_bytes(x) <= MAX_SHARED_BYTES
    ]


def delta_tiling(problem: AttentionProblem, gpu: Gpu) -> Tiling:
    """Only the diagonal of a tile is wanted, so the tile is the smallest there is."""
    tiling = tiling_of("dq", problem, gpu)
    if tiling.tensors:
        return tiling._replace(rows=tiling.columns)
    if not tiling.matrix:
        return _PLAIN._replace(rows=1)
    return Tiling(True, _MATRIX_ROWS, _MATRIX_ROWS, dim_slices=1 if problem.value_dim <= 64 else 4)


def _for_few_queries(footprint: Footprint, problem: AttentionProblem) -> Tiling:
    rows = problem.group * problem.q_len
    return choose(footprint, next((size for size in _ROWS if rows <= size), _ROWS[-1]))


def _invariant(footprint: Footprint, problem: AttentionProblem) -> Tiling:
    """A row's bits depend on a tile's columns, and on neither its rows nor its slices."""
    default = choose(footprint)
    if not has_few_queries(problem):
        return default
    tiling = _for_few_queries(footprint, problem)._replace(columns=default.columns)
    return tiling if footprint.shared_bytes(tiling) <= MAX_SHARED_BYTES else default


def _as_asked(footprint: Footprint, default: Tiling, tiles: TileSizes) -> Tiling:
    tiling = default._replace(rows=tiles.block_q, columns=tiles.block_kv)
    if not tiling.matrix:
        widest = MAX_MATRIX_DIM[footprint.item_bytes]
        raise UnsupportedError(f"tiles cannot be chosen on Metal for head dims above {widest}: leave it out")
    check_fit(tiles, tiling.threads, footprint.shared_bytes(tiling), "an Apple GPU", MAX_SHARED_BYTES)
    rows = tuple(size for size in _ROWS if tiling._replace(rows=size).threads <= MAX_THREADS)
    if tiling.rows not in rows or tiling.columns not in _COLUMNS:
        choices = f"block_q in {rows} and block_kv in {_COLUMNS}"
        raise UnsupportedError(f"tiles on Metal must have {choices} for this dtype and head dim, got {tiles}")
    return tiling

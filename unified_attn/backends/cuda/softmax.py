"""Softmax on CUDA (`cuda/softmax.cu` and `softmax_staged.cu`): how a row is spread over threads."""

from typing import Any, NamedTuple

from ...dtypes import accumulator, itemsize
from ...integers import ceil_div, power_of_two_from
from ...problems import SoftmaxProblem, Spec, dense_strides
from .builder import PlanBuilder
from .compiler import Module
from .device import Device
from .packets import strides_of
from .plan import LaunchPlan, View
from .structs import Struct, strided

WARP = 32
_MAX_THREADS = 1024
SMALL_BLOCK = 128  # for teams within a warp; 256 is no faster
_LINE_BYTES = 128  # of the cache

LONGEST_STAGED = 1024  # rows that go through shared memory; at most WARP * _STAGED_ITEMS, and 0 for none
_STAGED_ITEMS = 32  # elements of a thread, at most. More than half as many keep enough bytes under way
_ITEM_STEP = 4  # their number is a multiple of this, so that nearby lengths share a kernel

WALK_FIELDS: dict[str, Any] = {  # those of `Params` that `cuda/row_walk.cuh` reads
    "x": strided("Element"),  # backward: the forward's result
    "dy": strided("Element"),
    "out": strided("Element"),
    "summaries": "Summary*",  # [rows, pieces], for two passes
    "rows": "i64",
    "length": "i64",
    "inner": "i64",
    "pieces": "u32",
    "alignment": "int",  # of ragged rows: packets of the result start at a multiple of this many elements
}
_PARAMS = Struct("Params", **WALK_FIELDS)
_STAGED_PARAMS = Struct("Params", x="const Element*", dy="const Element*", out="Element*", rows="i64", length="int")


class Layout(NamedTuple):
    """The names are those of the kernel."""

    width: int
    ragged: bool
    columns: int
    items: int
    team: int
    pieces: int = 1
    two_pass: bool = False

    @property
    def in_warp(self) -> bool:
        return self.team * self.columns <= WARP

    @property
    def threads(self) -> int:
        return SMALL_BLOCK if self.in_warp else self.team * self.columns

    @property
    def name(self) -> str:
        return "split" if self.two_pass else "cluster" if self.pieces > 1 else "warp" if self.in_warp else "block"

    def constants(self, dtype: str) -> dict[str, Any]:
        return {
            "Element": dtype,
            "WIDTH": self.width,
            "RAGGED": self.ragged,
            "COLUMNS": self.columns,
            "ITEMS": self.items,
            "TEAM": self.team if self.in_warp else 0,
            "CLUSTER": 1 if self.two_pass else self.pieces,
            "TWO_PASS": self.two_pass,
        }

    def alignment(self, dtype: str) -> int:
        """Whole cache lines for each warp, where the team has a thread for each element that this leaves over."""
        return _LINE_BYTES // itemsize(dtype) if self.team >= _LINE_BYTES else self.width


def _destination(problem: SoftmaxProblem) -> Spec:
    x = problem.operands.x
    return problem.operands.out or Spec(x.shape, x.dtype, dense_strides(x.shape))


def _access(problem: SoftmaxProblem) -> tuple[int, bool, int]:
    """The width, whether rows are ragged, and the columns."""
    x, width = problem.operands.x, 16 // itemsize(problem.dtype)
    _, length, inner = x.shape
    specs = [spec for spec in (x, problem.operands.dy, _destination(problem)) if spec]
    phases = {strides_of(spec)[0] % width for spec in specs}
    if inner == 1 and len(phases) == 1 and all(spec.aligned and strides_of(spec)[1] == 1 for spec in specs):
        ragged = phases != {0} or length % width != 0
        if not ragged or length >= WARP * width:  # else the team has too few threads for the edges
            return width, ragged, 1
    _, along, across = map(abs, strides_of(x))
    return 1, False, min(power_of_two_from(inner), WARP) if across <= along or length == 1 else 1


def choose(problem: SoftmaxProblem, device: Device) -> Layout:
    """The number of rows plays no part, so a row's result does not depend on the batch around it."""
    width, ragged, columns = _access(problem)
    packets = problem.operands.x.shape[1] // width
    # 32 of a thread's 64 registers hold data. float64's exp needs more of them for itself.
    cramped = problem.dtype == "float64" or (problem.backward and width > 1 and device.arch < 80)  # no stash
    most_items = 4 if cramped else 8 if width > 1 or problem.backward else 16
    lanes = WARP // columns
    if packets <= lanes * (4 if width > 1 else most_items):
        # Two packets a thread hide the latency. With more, a team's accesses no longer fill 32-byte sectors.
        fewest = 1 if width > 1 else min(4, power_of_two_from(packets))
        team = lanes if ragged else min(power_of_two_from(ceil_div(packets, 2 if width > 1 else 4)), lanes)
        return Layout(width, ragged, columns, max(power_of_two_from(ceil_div(packets, team)), fewest), team)

    def spread(items: int, pieces: int, two_pass: bool = False) -> Layout:
        team = max(ceil_div(packets, items * pieces * lanes), 2) * lanes
        return Layout(width, ragged, columns, items, team, pieces, two_pass)

    # Small blocks and few items come first: with many blocks on an SM, some keep memory busy while others reduce.
    usual = 4 if width > 1 else most_items
    for items, threads in ((usual, 256), (usual, 512), (usual, _MAX_THREADS), (most_items, _MAX_THREADS)):
        layout = spread(items, power_of_two_from(ceil_div(packets * columns, items * threads)))
        fits = _stash_bytes(problem, layout) < device.shared_bytes
        if fits and layout.pieces <= (min(device.cluster_blocks, 8) if device.arch >= 90 else 1):
            return layout
    return spread(usual, ceil_div(packets * columns, usual * 256), two_pass=True)


def _stash_bytes(problem: SoftmaxProblem, layout: Layout) -> int:
    """Registers have no room for eight packets of both y and dy."""
    return layout.threads * layout.items * 16 if problem.backward and layout.width > 1 and layout.items > 4 else 0


def _is_staged(problem: SoftmaxProblem) -> bool:
    """Whether rows are short, dense, and no whole packets. float64's accesses are wide enough one by one."""
    x, size = problem.operands.x, itemsize(problem.dtype)
    outer, length, inner = x.shape
    dense = (length if outer > 1 else 0, 1, 0)
    is_dense = all(strides_of(spec) == dense for spec in (x, problem.operands.dy, _destination(problem)) if spec)
    return is_dense and inner == 1 and size < 8 and length * size % 16 != 0 and length <= LONGEST_STAGED


def _staged_plan(problem: SoftmaxProblem, device: Device) -> LaunchPlan:
    rows, length, _ = shape = problem.operands.x.shape
    team = power_of_two_from(ceil_div(length, _STAGED_ITEMS))
    items = ceil_div(length, team * _ITEM_STEP) * _ITEM_STEP
    turns = _STAGED_ITEMS // items
    layout = {"THREADS": SMALL_BLOCK, "TEAM": team, "ITEMS": items, "SURE_ITEMS": items - _ITEM_STEP, "TURNS": turns}
    module = Module.of("softmax_staged.cu", _STAGED_PARAMS, Element=problem.dtype, BACKWARD=problem.backward, **layout)
    builder = PlanBuilder(problem.operands, 1, device)
    out = builder.destination(shape, problem.dtype)
    params = _STAGED_PARAMS(x=builder.operand("x"), dy=builder.operand("dy"), out=out, rows=rows, length=length)
    builder.kernel(module, "softmax_staged", ceil_div(rows, SMALL_BLOCK // team * turns), SMALL_BLOCK, [params])
    return builder.finish("softmax_staged", accumulator(problem.dtype))


def plan(problem: SoftmaxProblem, device: Device) -> LaunchPlan:
    if _is_staged(problem):
        return _staged_plan(problem, device)
    layout, specs, wide = choose(problem, device), problem.operands, accumulator(problem.dtype)
    outer, length, inner = specs.x.shape
    rows, threads, stash_bytes = outer * inner, layout.threads, _stash_bytes(problem, layout)
    constants = layout.constants(problem.dtype)
    module = Module.of("softmax.cu", _PARAMS, **constants, BACKWARD=problem.backward, STASH=stash_bytes > 0)
    builder = PlanBuilder(specs, 1, device)
    params = _PARAMS(
        x=View(builder.operand("x"), (*strides_of(specs.x), 0)),
        dy=View(builder.operand("dy"), (*strides_of(specs.dy or specs.x), 0)),
        out=View(builder.destination(specs.x.shape, problem.dtype), (*strides_of(_destination(problem)), 0)),
        summaries=builder.workspace((rows, layout.pieces, 2), wide) if layout.two_pass else None,
        rows=rows,
        length=length,
        inner=inner,
        pieces=layout.pieces,
        alignment=layout.alignment(problem.dtype),
    )

    blocks = ceil_div(rows, threads // layout.team) * layout.pieces
    if layout.two_pass:
        merging = ("merge_pieces", ceil_div(rows * WARP, SMALL_BLOCK), SMALL_BLOCK)
        kernels = [("summarise_pieces", blocks, threads), merging, ("finish_pieces", blocks, threads)]
    else:
        kernels = [("softmax_in_clusters" if layout.pieces > 1 else "softmax", blocks, threads)]
    for kernel in kernels:
        builder.kernel(module, *kernel, [params], stash_bytes)
    return builder.finish(f"softmax_{layout.name}", wide)

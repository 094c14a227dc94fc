"""A problem as nodes of a lazy graph, each a wrapped kernel that reads arrays and makes new ones. It needs no GPU.

MLX orders its kernels only by which one made the arrays that another reads. So each node reads the scratch array of
the one before. The first makes the workspaces, which later ones write to as inputs, and which nothing else ever sees.
A result is the output of the only kernel that touches it. If several do, it is a workspace, and a last node copies it.
"""

import dataclasses
import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...dtypes import itemsize
from ...errors import UnsupportedError
from ...integers import ceil_div
from ...problems import SCALAR, Problem, Spec, dense_strides
from .compiler import Module
from .device import Device
from .plan import Clear, Kernel, LaunchPlan, NewArray, TensorMap
from .planning import plan_for
from .structs import Argument, Array, Struct
from .wrappers import SCRATCH, Buffer, Compiled, Source, StridesOf, Wrapper, spare_strides, wrap

Encode = Callable[[TensorMap], bytes]

_ROWS = ("q", "k", "v", "out", "dout", "tq", "tk", "tv", "x", "dy")  # with four axes, these may have any strides
_STRIDE_LIMIT = 2**30  # as in operands.cuh
_THREADS, _BLOCKS_PER_SM = 512, 2
_MOVE = Struct("Move", **{"from": "const u8*"}, to="u8*", bytes="i64")
_ROWS_MOVE = Struct(
    "RowsMove",
    **{"from": "u8*"},
    to="u8*",
    bytes="i64",
    strides="const i64*",
    dense=Array("i64", 3),
    element_shift="int",
)


class Node(NamedTuple):
    wrapper: Wrapper
    grid: tuple[int, ...]
    threads: int
    shared_bytes: int


class Step(NamedTuple):
    node: Node
    compiled: Compiled
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer | None, ...]  # None stands in for a result that the kernel does not touch


class Graph(NamedTuple):
    plan: LaunchPlan
    rows: tuple[int, ...]  # the operands that are passed with their strides
    dense: tuple[int, ...]  # those that must be made row-major first
    steps: tuple[Step, ...]
    nbytes: dict[Buffer, int]  # of the spares and workspaces
    results: tuple[Buffer | None, ...]


def _nbytes(x: Spec | NewArray) -> int:
    return math.prod(x.shape) * itemsize(x.dtype)


def _with_specs(problem: Any, specs: dict[int, Spec]) -> Any:
    """Every other array becomes dense."""
    operands = [
        specs.get(slot) or (x if x in (None, SCALAR) else Spec(x.shape, x.dtype, dense_strides(x.shape)))
        for slot, x in enumerate(problem.operands)
    ]
    inner = {"attention": _with_specs(problem.attention, specs)} if hasattr(problem, "attention") else {}
    return dataclasses.replace(problem, operands=problem.operands._make(operands), **inner)


def _may_have_any_strides(name: str, spec: Spec | None) -> bool:
    if name not in _ROWS or not spec or len(spec.shape) != 4:
        return False
    return spec.shape[3] * itemsize(spec.dtype) % 16 == 0 and math.prod(spec.shape[1:]) < _STRIDE_LIMIT // 2


def _padded(spec: Spec) -> Spec:
    """Each stride is an odd number of vectors, and follows from no other."""
    vector = 16 // itemsize(spec.dtype)
    strides, span = [1] * 4, spec.shape[3] // vector
    for axis in (2, 1, 0):
        strides[axis] = (span + 1 | 1) * vector
        span = (span + 1 | 1) * spec.shape[axis]
    return spec._replace(strides=tuple(strides))


def _widest(spec: Spec, slot: int) -> Spec:
    """Its strides are near the limit, rise from axis to axis, and differ from those of the other operands."""
    vector = 16 // itemsize(spec.dtype)
    return spec._replace(strides=(*(_STRIDE_LIMIT - (6 * slot + n) * vector for n in (5, 3, 1)), 1))


def _planned(problem: Problem, device: Device, rows: dict[int, Spec], encode: Encode) -> tuple[LaunchPlan, list[Node]]:
    plan = plan_for(_with_specs(problem, rows), device)
    return plan, [_node(kernel, rows, encode) for kernel in plan.kernels]


def _node(kernel: Kernel, rows: dict[int, Spec], encode: Encode, more: Sequence[Buffer] = ()) -> Node:
    return Node(wrap(kernel, rows, encode, more), kernel.grid, kernel.threads, kernel.shared_bytes)


def _for_any_strides(problem: Any, device: Device, encode: Encode) -> tuple[dict[int, Spec], LaunchPlan, list[Node]]:
    """Strides are left to the device if the planner only passes them on: if very different ones give the same nodes."""
    named = enumerate(zip(problem.operands._fields, problem.operands, strict=True))
    if specs := {slot: spec for slot, (name, spec) in named if _may_have_any_strides(name, spec)}:
        near = {slot: _padded(spec) for slot, spec in specs.items()}
        far = {slot: _widest(spec, slot) for slot, spec in specs.items()}
        try:
            (plan, nodes), (other, others) = (_planned(problem, device, rows, encode) for rows in (near, far))
            if (nodes, plan.workspaces, plan.results) == (others, other.workspaces, other.results):
                return near, plan, nodes
        except struct.error:  # a stride went into 32 bits
            pass
    return {}, *_planned(problem, device, {}, encode)


@functools.cache
def _moves_struct(*counts: int) -> Struct:
    kinds = {"workspaces": _MOVE, "dense": _MOVE, "rows": _ROWS_MOVE, "results": _MOVE}
    return Struct("Moves", **{name: Array(kinds[name], count) for name, count in zip(kinds, counts, strict=True)})


def _moving(device: Device, workspaces: Any = (), dense: Any = (), rows: Any = (), results: Any = ()) -> Kernel:
    """Each move starts with its source, target and bytes."""
    moves = workspaces, dense, rows, results
    kind, counts = _moves_struct(*map(len, moves)), zip(("WORKSPACES", "DENSE", "ROWS", "RESULTS"), moves, strict=True)
    module = Module.of("move_arrays.cu", kind, THREADS=_THREADS, **{name: len(x) for name, x in counts})
    most = max(move[2] for some in moves for move in some)
    blocks = min(ceil_div(most, 16 * _THREADS), _BLOCKS_PER_SM * device.sms)
    return Kernel(module, "move_arrays", (blocks,), _THREADS, (Argument(kind, moves),))


def _first_kernel(specs: Any, plan: LaunchPlan, rows: dict[int, Spec], dense: list[int], device: Device) -> Kernel:
    def to_spare(slot: int) -> tuple[Any, ...]:
        return Buffer("given", slot), Buffer("spare", slot), _nbytes(specs[slot])

    cleared = [step.workspace for step in plan.steps if isinstance(step, Clear)]
    return _moving(
        device,
        [(None, workspace, plan.workspaces[workspace.index]) for workspace in cleared],
        [to_spare(slot) for slot in dense],
        [
            (*to_spare(slot), StridesOf(slot), spare_strides(spec), itemsize(spec.dtype).bit_length() - 1)
            for slot, spec in rows.items()
        ],
    )


def _touched_results(node: Node, compiled: Compiled) -> set[int]:
    return {x.key for n, x in enumerate(node.wrapper.buffers) if x.kind == "result" and n in compiled.read}


def _step(node: Node, compiled: Compiled, makes: Callable[[Buffer], bool]) -> Step:
    buffers = node.wrapper.buffers
    first = next(n for n, x in enumerate(buffers) if x == SCRATCH or makes(x))
    return Step(node, compiled, buffers[:first], buffers[first:])


def graph_for(
    problem: Problem, device: Device, encode: Encode, compile_all: Callable[[list[Source]], list[Compiled]]
) -> Graph:
    try:
        rows, plan, nodes = _for_any_strides(problem, device, encode)
    except struct.error as error:
        raise UnsupportedError(f"the arrays are too large for one CUDA launch ({error})") from None
    specs: Any = problem.operands
    dense = sorted({x.key for node in nodes for x in node.wrapper.buffers if x.kind == "given"} - set(rows))
    compiled = compile_all([node.wrapper.source for node in nodes])
    touched = list(map(_touched_results, nodes, compiled))

    # A wrapper's pointers are inputs up to some point, so the results before a shared one go the same way.
    wanted = {slot: x for slot, x in enumerate(plan.results) if isinstance(x, NewArray)}
    last_shared = max((slot for slot in wanted if sum(slot in some for some in touched) != 1), default=-1)
    shared = {slot: _nbytes(x) for slot, x in wanted.items() if slot <= last_shared}
    nbytes = {Buffer("spare", slot): _nbytes(specs[slot]) for slot in (*rows, *dense)}
    nbytes |= {Buffer("workspace", index): size for index, size in enumerate(plan.workspaces)}
    nbytes |= {Buffer("result", slot): size for slot, size in shared.items()}

    ends = [_node(_first_kernel(specs, plan, rows, dense, device), rows, encode, list(nbytes))]
    if shared:
        copies = [(Buffer("result", slot), Buffer("copy", slot), size) for slot, size in shared.items()]
        ends.append(_node(_moving(device, results=copies), rows, encode))
    first, *last = zip(ends, compile_all([node.wrapper.source for node in ends]), strict=True)

    steps = [_step(*first, nbytes.__contains__)]
    for node, code, own in zip(nodes, compiled, touched, strict=True):
        step = _step(node, code, lambda x: x.kind == "result" and x.key not in shared)
        outputs = [None if x and x.kind == "result" and x.key not in own else x for x in step.outputs]
        steps.append(step._replace(outputs=tuple(outputs)))
    steps += [_step(*end, lambda x: x.kind == "copy") for end in last]
    results = [Buffer("copy" if n in shared else "result", n) if x else None for n, x in enumerate(plan.results)]
    return Graph(plan, tuple(rows), tuple(dense), tuple(steps), nbytes, tuple(results))

"""Runs a compiled shader on memory of this process."""

import contextlib
import ctypes
import functools
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from . import toolchain
from .compiler import MAX_BUFFERS, Shader
from .errors import KernelError

MAX_THREADS = 1024

# In the order of `Attribute` in runtime/runtime.cpp.
ATTRIBUTES = (
    "thread_position_in_grid",
    "thread_position_in_threadgroup",
    "threadgroup_position_in_grid",
    "threads_per_threadgroup",
    "threadgroups_per_grid",
    "threads_per_grid",
    "thread_index_in_threadgroup",
    "thread_index_in_simdgroup",
    "threads_per_simdgroup",
    "simdgroup_index_in_threadgroup",
    "simdgroups_per_threadgroup",
)

_one_at_a_time = threading.Lock()
_tallies = []
_commits = 0


@dataclass(frozen=True)
class Work:
    """What one dispatch did."""

    name: str
    threads: int  # in a threadgroup
    threadgroup_bytes: int
    multiplies: int  # of 8 x 8 matrices
    tensor_multiplies: int  # of 16 x 16 by 16 x 32
    bytes_read: dict[str, int]  # from each buffer, by all threads
    command_buffer: int  # launches with different numbers are sure to be in different ones


def commit() -> None:
    """The library has ended its command buffer."""
    global _commits
    _commits += 1


@contextlib.contextmanager
def other_matrix_layout() -> Iterator[None]:
    """As a GPU whose lanes hold other elements of a matrix than today's do."""
    _runtime().standin_use_other_layout(True)
    try:
        yield
    finally:
        _runtime().standin_use_other_layout(False)


@contextlib.contextmanager
def other_tensor_layout() -> Iterator[None]:
    """As a GPU whose lanes hold other elements of a cooperative tensor than M5's do."""
    _runtime().standin_use_other_tensor_layout(True)
    try:
        yield
    finally:
        _runtime().standin_use_other_tensor_layout(False)


@contextlib.contextmanager
def counted() -> Iterator[list[Work]]:
    """The work of each dispatch that runs in the block."""
    _tallies.append([])
    try:
        yield _tallies[-1]
    finally:
        _tallies.pop()


@dataclass(frozen=True)
class Memory:
    """The elements that a kernel may reach through one buffer."""

    address: int
    item_bytes: int
    shape: Sequence[int]
    strides: Sequence[int]  # in elements
    initialised: bool = True  # if not, the kernel has to write all of it, and may read only what it wrote
    offset: int = 0  # in bytes, of `address` in its allocation
    owner: object = None

    @classmethod
    def of(cls, array: np.ndarray, *, initialised: bool = True) -> "Memory":
        strides = [stride // array.itemsize for stride in array.strides]
        return cls(array.ctypes.data, array.itemsize, array.shape, strides, initialised, owner=array)

    @property
    def extent(self) -> tuple[int, int]:
        if 0 in self.shape:
            return 0, 0
        reaches = [(size - 1) * stride * self.item_bytes for size, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + self.item_bytes


class _Buffer(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_long) for name in ("begin", "end", "offset")),
        *((name, ctypes.c_int) for name in ("item_bytes", "space", "writable", "initialised")),
    )


class _Dispatch(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("parameters", ctypes.POINTER(ctypes.c_int)),
        ("buffers", ctypes.POINTER(_Buffer)),
        *((name, ctypes.c_int) for name in ("parameter_count", "buffer_count")),
        *((name, ctypes.c_uint * 3) for name in ("grid", "threadgroup")),
        *((name, ctypes.c_long) for name in ("multiplies", "tensor_multiplies", "threadgroup_bytes")),
        ("bytes_read", ctypes.c_long * MAX_BUFFERS),
    )


@functools.cache
def _runtime() -> ctypes.CDLL:
    def build(library: Path) -> None:
        source, object_file = toolchain.HERE / "runtime" / "runtime.cpp", library.with_suffix(".o")
        toolchain.clang(*toolchain.FREESTANDING, "-std=c++17", "-O2", "-c", source, "-o", object_file)
        toolchain.link(object_file, library)

    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)
    key = toolchain.fingerprint("runtime/runtime.cpp", "runtime/*.h", "include/standin_calls.h")
    runtime = ctypes.CDLL(str(toolchain.cached(key, build)), ctypes.RTLD_GLOBAL)
    runtime.standin_dispatch.restype = ctypes.c_char_p
    return runtime


@functools.cache
def _entry(library: Path) -> int | None:
    return ctypes.cast(ctypes.CDLL(str(library)).standin_entry, ctypes.c_void_p).value


def check_launch(grid: Sequence[int], threadgroup: Sequence[int]) -> None:
    if math.prod(threadgroup) > MAX_THREADS:
        raise KernelError(f"a threadgroup of {math.prod(threadgroup)} threads, and the limit is {MAX_THREADS}")
    if min(*grid, *threadgroup) < 1 or max(grid) >= 2**32:
        raise KernelError(f"Metal cannot launch the grid {tuple(grid)} in threadgroups of {tuple(threadgroup)}")


def dispatch(shader: Shader, memories: Sequence[Memory], grid: Sequence[int], threadgroup: Sequence[int]) -> None:
    """Run `grid` threads, with one memory for each buffer of the kernel."""
    check_launch(grid, threadgroup)
    buffers = []
    for parameter, memory in zip(shader.buffers, memories, strict=True):
        words = parameter.declaration.split()
        space, writable = 2 if "constant" in words else 1, not {"const", "constant"} & set(words)
        layout = (memory.address, *memory.extent, memory.offset, memory.item_bytes)
        buffers.append(_Buffer(parameter.name.encode(), *layout, space, writable, memory.initialised))
    slots = iter(range(len(ATTRIBUTES), len(ATTRIBUTES) + len(buffers)))
    parameters = [next(slots) if p.attribute == "buffer" else ATTRIBUTES.index(p.attribute) for p in shader.parameters]
    with _one_at_a_time:
        runtime = _runtime()
        launch = _Dispatch(
            _entry(shader.library),
            (ctypes.c_int * len(parameters))(*parameters),
            (_Buffer * len(buffers))(*buffers),
            len(parameters),
            len(buffers),
            (*grid, 1, 1)[:3],
            (*threadgroup, 1, 1)[:3],
        )
        error = runtime.standin_dispatch(ctypes.byref(launch))
    if error:
        raise KernelError(f"{error.decode()} in {shader.name}")
    for tally in _tallies:
        reads = {parameter.name: count for parameter, count in zip(shader.buffers, launch.bytes_read, strict=False)}
        threads, products = math.prod(threadgroup), (launch.multiplies, launch.tensor_multiplies)
        tally.append(Work(shader.name, threads, launch.threadgroup_bytes, *products, reads, _commits))

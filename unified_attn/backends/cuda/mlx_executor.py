"""Runs a plan on MLX's arrays, through `mx.fast.precompiled_cuda_kernel`, which only adds a node to the lazy graph."""

import ctypes
import functools
import operator
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np
from cuda.bindings import driver as cu

from ...arrays.mlx import current_gpu, gpu_index
from ...errors import UnsupportedError
from ...integers import ceil_div
from ...problems import Problem
from ..base import Launch
from . import driver, entry_points, wrappers
from .argument_block import WORD, ArgumentBlock, new_words
from .device import as_forced
from .driver import checked
from .nodes import Graph, Step, graph_for
from .plan import NewArray, TensorMap
from .structs import aligned
from .threads import map_in_threads
from .wrappers import EARLIER, SCRATCH, Buffer, Compiled, Source

_Arrays = dict[Buffer | None, Any]

_SOME_ADDRESS: Any = 2**32
_ROW_WORDS = 32  # of an array of bytes, which may have more of those than an axis can
_UNASKED_SHARED_BYTES = 48 * 1024  # that a block gets without asking for more
_MLX_ASKS_FROM = 48001  # dynamic bytes

_compiled: dict[tuple[int, int, Source], Compiled] = {}  # by the GPU's architecture, the one it poses as, and source
_compiling = threading.Lock()


def prepare(problem: Problem) -> Launch:
    index = gpu_index()
    whole = driver.describe(index)
    # MLX updates a CUDA graph with any other of the same shape, which goes wrong if a node's cluster differs.
    device = as_forced(replace(whole, cluster_blocks=1))
    compile_all = functools.partial(_compile_all, whole.arch, device.arch)
    graph = graph_for(problem, device, functools.partial(_encoded, index), compile_all)
    plan = graph.plan
    return Launch(
        _runner(graph, problem), plan.kernel, plan.accumulator, sum(graph.nbytes.values()), plan.deterministic
    )


def _compile_all(target: int, arch: int, sources: list[Source]) -> list[Compiled]:
    with _compiling:
        if missing := list({source for source in sources if (target, arch, source) not in _compiled}):
            found = map_in_threads(lambda source: wrappers.compiled(source, arch, target), missing)
            _compiled.update({(target, arch, source): x for source, x in zip(missing, found, strict=True)})
    return [_compiled[target, arch, source] for source in sources]


@functools.cache
def _context(index: int) -> Any:
    return checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(index))))


@functools.lru_cache(64)
def _encoded(index: int, tensor_map: TensorMap) -> bytes:
    """With an address that the wrapper replaces."""
    block = ArgumentBlock()
    block.place(entry_points.map_config(tensor_map._replace(address=_SOME_ADDRESS)))
    memory = new_words(block.size // WORD)
    memoryview(memory).cast("B")[:] = block.contents()
    encoded = entry_points.EncodedMap(memory, 0)
    checked(cu.cuCtxPushCurrent(_context(index)))
    try:
        if status := encoded.encode():
            raise driver.error(status)
    finally:
        checked(cu.cuCtxPopCurrent())
    return ctypes.string_at(encoded.host_address, wrappers.MAP_BYTES)


@functools.cache
def _strides_kernel(count: int) -> Any:
    """Only a kernel that MLX compiles itself is told strides."""
    names = [f"x{n}" for n in range(count)]
    source = "".join(f"found[{4 * n + axis}] = x{n}_strides[{axis}];" for n in range(count) for axis in range(4))
    return mx.fast.cuda_kernel(f"unified_attn_strides_{count}", names, ["found"], source, ensure_row_contiguous=False)


def _strides(arrays: list[Any], gpu: Any) -> Any:
    (found,) = _strides_kernel(len(arrays))(
        inputs=arrays,
        output_shapes=[(len(arrays), 4)],
        output_dtypes=[mx.int64],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
        stream=gpu,
    )
    return found


@functools.lru_cache(64)
def _table(contents: bytes) -> Any:
    return mx.array(np.frombuffer(contents, np.uint8))


def _dtype(name: str) -> Any:
    """MLX lets no float64 onto the GPU, so its bits go there as integers."""
    return {"bool": mx.bool_, "float64": mx.uint64}.get(name) or getattr(mx, name)


def _bytes_layout(nbytes: int) -> tuple[tuple[int, ...], Any]:
    """Sizes come in eight steps to a doubling, so that MLX can reuse them while a cache grows."""
    rows = max(ceil_div(nbytes, 8 * _ROW_WORDS), 1)
    return (aligned(rows, 1 << max(rows.bit_length() - 4, 0)), _ROW_WORDS), mx.uint64


def _result_layout(result: NewArray) -> tuple[tuple[int, ...], Any]:
    shape = result.shape
    return (*shape[:-3], shape[-2], shape[-3], shape[-1]) if result.token_major else shape, _dtype(result.dtype)


@functools.lru_cache(256)
def _code(cubin: bytes, shared_bytes: int) -> bytes:
    """MLX loads equal bytes once, and allows the kernel only the shared memory of its first launch."""
    return cubin + shared_bytes.to_bytes(8, "big")


def _launcher(graph: Graph, step: Step) -> Callable[[_Arrays, Sequence[Any], Any], None]:
    (wrapper, blocks, threads, shared_bytes), compiled = step.node, step.compiled
    grid = (blocks[0] * threads, *blocks[1:], 1, 1)[:3]
    if grid[0] + threads > 2**31:
        raise UnsupportedError(f"the arrays are too large for one launch from MLX, which would have {grid[0]} threads")
    if shared_bytes and shared_bytes + compiled.static_shared_bytes > _UNASKED_SHARED_BYTES:
        shared_bytes = max(shared_bytes, _MLX_ASKS_FROM)

    def layout(buffer: Buffer | None) -> tuple[tuple[int, ...], Any]:
        if buffer is None or buffer == SCRATCH:
            return _bytes_layout(wrapper.scratch_bytes if buffer else 0)
        if buffer in graph.nbytes:
            return _bytes_layout(graph.nbytes[buffer])
        result = graph.plan.results[buffer.key]
        assert isinstance(result, NewArray)
        return _result_layout(result)

    shapes, dtypes = zip(*map(layout, step.outputs), strict=True)
    inputs_of = operator.itemgetter(*step.inputs)  # which are at least two
    add_node = functools.partial(
        mx.fast.precompiled_cuda_kernel,
        name=compiled.name,
        compiled_source=_code(compiled.cubin, shared_bytes),
        output_shapes=shapes,
        output_dtypes=dtypes,
        grid=grid,
        threadgroup=(threads, 1, 1),
        shared_memory=shared_bytes,
    )

    def launch(arrays: _Arrays, operands: Sequence[Any], gpu: Any) -> None:
        words: Any = wrapper.words
        if wrapper.scalars:
            words = list(words)
            for first, code, slot in wrapper.scalars:
                value = wrappers.words_of(code, operands[slot])
                words[first : first + len(value)] = value
        outputs = add_node(inputs=inputs_of(arrays), scalars=words, stream=gpu)
        arrays.update(zip(step.outputs, outputs, strict=True))
        arrays[EARLIER] = outputs[-1]

    return launch


def _runner(graph: Graph, problem: Any) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    launchers = [_launcher(graph, step) for step in graph.steps]
    tables: _Arrays = {x: _table(x.key) for step in graph.steps for x in step.inputs if x.kind == "table"}
    given = {slot: Buffer("given", slot) for slot in (*graph.rows, *graph.dense)}
    doubles = {slot for slot in given if problem.operands[slot].dtype == "float64"}
    results = list(zip(graph.results, graph.plan.results, strict=True))

    def run(operands: Sequence[Any]) -> tuple[Any, ...]:
        gpu, arrays = current_gpu(), tables.copy()
        for slot, buffer in given.items():
            x = mx.view(operands[slot], mx.uint64, stream=mx.cpu) if slot in doubles else operands[slot]
            arrays[buffer] = arrays[EARLIER] = x if slot in graph.rows else mx.contiguous(x, stream=gpu)
        if graph.rows:
            arrays[Buffer("strides")] = _strides([arrays[given[slot]] for slot in graph.rows], gpu)
        for launch in launchers:
            launch(arrays, operands, gpu)
        return tuple([buffer and _as_planned(arrays[buffer], result, gpu) for buffer, result in results])

    return run


def _as_planned(x: Any, result: Any, gpu: Any) -> Any:
    x = mx.swapaxes(x, -3, -2, stream=gpu) if result.token_major else x
    return mx.view(x, mx.float64, stream=mx.cpu) if result.dtype == "float64" else x

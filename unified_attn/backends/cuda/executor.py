"""Runs a launch plan on arrays that have addresses, through the driver."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...arrays import Library
from ..base import Allocators
from . import driver, entry_points
from .argument_block import WORD, ArgumentBlock, new_words
from .entry_points import EncodedMap
from .plan import Clear, LaunchPlan, TensorMap


class Loaded(NamedTuple):
    """A plan that is ready to run. Plans that have the same steps can share the executor."""

    executor: "Executor"
    contents: bytes  # of the argument block
    workspace_bytes: int
    workspaces: tuple[tuple[int, int], ...]  # a word of the block, and the offset in the allocation that goes there


def load(plan: LaunchPlan, library: Library, arch: int) -> Loaded:
    """A context of the library's GPU must be current."""
    block = ArgumentBlock()  # which is not kept: its numbers may be traced
    executor = Executor(plan, block, driver.load(library.index, arch, plan.kernels), library)
    offsets = plan.workspace_offsets
    workspaces = tuple((word, offsets[index]) for word, index in block.workspaces)
    return Loaded(executor, block.contents(), plan.workspace_bytes, workspaces)


class Executor:
    """The steps of a plan, bound to the driver. It owns no device memory: each call allocates results and workspace."""

    def __init__(self, plan: LaunchPlan, block: ArgumentBlock, functions: list[int], library: Library) -> None:
        self._library = library
        self._lock = threading.Lock()  # calls share the block, which the driver has copied by the time that it returns
        self._contents: bytes | None = None  # that the block and the tensor maps hold
        self._workspace: tuple[int, Any] = (0, None)  # the latest size, and its allocator

        maps: list[TensorMap] = []
        for argument in (argument for kernel in plan.kernels for argument in kernel.arguments):
            if not isinstance(argument, TensorMap):
                block.place(argument)
            elif argument not in maps:
                maps.append(argument)
        map_configs = [block.place(entry_points.map_config(tensor_map)) for tensor_map in maps]
        configs = [
            block.place(
                entry_points.clear_config(step.workspace, plan.workspaces[step.workspace.index])
                if isinstance(step, Clear)
                else entry_points.launch_config(step)
            )
            for step in plan.steps
        ]

        memory = new_words(block.size // WORD)
        self._bytes = memoryview(memory).cast("B")
        self._words = self._bytes.cast("Q")
        self._places = block.streams, block.operands, block.results, block.scalars
        self._maps = [EncodedMap(memory, config) for config in map_configs]

        def host_address(argument: Any) -> int:
            if isinstance(argument, TensorMap):
                return self._maps[maps.index(argument)].host_address
            return ctypes.addressof(memory) + block.place(argument)

        self._steps = [
            entry_points.clear(memory, config)
            if isinstance(step, Clear)
            else entry_points.launch(memory, config, functions.pop(0), list(map(host_address, step.arguments)))
            for step, config in zip(plan.steps, configs, strict=True)
        ]

    def run(self, loaded: Loaded, allocators: Allocators, operands: Sequence[Any], stream: int) -> tuple[Any, ...]:
        _, contents, nbytes, workspaces = loaded
        address, words = self._library.address, self._words
        stream_words, operand_words, result_words, scalars = self._places
        results = []
        for allocate in allocators:  # a comprehension would cost a frame
            results.append(allocate and allocate())
        if nbytes:
            known, new_workspace = self._workspace
            if nbytes != known:
                _, new_workspace = self._workspace = nbytes, self._library.allocator((nbytes,), "uint8")
            workspace = new_workspace()  # freed on return: both allocators reuse memory in stream order
            start = address(workspace)
        with self._lock:
            if resized := contents != self._contents:
                self._contents = None
                self._bytes[:] = contents
            for word in stream_words:
                words[word] = stream
            for word, slot in operand_words:
                words[word] = address(operands[slot])
            for word, slot in result_words:
                words[word] = address(results[slot])
            for word, offset in workspaces:
                words[word] = start + offset
            for code, offset, slot in scalars:
                struct.pack_into(code, self._bytes, offset, operands[slot])
            for tensor_map in self._maps:
                wanted = tensor_map.wanted.value
                if resized or wanted != tensor_map.address:
                    tensor_map.address = None
                    if status := tensor_map.encode() if resized else tensor_map.move():
                        raise driver.error(status)
                    tensor_map.address = wanted
            self._contents = contents
            for step in self._steps:
                if status := step():
                    raise driver.error(status)
        return tuple(results)

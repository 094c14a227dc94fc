"""Runs a launch plan on arrays that have addresses, through the driver."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...arrays import Library
from ...errors import UnsupportedError
from ..base import Allocators
from . import driver, entry_points
from .argument_block import WORD, ArgumentBlock, new_words
from .entry_points import EncodedMap
from .plan import Clear, LaunchPlan, TensorMap

Start = Callable[[Sequence[Any], int], tuple[Any, ...]]  # (operands, stream) -> results


class Sizes(NamedTuple):
    """All that differs between plans with the same steps."""

    numbers: tuple[Any, ...]  # of the argument block
    workspace_bytes: int
    workspaces: tuple[tuple[int, int], ...]  # a word of the block, and the offset in the allocation that goes there


class Executor:
    """The steps of a plan, loaded on a GPU. It owns no device memory: each call allocates results and workspace."""

    def __init__(self, plan: LaunchPlan, block: ArgumentBlock, functions: list[int], library: Library) -> None:
        self._library = library
        self._lock = threading.Lock()  # calls share the block, which the driver has copied by the time that it returns
        self._packed: tuple[Any, ...] | None = None  # the numbers that the block and the tensor maps hold
        self._workspace: tuple[int, Callable[[], Any] | None] = (0, None)  # the latest size, and its allocator
        self._bind(plan, block, functions)

    @classmethod
    def load(cls, plan: LaunchPlan, library: Library, arch: int) -> tuple["Executor", Sizes]:
        """A context of the library's GPU must be current."""
        block = ArgumentBlock()  # which is not kept: its numbers may be traced
        executor = cls(plan, block, driver.load(library.index, arch, plan.kernels), library)
        offsets = plan.workspace_offsets
        workspaces = tuple((word, offsets[index]) for word, index in block.workspaces)
        return executor, Sizes(tuple(block.numbers), plan.workspace_bytes, workspaces)

    def _bind(self, plan: LaunchPlan, block: ArgumentBlock, functions: list[int]) -> None:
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

        self._memory = memory = new_words(block.size // WORD)
        self._words = memoryview(memory).cast("B").cast("Q")
        self._pack = functools.partial(block.format.pack_into, memory, 0)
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

    def start_for(self, sizes: Sizes, allocators: Allocators) -> Start:
        numbers, nbytes, workspaces = sizes
        known, new_workspace = self._workspace
        if nbytes != known:
            new_workspace = self._library.allocator((nbytes,), "uint8")
            self._workspace = nbytes, new_workspace
        return functools.partial(self._run, numbers, workspaces, new_workspace, allocators)

    def _run(
        self,
        numbers: tuple[Any, ...],
        workspaces: tuple[tuple[int, int], ...],
        new_workspace: Callable[[], Any] | None,
        allocators: Allocators,
        operands: Sequence[Any],
        stream: int,
    ) -> tuple[Any, ...]:
        address, words = self._library.address, self._words
        stream_words, operand_words, result_words, scalars = self._places
        results = [allocate and allocate() for allocate in allocators]
        if new_workspace:
            workspace = new_workspace()  # freed on return: both allocators reuse memory in stream order
            start = address(workspace)
        with self._lock:
            if resized := numbers is not self._packed:
                self._packed = None
                try:
                    self._pack(*numbers)
                except struct.error as error:
                    raise UnsupportedError(f"the arrays are too large for one CUDA launch ({error})") from None
            for word in stream_words:
                words[word] = stream
            for word, slot in operand_words:
                words[word] = address(operands[slot])
            for word, slot in result_words:
                words[word] = address(results[slot])
            for word, offset in workspaces:
                words[word] = start + offset
            for code, offset, slot in scalars:
                struct.pack_into(code, self._memory, offset, operands[slot])
            for tensor_map in self._maps:
                wanted = tensor_map.wanted.value
                if resized or wanted != tensor_map.address:
                    tensor_map.address = None
                    if status := tensor_map.encode() if resized else tensor_map.move():
                        raise driver.error(status)
                    tensor_map.address = wanted
            self._packed = numbers
            for step in self._steps:
                if status := step():
                    raise driver.error(status)
        return tuple(results)

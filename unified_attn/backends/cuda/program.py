"""What every op does in a call: allocate, point the kernels' arguments at the arrays, and start the kernels."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ...arrays import Library
from ...dtypes import itemsize
from ...integers import ceil_div
from ...problems import SCALAR, Shape
from ..base import Allocators, Launch, Run

if TYPE_CHECKING:
    from .driver import Gpu

_ALIGNMENT = 256

Place = tuple[Any, str]  # a ctypes object and one of its fields


class Program:
    """An op adds its arrays and its steps. It owns no device memory: each call allocates results and workspace."""

    def __init__(self, specs: Any, results: int, library: Library, gpu: "Gpu") -> None:
        self.library, self.gpu, self._specs = library, gpu, specs
        self._allocators: list[Callable[[], Any] | None] = [None] * results
        self._arrays: list[tuple[Any, str, int]] = []  # in each list: a place, and the slot or offset that goes there
        self._scalars: list[tuple[Any, str, int]] = []
        self._results: list[tuple[Any, str, int]] = []
        self._scratch: list[tuple[Any, str, int]] = []
        self._workspace_bytes = 0
        self._steps: list[Callable[[int], None]] = []

    def bind(self, **places: Place) -> None:
        """In each call, put the address of each named operand, or an int's value, in its place. None is skipped."""
        for name, place in places.items():
            if spec := getattr(self._specs, name):
                (self._scalars if spec is SCALAR else self._arrays).append((*place, self._specs._fields.index(name)))

    def allocate(self, slot: int, shape: Shape, dtype: str, place: Place, token_major: bool = False) -> None:
        """In each call, allocate the result in `slot`, and put its address in `place`."""
        self._allocators[slot] = self.library.allocator(shape, dtype, token_major)
        self._results.append((*place, slot))

    def destination(self, shape: Shape, dtype: str, place: Place, token_major: bool = False) -> None:
        """The only result is the operand `out`, if there is one."""
        if self._specs.out:
            self.bind(out=place)
        else:
            self.allocate(0, shape, dtype, place, token_major)

    def scratch(self, shape: Shape, dtype: str, holder: Any, field: str, cleared: bool = False) -> None:
        """A piece of the workspace. A `cleared` one is zeroed before the steps added after it."""
        offset, nbytes = ceil_div(self._workspace_bytes, _ALIGNMENT) * _ALIGNMENT, math.prod(shape) * itemsize(dtype)
        self._scratch.append((holder, field, offset))
        self._workspace_bytes = offset + nbytes
        if cleared:
            clear = self.gpu.clear
            self.step(lambda stream: clear(getattr(holder, field), nbytes, stream))

    def step(self, step: Callable[[int], None]) -> None:
        """Add any function of the stream. All addresses are in place when it runs."""
        self._steps.append(step)

    def finish(self, kernel: str, accumulator: str, deterministic: bool = True) -> Launch:
        run = self._run_with(self._allocators)
        if self._results:
            return Launch(run, kernel, accumulator, self._workspace_bytes, deterministic, self._run_with)

        def in_place(operands: Any) -> tuple[Any]:
            run(operands)
            return (operands.out,)

        return Launch(in_place, kernel, accumulator, self._workspace_bytes, deterministic)

    def _run_with(self, allocators: Allocators) -> Run:
        arrays, scalars, scratch, steps = self._arrays, self._scalars, self._scratch, self._steps
        wanted: list[Any] = [(*result, allocators[result[2]]) for result in self._results]
        address, current_stream, absent = self.library.address, self.library.stream, [None] * len(allocators)
        new_workspace = self.library.allocator((self._workspace_bytes,), "uint8") if scratch else None

        def run(operands: Sequence[Any]) -> tuple[Any, ...]:
            for holder, field, slot in arrays:
                setattr(holder, field, address(operands[slot]))
            for holder, field, slot in scalars:
                setattr(holder, field, operands[slot])
            results = absent.copy()
            for holder, field, slot, allocate in wanted:
                results[slot] = array = allocate()
                setattr(holder, field, address(array))
            if new_workspace:
                workspace = new_workspace()  # freed on return: both allocators reuse memory in stream order
                start = address(workspace)
                for holder, field, offset in scratch:
                    setattr(holder, field, start + offset)
            stream = current_stream()
            for step in steps:
                step(stream)
            return tuple(results)

        return run

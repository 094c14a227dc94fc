"""The kernels that a problem would get on a GPU, found without the GPU and without compiling."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

from ...problems import Problem
from ..base import Launch
from . import prepare_on
from .compiler import Module
from .device import Device


class Kernel(NamedTuple):
    module: Module
    name: str
    grid: tuple[int, ...]
    threads: int
    shared_bytes: int


def dry_run(problem: Problem, device: Device) -> tuple[Launch, list[Kernel]]:
    """The launch only describes the call: it cannot be run."""
    kernels = []

    def note(
        module: Module,
        name: str,
        grid: int | tuple[int, ...],
        threads: int,
        arguments: Sequence[Any],
        shared_bytes: int = 0,
        early: bool = False,
    ) -> None:
        kernels.append(Kernel(module, name, (grid,) if isinstance(grid, int) else grid, threads, shared_bytes))

    gpu = SimpleNamespace(device=device, kernel=note, clear=None, tensor_map=lambda *_: SimpleNamespace(point_at=None))
    library = SimpleNamespace(allocator=lambda *_: None, address=None, stream=None)
    return prepare_on(cast(Any, gpu), problem, cast(Any, library)), kernels

"""A launch plan: all that a call does on the GPU, as data. It holds no address, and needs no GPU or array library."""

from dataclasses import dataclass
from typing import NamedTuple

from ...problems import Shape
from .compiler import Module
from .structs import Argument, aligned

_WORKSPACE_ALIGNMENT = 256


@dataclass(frozen=True)
class Operand:
    """In an argument, this stands for the address of an operand."""

    index: int


@dataclass(frozen=True)
class Scalar:
    """In an argument, this stands for the value of an operand that is an int."""

    index: int


@dataclass(frozen=True)
class Result:
    """In an argument, this stands for the address of a result."""

    index: int


@dataclass(frozen=True)
class Workspace:
    """In an argument, this stands for the address of an array that lives as long as the call."""

    index: int


Address = Operand | Result | Workspace


class View(NamedTuple):
    """The value of a `strided` field."""

    address: Address | None
    strides: Shape  # in elements


class NewArray(NamedTuple):
    """The arguments of `Library.allocator`."""

    shape: Shape
    dtype: str
    token_major: bool = False


class TensorMap(NamedTuple):
    """A tiled view of 16-bit elements for the copy engine (TMA), with 128-byte swizzle. Innermost axis first."""

    address: Address
    sizes: tuple[int, int, int, int]  # elements outside them read as zero
    strides: tuple[int, ...]  # in bytes, for all axes but the first
    box: tuple[int, int, int, int]


class Kernel(NamedTuple):
    module: Module
    name: str
    grid: tuple[int, ...]
    threads: int
    arguments: tuple[Argument | TensorMap, ...]
    shared_bytes: int = 0
    early: bool = False  # it may start while the one before it drains, and calls `wait_for_earlier_grid`


class Clear(NamedTuple):
    workspace: Workspace


class LaunchPlan(NamedTuple):
    kernel: str  # the name that `ua.plan` reports
    accumulator: str
    deterministic: bool
    results: tuple[NewArray | Operand | None, ...]  # an operand is the caller's `out`; None is not wanted
    workspaces: tuple[int, ...]  # the bytes of each
    steps: tuple[Kernel | Clear, ...]  # in order, on the caller's stream

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]

    @property
    def workspace_offsets(self) -> list[int]:
        """Where each workspace starts, if they share one allocation."""
        offsets = [0]
        for nbytes in self.workspaces[:-1]:
            offsets.append(offsets[-1] + aligned(nbytes, _WORKSPACE_ALIGNMENT))
        return offsets

    @property
    def workspace_bytes(self) -> int:
        return self.workspace_offsets[-1] + self.workspaces[-1] if self.workspaces else 0

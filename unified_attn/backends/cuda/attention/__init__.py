"""Attention on CUDA: which family of kernels serves a problem."""

from typing import Protocol

from ....dtypes import accumulator
from ....errors import UnsupportedError
from ....problems import AttentionProblem
from ..device import Device
from ..plan import LaunchPlan
from .common.builder import AttentionBuilder, Summary
from .decode import few_queries, short, wide
from .passes import repack
from .simt import kernels as simt
from .sm80 import kernels as sm80
from .sm90 import f16x2 as sm90_f16x2
from .sm90 import kernels as sm90


class Family(Protocol):
    """A module below this package."""

    def serves(self, problem: AttentionProblem, device: Device) -> bool: ...

    def build(self, builder: AttentionBuilder) -> Summary: ...


# The most specialised first. The last serves anything.
FAMILIES: tuple[Family, ...] = (few_queries, short, wide, sm90, sm90_f16x2, sm80, simt)


def plan(problem: AttentionProblem, device: Device) -> LaunchPlan:
    """Lengths and strides may be traced (`tracing.py`): treat them as ints, and keep none beyond the plan."""
    if problem.paged or problem.kv_format or problem.invariant:
        raise UnsupportedError("block_table, quantized keys and invariant=True need backend='cpu'")
    builder = AttentionBuilder(repack.in_vectors(problem), device)
    family = next(family for family in FAMILIES if family.serves(builder.problem, device))
    with repack.copies_around(builder, problem):
        kernel, deterministic = family.build(builder)
    return builder.finish(kernel, accumulator(problem.dtype), deterministic)

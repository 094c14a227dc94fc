"""Attention on CUDA: which family of kernels serves a problem."""

from typing import Protocol

from ....dtypes import accumulator
from ....problems import AttentionProblem
from ..device import Device
from ..plan import LaunchPlan
from .common import kv_cache
from .common.builder import AttentionBuilder, Summary
from .decode import any_length, few_queries, short, wide
from .decode.tiling import typical
from .panels import kernels as panels
from .passes import dense_mask, gather, repack
from .simt import kernels as simt
from .sm80 import kernels as sm80
from .sm90 import f16x2 as sm90_f16x2
from .sm90 import kernels as sm90
from .sm90.tiling import stages_bias


class Family(Protocol):
    """A module below this package."""

    def serves(self, problem: AttentionProblem, device: Device) -> bool: ...

    def build(self, builder: AttentionBuilder) -> Summary: ...


# The most specialised first. The last serves anything.
FAMILIES: tuple[Family, ...] = (few_queries, short, wide, panels, sm90, sm90_f16x2, sm80, simt)
_INVARIANT: tuple[Family, ...] = (any_length, wide, simt)
_READING_CACHES: tuple[Family, ...] = (few_queries, short, wide, panels, sm90, any_length)

_GATHERS_FROM = 256  # queries of a sequence, with which the general kernels should win back the copy
_MOST_GATHERED = 2**30  # bytes


def _family(problem: AttentionProblem, device: Device) -> Family | None:
    """None for a cache that must be copied first."""
    families = _READING_CACHES if kv_cache.is_in(problem) else FAMILIES
    if problem.invariant and (not problem.backward or problem.dtype == "float32"):
        families = _INVARIANT
    family = next((family for family in families if family.serves(problem, device)), None)
    if not kv_cache.is_in(problem):
        return family
    pays = family is any_length and not problem.invariant and typical(problem).q_len >= _GATHERS_FROM
    must = family is simt or not kv_cache.is_in_vectors(problem)
    return None if must or (pays and gather.gathered_bytes(problem) <= _MOST_GATHERED) else family


def plan(given: AttentionProblem, device: Device) -> LaunchPlan:
    """Lengths and strides may be traced (`tracing.py`): treat them as ints, and keep none beyond the plan."""
    gathers = kv_cache.is_in(given) and not _family(given, device)
    problem = gather.gathered(given) if gathers else given
    readable = repack.in_vectors(problem)
    family = _family(readable, device)
    assert family
    if family is sm90 and readable.operands.bias and not stages_bias(readable):
        readable = repack.with_aligned_bias(readable)
    if family in (sm90, sm80) and not readable.tiles:
        readable = dense_mask.as_blocks(readable)

    builder = AttentionBuilder(readable, device)
    if gathers:
        gather.add_gather(builder, given)
    if readable.mask_block and given.operands.mask:
        dense_mask.add_to_blocks(builder, given)
    with repack.copies_around(builder, problem):
        kernel, deterministic = family.build(builder)
    return builder.finish(kernel + ", gathered" * gathers, accumulator(problem.dtype), deterministic)

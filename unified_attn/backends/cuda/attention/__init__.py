"""Attention on CUDA: which family of kernels serves a problem."""

from typing import TYPE_CHECKING, Protocol

from ....arrays import Library
from ....errors import UnsupportedError
from ....problems import AttentionProblem
from ...base import Launch
from ..device import Device
from . import decode, hopper, mma, plain, short, split_hopper
from .pipeline import Pipeline
from .repack import prepare_in_vectors

if TYPE_CHECKING:
    from ..driver import Gpu


class Family(Protocol):
    """A module of this package."""

    def serves(self, problem: AttentionProblem, device: Device) -> bool: ...

    def build(self, pipeline: Pipeline) -> Launch: ...


# The most specialised first.
FAMILIES: tuple[Family, ...] = (decode, short, hopper, split_hopper, mma, plain)


def family_for(problem: AttentionProblem, device: Device) -> Family:
    for family in FAMILIES:
        if family.serves(problem, device):
            return family
    raise UnsupportedError("no CUDA kernel serves this call: use backend='cpu'")


def prepare(problem: AttentionProblem, library: Library, gpu: "Gpu") -> Launch:
    def build(padded: AttentionProblem) -> Launch:
        return family_for(padded, gpu.device).build(Pipeline(padded, library, gpu))

    return prepare_in_vectors(problem, library, gpu, build)

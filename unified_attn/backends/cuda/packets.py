"""The host's side of `cuda/core/packet.cuh`: how many elements one access may move."""

import math

from ...dtypes import itemsize
from ...problems import Shape, Spec


def strides_of(spec: Spec) -> Shape:
    """As kernels want them: 0 along an axis of one."""
    return tuple(stride if size > 1 else 0 for size, stride in zip(spec.shape, spec.strides or (), strict=True))


def packet_width(*specs: Spec | None) -> int:
    """The most elements, along the last axis, that are an aligned access at the start of each row of each array."""
    width = 16
    for spec in filter(None, specs):
        *outer, last = strides_of(spec)
        width = math.gcd(width, 16 // itemsize(spec.dtype), *outer) if spec.aligned and last == 1 else 1
    return width

"""The host's side of `Strided` in `cuda/core/types.cuh`: an array of four axes, as a kernel's argument."""

from typing import NamedTuple

from ...problems import Shape
from .plan import Address
from .structs import Array, Struct


class View(NamedTuple):
    address: Address | None
    strides: Shape  # in elements


def strided(element: str) -> Struct:
    """The type of a `View` of such elements."""
    return Struct(f"Strided<{element}>", data="T*", strides=Array("i64", 4))

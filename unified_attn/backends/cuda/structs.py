"""The types of kernels' arguments, and where C lays their members out."""

import functools
import struct
from typing import Any, NamedTuple

from ...integers import ceil_div

_CODES = {"int": "i", "u32": "I", "i64": "q", "u64": "Q", "float": "f", "double": "d"}  # of the module `struct`


class Number:
    """A number or a pointer. Elsewhere its name, as the device code spells it, stands for it: "u32", "const Wide*"."""

    def __init__(self, name: str) -> None:
        self.name, self.code = name, "Q" if name.endswith("*") else _CODES[name]
        self.size = self.alignment = struct.calcsize(self.code)


class Array:
    def __init__(self, element: "Type | str", count: int) -> None:
        self.element, self.count = type_of(element), count
        self.size: int = count * self.element.size
        self.alignment: int = self.element.alignment


class Struct:
    def __init__(self, name: str, /, **fields: "Type | str") -> None:
        self.name, self.fields = name, {field: type_of(kind) for field, kind in fields.items()}
        self.offsets, end = {}, 0
        for field, kind in self.fields.items():
            self.offsets[field] = aligned(end, kind.alignment)
            end = self.offsets[field] + kind.size
        self.alignment: int = max(kind.alignment for kind in self.fields.values())
        self.size: int = aligned(end, self.alignment)

    def __call__(self, **values: Any) -> "Argument":
        return Argument(self, values)


Type = Number | Array | Struct


class Argument(NamedTuple):
    """A struct's value is a dict by field, or a tuple of all fields. An array's is a tuple, or its first bytes.

    What is left out or None is zero.
    """

    type: Type
    value: Any


def scalar(name: str, value: Any) -> Argument:
    return Argument(type_of(name), value)


@functools.cache
def type_of(kind: Type | str) -> Type:
    return Number(kind) if isinstance(kind, str) else kind


def aligned(offset: int, alignment: int) -> int:
    return ceil_div(offset, alignment) * alignment

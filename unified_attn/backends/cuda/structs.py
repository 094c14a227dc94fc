"""The one description of each struct that a kernel takes: it gives both the host's layout and the fields in C++."""

import functools
import re
import struct
from collections.abc import Iterable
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
        self.name: str = self.element.name
        self.size: int = count * self.element.size
        self.alignment: int = self.element.alignment if count else 1


class Struct:
    """Device code defines it as `struct KvSplits { KV_SPLITS_FIELDS }`, with any methods after the macro."""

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

    @property
    def macro(self) -> str:
        """All instances of a template share one."""
        name = re.sub(r"(?<=.)(?=[A-Z])", "_", self.name.partition("<")[0]).upper()
        fields = " ".join(_declaration(field, kind) for field, kind in self.fields.items())
        return f"#define {name}_FIELDS {fields} void check() const {{ static_assert(sizeof(*this) == {self.size}); }}"


Type = Number | Array | Struct


class Argument(NamedTuple):
    """A struct's value is a dict by field, or a tuple of all fields. An array's is a tuple, or its first bytes.

    What is left out or None is zero.
    """

    type: Type
    value: Any


def _declaration(field: str, kind: Type) -> str:
    if not isinstance(kind, Array):
        return f"{kind.name} {field};"
    if kind.count == 0:  # C++ has no empty arrays, and a static member takes no room
        return f"static constexpr const {kind.name}* {field} = nullptr;"
    return f"{kind.name} {field}[{kind.count:d}];"


def macros(types: Iterable[Type]) -> list[str]:
    """Of these structs and of all that they hold, each once."""
    found: list[str] = []
    for kind in types:
        if isinstance(kind, Struct):
            found += [*macros(kind.fields.values()), kind.macro]
        elif isinstance(kind, Array):
            found += macros([kind.element])
    return list(dict.fromkeys(found))


def strided(element: str) -> Struct:
    """An array of four axes (`cuda/core/types.cuh`). Its value is a `View`."""
    return Struct(f"Strided<{element}>", data="T*", strides=Array("i64", 4))


def scalar(name: str, value: Any) -> Argument:
    return Argument(type_of(name), value)


@functools.cache
def type_of(kind: Type | str) -> Type:
    return Number(kind) if isinstance(kind, str) else kind


def aligned(offset: int, alignment: int) -> int:
    return ceil_div(offset, alignment) * alignment

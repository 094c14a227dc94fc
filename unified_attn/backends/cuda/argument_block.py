"""One block of host memory for all that the driver reads in a call. A single copy fills in all of its numbers."""

import ctypes
import functools
import struct
from typing import Any

from .plan import Operand, Result, Scalar, Workspace
from .structs import Argument, Array, Number, Struct, Type, aligned
from .tracing import Traced, value_of

WORD = 8  # bytes of an address
STREAM = object()  # in an argument, this stands for the caller's stream


@functools.cache
def _words(count: int) -> Any:
    """ctypes forgets an array type once it is out of use, and is slow to make it again."""
    return ctypes.c_uint64 * count


def new_words(count: int, *first: int) -> Any:
    return _words(count)(*first)


class ArgumentBlock:
    """Arguments are placed one after another. What changes from call to call is left zero, and listed by its place."""

    def __init__(self) -> None:
        self.size = 0
        self.streams: list[int] = []  # a word each
        self.operands: list[tuple[int, int]] = []  # a word, and the index of the array whose address goes there
        self.results: list[tuple[int, int]] = []
        self.workspaces: list[tuple[int, int]] = []
        self.scalars: list[tuple[str, int, int]] = []  # a code, an offset in bytes, and the index of the operand
        self._addresses = {Operand: self.operands, Result: self.results, Workspace: self.workspaces}
        self._numbers: list[Any] = []
        self._traced: list[tuple[int, str, Traced]] = []  # an offset, a code, and the number
        self._format, self._packed_bytes = ["="], 0
        self._placed: dict[int, tuple[int, Argument]] = {}

    def place(self, argument: Argument) -> int:
        """Returns its offset. An argument that several kernels take has one place."""
        if id(argument) not in self._placed:
            self._placed[id(argument)] = self.size, argument
            self._add(*argument, self.size)
            self.size += aligned(argument.type.size, WORD)
        return self._placed[id(argument)][0]

    def _add(self, kind: Type, value: Any, offset: int) -> None:
        if value is None:
            return
        if isinstance(kind, Number):
            self._add_number(kind, value, offset)
        elif isinstance(kind, Struct):
            self._add_fields(kind, value, offset)
        else:
            self._add_elements(kind, value, offset)

    def _add_number(self, kind: Number, value: Any, offset: int) -> None:
        if type(value) in self._addresses:
            self._addresses[type(value)].append((offset // WORD, value.index))
        elif value is STREAM:
            self.streams.append(offset // WORD)
        elif type(value) is Scalar:
            self.scalars.append((kind.code, offset, value.index))
        else:  # `struct` would refuse to round a float to infinity
            self._pack(offset, kind.code, kind.size, ctypes.c_float(value).value if kind.code == "f" else value)

    def _add_fields(self, kind: Struct, value: Any, offset: int) -> None:
        names = sorted(value, key=kind.offsets.__getitem__) if isinstance(value, dict) else kind.fields
        for name, member in zip(names, map(value.get, names) if isinstance(value, dict) else value, strict=True):
            self._add(kind.fields[name], member, offset + kind.offsets[name])

    def _add_elements(self, kind: Array, value: Any, offset: int) -> None:
        if isinstance(value, bytes):
            self._pack(offset, f"{kind.size}s", kind.size, value)
        elif isinstance(kind.element, Number):
            self._pack(offset, kind.element.code, kind.element.size, *value)
        else:
            for index, element in zip(range(kind.count), value, strict=True):
                self._add(kind.element, element, offset + index * kind.element.size)

    def _pack(self, offset: int, code: str, size: int, *values: Any) -> None:
        """The values lie one after another, each of `size` bytes."""
        self._format.append(f"{offset - self._packed_bytes}x{code * len(values)}")
        for value in values:
            if type(value) is Traced:
                self._traced.append((offset, code, value))
                value = value_of(value)
            self._numbers.append(value)
            offset += size
        self._packed_bytes = offset

    def contents(self) -> Any:
        """The bytes of the block. If any number is traced, so are they: a replay packs those between the others."""
        today = struct.pack("".join(self._format), *self._numbers).ljust(self.size, b"\0")
        if not self._traced:
            return today
        codes, values, end = ["="], list[Any](), 0
        for offset, code, number in self._traced:
            if offset > end:
                codes.append(f"{offset - end}s")
                values.append(today[end:offset])
            codes.append(code)
            values.append(number)
            end = offset + struct.calcsize(code)
        pack = struct.Struct(f"{''.join(codes)}{self.size - end}s").pack
        return self._traced[0][2].trace.call(pack, today, *values, today[end:])

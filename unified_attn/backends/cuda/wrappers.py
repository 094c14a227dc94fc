"""A kernel of a plan behind a generated one that takes only pointers and 32-bit words (`cuda/core/wrapper.cuh`).

The wrapper builds the structs, and the kernel is inlined into it, so their fields stay constants of the launch.
"""

import ctypes
import functools
import json
import math
import re
import struct
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...dtypes import itemsize
from ...problems import Shape, Spec, dense_strides
from . import cache, compiler
from .compiler import Module
from .packets import strides_of
from .plan import Kernel, Operand, Result, Scalar, TensorMap, View, Workspace
from .structs import Argument, Array, Number, Type

MAP_BYTES = 128
_USED = ", ".join(f"wrapper::{x}" for x in ("AnyPointer", "Rows", "UnfinishedMap", "aligned_operand", "from_words"))

# The kinds of buffers, in the order of a wrapper's pointers. MLX passes a node's inputs and then its outputs.
# "earlier" is the "scratch" of the node before, and "copy" is where a result ends up that several kernels touch.
_KINDS = ("earlier", "given", "strides", "table", "spare", "workspace", "result", "copy", "scratch")


class Buffer(NamedTuple):
    """In an argument, this stands for the address of an array as MLX passes it."""

    kind: str
    key: Any = 0  # the index of an operand, workspace or result, or the bytes of a table


EARLIER, SCRATCH = Buffer("earlier"), Buffer("scratch")


class StridesOf(NamedTuple):
    """In an argument, this stands for the address of an operand's four strides."""

    operand: int


class Source(NamedTuple):
    """All that a wrapper's machine code depends on."""

    module: Module
    kernel: str
    parameters: str
    body: str


class Wrapper(NamedTuple):
    source: Source
    buffers: tuple[Buffer, ...]
    words: tuple[int, ...]
    scalars: tuple[tuple[int, str, int], ...]  # the first word, a code of `struct`, and the operand that is an int
    scratch_bytes: int  # for its tensor maps


def wrap(
    kernel: Kernel, rows: Mapping[int, Spec], encode: Callable[[TensorMap], bytes], more: Sequence[Buffer] = ()
) -> Wrapper:
    """`rows` are the operands whose strides are read on the device, as they were planned. `more` are passed unread."""
    writer = _Writer(rows)
    maps = list(dict.fromkeys(x for x in kernel.arguments if isinstance(x, TensorMap)))
    arguments = [
        f"TensorMap{{map{maps.index(x)}}}" if isinstance(x, TensorMap) else writer.argument(x) for x in kernel.arguments
    ]
    finishing = writer.finishing(maps, encode) if maps else []
    for buffer in (EARLIER, SCRATCH, *more):
        writer.name(buffer)
    buffers = sorted(
        writer.names, key=lambda x: (_KINDS.index(x.kind), writer.names[x] if x.kind == "table" else x.key)
    )
    parameters = [*(f"u8* {writer.names[x]}" for x in buffers), *(f"u32 w{n}" for n in range(len(writer.words)))]
    body = [*writer.located.values(), *finishing, f"{kernel.name}({', '.join(arguments)});"]
    source = Source(kernel.module, kernel.name, ", ".join(parameters), "\n".join(body))
    scratch_bytes = math.prod(kernel.grid) * len(maps) * MAP_BYTES
    return Wrapper(source, tuple(buffers), tuple(writer.words), tuple(writer.scalars), scratch_bytes)


def words_of(code: str, value: Any) -> tuple[int, ...]:
    """Signed, as MLX wants them."""
    packed = struct.pack(code, ctypes.c_float(value).value if code == "f" else value)  # it would not round to infinity
    return struct.unpack("i" if len(packed) == 4 else "2i", packed)


def spare_strides(spec: Spec) -> Shape:
    return strides_of(spec._replace(strides=dense_strides(spec.shape)))[:3]


class _Writer:
    """Turns arguments into C++ expressions, and collects the pointers and words that these read."""

    def __init__(self, rows: Mapping[int, Spec]) -> None:
        self.names: dict[Buffer, str] = {}
        self.words = [0]  # for `_nothing`
        self.scalars: list[tuple[int, str, int]] = []
        self.located: dict[int, str] = {}  # by operand, the statement that finds its rows
        self._rows = rows

    def name(self, buffer: Buffer) -> str:
        if buffer not in self.names:
            number = sum(x.kind == "table" for x in self.names) if buffer.kind == "table" else buffer.key
            self.names[buffer] = f"{buffer.kind}{number}"
        return self.names[buffer]

    def argument(self, argument: Argument) -> str:
        """An array is a table, which threads index. Built from words, it would end up in each one's local memory."""
        kind, value = argument
        if not isinstance(kind, Array):
            return self.value(kind, value)
        contents = (value or b"").ljust(kind.size, b"\0")
        return f"{{AnyPointer{{{self.name(Buffer('table', contents))}}}}}"

    def value(self, kind: Type, value: Any) -> str:
        if value is None:
            return _nothing(kind)
        if isinstance(kind, Number):
            return f"AnyPointer{{{self._address(value)}}}" if kind.name.endswith("*") else self._number(kind, value)
        if isinstance(kind, Array):
            return _braced([self.value(kind.element, x) for x in (*value, *[None] * (kind.count - len(value)))])
        if isinstance(value, View) and (rows := self._rows_with(value.address, value.strides[:3])):
            return f"{{AnyPointer{{{rows}.data}}, {{{rows}.strides[0], {rows}.strides[1], {rows}.strides[2], 1}}}}"
        values = map(value.get, kind.fields) if isinstance(value, dict) else value
        fields = zip(kind.fields.values(), values, strict=True)
        return _braced([self.value(field, x) for field, x in fields if field.size])

    def _number(self, kind: Number, value: Any) -> str:
        first = len(self.words)
        if type(value) is Scalar:
            self.scalars.append((first, kind.code, value.index))
            value = 0
        self.words += words_of(kind.code, value)
        return f"from_words<{kind.name}>(w{first}{f', w{first + 1}' * (kind.size == 8)})"

    def _address(self, address: Any) -> str:
        match address:
            case Buffer():
                return self.name(address)
            case Result(index):
                return self.name(Buffer("result", index))
            case Workspace(index):
                return self.name(Buffer("workspace", index))
            case StridesOf(index):
                return f"{self.name(Buffer('strides'))} + {32 * list(self._rows).index(index)}"
        if address.index in self._rows:
            return f"{self._located(address.index)}.data"
        return (
            f"aligned_operand({self.name(Buffer('given', address.index))}, {self.name(Buffer('spare', address.index))})"
        )

    def _located(self, index: int) -> str:
        if index not in self.located:
            spec = self._rows[index]
            given, strides, spare = map(
                self._address, (Buffer("given", index), StridesOf(index), Buffer("spare", index))
            )
            dense, size = self.value(Array("i64", 3), spare_strides(spec)), itemsize(spec.dtype)
            found = f"Rows::of({given}, AnyPointer{{{strides}}}, {spare}, {dense}, {size})"
            self.located[index] = f"const Rows rows{index} = {found};"
        return f"rows{index}"

    def _rows_with(self, address: Any, strides: Sequence[float]) -> str | None:
        """The variable that holds an operand's rows, if those are its planned strides."""
        if isinstance(address, Operand) and (spec := self._rows.get(address.index)):
            return self._located(address.index) if tuple(strides) == strides_of(spec)[:3] else None
        return None

    def finishing(self, maps: list[TensorMap], encode: Callable[[TensorMap], bytes]) -> list[str]:
        """The statements that make `map0` and so on."""
        places, steps = [], []
        for n, tensor_map in enumerate(maps):
            places.append(f"u8* const map{n} = UnfinishedMap::place({self.name(SCRATCH)}, {len(maps)}, {n});")
            where = None
            if isinstance(operand := tensor_map.address, Operand) and (spec := self._rows.get(operand.index)):
                size = itemsize(spec.dtype)
                if where := self._rows_with(operand, [stride / size for stride in tensor_map.strides[::-1]]):
                    tensor_map = tensor_map._replace(strides=tuple(x * size for x in spare_strides(spec)[::-1]))
            words = ", ".join(f"w{len(self.words) + word}" for word in range(MAP_BYTES // 4))
            self.words += struct.unpack(f"{MAP_BYTES // 4}i", encode(tensor_map))
            steps.append(f"UnfinishedMap{{{words}}}.finish(map{n}, {where or self._address(tensor_map.address)});")
        publish = f"UnfinishedMap::publish({', '.join(f'map{n}' for n in range(len(maps)))});"
        return [*places, "if (threadIdx.x == 0) {", *steps, publish, "}", "__syncthreads();"]


@functools.lru_cache(256)
def _nothing(kind: Type) -> str:
    """Zeros that the compiler cannot see. Of a visible null pointer or divisor it might conclude too much."""
    if isinstance(kind, Number):
        if kind.name.endswith("*"):
            return "AnyPointer::null(w0)"
        return f"from_words<{kind.name}>(w0{', w0' * (kind.size == 8)})"
    members = [kind.element] * kind.count if isinstance(kind, Array) else kind.fields.values()
    return _braced([_nothing(member) for member in members if member.size])


def _braced(items: list[str]) -> str:
    return f"{{{', '.join(items)}}}"


class Compiled(NamedTuple):
    name: str
    cubin: bytes
    read: frozenset[int]  # the pointers that the code uses, by position
    static_shared_bytes: int


def text(source: Source, arch: int) -> str:
    """The wrapper gets the kernel's launch bounds. A plan for MLX has no clusters, which the wrapper asserts."""
    declaration = re.compile(rf"\bKERNEL\b([^;{{}}#]*?)\b{source.kernel}\(")
    (attributes,) = (x for file in compiler.sources_of(source.module) for x in declaration.findall(file))
    return f"""{source.module.text(arch, "core/wrapper.cuh")}
#undef __launch_bounds__
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))
extern "C" __global__ void {attributes} {source.kernel}_wrapper({source.parameters}) {{
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __cluster_dims__
#define __cluster_dims__(x, y, z) static_assert((x) * (y) * (z) == 1);
{attributes}
using {_USED};
{source.body}
}}
"""


def compiled(source: Source, arch: int, target: int, as_ptx: bool = False) -> Compiled:
    """On disk, a line of JSON comes before the cubin."""
    name, whole = f"{source.kernel}_wrapper", text(source, arch)

    def build() -> bytes:
        binary = compiler.compile_text(whole, target, as_ptx)
        mentions = Counter(re.findall(rf"\b{name}_param_(\d+)", binary.ptx.decode()))  # the first declares it
        shared = re.search(r"(\d+) bytes smem", binary.log)
        facts = [int(n) for n, count in mentions.items() if count > 1], int(shared[1]) if shared else 0
        return json.dumps(facts).encode() + b"\n" + binary.cubin

    facts, _, cubin = cache.cached(compiler.fingerprint(f"// {as_ptx=}\n{whole}", target), build).partition(b"\n")
    read, shared_bytes = json.loads(facts)
    return Compiled(name, cubin, frozenset(read), shared_bytes)

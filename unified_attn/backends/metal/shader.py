"""Joins a kernel's file with what specialises it: a block of constants, its `Arguments`, and an entry point."""

import functools
import hashlib
import re
from dataclasses import dataclass
from typing import NamedTuple

from ...sources import KERNELS

METAL_TYPES = {
    "float32": "float",
    "float16": "half",
    "bfloat16": "bfloat",
    "bool": "bool",
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
VIEW_AXES = 4
STRIDES = "gathered_strides"

#: The file that each `#include NAME` stands for.
Includes = tuple[tuple[str, str], ...]

#: The thread attributes that make up a `Thread`, with their types.
ATTRIBUTES = {
    "threadgroup_position_in_grid": "uint3",
    "thread_index_in_threadgroup": "uint",
    "simdgroup_index_in_threadgroup": "uint",
    "thread_index_in_simdgroup": "uint",
}


class Member(NamedTuple):
    """An array among a kernel's `Arguments`."""

    name: str
    dtype: str
    axes: int | None  # None for a plain pointer
    is_output: bool
    is_bound: bool  # an absent array takes no buffer, and is null

    @property
    def buffer(self) -> str:
        return f"{'out' if self.is_output else 'in'}_{self.name}"

    @property
    def element(self) -> str:
        return METAL_TYPES[self.dtype] if self.is_output else f"const {METAL_TYPES[self.dtype]}"


@dataclass(frozen=True, eq=False)
class Shader:
    """All that the text of a kernel depends on. No size or stride is among it.

    The entry point takes the inputs' buffers, each view's strides in `<buffer>_strides`, the outputs' buffers, and
    `words`: 64-bit integers that hold the outputs' strides, then the scalars. If there is an input named `STRIDES`, it
    holds the strides of all views instead, `VIEW_AXES` for each (`strides.py`).
    """

    file: str
    function: str
    shared: str | None
    constants: tuple[tuple[str, bool | int | str], ...]
    members: tuple[Member, ...]
    scalars: tuple[tuple[str, str], ...]  # name and dtype
    appendix: str
    includes: Includes

    @functools.cached_property
    def inputs(self) -> list[Member]:
        return [member for member in self.members if member.is_bound and not member.is_output]

    @functools.cached_property
    def outputs(self) -> list[Member]:
        return [member for member in self.members if member.is_bound and member.is_output]

    @functools.cached_property
    def views(self) -> list[Member]:
        return [member for member in self.inputs if member.axes]

    @functools.cached_property
    def gathers_strides(self) -> bool:
        return any(member.name == STRIDES for member in self.inputs)

    @functools.cached_property
    def buffer_count(self) -> int:
        return len(self.inputs) + (0 if self.gathers_strides else len(self.views)) + len(self.outputs) + 1

    @property
    def name(self) -> str:
        """Older versions of MLX tell kernels apart by name alone."""
        return f"{self.function}_{hashlib.sha256((self.header + self.body).encode()).hexdigest()[:12]}"

    @functools.cached_property
    def header(self) -> str:
        members = [
            f"  device {m.element}* {m.name};" if m.axes is None else f"  View<{m.element}> {m.name};"
            for m in self.members
        ]
        scalars = [f"  {METAL_TYPES[dtype]} {name};" for name, dtype in self.scalars]
        constants = [_declare_constant(name, value) for name, value in self.constants]
        block = "\n".join(["namespace ua {", *constants, "struct Arguments {", *members, *scalars, "};", "}"])
        included: set[str] = set()
        appendix = f'#line 1 "generated"\nnamespace ua {{\n{self.appendix}\n}}\n' if self.appendix else ""
        prelude = _expand("core/kernel.h", included)
        return f"{prelude}\n{block}\n{_expand(self.file, included, self.includes)}\n{appendix}"

    @functools.cached_property
    def body(self) -> str:
        words = (f"words[{i}]" for i in range(VIEW_AXES * len(self.members) + len(self.scalars)))
        values = []
        for member in self.members:
            pointer = member.buffer if member.is_bound else "nullptr"
            axes = range(member.axes or 0) if member.is_bound else ()
            strides = [next(words) if member.is_output else self._stride(member, axis) for axis in axes]
            values.append(pointer if member.axes is None else f"{{{pointer}, {{{', '.join(strides)}}}}}")
        for (_, dtype), word in zip(self.scalars, words, strict=False):
            values.append(f"as_type<float>(uint({word}))" if dtype == "float32" else f"{METAL_TYPES[dtype]}({word})")
        group, *indices = ATTRIBUTES
        place = ", ".join([group, *(f"int({index})" for index in indices)])
        shared = f"  threadgroup ua::{self.shared} shared;\n" if self.shared else ""
        return (
            f"{shared}  const ua::Arguments arguments = {{{', '.join(values)}}};\n"
            f"  ua::{self.function}(arguments, ua::Thread{{{place}}}{', shared' if self.shared else ''});\n"
        )

    def _stride(self, view: Member, axis: int) -> str:
        if self.gathers_strides:
            return f"in_{STRIDES}[{self.views.index(view) * VIEW_AXES + axis}]"
        return f"{view.buffer}_strides[{axis}]"


def source_of(shader: Shader) -> str:
    """The whole text, with the signature that MLX would write."""
    buffers = []
    for member in shader.inputs:
        buffers.append(f"device {member.element}* {member.buffer}")
        if member.axes and not shader.gathers_strides:
            buffers.append(f"constant int64_t* {member.buffer}_strides")
    buffers.append("constant int64_t* words")
    buffers += [f"device {member.element}* {member.buffer}" for member in shader.outputs]
    parameters = [f"{buffer} [[buffer({index})]]" for index, buffer in enumerate(buffers)]
    parameters += [f"{kind} {name} [[{name}]]" for name, kind in ATTRIBUTES.items()]
    return f"{shader.header}kernel void {shader.function}({', '.join(parameters)}) {{\n{shader.body}}}\n"


def _declare_constant(name: str, value: bool | int | str) -> str:
    if isinstance(value, str):
        return f"using {name} = {METAL_TYPES[value]};"
    return f"constant constexpr {type(value).__name__} {name} = {str(value).lower()};"


@functools.cache
def _read(file: str) -> list[str]:
    """Without comments: MLX copies a shader's text in every call, and hashes it in every launch."""
    lines = (KERNELS / "metal" / file).read_text(encoding="utf-8").splitlines()
    return [line.partition("//")[0].rstrip() for line in lines]


def _expand(file: str, included: set[str], includes: Includes = ()) -> str:
    """The file with our own headers in place of their `#include` lines: a shader compiled at run time can open none."""
    if file in included:
        return ""
    included.add(file)
    lines = [f'#line 1 "{file}"']
    for number, line in enumerate(_read(file), start=1):
        if include := re.match(r'#include (?:"(.+)"|(\w+))', line):
            header = include[1] or dict(includes)[include[2]]
            lines += [_expand(header, included, includes), f'#line {number + 1} "{file}"']
        else:
            lines.append("" if line == "#pragma once" else line)
    return "\n".join(lines)

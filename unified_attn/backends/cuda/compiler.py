"""NVRTC: from a source file and a block of constants to a cubin. It needs no GPU."""

import hashlib
import os
import re
from typing import Any, NamedTuple

from ...sources import KERNELS
from .structs import Struct, macros, strided
from .tracing import Traced

SOURCES = KERNELS / "cuda"
_FIRST_WITH_A_CACHE = (12, 9)
TYPES = {
    **{"float16": "f16", "bfloat16": "bf16", "float32": "float", "float64": "double"},
    **{"int64": "i64", "int32": "int", "bool": "u8"},
}


class Macro(str):
    """A constant of a module that is generated code, and not the name of a dtype."""


class Module(NamedTuple):
    """One source file under `cuda/`, specialised. The file sees each constant by name, and a dtype as a type."""

    source: str
    structs: tuple[Struct, ...]  # those that it defines for its kernels' arguments
    constants: tuple[tuple[str, int | str], ...]

    @classmethod
    def of(cls, source: str, *structs: Struct, **constants: int | str) -> "Module":
        """A traced integer becomes a plain one: other lengths share the module only if they give it the same."""
        plain = [(name, int(x) if type(x) is Traced else x) for name, x in constants.items()]
        return cls(source, structs, tuple(plain))

    def text(self, arch: int, *headers: str) -> str:
        """`ARCH` is the capability that the code may use, which a forced path sets below the GPU's own."""
        lines = [f"#define ARCH {arch}", *macros([strided("T"), *self.structs]), '#include "core/types.cuh"']
        for name, value in self.constants:
            if isinstance(value, Macro):
                lines.append(f"#define {name} {value}")
            elif isinstance(value, str):
                lines.append(f"using {name} = {TYPES[value]};")
            else:
                lines.append(f"constexpr {'bool' if isinstance(value, bool) else 'int'} {name} = {int(value)};")
        return "\n".join([*lines, *(f'#include "{name}"' for name in (*headers, self.source)), ""])


class Binary(NamedTuple):
    cubin: bytes  # or PTX, which the driver loads in the same way
    log: str  # ptxas's report of registers and spills
    ptx: bytes = b""


class CompileError(RuntimeError):
    def __init__(self, target: int, text: str, log: str) -> None:
        super().__init__(f"NVRTC could not compile for sm_{target}:\n{text}\n{log}")
        self.log = log


def architecture_for(target: int) -> str:
    """What the installed NVRTC compiles for, so that a GPU of capability `target` can run the result."""
    from cuda.bindings import nvrtc

    known = _checked(nvrtc.nvrtcGetSupportedArchs())
    if target in known:
        return "sm_90a" if target == 90 else f"sm_{target}"  # wgmma and setmaxnreg exist on Hopper alone
    # A cubin runs on later GPUs of its generation, and PTX on all later ones. Only a generation's first capability
    # is safe to build on: some of the others, such as sm_101, are embedded chips that stand apart.
    first = max(arch for arch in known if arch % 10 == 0 and arch < target)
    return f"sm_{first}" if first // 10 == target // 10 else f"compute_{first}"


def _options(architecture: str) -> list[str]:
    return [
        f"--gpu-architecture={architecture}",
        "--std=c++20",
        "-default-device",
        "--diag-suppress=177",
        "--ptxas-options=--verbose",
    ]


def _checked(reply: tuple[Any, ...]) -> Any:
    if reply[0]:
        raise RuntimeError(f"NVRTC failed: {reply[0].name}")
    return reply[1] if len(reply) == 2 else reply[1:]


def _read(program: Any, size_of: Any, read: Any) -> bytes:
    buffer = bytes(_checked(size_of(program)))
    _checked(read(program, buffer))
    return buffer


def compile_text(text: str, target: int, as_ptx: bool = False) -> Binary:
    from cuda.bindings import nvrtc  # planning, which imports this module too, needs no CUDA package

    architecture = architecture_for(target).replace("sm_", "compute_") if as_ptx else architecture_for(target)
    options = [option.encode() for option in (*_options(architecture), f"--include-path={SOURCES}")]
    if version() >= _FIRST_WITH_A_CACHE:  # what it finds there comes without ptxas's log, and we have our own
        options.append(b"--no-cache")
    program = _checked(nvrtc.nvrtcCreateProgram(text.encode(), b"module.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if status:
            raise CompileError(target, text, log)
        ptx = _read(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        if architecture.startswith("compute_"):
            return Binary(ptx, log, ptx)
        return Binary(_read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log, ptx)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def version() -> tuple[int, int]:
    from cuda.bindings import nvrtc

    return _checked(nvrtc.nvrtcVersion())


def _build() -> tuple[int, ...]:
    """NVRTC does not tell its patch level, so the size of its library stands for that."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return *version(), os.path.getsize(load_nvidia_dynamic_lib("nvrtc").abs_path)


def _included(text: str, found: dict[str, str]) -> dict[str, str]:
    """Read anew each time, as NVRTC reads them: an upgrade may replace the files under a running process."""
    for name in re.findall(r'#include "(.+)"', text):
        if name not in found:
            found[name] = (SOURCES / name).read_text("utf-8")
            _included(found[name], found)
    return found


def sources_of(module: Module) -> list[str]:
    """The text of its file, and of all that this includes."""
    return list(_included(f'#include "{module.source}"', {}).values())


def fingerprint(text: str, target: int) -> str:
    """Changes with anything that could change the cubin."""
    causes = text, _options(architecture_for(target)), _build(), _included(text, {})
    return hashlib.sha256(repr(causes).encode()).hexdigest()

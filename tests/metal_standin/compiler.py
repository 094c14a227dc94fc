"""Compiles the text of a Metal shader, as C++ with real address spaces, into a library that the runtime can run."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from . import rules, toolchain
from .errors import CompileError
from .instrument import instrument

MAX_BUFFERS = 31
MLX_KERNELS = "mlx/backend/metal/kernels"
MLX_PRELUDE = f'#include "{MLX_KERNELS}/utils.h"'

_FRONT_END = [
    *toolchain.FREESTANDING,
    *("-std=c++14", "-Wno-c++17-extensions", "-Werror=c++20-extensions", "-Werror=vla"),  # as Metal 3
    "-Werror=zero-length-array",
    *("-Xclang", "-cl-single-precision-constant", "-flax-vector-conversions=none", "-Werror=return-type"),
    *("-Xclang", "-ffloat16-excess-precision=none", "-Xclang", "-fbfloat16-excess-precision=none"),
    *("-ffp-contract=on", "-fno-math-errno", "-ftrivial-auto-var-init=pattern"),
    *("-fsanitize=array-bounds,signed-integer-overflow,integer-divide-by-zero", "-fsanitize-minimal-runtime"),
    *("-fno-sanitize-recover=all", "-Wimplicit-float-conversion", "-fno-caret-diagnostics"),
    *("-Wno-unknown-attributes", "-Wno-duplicate-decl-specifier", "-Wno-unused-value"),
    *("-O1", "-Xclang", "-disable-llvm-passes", "-gline-tables-only", "-S", "-emit-llvm"),
]
# Tests compile many kernels and run each on little data, so code is generated the quick way.
_BACK_END = ["-O1", "-w", "-mllvm", "-fast-isel", "-mllvm", "-optimize-regalloc=0", "-mllvm", "-inline-threshold=25"]


@dataclass(frozen=True)
class Parameter:
    name: str
    attribute: str  # "buffer", or the name of a thread attribute
    declaration: str
    slot: int | None


@dataclass(frozen=True)
class Shader:
    name: str
    library: Path
    parameters: tuple[Parameter, ...]

    @property
    def buffers(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.attribute == "buffer"]


@functools.cache
def compile_shader(source: str, function: str, *, mlx_prelude: bool = False) -> Shader:
    """Compile the kernel `function` of `source`. The name may carry template arguments."""
    parameters = parameters_of(source, function.partition("<")[0])
    if any(parameter.slot is not None and parameter.slot >= MAX_BUFFERS for parameter in parameters):
        raise CompileError(f"{function} has more than Metal's {MAX_BUFFERS} buffers")

    def build(library: Path) -> None:
        rules.check_source(source)
        cpp, ir, object_file = (library.with_suffix(suffix) for suffix in (".cpp", ".ll", ".o"))
        prelude = MLX_PRELUDE if mlx_prelude else ""
        cpp.write_text(
            f'{prelude}\n#line 1 "shader"\n{as_cpp(source)}\n'
            f'extern "C" void standin_entry(const standin::Argument* a) {{ standin::call({function}, a); }}\n'
        )
        includes = include_flags(library.parent, mlx_prelude)
        rules.check_warnings(toolchain.clang(*_FRONT_END, *includes, cpp, "-o", ir))
        text = ir.read_text()
        rules.check_ir(text)
        ir.write_text(instrument(text))
        toolchain.clang(*_BACK_END, "-c", ir, "-o", object_file)
        toolchain.link(object_file, library)

    standin = toolchain.fingerprint(
        "compiler.py", "instrument.py", "rules.py", "include/*.h", "include/*/*", "include/metal_stdlib"
    )
    return Shader(function, toolchain.cached(f"{standin} {mlx_prelude} {function} {source}", build), parameters)


def include_flags(scratch: Path, mlx_prelude: bool) -> list[str | Path]:
    flags: list[str | Path] = ["-I", toolchain.HERE / "include"]
    if mlx_prelude:
        _write_mlx_overrides(scratch)
        flags += ["-isystem", scratch, "-isystem", mlx_include()]
    return flags


def mlx_include() -> Path:
    return toolchain.installed_path("mlx", "mlx/include")


def parameters_of(source: str, name: str) -> tuple[Parameter, ...]:
    signature = re.search(rf"kernel\b[^;{{]*?void\s+{name}\((.*?)\)\s*{{", rules.without_comments(source), re.DOTALL)
    if not signature:
        raise CompileError(f"the shader has no kernel named {name}")
    declared = re.findall(r"([^,]+?)(\w+)\s*(?:\[\[(\w+)(?:\((\d+)\))?[^\]]*\]\])?\s*(?:,|$)", signature[1])
    return tuple(
        Parameter(name, attribute or "buffer", declaration, int(slot or index) if slot or not attribute else None)
        for index, (declaration, name, attribute, slot) in enumerate(declared)
    )


def as_cpp(source: str, threadgroup_variable: str | None = None) -> str:
    """The only edits to a shader: C++ has no `kernel`, no `host_name` and no local variable in an address space."""

    def allocate(match: re.Match[str]) -> str:
        before, kind, name, extents = match.groups()
        size = f"sizeof({kind}{extents}), standin::item_bytes<{kind}>"
        address = f'standin_threadgroup_variable(__COUNTER__, {size}, "{name}")'
        return f"{before}auto& {name} = *(threadgroup {kind}(*){extents}){address};"

    variable = r"((?:^|[;{])[ \t]*)threadgroup\s+([\w:<>, ]+?)\s+(\w+)\s*((?:\[[^\];]+\])*)\s*;"
    source = re.sub(variable, threadgroup_variable or allocate, source, flags=re.MULTILINE)
    return re.sub(r"^template \[\[host_name.*$|\bkernel(?= void)", "", source, flags=re.MULTILINE)


def _write_mlx_overrides(folder: Path) -> None:
    """Shadow the few parts of MLX's headers that plain C++ cannot express."""
    kernels = mlx_include() / MLX_KERNELS
    attention = "steel/attn/attn.h"
    overrides = {
        "bf16_math.h": "",  # without it, shaders get no bfloat math that PyTorch's launcher would lack
        "logging.h": "",
        "complex.h": '#include "standin_complex.h"',
        "utils.h": re.sub(r"strides\[\d\]\) \{", "*strides) {", (kernels / "utils.h").read_text()),
        attention: re.sub(r"\[\[threadgroup\(\d\)\]\]", "", (kernels / attention).read_text()),
    }
    (folder / MLX_KERNELS / attention).parent.mkdir(parents=True)
    for name, text in overrides.items():
        (folder / MLX_KERNELS / name).write_text(text)
    for name in ("math", "simdgroup", "simdgroup_matrix", "common", "atomic"):
        (folder / f"metal_{name}").write_text("#include <metal_stdlib>")

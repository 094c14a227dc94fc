"""Counts a shader's registers and instructions by compiling it for an AMD GPU, whose back end clang has.

Like Apple's, that GPU has SIMD groups of 32 and keeps uniform values apart. The counts compare kernels with each
other. Apple's compiler will find others.
"""

import re
from pathlib import Path
from typing import NamedTuple

from . import compiler, toolchain

_FLAGS = [
    *toolchain.FREESTANDING,
    *("--target=amdgcn-amd-amdhsa", "-mcpu=gfx1100", "-nogpulib", "-std=c++17", "-O3", "-w", "-S"),
    *("-Xclang", "-cl-single-precision-constant", "-fno-math-errno", "-fno-strict-aliasing"),
]
_GROUP = (
    "uint3{__builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workgroup_id_y(), __builtin_amdgcn_workgroup_id_z()}"
)
_ATTRIBUTES = {
    "threadgroup_position_in_grid": _GROUP,
    "thread_position_in_threadgroup": "uint3{index % 32, index / 32, 0}",
    "thread_index_in_threadgroup": "index",
    "simdgroup_index_in_threadgroup": "index / 32",
    "thread_index_in_simdgroup": "index % 32",
}


class Counts(NamedTuple):
    registers: int  # of 32 bits, for each thread
    spilled_bytes: int
    wide_products: int  # instructions for the upper half of an integer product


def counts_of(source: str, function: str, *, mlx_prelude: bool = False, types: str = "") -> Counts:
    """`types` declares the names that a template's parameters use."""
    parameters = compiler.parameters_of(source, function.partition("<")[0])
    buffers = [p for p in parameters if p.attribute == "buffer"]
    declared = [f"{p.declaration} __restrict {p.name}" for p in buffers]
    arguments = [p.name if p in buffers else _ATTRIBUTES[p.attribute] for p in parameters]
    shared = r"\1static threadgroup \2 \3\4 __attribute__((loader_uninitialized));"
    text = f"""{compiler.MLX_PRELUDE if mlx_prelude else ""}
{compiler.as_cpp(source.replace("kernel void", "inline void"), shared)}
{types}
extern "C" __attribute__((amdgpu_kernel, flatten, amdgpu_flat_work_group_size(1, 256)))
void entry({", ".join(declared)}) {{
  const uint index = __builtin_amdgcn_workitem_id_x();
  {function}({", ".join(arguments)});
}}"""

    def build(assembly: Path) -> None:
        assembly.with_suffix(".cpp").write_text(text)
        includes = compiler.include_flags(assembly.parent, mlx_prelude)
        toolchain.run(toolchain.zig(), "clang", *_FLAGS, *includes, assembly.with_suffix(".cpp"), "-o", assembly)

    assembly = toolchain.cached(
        f"{toolchain.fingerprint('proxy.py', 'include/*.h', 'include/metal_stdlib')} {text}", build
    ).read_text()
    registers, spilled = (
        re.search(rf"\.{name}:\s*(\d+)", assembly)[1] for name in ("vgpr_count", "private_segment_fixed_size")
    )
    return Counts(int(registers), int(spilled), len(re.findall(r"_mul_hi_|_mad_[iu]64_", assembly)))

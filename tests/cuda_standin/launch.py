"""Runs one kernel's PTX on the CPU."""

import ctypes
import functools
import hashlib
import struct
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from unified_attn.backends.cuda import cache

from . import ptx

_RUNTIME = Path(__file__).with_name("runtime")
_FLAGS = ["-std=c++20", "-O2", "-march=x86-64-v3", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off"]
_INTEGERS = "mnemonic_count code_size constants_count registers array_count x y z threads along_y cluster shared failed"


class KernelError(RuntimeError):
    """A kernel did what would fault or hang on a GPU."""


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("mnemonics", "code", "constants", "is_shared", "arrays", "counts")),
        *((name, ctypes.c_uint64) for name in ("parameters", "parameters_end")),
        *((name, ctypes.c_int) for name in _INTEGERS.split()),
        ("error", ctypes.c_char * 128),
    )


@functools.cache
def _runtime():
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "runtime.so")

        def build():
            subprocess.run(["c++", *_FLAGS, "-fPIC", "-shared", _RUNTIME / "runtime.cpp", "-o", library], check=True)
            return library.read_bytes()

        sources = repr([_FLAGS, *(path.read_text() for path in sorted(_RUNTIME.iterdir()))])
        library.write_bytes(cache.cached(hashlib.sha256(sources.encode()).hexdigest(), build))
        return ctypes.CDLL(str(library))


def _array(kind, values):
    return (kind * len(values))(*values)


@functools.lru_cache(256)
def _parsed(module, name):
    kernel = ptx.parse(module.decode(), name)
    return kernel, _array(ctypes.c_char_p, [x.encode() for x in kernel.mnemonics]), _array(ctypes.c_int, kernel.code)


def _bytes_of(argument):
    if isinstance(argument, bytes):
        return argument
    return struct.pack("12q", argument.address, *argument.sizes, *argument.strides, *argument.box)


def run(call, arrays):
    """`call` is a `KernelCall` of the mock driver, and `arrays` are the spans of memory that it may touch.

    Returns how often warps ran each instruction.
    """
    kernel, mnemonics, code = _parsed(call.module, call.kernel)
    parameters = ctypes.create_string_buffer(kernel.parameter_bytes)
    start = ctypes.addressof(parameters)
    for offset, argument in zip(kernel.parameters, map(_bytes_of, call.arguments), strict=True):
        parameters[offset : offset + len(argument)] = argument
    constants = _array(ctypes.c_uint64, [value + start * (kind == "param") for kind, value in kernel.constants])
    is_shared = _array(ctypes.c_uint8, [kind == "shared" for kind, _ in kernel.constants])
    spans = _array(ctypes.c_uint64, [end for span in arrays for end in span])
    counts = (ctypes.c_int64 * len(mnemonics))()
    launch = _Launch(
        *map(ctypes.addressof, (mnemonics, code, constants, is_shared, spans, counts)),
        *(start, start + kernel.parameter_bytes),
        *(len(mnemonics), len(code), len(constants), kernel.registers, len(arrays)),
        *(*call.grid, call.block[0], kernel.cluster[1] > 1, max(kernel.cluster)),
        kernel.static_shared_bytes + call.shared_bytes,
    )
    _runtime().run(ctypes.byref(launch))
    if launch.error:
        where = f", at `{kernel.lines[launch.failed][:200]}`" * (launch.failed >= 0)
        raise KernelError(f"{call.kernel}: {launch.error.decode()}{where}")
    return Counter(dict(zip(kernel.mnemonics, counts, strict=True)))

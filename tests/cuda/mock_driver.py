"""The CUDA driver as a mock, under the real backend and compiler. It notes what it is given: no kernel runs."""

import contextlib
import ctypes
import importlib
import struct
import sys
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from cuda.bindings import driver as cu

from unified_attn.backends import cuda as backend
from unified_attn.backends.cuda import entry_points
from unified_attn.backends.cuda.plan import TensorMap
from unified_attn.problems import SoftmaxOperands, SoftmaxProblem, Spec, dense_strides

PRIMARY = 100  # of GPU 0; GPU 1 has the next
_ATTRIBUTES = {
    **{"COMPUTE_CAPABILITY_MAJOR": 9, "COMPUTE_CAPABILITY_MINOR": 0, "MULTIPROCESSOR_COUNT": 132},
    **{"MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 * 1024, "L2_CACHE_SIZE": 50 * 2**20},
    **{"MEMORY_CLOCK_RATE": 2_619_000, "GLOBAL_MEMORY_BUS_WIDTH": 5120},
}


class Context(NamedTuple):
    gpu: int = 0
    sms: int = 132
    cluster: int = 16
    id: int = 0


class Launched(NamedTuple):
    kernel: str
    context: int  # the current one
    stream: int


class KernelCall(NamedTuple):
    module: bytes
    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    stream: int
    attributes: list[tuple[str, int]]
    arguments: list  # the bytes of each, or what a tensor map was made from


class MapCall(NamedTuple):
    address: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    modes: tuple[str, ...]


class ClearCall(NamedTuple):
    address: int
    byte: int
    count: int
    stream: int


def address_of(pointer):
    return ctypes.cast(pointer, ctypes.c_void_p).value


class Machine:
    """Two H100s, and a thread whose current context and stream a test may set."""

    def __init__(self):
        self.contexts = {PRIMARY: Context(), PRIMARY + 1: Context(gpu=1)}
        self.context, self.stream, self.stream_contexts, self.version = PRIMARY, 0, {}, 13000
        self.launches, self.loaded, self.calls = [], [], []
        self.status = {}  # by name, of the functions that are to fail
        self._kernels, self._argument_bytes, self._maps = [], {}, {}

    def library(self, gpu=0):
        """Its arrays are their addresses, which follow from shape and dtype."""

        def allocator(shape, dtype, token_major=False):
            return lambda: hash((*shape, *dtype.encode(), token_major)) % 2**24 << 36

        return SimpleNamespace(name="mock", index=gpu, stream=lambda: self.stream, allocator=allocator, address=int)

    def calls_of(self, run, operands):
        self.calls = []
        run(operands)
        return self.calls

    def softmax(self, length, gpu=0):
        """Plans it. Returns a function that runs the plan, and returns its first launch."""
        shape = (4, length, 1)
        problem = SoftmaxProblem(SoftmaxOperands(Spec(shape, "float32", dense_strides(shape))), False, "float32")
        run = backend.prepare(problem, self.library(gpu)).run

        def call():
            self.launches.clear()
            run(SoftmaxOperands(16))
            return self.launches[0]

        return call

    def cupy(self):
        driver = SimpleNamespace(
            ctxGetCurrent=lambda: self.context,
            ctxSetCurrent=lambda context: setattr(self, "context", context),
            ctxGetDevice=lambda: self.contexts[self.context].gpu,
        )
        return SimpleNamespace(cuda=SimpleNamespace(driver=driver))

    def entry_points(self):
        """They read their arguments through `cuda.bindings`, which knows the driver's layouts and enums."""

        def launch(config, function, pointers, extra):
            config, (module, name) = cu.CUlaunchConfig(_ptr=address_of(config)), self._kernels[function.value - 1]
            sizes = self._argument_bytes[function.value]
            words = (ctypes.c_uint64 * len(sizes)).from_address(address_of(pointers))
            arguments = [
                self._maps[at] if size is None else ctypes.string_at(at, size)
                for at, size in zip(words, sizes, strict=True)
            ]
            first = ctypes.c_uint64.from_address(config.getPtr() + 40).value  # `config.attrs` is for its own lists
            attributes = [cu.CUlaunchAttribute(_ptr=first) for _ in range(config.numAttrs)]
            attributes = [(x.id.name, x.value.programmaticStreamSerializationAllowed) for x in attributes]
            grid, block = ([getattr(config, f"{kind}Dim{axis}") for axis in "XYZ"] for kind in ("grid", "block"))
            shape, stream = (tuple(grid), tuple(block), config.sharedMemBytes), int(config.hStream)
            self.calls.append(KernelCall(module, name, *shape, stream, attributes, arguments))
            self.launches.append(Launched(name, self.context, stream))

        def encode(at, dtype, rank, address, sizes, strides, box, element_strides, *modes):
            assert address_of(at) % 128 == 0
            kinds = "DataType", "Interleave", "Swizzle", "L2promotion", "FloatOOBfill"
            made = self._maps[address_of(at)] = MapCall(
                address.value,
                tuple((ctypes.c_uint64 * rank).from_address(address_of(sizes))),
                tuple((ctypes.c_uint64 * (rank - 1)).from_address(address_of(strides))),
                tuple((ctypes.c_uint32 * rank).from_address(address_of(box))),
                tuple((ctypes.c_uint32 * rank).from_address(address_of(element_strides))),
                tuple(
                    getattr(cu, f"CUtensorMap{kind}")(x).name for kind, x in zip(kinds, (dtype, *modes), strict=True)
                ),
            )
            ctypes.memmove(address_of(at), struct.pack("12q", made.address, *made.sizes, *made.strides, *made.box), 96)

        def move(at, address):
            self._maps[address_of(at)] = self._maps[address_of(at)]._replace(address=address.value)

        def clear(address, byte, count, stream):
            self.calls.append(ClearCall(address.value, byte, count.value, stream.value or 0))

        def with_status(name, function):
            return lambda *arguments: self.status.get(name) or function(*arguments) or 0

        functions = {
            "cuLaunchKernelEx": launch,
            "cuTensorMapEncodeTiled": encode,
            "cuTensorMapReplaceAddress": move,
            "cuMemsetD8Async": clear,
        }
        return SimpleNamespace(**{name: with_status(name, function) for name, function in functions.items()})

    def noting_sizes(self, load):
        """A real driver reads the sizes of a kernel's arguments from its cubin."""

        def noted(index, arch, kernels):
            handles = load(index, arch, kernels)
            for handle, kernel in zip(handles, kernels, strict=True):
                sizes = [None if isinstance(x, TensorMap) else x.type.size for x in kernel.arguments]
                known = self._argument_bytes.setdefault(handle, sizes)
                assert known == sizes
            return handles

        return noted

    def functions(self):
        def kernel_of(cubin, name):
            assert name in cubin or not cubin.startswith(b"\x7fELF")
            self._kernels.append((cubin, name.decode()))
            return cu.CUkernel(len(self._kernels))

        def resource_of(context, _):
            assert self.version >= 12040
            return SimpleNamespace(sm=SimpleNamespace(smCount=self.contexts[context].sms))

        answers = {
            "cuInit": lambda flags: None,
            "cuDriverGetVersion": lambda: self.version,
            "cuDeviceGet": lambda index: index,
            "cuDeviceGetName": lambda length, device: b"H100\0 ",
            "cuDeviceGetAttribute": lambda which, device: _ATTRIBUTES[which.name.removeprefix("CU_DEVICE_ATTRIBUTE_")],
            "cuCtxPushCurrent": lambda context: None,
            "cuCtxPopCurrent": lambda: None,
            "cuDevicePrimaryCtxRetain": lambda index: PRIMARY + index,
            "cuCtxGetId": lambda context: self.contexts[context].id,
            "cuCtxGetDevResource": resource_of,
            "cuStreamGetCtx": lambda stream: self.stream_contexts[stream],
            "cuLibraryLoadData": lambda cubin, *_: self.loaded.append(cubin) or cubin,
            "cuLibraryGetKernel": kernel_of,
            "cuKernelGetFunction": lambda kernel: self.contexts[self.context],
            "cuKernelGetAttribute": lambda *_: 0,
            "cuKernelSetAttribute": lambda *_: None,
            "cuOccupancyMaxPotentialClusterSize": lambda *_: self.contexts[self.context].cluster,
        }
        return {name: lambda *args, answer=answer: (0, answer(*args)) for name, answer in answers.items()}


@contextlib.contextmanager
def installed(compiles=True):
    """The modules that talk to the driver are imported afresh, and forgotten afterwards.

    Unless it `compiles`, a module's text stands for its cubin.
    """
    machine, names = Machine(), ("driver", "contexts", "executor", "resizing", "launches", "mlx_executor")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", machine.cupy())
        patch.delenv("UNIFIED_ATTN_CUDA_PATH", raising=False)
        for name, function in machine.functions().items():
            patch.setattr(cu, name, function)
        for table, key in [(sys.modules, f"{backend.__name__}.{x}") for x in names] + [
            (vars(backend), x) for x in names
        ]:
            patch.setitem(table, key, None)  # so that the entry is put back as it was, even if there was none
            del table[key]
        driver, functions = importlib.import_module(f"{backend.__name__}.driver"), machine.entry_points()
        patch.setattr(entry_points, "_driver", lambda: functions)
        patch.setattr(driver, "load", machine.noting_sizes(driver.load))
        if not compiles:
            patch.setattr(driver, "_cubin", lambda target, text: text.encode())
        yield machine

"""The CUDA driver's contexts and streams as mocks, under the real backend and the real compiler. No kernel runs."""

import contextlib
import sys
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from cuda.bindings import driver as cu

from unified_attn.backends import cuda as backend
from unified_attn.problems import SoftmaxOperands, SoftmaxProblem, Spec, dense_strides

PRIMARY = 100  # of GPU 0; GPU 1 has the next


class Context(NamedTuple):
    gpu: int = 0
    sms: int = 132
    cluster: int = 8
    id: int = 0


class Launched(NamedTuple):
    kernel: str
    context: int  # the current one
    stream: int


class Machine:
    """Two H100s, and a thread whose current context and stream a test may set."""

    def __init__(self):
        self.contexts = {PRIMARY: Context(), PRIMARY + 1: Context(gpu=1)}
        self.context, self.stream, self.stream_contexts, self.version = PRIMARY, 0, {}, 13000
        self.launches, self.loaded, self._names = [], [], []

    def softmax(self, length, gpu=0):
        """Plans it. Returns a function that runs the plan, and returns its first launch."""
        shape = (4, length, 1)
        problem = SoftmaxProblem(SoftmaxOperands(Spec(shape, "float32", dense_strides(shape))), False, "float32")
        library = SimpleNamespace(index=gpu, stream=lambda: self.stream, allocator=lambda *_: object, address=id)
        run = backend.prepare(problem, library).by_address([object])

        def call():
            self.launches.clear()
            run(SoftmaxOperands(object()))
            return self.launches[0]

        return call

    def cupy(self):
        properties = {"name": b"H100", "major": 9, "minor": 0, "multiProcessorCount": 132}
        properties |= {"sharedMemPerBlockOptin": 227 * 1024, "l2CacheSize": 50 * 2**20}
        driver = SimpleNamespace(
            ctxGetCurrent=lambda: self.context,
            ctxSetCurrent=lambda context: setattr(self, "context", context),
            ctxGetDevice=lambda: self.contexts[self.context].gpu,
        )
        runtime = SimpleNamespace(getDeviceProperties=lambda index: properties)
        return SimpleNamespace(cuda=SimpleNamespace(driver=driver, runtime=runtime))

    def functions(self):
        def kernel_of(cubin, name):
            assert name in cubin
            self._names.append(name.decode())
            return cu.CUkernel(len(self._names))

        def launch(config, function, *_):
            self.launches.append(Launched(self._names[int(function) - 1], self.context, int(config.hStream)))

        def resource_of(context, _):
            assert self.version >= 12040
            return SimpleNamespace(sm=SimpleNamespace(smCount=self.contexts[context].sms))

        answers = {
            "cuInit": lambda flags: None,
            "cuDriverGetVersion": lambda: self.version,
            "cuDeviceGet": lambda index: index,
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
            "cuLaunchKernelEx": launch,
        }
        return {name: lambda *args, answer=answer: (0, answer(*args)) for name, answer in answers.items()}


@contextlib.contextmanager
def installed():
    """The modules that talk to the driver are imported afresh, and forgotten afterwards."""
    machine, names = Machine(), ("driver", "contexts")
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
        yield machine

"""Ops on PyTorch tensors within a green context. It needs a GPU, and a process of its own."""

import contextlib
import ctypes
from unittest import mock

import torch
from cuda.bindings import driver as cu

import unified_attn as ua
from tests.conformance.checks import FORWARD, GRADIENT, assert_close
from tests.conformance.inputs import FLOAT16, FLOAT32, Shape, normal
from unified_attn import oracle
from unified_attn.backends.cuda import entry_points
from unified_attn.backends.cuda.detection import open_driver
from unified_attn.backends.cuda.driver import checked


def create(sms, scattered):
    """The context and its SMs. Scattered SMs need not be neighbours, so they cannot form large clusters."""
    device = checked(cu.cuDeviceGet(0))
    whole = checked(cu.cuDeviceGetDevResource(device, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    ignore_coscheduling = 1  # CUDA 12 and 13 name its enum differently
    status, (part, *_), *_ = cu.cuDevSmResourceSplitByCount(1, whole, ignore_coscheduling * scattered, sms)
    assert not status, status
    description = checked(cu.cuDevResourceGenerateDesc([part], 1))
    flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    return checked(cu.cuGreenCtxCreate(description, device, int(flags))), part.sm.smCount


@contextlib.contextmanager
def as_current(green):
    checked(cu.cuCtxPushCurrent(checked(cu.cuCtxFromGreenCtx(green))))
    yield
    checked(cu.cuCtxPopCurrent())


def as_stream(green):
    stream = checked(cu.cuGreenCtxStreamCreate(green, int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING), 0))
    return torch.cuda.stream(torch.cuda.ExternalStream(int(stream)))


def current():
    return int(checked(cu.cuCtxGetCurrent()))


launches = []


class WatchedDriver:
    """Notes the current context and the grid of each launch."""

    def __getattr__(self, name):
        return getattr(open_driver(), name)

    def cuLaunchKernelEx(self, config, *rest):
        launches.append((current(), cu.CUlaunchConfig(_ptr=ctypes.cast(config, ctypes.c_void_p).value).gridDimX))
        return open_driver().cuLaunchKernelEx(config, *rest)


def run_ops():
    """Checks their results, and that all kernels start in the caller's context. Returns the grid of the first."""
    launches.clear()
    context = current()

    def on_gpu(*arrays):
        return [torch.from_numpy(x).cuda() for x in arrays]

    with mock.patch.object(entry_points, "_driver", WatchedDriver):
        for shape in Shape(2, 8, 8, 700, 700, 64), Shape(1, 1, 1, 128, 4096, 64), Shape(1, 4, 1, 1, 3000, 64):
            *inputs, dout = shape.arrays(FLOAT16)
            exact, results = oracle.attention(*inputs, return_lse=True), ua.attention(*on_gpu(*inputs), return_lse=True)
            assert_close(results[0].cpu().numpy(), exact[0], FORWARD[FLOAT16])
            gradients = ua.attention_backward(*on_gpu(dout, *inputs), *results)
            for ours, right in zip(gradients[:3], oracle.attention_backward(dout, *inputs, *exact), strict=False):
                assert_close(ours.cpu().numpy(), right, GRADIENT[FLOAT16])
        for length in 2**13, 2**14, 2**17:  # clusters of 2, 4 and 8, on the whole GPU
            (x,) = normal(FLOAT32, (5, length))
            assert_close(ua.softmax(*on_gpu(x)).cpu().numpy(), oracle.softmax(x), FORWARD[FLOAT32])
    assert {seen for seen, _ in launches} | {current()} == {context}, (context, launches)
    return launches[0][1]


def main(how, sms, scattered):
    """The same plans serve the whole GPU, then the green context, then the whole GPU again."""
    torch.zeros(1, device="cuda")
    whole_grid = run_ops()
    green, sms = create(sms, scattered)
    with {"current": as_current, "stream": as_stream}[how](green):
        grid = run_ops()
    assert run_ops() == whole_grid
    if torch.cuda.get_device_capability() == (9, 0):  # where a block stays on its SM
        assert grid == sms < whole_grid, (grid, sms, whole_grid)
    print("done")

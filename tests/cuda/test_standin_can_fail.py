"""The CUDA stand-in notices the faults that docs/cuda-kernels.md says it does."""

import struct

import numpy as np
import pytest

from tests import cuda_standin
from tests.cuda_standin import KernelError
from unified_attn.backends.cuda.compiler import Module


@pytest.fixture
def run():
    """Runs a kernel's body in one block of 64 threads, where `x` is 64 floats that count from 0."""

    def run(body):
        from tests.cuda.mock_driver import KernelCall

        text = f"""{Module.of("core/mma.cuh").text(90)}
            #include "core/ring.cuh"
            KERNEL sample(float* x) {{ __shared__ float s[64]; const int t = threadIdx.x; {body} }}"""
        x = np.arange(64, dtype=np.float32)
        arguments, module = [struct.pack("Q", x.ctypes.data)], cuda_standin.ptx_of(90, text)
        call = KernelCall(module, "sample", (1, 1, 1), (64, 1, 1), 0, 0, [], arguments)
        cuda_standin.run(call, [(x.ctypes.data, x.ctypes.data + x.nbytes)])
        return x

    with cuda_standin.installed():
        yield run


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("x[t + 1] = 0;", "outside the call's arrays"),
        ("reinterpret_cast<float2*>(x + 1)[t % 8] = {x[t], 0};", "misaligned"),
        ("s[t + 300 * int(x[1])] = 1; __syncthreads(); x[t] = s[t];", "outside shared memory"),
        ("__shared__ Barrier b; if (t == 0) b.init(65); __syncthreads(); b.arrive(); b.wait(0);", "deadlock"),
        ("x[t] = __shfl_down_sync(ALL_LANES, x[t], 1);", "does not know the instruction shfl.sync.down"),
    ],
)
def test_faults_raise(run, body, fault):
    with pytest.raises(KernelError, match=fault):
        run(body)


@pytest.mark.parametrize(
    ("template", "needed"),
    [
        ("s[t] = x[t]; {} x[t] = s[63 - t];", "__syncthreads();"),
        (
            "copy_async<4>(shared_address(s + t), x + t); {} __syncthreads(); x[t] = s[63 - t];",
            "wait_for_all_copies();",
        ),
    ],
    ids=["barrier", "wait-for-copies"],
)
def test_what_lacks_a_wait_reads_nan(run, template, needed):
    assert np.array_equal(run(template.format(needed)), np.arange(64)[::-1])
    assert np.isnan(run(template.format('asm volatile("" ::: "memory");'))).any()

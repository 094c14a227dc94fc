"""Crowds, forks, failures and long runs: the process goes on working, and does not grow."""

import gc
import itertools
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance import targets
from tests.conformance.checks import FORWARD, assert_close, check_attention
from tests.conformance.inputs import FLOAT16, FLOAT32, Shape, normal
from tests.cuda.attention_calls import plan
from tests.cuda.processes import start, words_of
from unified_attn import dispatch, oracle
from unified_attn.backends.cuda.builder import PlanBuilder

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")


@pytest.fixture
def gpu():
    with targets.opened("cuda-cupy") as target:
        dispatch.clear_plans()
        yield target
        dispatch.clear_plans()


FIRST_CALLS = """
    import sys, threading
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np
    import unified_attn as ua

    sys.setswitchinterval(1e-5)
    together = threading.Barrier(8, action=lambda: print("ready", flush=True) or sys.stdin.read())

    def work(seed):
        arrays = np.random.default_rng(seed).standard_normal((10, 5, 96), np.float32)
        together.wait()
        return all(np.allclose(ua.softmax(x), ua.oracle.softmax(x), 1e-5) for x in arrays)

    with ThreadPoolExecutor(8) as threads:
        print(*threads.map(work, range(8)))
"""


@pytest.mark.parametrize("name", ["cpu-numpy", "cuda-numpy"])
def test_8_processes_of_8_threads_make_their_first_call_together(name, tmp_path):
    with targets.opened(name) as target:
        variables = {"UNIFIED_ATTN_BACKEND": target.backend, "UNIFIED_ATTN_CACHE": str(tmp_path / "cache")}
    processes = [start(FIRST_CALLS, **variables) for _ in range(8)]
    ready = [process.stdout.readline() for process in processes]
    for process in processes:
        process.stdin.close()
        process.stdin = None
    assert [words_of(process) for process in processes] == [["True"] * 8] * 8
    assert ready == ["ready\n"] * 8
    # From Hopper on, there is also the empty kernel that the driver is asked about.
    assert len(list(tmp_path.glob("cache/*"))) in ((1, 2) if target.backend == "cuda" else (0,))


FORKS = """
    import multiprocessing
    import numpy as np
    import unified_attn as ua

    def work():
        x = np.linspace(0, 1, 96, dtype=np.float32)
        np.testing.assert_allclose(ua.softmax(x), ua.oracle.softmax(x), 1e-5)
        return ua.plan(ua.softmax, x).backend

    def in_a_worker():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply_async(work).get(120)

    print(in_a_worker(), work(), in_a_worker(), work())
"""


@on_linux
def test_a_forked_worker_has_the_best_backend_after_the_import_and_the_cpu_after_a_call():
    best = ua.available_backends()[0]
    assert words_of(start(FORKS, UNIFIED_ATTN_BACKEND="")) == [best, best, "cpu", best]


def test_the_import_starts_no_thread_and_opens_no_driver():
    script = """
        import sys, threading, ml_dtypes, numpy
        sys.addaudithook(lambda event, arguments: event == "ctypes.dlopen" and print(arguments))
        import unified_attn
        print(threading.active_count())
    """
    assert words_of(start(script)) == ["1"]


@pytest.mark.parametrize("name", ["cuda-cupy", "cuda-torch"])
def test_running_out_of_gpu_memory_raises_and_the_next_call_works(name):
    (row,) = normal(FLOAT32, (1, 96))
    with targets.opened(name) as target:
        xp = target.library.xp
        terabytes = xp.broadcast_to(target.put(row), (2**32, 96))
        for _ in range(2):  # the second call finds its plan
            with pytest.raises(getattr(xp, "OutOfMemoryError", MemoryError)):
                ua.softmax(terabytes)
        assert_close(target.call(ua.softmax, row), oracle.softmax(row), FORWARD[FLOAT32])


def test_a_plan_survives_the_failure_of_any_of_its_allocations(gpu, monkeypatch):
    q, k, v, _ = arrays = Shape(1, 4, 1, 1, 1100, 64).arrays(FLOAT16)
    empty, failing, count = gpu.library.xp.empty, None, itertools.count()

    def allocate(*args, **options):
        if next(count) == failing:
            raise MemoryError
        return empty(*args, **options)

    on_gpu = [gpu.put(x) for x in arrays[:3]]
    monkeypatch.setattr(gpu.library.xp, "empty", allocate)
    for failing in range(3):  # noqa: B007
        count = itertools.count()
        with pytest.raises(MemoryError):  # for out, for lse, for the workspace
            ua.attention(*on_gpu, return_lse=True)
        assert_close(gpu.get(ua.attention(*on_gpu, return_lse=True)[0]), oracle.attention(q, k, v), FORWARD[FLOAT16])


@pytest.mark.parametrize(("op", "count"), [("attention", 3), ("softmax", 1), ("rope", 1), ("mse_loss", 2)])
def test_a_launch_that_the_driver_refuses_raises_and_the_next_call_works(gpu, op, count):
    def too_wide(self, module, name, grid, threads, *rest, kernel=PlanBuilder.kernel, **options):
        return kernel(self, module, name, grid, 2048, *rest, **options)

    arrays = normal(FLOAT16, *[(1, 4, 1, 64)] * count)
    with (
        mock.patch.object(PlanBuilder, "kernel", too_wide),
        pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_VALUE"),
    ):
        gpu.call(getattr(ua, op), *arrays)
    dispatch.clear_plans()
    assert_close(gpu.call(getattr(ua, op), *arrays), getattr(oracle, op)(*arrays), FORWARD[FLOAT16])


def test_a_cupy_array_whose_elements_straddle_their_size_is_refused_before_it_faults(gpu):
    xp = gpu.library.xp
    memory = xp.zeros(64, np.float32).data
    for x in (xp.ndarray((8,), np.float32, memory + 2), xp.ndarray((8,), np.float32, memory, (6,))):
        with pytest.raises(ValueError, match="multiples of 4"):
            ua.softmax(x)


def decoding(arch, length):
    return plan(arch, Shape(1, 32, 8, 1, length, 128), causal=True)[1]


def training(arch, length):
    shape = Shape(2, 4, 4, length, length, 64)
    return plan(arch, shape, causal=True)[1] + plan(arch, shape, backward=True, causal=True)[1]


@pytest.mark.parametrize("arch", [75, 86, 90])
@pytest.mark.parametrize(("step", "steps", "settled"), [(decoding, 1000, 10), (training, 500, 257)])
def test_growing_lengths_soon_need_no_new_kernel(arch, step, steps, settled):
    modules = [{kernel.module for kernel in step(arch, length)} for length in range(1, steps + 1)]
    early = set().union(*modules[:settled])
    assert set().union(*modules[settled:]) <= early
    assert len(early) <= 16


def test_training_on_a_new_length_at_each_of_400_steps_levels_off(gpu):
    arrays = Shape(1, 2, 2, 700, 700, 64).arrays(FLOAT16)
    buffers, pool = [gpu.put(x) for x in arrays], gpu.library.xp.get_default_memory_pool()

    def step(length):
        q, k, v, dout = (x[:, :, :length] for x in buffers)
        ua.attention_backward(dout, q, k, v, *ua.attention(q, k, v, causal=True, return_lse=True), causal=True)

    for length in (301, 513, 700):  # a small call, one that is not, and one whose walks are split
        step(length)
    gc.collect()
    kernels, used = gpu.kernels_built(), pool.used_bytes()
    for length in range(301, 701):
        step(length)
    assert gpu.kernels_built() == kernels
    assert pool.used_bytes() <= used
    check_attention(gpu, *arrays, causal=True)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@on_linux
@pytest.mark.parametrize(("name", "layers"), [("cpu-numpy", 1), ("cuda-cupy", 20)])
def test_a_long_run_of_changing_shapes_does_not_grow(name, layers):
    """1,250 steps of four ops, each at a new length, which on a GPU are 100,000 calls."""
    with targets.opened(name) as target:
        (buffer,), backend = map(target.put, normal(FLOAT32, (1, 1, 2600, 8))), target.backend
        lengths = np.random.default_rng(0).permutation(range(100, 2600, 2)).tolist()

        def run(lengths):
            for x, q in ((buffer[:, :, :length], buffer[:, :, :1]) for length in lengths):
                for _ in range(layers):
                    ua.attention(q, x, x, backend=backend)
                    ua.softmax(x, backend=backend)
                    ua.rope(x, backend=backend)
                    ua.mse_loss(x, x, backend=backend)

        def on_device():
            pool = target.library.xp.get_default_memory_pool()
            return target.kernels_built(), pool.used_bytes(), pool.total_bytes()

        run([2600, *lengths[:520]])  # by when the table of plans has been full twice
        gc.collect()
        host, device = resident_bytes(), on_device() if backend == "cuda" else None
        run(lengths[520:])
        assert resident_bytes() - host < 4 * 2**20
        if device:
            assert all(np.less_equal(on_device(), device))

"""`TileConfig`."""

import subprocess
import sys

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance.checks import FORWARD, assert_close
from tests.conformance.inputs import FLOAT16, normal

LIMITS = {"RTX 3090 Ti": 99, "RTX 5080": 99, "A100": 163, "H100": 227, "Apple M2 Max": 32}  # KB of shared memory


@pytest.fixture
def offline():
    pytest.importorskip("cuda.bindings")
    from tests.cuda import offline

    return offline


def forward_kernel(offline, arch, tiles, dim=128, dtype="float16"):
    x = offline.shaped(2, 4, 1000, dim, dtype=dtype)
    return offline.planned(arch, ua.attention, x, x, x, tiles=tiles)[1][-1]


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((0, 64), ValueError, "block_q must be a multiple of 8 from 8 to 256, got 0"),
        ((64, 100), ValueError, "block_kv must be a multiple of 8"),
        ((512, 64), ValueError, "block_q"),
        ((64.0, 64), TypeError, "block_q must be an integer"),
        ((64, 64, 100), ValueError, "threads must be a multiple of 32 from 32 to 1024, got 100"),
        ((64, 64, 2048), ValueError, "threads"),
    ],
)
def test_it_validates_itself(args, error, message):
    with pytest.raises(error, match=message):
        ua.TileConfig(*args)


def test_tiles_are_counted_upwards():
    tiles = ua.TileConfig(np.int64(128), 64)
    assert [tiles.num_q_tiles(n) for n in (0, 1, 128, 1500)] == [0, 1, 1, 12]
    assert tiles.num_kv_tiles(1500) == 24
    with pytest.raises(ValueError, match="n must be at least 0"):
        tiles.num_q_tiles(-1)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("name", LIMITS)
def test_presets_fit_their_devices(name, dim, dtype):
    assert 0 < ua.TileConfig.for_device(name).shared_memory_bytes(dim, dtype) <= LIMITS[name] * 1024


def test_devices_are_found_in_any_spelling():
    assert ua.TileConfig.for_device("NVIDIA H100 80GB HBM3").device == "H100"
    assert ua.TileConfig.for_device("rtx_3090_ti").device == "RTX 3090 Ti"
    with pytest.raises(ValueError, match=r"no preset for 'Voodoo 2'.*A100"):
        ua.TileConfig.for_device("Voodoo 2")


def test_shared_memory_is_known_without_nvidias_packages():
    code = "import sys; sys.modules['cuda'] = sys.modules['cupy'] = None; import unified_attn as ua; "
    code += "print(ua.TileConfig.for_device('A100').shared_memory_bytes(64))"
    assert int(subprocess.check_output([sys.executable, "-c", code])) == (128 + 2 * 64) * 64 * 2


@pytest.mark.parametrize(("name", "arch"), [("A100", 80), ("RTX 5080", 120), ("H100", 90)])
def test_tiles_change_the_kernel_and_report_what_it_is_given(offline, name, arch):
    choices = [ua.TileConfig(*sides, device=name) for sides in ((64, 32), (128, 64))]
    kernels = [forward_kernel(offline, arch, tiles) for tiles in choices]
    assert kernels[0].module != kernels[1].module
    assert [kernel.shared_bytes for kernel in kernels] == [tiles.shared_memory_bytes(128) for tiles in choices]
    assert all(offline.build(arch, kernel.module).cubin for kernel in kernels)


@pytest.mark.parametrize(("name", "arch"), [("RTX 3090 Ti", 86), ("H100", 90)])
def test_tiles_that_are_too_large_are_refused_with_both_numbers(offline, name, arch):
    tiles = ua.TileConfig(128, 256, device=name)
    with pytest.raises(ua.UnsupportedError, match=f"{tiles.shared_memory_bytes(256)} bytes.*{LIMITS[name] * 1024}"):
        forward_kernel(offline, arch, tiles, dim=256)


@pytest.mark.parametrize("arch", [80, 90])
def test_threads_are_honoured_or_refused(offline, arch):
    threads = forward_kernel(offline, arch, ua.TileConfig(64, 64)).threads
    assert forward_kernel(offline, arch, ua.TileConfig(64, 64, threads)).threads == threads
    with pytest.raises(ua.UnsupportedError, match=f"take {threads} threads"):
        forward_kernel(offline, arch, ua.TileConfig(64, 64, 1024))


def test_a_kernel_that_has_no_choice_of_tiles_refuses_them(offline):
    with pytest.raises(ua.UnsupportedError, match="tiles"):
        forward_kernel(offline, 80, ua.TileConfig(64, 64), dtype="float64")


@pytest.mark.parametrize("sides", [(16, 16), (64, 32)], ids=str)
def test_results_do_not_depend_on_tiles(target, sides):
    arrays = normal(FLOAT16, (2, 150, 64), (2, 170, 64), (2, 170, 64))
    out = target.call(ua.attention, *arrays, causal=True, tiles=ua.TileConfig(*sides))
    assert_close(out, ua.oracle.attention(*arrays, causal=True), FORWARD[FLOAT16])

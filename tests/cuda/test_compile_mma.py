"""The mma.sync kernels and the float32 ones built on the same operands, planned and compiled without a GPU."""

import pytest

pytest.importorskip("cuda.bindings", reason="compiling needs NVRTC")

import unified_attn as ua
from tests.cuda.attention_calls import attention_call, both_passes
from tests.cuda.offline import DEVICES, build, planned, shaped, spilled_bytes
from unified_attn.backends.cuda.attention.sm80 import tiling

ARCHES = [80, 86, 89, 100, 120]


def main_kernel(kernels):
    return max(kernels, key=lambda kernel: kernel.shared_bytes)


@both_passes
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("arch", ARCHES)
def test_every_head_dim_fits_the_shared_memory(arch, dtype, backward):
    for head_dim, value_dim in [(8, 8), (40, 40), (64, 64), (96, 96), (128, 128), (192, 128), (16, 256), (256, 256)]:
        launch, kernels = attention_call(arch, backward, dtype, head_dim, value_dim)
        assert launch.kernel.startswith("mma")
        assert main_kernel(kernels).shared_bytes <= DEVICES[arch].shared_bytes


@both_passes
@pytest.mark.parametrize(
    ("arch", "dtype", "head_dim"),
    [(80, "float16", 256), (86, "bfloat16", 128), (89, "float32", 64), (100, "float32", 128), (120, "float16", 256)],
)
def test_tuned_kernels_do_not_spill(arch, dtype, head_dim, backward):
    _, kernels = attention_call(arch, backward, dtype, head_dim, causal=True)
    assert spilled_bytes(build(arch, main_kernel(kernels).module).log) == 0


@pytest.mark.parametrize(("arch", "head_dim", "value_dim"), [(86, 256, 256), (89, 16, 256), (120, 192, 128)])
def test_wide_heads_keep_64_keys_to_a_block_without_spilling(arch, head_dim, value_dim):
    launch, kernels = attention_call(arch, True, "bfloat16", head_dim, value_dim, causal=True)
    assert launch.kernel == "mma 32x64"
    assert spilled_bytes(build(arch, main_kernel(kernels).module).log) == 0


@both_passes
@pytest.mark.parametrize("head_dim", [64, 128])
def test_float32_on_hopper_keeps_its_products_asynchronous(head_dim, backward):
    launch, kernels = attention_call(90, backward, "float32", head_dim, causal=True)
    assert launch.kernel.startswith("hopper-split")
    assert main_kernel(kernels).shared_bytes <= DEVICES[90].shared_bytes
    log = build(90, main_kernel(kernels).module).log
    assert spilled_bytes(log) == 0
    assert "serialized" not in log


@pytest.mark.parametrize(
    ("arch", "dtype", "backward"), [(86, "float16", False), (120, "bfloat16", True), (90, "float32", False)]
)
def test_every_option_compiles_together(arch, dtype, backward):
    _, kernels = attention_call(arch, backward, dtype, 40, 72, every_option=True)
    assert ("bias_gradient" in [kernel.name for kernel in kernels]) == backward
    for module in {kernel.module for kernel in kernels}:
        assert build(arch, module).cubin


def test_requested_tiles_are_the_ones_built():
    launch, kernels = attention_call(86, False, "float16", 128, tiles=ua.TileConfig(48, 96))
    kernel = main_kernel(kernels)
    assert launch.kernel == "mma 48x96"
    assert kernel.shared_bytes == tiling.forward_shared_bytes(48, 96, 128, 128, "float16") == 61440
    assert build(86, kernel.module).cubin  # the kernel asserts that its own layout has that size


def test_tiles_beyond_the_shared_memory_are_refused_with_both_numbers():
    tiles = ua.TileConfig(128, 128)
    with pytest.raises(ua.UnsupportedError, match=r"196608 bytes.*101376"):
        attention_call(86, False, "float16", 256, tiles=tiles)
    assert attention_call(100, False, "float16", 256, tiles=tiles)[0].kernel == "mma 128x128"


def test_float32_tiles_must_not_straddle_two_units():
    with pytest.raises(ua.UnsupportedError, match="16, 32, 64, 128"):
        attention_call(86, False, "float32", 64, tiles=ua.TileConfig(64, 48))


@pytest.mark.parametrize("bias_shape", [(1, 1), (4, 1, 65536), (65536, 1), (65536, 65536)], ids=str)
def test_the_bias_gradient_needs_no_memory_that_grows_with_the_scores(bias_shape):
    x, lse = shaped(1, 4, 65536, 64), shaped(1, 4, 65536, dtype="float32")
    with_gradient, without = (
        planned(86, ua.attention_backward, x, x, x, x, x, lse, bias=shaped(*bias_shape), bias_grad=wanted)[0]
        for wanted in (True, False)
    )
    assert with_gradient.workspace_bytes - without.workspace_bytes < 2**20

"""The kernels without tensor cores, planned and compiled without a GPU."""

import pytest

pytest.importorskip("cuda.bindings", reason="compiling needs NVRTC")

from tests.cuda.attention_calls import attention_call, both_passes
from tests.cuda.offline import DEVICES, build, spilled_bytes


@both_passes
@pytest.mark.parametrize("arch", DEVICES)
def test_float64_and_wide_heads_are_served_on_every_gpu(arch, backward):
    for dtype, head_dim, value_dim in [("float64", 64, 64), ("bfloat16", 1024, 1024), ("float32", 64, 520)]:
        assert attention_call(arch, backward, dtype, head_dim, value_dim)[0].kernel == "plain"


@pytest.mark.parametrize(
    ("arch", "dtype", "head_dim", "backward"),
    [
        (75, "bfloat16", 64, False),
        (75, "float32", 256, True),
        (80, "float64", 1024, False),
        (120, "float32", 640, False),
    ],
)
def test_kernels_do_not_spill(arch, dtype, head_dim, backward):
    """Their shared memory is static, so ptxas itself refuses more than the 48 KB that every GPU has."""
    _, kernels = attention_call(arch, backward, dtype, head_dim, causal=True)
    assert kernels[-1].name.startswith("simt")
    assert spilled_bytes(build(arch, kernels[-1].module).log) == 0


@pytest.mark.parametrize(("dtype", "backward"), [("bfloat16", False), ("float64", True)])
def test_every_option_compiles_together_for_turing(dtype, backward):
    _, kernels = attention_call(75, backward, dtype, 40, 72, every_option=True)
    for module in {kernel.module for kernel in kernels}:
        assert build(75, module).cubin


def test_the_workspace_is_one_number_for_each_query():
    launch, _ = attention_call(75, True, "bfloat16", 64, tokens=131072)
    assert launch.workspace_bytes == 2 * 4 * 131072 * 4

"""The kernels of attention's tangents, planned and compiled without a GPU."""

import pytest

pytest.importorskip("cuda.bindings", reason="compiling needs NVRTC")

import unified_attn as ua
from tests.cuda.attention_calls import both_passes
from tests.cuda.offline import DEVICES, build, problem_of, shaped, spilled_bytes
from unified_attn.backends.cuda.planning import plan_for
from unified_attn.cli.sample_calls import with_tangents
from unified_attn.dtypes import accumulator

pytestmark = pytest.mark.one_in(3)


def tangent_plan(arch, backward, dtype, head_dim, value_dim=None, tokens=2048, **options):
    """A batch of 2 with 4 heads, in which all that can move does."""
    q, v = (shaped(2, 4, tokens, dim, dtype=dtype) for dim in (head_dim, value_dim or head_dim))
    if backward:
        lse = shaped(2, 4, tokens, dtype=accumulator(dtype))
        problem = problem_of(ua.attention_backward, v, q, q, v, v, lse, bias_grad="bias" in options, **options)
    else:
        problem = problem_of(ua.attention, q, q, v, **options)
    return plan_for(with_tangents(problem), DEVICES[arch])


@both_passes
@pytest.mark.parametrize("arch", DEVICES)
def test_every_head_dim_fits_the_shared_memory(arch, backward):
    widest = {"float16": 256, "bfloat16": 256 * (arch >= 80), "float32": 128 * (arch >= 80), "float64": 0}
    on_wgmma = ["bfloat16"] if backward else ["bfloat16", "float16"]
    for dtype, on_tensor_cores in widest.items():
        for dims in [(8, 8), (40, 72), (128, 128), (192, 128), (256, 256), (1024, 1024)]:
            plan = tangent_plan(arch, backward, dtype, *dims, bias=shaped(2048, dtype=dtype))
            family = "hopper" if arch == 90 and dtype in on_wgmma and 32 < max(dims) <= 128 else "mma"
            if arch == 90 and dtype == "float32" and min(dims) > 32 and not backward:  # which has the bias's gradient
                family = "hopper-split"
            assert plan.kernel.split()[:2] == ["tangent", family if max(dims) <= on_tensor_cores else "plain"]
            assert max(kernel.shared_bytes for kernel in plan.kernels) <= DEVICES[arch].shared_bytes


@both_passes
@pytest.mark.parametrize(
    ("arch", "dtype", "head_dim", "allowed"),
    [
        (90, "bfloat16", 64, 0),
        (90, "bfloat16", 128, 0),
        (90, "float16", 128, 0),
        (86, "float16", 128, 0),
        (90, "float32", 64, 60),
        (90, "float32", 128, 60),
    ],
)
def test_kernels_keep_to_their_registers(arch, dtype, head_dim, allowed, backward):
    for kernel in tangent_plan(arch, backward, dtype, head_dim, causal=True).kernels:
        log = build(arch, kernel.module).log
        is_f16x2 = "#define F16X2_TILES 1" in kernel.module.text(arch)
        is_crowded = is_f16x2 and head_dim == 128 and kernel.name in ("tangent_keys", "tangent_queries")
        assert spilled_bytes(log) <= (350 if is_crowded else allowed) and "serialized" not in log, kernel.name


def test_the_workspace_is_eight_numbers_for_each_query():
    assert tangent_plan(90, False, "bfloat16", 64, tokens=65536).workspace_bytes == 0
    assert tangent_plan(90, True, "bfloat16", 64, tokens=65536).workspace_bytes == 2 * 4 * 65536 * 8 * 4


@both_passes
def test_float32_runs_as_f16x2_where_each_element_is_used_often(backward):
    assert tangent_plan(90, backward, "float32", 64, tokens=64).kernel.startswith("tangent mma")
    for dims in [(40, 40), (64, 128), (128, 64), (128, 128)]:
        plan = tangent_plan(90, backward, "float32", *dims, tokens=65)
        assert plan.kernel.startswith("tangent hopper-split")
        assert max(kernel.shared_bytes for kernel in plan.kernels) <= DEVICES[90].shared_bytes

"""Hopper's backward pass for long, wide float32 heads. Without a GPU these run on the stand-in."""

import numpy as np
import pytest

pytest.importorskip("cuda.bindings", reason="compiling needs NVRTC")

from tests.conformance import targets
from tests.conformance.checks import GRADIENT, assert_close, assert_same_bits, check_attention, run_attention
from tests.conformance.inputs import FLOAT32, FLOAT64, OPTIONS, Shape, option_values
from tests.cuda.attention_calls import plan
from tests.cuda.offline import DEVICES, build, spilled_bytes
from tests.cuda.test_families import HOPPER, kernels_of
from unified_attn.backends.cuda.attention.panels import patches
from unified_attn.dispatch import clear_plans

pytestmark = pytest.mark.one_in(3)

VAE = Shape(1, 1, 1, 4096, 4096, 512)


@pytest.fixture
def gpu(monkeypatch):
    """Small calls take several patches, of up to 2 x 2 tiles."""
    limits = {"_MOST_TILES": 4, "_LONGEST_SIDE": 2, "_LEAST_TILES": 1, "_LEAST_WALKS": 1, "_LEAST_TOKENS": 1}
    for name, value in limits.items():
        monkeypatch.setattr(patches, name, value)
    clear_plans()
    with targets.opened(HOPPER, may_stand_in=True) as target:
        if "patches" not in kernels_of(target, *Shape(1, 1, 1, 150, 200, 512).arrays(FLOAT32))[1]:
            pytest.skip("this GPU is not a Hopper")
        yield target
    clear_plans()


@pytest.mark.parametrize("shape", [VAE, VAE._replace(queries=50000, keys=70000), Shape(167, 1, 1, 1559, 1559, 512)])
def test_the_workspace_for_scores_is_bounded(shape):
    launch, kernels = plan(90, shape, True, "float32")
    parts = 2 * shape.batch * (shape.queries + shape.keys) * 4 * (shape.head_dim + 2)
    assert "patches" in launch.kernel
    assert sum(launch.workspaces) <= parts + 2**28
    assert max(kernel.shared_bytes for kernel in kernels) <= DEVICES[90].shared_bytes


def test_nothing_is_spilled_or_serialised():
    for kernel in plan(90, VAE, True, "float32")[1]:
        if kernel.name.startswith("patch"):
            log = build(90, kernel.module).log
            assert spilled_bytes(log) == 0 and "serializ" not in log


@pytest.mark.parametrize(
    ("shape", "causal"),
    [
        (Shape(1, 2, 1, 150, 270, 260, 72), False),
        (Shape(1, 1, 1, 400, 270, 260, 72), True),
        (Shape(3, 1, 1, 129, 100, 260, 72), False),
    ],
    ids=["group", "causal", "heads"],
)
def test_patches_add_up(gpu, shape, causal):
    arrays = shape.arrays(FLOAT32)
    assert_same_bits(check_attention(gpu, *arrays, causal=causal), run_attention(gpu, *arrays, causal=causal))


def test_every_option(gpu):
    shape = Shape(2, 2, 1, 130, 150, 72, 260)
    options = option_values([name for name in OPTIONS if "length" not in name and name != "window"], shape, FLOAT32)
    planned = {name: value for name, value in options.items() if name != "dlse"}
    assert "patches" in plan(90, shape, True, "float32", **planned)[0].kernel
    check_attention(gpu, *shape.arrays(FLOAT32), **options)


@pytest.mark.parametrize("dim", [260, 512, 576])
def test_both_passes_round_the_logits_alike(gpu, dim):
    """Each query has a logit of 1e5 with one key. An ulp of difference would take 1% off its weight."""
    _, k, v, dout = Shape(1, 1, 1, 150, 150, dim, 72).arrays(FLOAT64)
    k *= (1e5 * dim**0.5) ** 0.5 / np.linalg.norm(k, axis=-1, keepdims=True)
    arrays = [x.astype(FLOAT32) for x in (k, k, v, dout)]
    actual, expected = (run_attention(side, *arrays) for side in (gpu, None))
    assert_close(actual.dv, expected.dv, GRADIENT[FLOAT32], "dv")

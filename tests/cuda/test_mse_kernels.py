"""The launches of MSE and of `merge_attention`, and that they compile. The conformance suite checks the results."""

import pytest

pytest.importorskip("cuda.bindings")

import unified_attn as ua
from tests.cuda.offline import DEVICES, build, planned, shaped, spilled_bytes


def test_a_small_loss_is_one_launch_and_a_large_one_needs_little_workspace():
    (small, one), (large, two) = (planned(90, ua.mse_loss, shaped(n), shaped(n)) for n in (1000, 2**32))
    assert (len(one), small.workspace_bytes) == (1, 0)
    assert (len(two), large.workspace_bytes) == (2, 2**15)
    assert one[0].module == two[0].module


def test_the_order_of_the_sum_is_the_same_on_every_gpu():
    plans = [planned(arch, ua.mse_loss, shaped(2**27), shaped(2**27))[1] for arch in DEVICES]
    but_for_early = [[kernel._replace(early=False) for kernel in kernels] for kernels in plans]
    assert all(kernels == but_for_early[0] for kernels in but_for_early)


@pytest.mark.parametrize("arch", DEVICES)
@pytest.mark.parametrize(
    ("op", "args", "options"),
    [
        (ua.mse_loss, (shaped(999), shaped(999, dtype="float16")), {}),
        (ua.mse_loss_backward, (shaped(999), shaped(999), shaped(999, dtype="float64")), {"reduction": "none"}),
        (ua.merge_attention, (shaped(3, 2, 9, 64), shaped(3, 2, 9, dtype="float32")), {}),
    ],
    ids=["mse", "mse-backward", "merge"],
)
def test_every_architecture_compiles_without_spills(arch, op, args, options):
    _, (kernel,) = planned(arch, op, *args, **options)
    assert spilled_bytes(build(arch, kernel.module).log) == 0

"""How softmax spreads a row over threads, and that each way compiles. The conformance suite checks the results."""

from dataclasses import replace

import pytest

pytest.importorskip("cuda.bindings")

import unified_attn as ua
from tests.cuda.offline import DEVICES, build, planned, shaped, spilled_bytes

LENGTHS = sorted({max(2**power + step, 1) for power in range(21) for step in (-1, 0, 8)} | {50257, 3000})


def plan_of(arch, shape, dtype="bfloat16", backward=False):
    x = shaped(*shape, dtype=dtype)
    return planned(arch, ua.softmax_backward, x, x, 1) if backward else planned(arch, ua.softmax, x, 1)


@pytest.mark.parametrize(
    ("arch", "length", "kernel"),
    [
        (90, 32, "warp"),
        (90, 197, "staged"),
        (90, 4096, "block"),
        (90, 262144, "cluster"),
        (80, 262144, "split"),
        (90, 2**22, "split"),
    ],
)
def test_a_row_is_read_twice_only_if_it_does_not_fit_on_chip(arch, length, kernel):
    launch, _ = plan_of(arch, (64, length))
    assert launch.kernel == f"softmax_{kernel}"
    assert (launch.workspace_bytes > 0) == (kernel == "split")


@pytest.mark.parametrize("arch", [75, 86, 90])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("inner", [1, 3, 100])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_any_length_fits_the_device_and_is_covered(arch, backward, inner, dtype):
    for length in LENGTHS:
        _, (kernel, *_) = plan_of(arch, (5, length, inner), dtype, backward)
        constants = dict(kernel.module.constants)
        assert kernel.threads % 32 == 0
        assert kernel.threads <= 1024
        assert kernel.shared_bytes < DEVICES[arch].shared_bytes
        if kernel.name == "softmax_staged":
            assert constants["SURE_ITEMS"] * constants["TEAM"] <= length <= constants["ITEMS"] * constants["TEAM"]
            assert constants["TEAM"] <= 32
            continue
        assert constants["CLUSTER"] <= (8 if arch >= 90 else 1)
        assert kernel.grid[0] * kernel.threads * constants["ITEMS"] >= 5 * inner * (length // constants["WIDTH"])


@pytest.mark.parametrize("blocks", [1, 2, 3, 4, 7, 8])
@pytest.mark.parametrize("backward", [False, True])
def test_clusters_are_as_large_as_the_device_grants_and_no_larger(monkeypatch, blocks, backward):
    monkeypatch.setitem(DEVICES, 90, replace(DEVICES[90], cluster_blocks=blocks))
    modules = [plan_of(90, (5, length), backward=backward)[1][0].module for length in LENGTHS]
    assert blocks // 2 < max(dict(module.constants).get("CLUSTER", 1) for module in modules) <= blocks


def test_odd_rows_keep_16_byte_accesses():
    assert dict(plan_of(90, (8, 50257))[1][0].module.constants)["WIDTH"] == 8


def test_a_few_very_long_rows_fill_the_gpu():
    assert plan_of(90, (2, 2**21))[1][0].grid[0] >= DEVICES[90].sms


def test_growing_rows_and_batches_soon_compile_nothing_new():
    modules = {plan_of(90, (length % 7 + 1, length))[1][0].module for length in range(2000, 6000, 5)}
    assert len(modules) == 2  # ragged or not


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    "shape", [(9, 32), (9, 1023), (9, 4096), (9, 50257), (9, 262144), (9, 2**22), (9, 1000, 64)], ids=str
)
def test_nothing_spills_on_hopper(shape, dtype, backward):
    assert spilled_bytes(build(90, plan_of(90, shape, dtype, backward)[1][0].module).log) == 0


@pytest.mark.parametrize("arch", DEVICES)
@pytest.mark.parametrize(("dtype", "backward"), [("bfloat16", False), ("float16", True), ("float64", False)])
@pytest.mark.parametrize("length", [197, 50257])
def test_every_architecture_compiles(arch, dtype, backward, length):
    _, kernels = plan_of(arch, (9, length), dtype, backward)
    log = build(arch, kernels[0].module).log
    assert all(f"'{kernel.name}'" in log for kernel in kernels)

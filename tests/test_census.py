"""`bench census`: the cases that it draws, and its report."""

from collections import Counter

import pytest

import unified_attn as ua
from tests.cuda.offline import DEVICES, planned, shaped
from unified_attn.cli import main
from unified_attn.cli.bench import census
from unified_attn.cli.bench.contest import FORWARD, OURS
from unified_attn.cli.bench.report import Report, Results
from unified_attn.cli.bench.runner import Row


def test_a_seed_gives_its_own_300_cases():
    first = census.drawn(0)
    assert first == census.drawn(0)
    assert len(set(first)) == 300
    assert len(set(first) & set(census.drawn(1))) < 10


def test_the_cases_have_every_phase_dtype_and_mask_and_sizes_from_1():
    cases = census.drawn(0)
    assert min(Counter(case.name.split()[-1] for case in cases).values()) > 25
    assert {case.dtype for case in cases} == {"bfloat16", "float16", "float32"}
    assert all(any(getattr(case, mask) for case in cases) for mask in ("causal", "padded", "bias", "window"))
    assert min(case.batch for case in cases) == 1 and min(case.kv_len for case in cases) <= 2
    assert max(case.kv_len for case in cases) > 16384


@pytest.mark.parametrize("arch", DEVICES)
def test_each_case_has_a_plan_that_fits_each_gpu(arch):
    for case in census.drawn(arch):
        q = shaped(case.batch, case.heads, case.q_len, case.dim, dtype=case.dtype)
        k, lse = (
            shaped(case.batch, case.kv_heads, case.kv_len, case.dim, dtype=case.dtype),
            shaped(*q.shape[:3], dtype="float32"),
        )
        for op, arrays in ((ua.attention, (q, k, k)), (ua.attention_backward, (q, q, k, k, q, lse))):
            _, kernels = planned(arch, op, *arrays, causal=case.causal)
            assert max(kernel.shared_bytes for kernel in kernels) <= DEVICES[arch].shared_bytes, case


def test_losses_come_first_and_one_under_2_microseconds_does_not_count():
    times = {"ahead": (10e-6, 40e-6), "a little behind": (3e-6, 1.5e-6), "behind": (200e-6, 100e-6)}
    rows = [Row(case, FORWARD, values={OURS: ours, "peer": peer}) for case, (ours, peer) in times.items()]
    rows.append(Row("refused", FORWARD, values={"peer": 1e-6}, absent={OURS: "UnsupportedError"}))
    text = Report("", {}, 1e12, {"census": Results("", "time", rows, 0)}).section("census")
    assert "geometric mean 1.26, worst 0.50, 1 of 3 below 0.9, 1 not compared" in text
    order = [line.split("|")[1].strip() for line in text.splitlines() if line.startswith("|")][2:]
    assert order == ["refused", "behind", "a little behind", "ahead"]


def test_the_smallest_cases_of_a_seed_run_and_are_right(monkeypatch, capsys):
    drawn = census.drawn
    monkeypatch.setattr(census, "drawn", lambda seed: sorted(drawn(seed), key=lambda case: case.flops())[:8])
    assert main(["bench", "census", "--seed", "5", "--backend", "cpu", "--no-torch", "--seconds", "0.001"]) == 0
    assert census.drawn(5)[0].name in capsys.readouterr().out

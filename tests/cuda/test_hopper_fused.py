"""Hopper's backward pass in one kernel. Without a GPU these run on the stand-in."""

import dataclasses

import numpy as np
import pytest

pytest.importorskip("cuda.bindings", reason="compiling needs NVRTC")

import unified_attn as ua
from tests.conformance import targets
from tests.conformance.checks import (
    GRADIENT,
    assert_close,
    assert_same_bits,
    check_attention,
    relative_error,
    run_attention,
)
from tests.conformance.hard_inputs import hard_input
from tests.conformance.inputs import BFLOAT16, FLOAT16, Shape, int32, normal
from tests.cuda.attention_calls import plan
from tests.cuda.offline import build, shaped, spilled_bytes
from unified_attn import dispatch
from unified_attn.backends.cuda.attention.sm90 import fused
from unified_attn.ops import operands

pytestmark = pytest.mark.one_in(3)


@pytest.fixture
def hopper(monkeypatch):
    """Where calls of any size get the fused kernel."""
    with targets.opened("cuda-cupy", may_stand_in=True) as target:
        from unified_attn.backends.cuda import driver

        if driver.describe(0).arch != 90:
            pytest.skip("needs a Hopper GPU")
        monkeypatch.setattr(fused, "_pays", lambda problem, device: True)
        dispatch.clear_plans()
        yield target
        dispatch.clear_plans()


def check(target, q, k, v, dout, *sums, **options):
    result = check_attention(target, q, k, v, dout, *sums, **options)
    op = ua.varlen_attention_backward if sums else ua.attention_backward
    assert "fused" in ua.plan(op, dout, q, k, v, result.out, result.lse, *sums, backend="cuda", **options).kernel
    return result


OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "in any order": {"deterministic": False},
    "window and lengths": {"window": (150, 9), "q_lengths": [300, 130], "kv_lengths": [100, 333]},
    "dropout and ALiBi": {"dropout": 0.2, "seed": 5, "alibi_slopes": [0.1, 0.01]},
    "queries that see no key": {"causal": True, "q_offset": [-140, 20], "sinks": [0.5, -1.0]},
}


@pytest.mark.parametrize(
    ("dim", "name"), [*((128, name) for name in OPTIONS), (64, "causal"), (64, "window and lengths")]
)
def test_gradients(hopper, dim, name):
    check(hopper, *Shape(2, 2, 1, 300, 390, dim).arrays(FLOAT16), **OPTIONS[name])


@pytest.mark.parametrize(
    ("dim", "name"), [(64, "causal"), *((128, x) for x in ("causal", "window and lengths", "queries that see no key"))]
)
def test_heads_whose_last_keys_go_first_before_one_in_the_other_order(hopper, monkeypatch, dim, name):
    from unified_attn.backends.cuda import driver

    device = dataclasses.replace(driver.describe(0), sms=1)
    monkeypatch.setattr(driver, "describe", lambda index: device)
    monkeypatch.setattr(fused, "_LEAST_RISING_STEPS", 1)
    shape = Shape(2, 2, 2, 340, 390, dim)
    assert dict(plan(90, shape, True, causal=True)[1][-1].module.constants)["LAST_KEYS_FIRST"]
    check(hopper, *shape.arrays(FLOAT16), **OPTIONS[name])


@pytest.mark.parametrize("dim", [64, 128])
def test_both_orders_of_keys_side_by_side_repeat_bit_for_bit(hopper, dim):
    if hopper.is_stand_in:
        pytest.skip("the stand-in's blocks run one after another")
    q, k, v, dout = Shape(2, 16, 16, 2500, 2500, dim).arrays(BFLOAT16)
    first, *repeats = (tuple(run_attention(hopper, q, k, v, dout, causal=True)[2:5]) for _ in range(4))
    unordered = run_attention(hopper, q, k, v, dout, causal=True, deterministic=False)
    for repeat in repeats:
        assert_same_bits(repeat, first)
    for ordered, other in zip(first, unordered[2:5], strict=True):
        assert_close(ordered, other, GRADIENT[BFLOAT16] / 10)


@pytest.mark.parametrize(("head_dim", "value_dim"), [(56, 64), (120, 120)])
def test_other_head_dims(hopper, head_dim, value_dim):
    check(hopper, *Shape(1, 2, 2, 400, 200, head_dim, value_dim).arrays(BFLOAT16), causal=True)


@pytest.mark.parametrize("dim", [64, 128])
def test_packed_sequences(hopper, dim):
    queries, keys = int32([0, 300, 300, 301, 450, 600]), int32([0, 290, 295, 300, 300, 600])
    q, k, v, dout = normal(BFLOAT16, (700, 2, dim), (700, 1, dim), (700, 1, dim), (700, 2, dim))
    k[600:] = v[600:] = q[600:] = dout[600:] = np.nan
    check(hopper, q, k, v, dout, queries, keys, causal=True)


def test_sums_of_lengths_that_do_not_rise_leave_no_block_waiting(hopper, monkeypatch):
    """The search for a tile's sequence then passes over the first keys of sequence 3, but finds its later ones."""
    monkeypatch.setattr(operands, "_whole", lambda name, x, *checks: x)  # as sums on the GPU go unchecked
    queries, keys = int32([0, 200, 400, 500, 600]), int32([0, 0, 900, 128, 900])
    q, k, v, dout = normal(BFLOAT16, (600, 1, 128), (900, 1, 128), (900, 1, 128), (600, 1, 128))
    lse = np.zeros((1, 600), np.float32)
    gradients = hopper.call(ua.varlen_attention_backward, dout, q, k, v, dout, lse, queries, keys)
    assert gradients.dq.shape == q.shape


@pytest.mark.parametrize(
    "kind", ["sink", "sharp_heads", "own_key", "common_component", "outlier_tokens", "tiny_values"]
)
def test_hard_inputs_cost_no_more_than_in_two_kernels(hopper, monkeypatch, kind):
    arrays, _ = hard_input(kind, Shape(1, 1, 1, 300, 300, 128), BFLOAT16, seed=1)
    exact, one = (run_attention(side, *arrays, causal=True) for side in (None, hopper))
    monkeypatch.setattr(fused, "_pays", lambda problem, device: False)
    dispatch.clear_plans()
    two = run_attention(hopper, *arrays, causal=True)
    for name in ("dq", "dk", "dv"):
        bound = 1.05 * relative_error(getattr(two, name), getattr(exact, name))
        assert_close(getattr(one, name), getattr(exact, name), bound, name)


@pytest.mark.parametrize(("dim", "causal"), [(64, True), (128, False), (128, True)])
def test_blocks_that_run_side_by_side_give_the_bits_of_a_single_one(hopper, monkeypatch, dim, causal):
    if hopper.is_stand_in:
        pytest.skip("the stand-in's blocks run one after another")
    from unified_attn.backends.cuda import driver

    q, k, v, dout = Shape(2, 8, 4, 3000, 3000, dim).arrays(BFLOAT16)
    saved = run_attention(hopper, q, k, v, causal=causal)[:2]

    def gradients(**options):
        return tuple(hopper.call(ua.attention_backward, dout, q, k, v, *saved, causal=causal, **options)[:3])

    repeats, unordered = [gradients() for _ in range(5)], gradients(deterministic=False)
    device = dataclasses.replace(driver.describe(0), sms=1)
    monkeypatch.setattr(driver, "describe", lambda index: device)
    dispatch.clear_plans()
    alone = gradients()
    for repeat in repeats:
        assert_same_bits(repeat, alone)
    assert_same_bits(unordered[1:], alone[1:])
    assert_close(unordered[0], alone[0], GRADIENT[BFLOAT16] / 10, "dq")


LONG, UNORDERED = Shape(4, 16, 16, 4096, 4096, 128), {"deterministic": False}


@pytest.mark.parametrize(
    ("shape", "options", "is_fused"),
    [
        (LONG, {}, True),
        (LONG, {"causal": True}, True),
        (LONG, {"causal": True, **UNORDERED}, True),
        (LONG, {"window": (255, 0), **UNORDERED}, False),
        (LONG, {"mask": shaped(4096, 4096, dtype="bool"), **UNORDERED}, False),
        (Shape(16, 16, 16, 1024, 1024, 128), {}, True),
        (Shape(32, 16, 16, 512, 512, 128), UNORDERED, False),
        (Shape(1, 5, 5, 4096, 4096, 128), UNORDERED, False),  # 160 tiles would take two waves
        (Shape(1, 4, 4, 1024, 65536, 64), {}, False),
        (Shape(1, 4, 4, 1024, 65536, 64), UNORDERED, True),
        (Shape(4, 16, 16, 4096, 4096, 96), UNORDERED, False),
        (Shape(10, 32, 8, 1024, 1024, 128), {"causal": True}, False),  # few waves of groups
        (Shape(2, 28, 4, 8192, 8192, 128), {"causal": True}, False),
        (Shape(1, 32, 8, 8192, 8192, 128), {"causal": True}, True),
        (Shape(40, 32, 8, 1024, 1024, 128), {"causal": True}, True),
        (Shape(19, 32, 4, 1024, 1024, 64), {"causal": True}, True),
    ],
)
def test_which_calls_are_fused(shape, options, is_fused):
    launch, _ = plan(90, shape, True, **options)
    assert ("fused" in launch.kernel) == is_fused
    assert launch.deterministic == (not is_fused or "deterministic" not in options)


def test_the_workspace_is_little_more_than_dq_in_float32():
    assert 1 < plan(90, LONG, True)[0].workspace_bytes / (4 * 4 * 16 * 4096 * 128) < 1.01


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, **UNORDERED}], ids=str)
@pytest.mark.parametrize("dim", [64, 128])
def test_it_neither_spills_nor_serialises_its_products(dim, options):
    module = plan(90, Shape(4, 16, 16, 4096, 4096, dim), True, **options)[1][-1].module
    assert "fused" in module.source
    log = build(90, module).log
    assert spilled_bytes(log) == 0
    assert "serialized" not in log

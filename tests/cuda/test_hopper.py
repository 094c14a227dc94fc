"""What the conformance suite's small arrays do not reach on a large GPU: blocks that take one tile after another."""

import dataclasses

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance import targets
from tests.conformance.checks import assert_same_bits, check_attention, run_attention
from tests.conformance.inputs import BFLOAT16, FLOAT16, Shape, normal
from unified_attn import dispatch


@pytest.fixture
def hopper():
    with targets.opened("cuda-cupy") as target:
        from unified_attn.backends.cuda import driver

        if driver.describe(0).arch != 90:
            pytest.skip("needs a Hopper GPU")
        yield target


@pytest.fixture
def three_sms(hopper, monkeypatch):
    from unified_attn.backends.cuda import driver

    device = dataclasses.replace(driver.describe(0), sms=3)
    monkeypatch.setattr(driver, "describe", lambda index: device)
    dispatch.clear_plans()
    yield hopper
    dispatch.clear_plans()


def arrays(dtype, queries, keys, dim, batch=2, heads=4, kv_heads=2):
    return Shape(batch, heads, kv_heads, queries, keys, dim).arrays(dtype)


def two_documents(queries, keys):
    """The second of which sees nothing in the first batch element."""
    mask = np.zeros((2, 1, queries, keys), bool)
    mask[:, :, :200, :260] = mask[1, :, 200:, 260:] = True
    return mask


OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "window and lengths": {"window": (150, 9), "q_lengths": [450, 130], "kv_lengths": [0, 333]},
    "mask and bias": {"mask": two_documents(450, 520), "bias": normal(FLOAT16, (4, 450, 520))[0]},
    "bias by key and dropout": {"bias": normal(FLOAT16, (2, 1, 1, 520))[0], "dropout": 0.2, "seed": 5},
}


@pytest.mark.parametrize(("dim", "name"), [*((128, name) for name in OPTIONS), (64, "causal"), (256, "causal")])
def test_blocks_that_take_many_tiles(three_sms, dim, name):
    check_attention(three_sms, *arrays(FLOAT16, 450, 520, dim), **OPTIONS[name])


def test_packed_sequences_over_many_tiles(three_sms):
    sums = np.array([0, 300, 300, 301, 750, 1000], np.int32)
    q, k, v, dout = normal(BFLOAT16, (1100, 4, 64), (1100, 2, 64), (1100, 2, 64), (1100, 4, 64))
    k[1000:] = v[1000:] = q[1000:] = dout[1000:] = np.nan
    check_attention(three_sms, q, k, v, dout, sums, sums, causal=True)


@pytest.mark.parametrize("options", [{}, {"causal": True}], ids=str)
def test_split_keys(hopper, options):
    q, k, v, _ = arrays(FLOAT16, 130, 3000, 128, batch=1)
    assert "split" in ua.plan(ua.attention, q, k, v, backend="cuda", **options).kernel
    check_attention(hopper, q, k, v, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"q_lengths": [100], "kv_lengths": [90]}, {"dropout": 0.2, "seed": 5}],
    ids=str,
)
@pytest.mark.parametrize("dim", [64, 128])
def test_keys_split_in_a_pair_of_blocks(hopper, dim, options):
    q, k, v, _ = arrays(FLOAT16, 1200, 1100, dim, batch=1, heads=6)
    assert "pair" in ua.plan(ua.attention, q, k, v, backend="cuda", **options).kernel
    check_attention(hopper, q, k, v, **options)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("dim", [64, 128])
def test_logits_that_leap_after_the_first_keys(three_sms, dtype, dim):
    """A head each: by less than the weights can bear, by more, past float32's range, and far below the first."""
    leaps = np.array([8, 11, 12, 21, 23, 100, 8192, -8192])
    q, k, v, _ = arrays(dtype, 200, 640, dim, batch=1, heads=len(leaps), kv_heads=len(leaps))
    q[..., 0] = k[..., 0] = 0
    q[:, :, 5::37, 0] = 8
    k[:, :, 300:310, 0] = k[:, :, 600:610, 0] = leaps[:, None]
    check_attention(three_sms, q, k, v, scale=1 / 8)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_a_row_does_not_depend_on_the_padding_that_shares_its_warp(three_sms, dtype):
    """Logits are so far apart that some rows outgrow their first keys by a little, and some by too much."""
    q, k, v, _ = arrays(dtype, 80, 640, 64, batch=1, heads=16, kv_heads=2)
    q *= np.linspace(2, 32, 16).astype(dtype)[:, None, None]
    results = []
    for padding in (0, 50, np.nan):
        q[:, :, 73:] = padding
        results.append(run_attention(three_sms, q, k, v, q_lengths=[73]))
    assert_same_bits(results[1], results[0])
    assert_same_bits(results[2], results[0])


def test_keys_that_are_broadcast_over_the_batch_are_read_in_place(hopper):
    q, k, v, dout = arrays(FLOAT16, 130, 200, 128)
    check_attention(hopper, q, np.broadcast_to(k[:1], k.shape), np.broadcast_to(v[:1, :1], v.shape), dout)


def test_the_bits_do_not_depend_on_which_block_takes_a_tile(hopper, request):
    inputs = arrays(FLOAT16, 450, 300, 128, batch=12)  # too many tiles for any to be split
    on_every_sm = run_attention(hopper, *inputs, causal=True)
    assert_same_bits(run_attention(request.getfixturevalue("three_sms"), *inputs, causal=True), on_every_sm)


def test_a_bias_that_all_queries_share_and_that_hides_keys():
    (bias,) = normal(FLOAT16, (2, 1, 1, 203))
    bias[0, ..., 150:] = bias[1, ..., :70] = -np.inf
    with targets.opened("cuda-cupy", may_stand_in=True) as target:
        check_attention(target, *arrays(FLOAT16, 140, 203, 64, heads=1, kv_heads=1), bias=bias)

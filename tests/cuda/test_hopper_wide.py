"""Heads wider than 256 on wgmma. Without a GPU these run on the stand-in."""

import dataclasses
import itertools
from functools import partial

import numpy as np
import pytest

pytest.importorskip("cuda.bindings", reason="compiling needs NVRTC")

import unified_attn as ua
from tests.conformance import targets
from tests.conformance.caches import paged, running_sums
from tests.conformance.checks import FORWARD, GRADIENT, assert_close, assert_same_bits, check_attention, run_attention
from tests.conformance.inputs import BFLOAT16, FLOAT16, OPTIONS, Shape, int32, normal, option_values
from tests.cuda.attention_calls import attention_call, plan
from tests.cuda.offline import DEVICES, build, planned, shaped, spilled_bytes
from unified_attn import dispatch

pytestmark = pytest.mark.one_in(3)

NAME = "hopper-wide 64x64"
LATENT, VAE = Shape(32, 128, 1, 1, 4096, 576, 512), Shape(1, 1, 1, 16384, 16384, 512)


@pytest.fixture
def hopper():
    with targets.opened("cuda-cupy", may_stand_in=True) as target:
        from unified_attn.backends.cuda import driver

        if driver.describe(0).arch != 90:
            pytest.skip("needs a Hopper GPU")
        yield target


@pytest.fixture
def with_sms(hopper, monkeypatch):
    from unified_attn.backends.cuda import driver

    def pose(sms):
        device = dataclasses.replace(driver.describe(0), sms=sms)
        monkeypatch.setattr(driver, "describe", lambda index: device)
        dispatch.clear_plans()

    yield pose
    dispatch.clear_plans()


def check(target, q, k, v, dout=None, *sums, **options):
    op = ua.varlen_attention if sums else ua.attention
    assert target.call(lambda *args, **kwargs: ua.plan(op, *args, **kwargs).kernel, q, k, v, *sums, **options) == NAME
    return check_attention(target, q, k, v, dout, *sums, **options)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (Shape(1, 1, 1, 100, 330, 512), FLOAT16),
        (Shape(1, 80, 1, 1, 700, 576, 512), BFLOAT16),
        (Shape(2, 6, 2, 23, 130, 328), FLOAT16),
        (Shape(1, 2, 2, 70, 130, 264, 40), BFLOAT16),
        (Shape(1, 2, 2, 70, 130, 72, 456), FLOAT16),
    ],
    ids=str,
)
def test_head_dims(hopper, shape, dtype):
    arrays = shape.arrays(dtype)[:3]
    assert_same_bits(check(hopper, *arrays), run_attention(hopper, *arrays))


def test_every_option(hopper):
    shape = Shape(2, 4, 2, 40, 200, 320)
    check(hopper, *shape.arrays(FLOAT16)[:3], **option_values(OPTIONS[:-1], shape, FLOAT16))  # all but dlse


def test_what_lies_past_the_lengths_is_not_used(hopper):
    q, k, v, _ = Shape(3, 2, 1, 40, 600, 320).arrays(FLOAT16)
    q_lengths, kv_lengths = int32([40, 3, 9]), int32([531, 70, 0])
    for b in range(3):
        q[b, :, q_lengths[b] :] = k[b, :, kv_lengths[b] :] = v[b, :, kv_lengths[b] :] = np.nan
    check(hopper, q, k, v, q_lengths=q_lengths, kv_lengths=kv_lengths, causal=True)


def test_packed_sequences(hopper):
    q, k, v = normal(BFLOAT16, (46, 6, 320), (793, 2, 320), (793, 2, 320))
    q[43:] = k[790:] = v[790:] = np.nan
    check(hopper, q, k, v, None, running_sums([1, 40, 2]), running_sums([700, 90, 0]), causal=True)


@pytest.mark.parametrize("page_size", [16, 96, 128])
def test_pages_under_a_window_that_starts_within_one(hopper, page_size):
    q, k, v, _ = Shape(2, 8, 1, 2, 500, 320).arrays(BFLOAT16)
    lengths = int32([495, 77])
    k, v, table = paged(k, v, page_size, lengths)
    check(hopper, q, k, v, block_table=table, kv_lengths=lengths, window=(300, 0))


def test_a_block_mask_with_holes(hopper):
    q, k, v, _ = Shape(1, 2, 1, 70, 600, 320).arrays(FLOAT16)

    def is_visible(b, h, i, j):
        return (j < 30 + i) | (j > 450 - i)

    def with_blocks(q, k, v, backend):
        mask = ua.block_mask(is_visible, 70, 600, like=q)
        assert ua.plan(ua.attention, q, k, v, mask=mask, backend=backend).kernel == NAME
        return ua.attention(q, k, v, mask=mask, backend=backend)

    expected = ua.oracle.attention(q, k, v, mask=is_visible(0, 0, np.arange(70)[:, None], np.arange(600)))
    assert_close(hopper.call(with_blocks, q, k, v), expected, FORWARD[FLOAT16], "out")


def test_blocks_that_take_groups_of_splits(hopper, with_sms):
    with_sms(9)
    q, k, v, _ = Shape(3, 1, 1, 9, 1600, 264).arrays(FLOAT16)
    check(hopper, q, k, v, kv_lengths=int32([1590, 600, 500]))  # for three blocks, two and one


@pytest.mark.parametrize("page_size", [None, 32])
def test_values_that_are_the_first_columns_of_the_keys_are_not_read_again(hopper, page_size, with_sms):
    with_sms(1)  # so that a block goes round its buffers several times
    q, k, _, _ = Shape(2, 16, 1, 1, 448, 576, 512).arrays(BFLOAT16)
    options = {"kv_lengths": int32([440, 100])}
    k[0, :, 440:] = k[1, :, 100:] = np.nan
    if page_size:
        k, _, options["block_table"] = paged(k, k, page_size, options["kv_lengths"])

    def copies():
        counts = hopper.cuda_stand_in.counts if hopper.is_stand_in else {}
        return sum(count for name, count in counts.items() if name.startswith("cp.async.bulk.tensor"))

    def latent(q, k, **options):
        return ua.attention(q, k, k[..., :512], **options)

    start = copies()
    apart = check(hopper, q, k, k[..., :512], **options).out  # the same strides, at another address
    between = copies()
    assert hopper.call(latent, q, k, **options).tobytes() == apart.tobytes()
    assert (copies() - between) * (576 + 512) == (between - start) * 576


def test_values_at_the_address_of_the_keys_with_other_strides(hopper):
    q, x = normal(FLOAT16, (1, 1, 40, 512), (1, 1, 200, 512))

    def attend(side, q, x, **options):
        return side.attention(q, x[:, :, :100], x[:, :, ::2], **options)

    assert_close(hopper.call(partial(attend, ua), q, x), attend(ua.oracle, q, x), FORWARD[FLOAT16], "out")


@pytest.mark.parametrize("logit", [20, 2e3, 1e5])
def test_the_backward_pass_finds_a_weight_of_one_again(hopper, logit):
    _, k, v, dout = Shape(1, 1, 1, 40, 100, 512).arrays(BFLOAT16)
    k = (k * (logit / 0.3) ** 0.5 / np.linalg.norm(k.astype(np.float64), axis=-1, keepdims=True)).astype(BFLOAT16)
    actual = run_attention(hopper, k[:, :, :40], k, v, dout, scale=0.3)
    assert_close(actual.out, v[:, :, :40], FORWARD[BFLOAT16], "out")
    assert_close(actual.dv[:, :, :40], dout, GRADIENT[BFLOAT16], "dv")


@pytest.mark.parametrize(("shape", "options"), [(LATENT, {}), (VAE, {}), (VAE, {"causal": True})], ids=str)
def test_it_neither_spills_nor_serialises_its_products(shape, options):
    launch, kernels = plan(90, shape, **options)
    assert launch.kernel == NAME
    log = build(90, kernels[0].module).log
    assert spilled_bytes(log) == 0
    assert "serialized" not in log


def test_every_pair_of_head_dims_fits_the_shared_memory():
    for head_dim, value_dim in [*itertools.product((264, 512, 576), (8, 264, 512)), (8, 512)]:
        launch, (kernel, *_) = attention_call(90, False, "float16", head_dim, value_dim)
        assert launch.kernel == NAME and kernel.shared_bytes <= DEVICES[90].shared_bytes


@pytest.mark.parametrize(
    ("shape", "grid"),
    [
        (LATENT._replace(heads=8, queries=16), (64, 2)),
        (VAE, (256, 1)),
        (VAE._replace(queries=9216, keys=9216), (144, 4)),
    ],
    ids=str,
)
def test_keys_are_split_to_fill_the_waves_of_blocks(shape, grid):
    kernel, *merge = plan(90, shape)[1]
    assert kernel.grid == grid
    assert [x.name for x in merge] == ["merge_split_groups"] * (grid[1] > 1)


def test_calls_that_stay_with_mma_sync():
    pages, table = shaped(64, 1, 24, 512), {"block_table": shaped(2, 32, dtype="int32")}
    others = [
        plan(90, VAE, invariant=True),
        plan(90, Shape(512, 2, 2, 16, 16, 512)),
        planned(90, ua.attention, shaped(2, 64, 1, 512), pages, pages, kv_lengths=[700, 5], **table),
    ]
    assert all(launch.kernel.startswith("wide") for launch, _ in others)

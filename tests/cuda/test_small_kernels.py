"""The decode and short families on a GPU, along the seams that the conformance suite cannot know of."""

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance import targets
from tests.conformance.checks import assert_same_bits, check_attention, run_attention
from tests.conformance.inputs import BFLOAT16, FLOAT16, FLOAT32, OPTIONS, Shape, int32, option_values


@pytest.fixture(params=["cuda-cupy", "cuda-mma"])
def gpu(request):
    with targets.opened(request.param) as target:
        if not kernel_for(target, *Shape(queries=1).arrays(FLOAT16)[:3]).startswith("decode"):
            pytest.skip("these kernels need sm_80")
        yield target


def kernel_for(gpu, *arrays, **options):
    return ua.plan(ua.attention, *map(gpu.put, arrays), **options).kernel


@pytest.mark.parametrize(
    "names", [["causal"], ["causal", "softcap", "alibi_slopes", "sinks"]], ids=["plain", "options"]
)
@pytest.mark.parametrize(("dtype", "queries"), [(BFLOAT16, 1), (FLOAT16, 8), (FLOAT32, 3)], ids=str)
def test_a_sequence_has_the_same_bits_in_any_batch_and_in_a_tiny_cache(gpu, dtype, queries, names):
    from unified_attn.backends.cuda import driver

    sms = driver.describe(0).sms
    lengths = int32([9000, 2049, 2048, 513, 512, 17, 8, 1, 0] + [3] * 2 * sms)
    shape = Shape(1, 4, 1, queries, 9000, 32)
    (q, k, v, _), options = shape.arrays(dtype), option_values(names, shape, dtype)
    sizes, results = {}, {}

    def repeated(size):
        return [np.broadcast_to(x, (size, *x.shape[1:])) for x in (q, k, v)]

    for size in range(2 * sms, 8, -3):
        sizes[kernel_for(gpu, *repeated(size))] = size
    assert sorted(sizes) == ["decode", "decode in runs", "decode whole"]
    for kernel, size in sizes.items():
        results[kernel] = run_attention(gpu, *repeated(size), kv_lengths=lengths[:size], **options)
    for n, length in enumerate(lengths[:8]):
        alone = check_attention(gpu, q, k[:, :, :length], v[:, :, :length], **options)
        for together in results.values():
            assert_same_bits(alone[:2], (together.out[n : n + 1], together.lse[n : n + 1]))


def test_a_cache_padded_by_a_mask_on_either_side_gives_the_bits_of_the_bare_cache(gpu):
    q, k, v, _ = Shape(1, 4, 2, 1, 3000).arrays(BFLOAT16)
    mask = (np.arange(3000) >= 37) & (np.arange(3000) < 1500)
    bare = run_attention(gpu, q, k[:, :, 37:1500], v[:, :, 37:1500])
    assert_same_bits(run_attention(gpu, q, k, v, mask=mask)[:2], bare[:2])


def test_each_head_of_a_group_has_its_own_mask(gpu):
    begins, ends = np.array([[0, 700, 1400, 90], [64, 1300, 1400, 1500]])[..., None, None]
    mask = (np.arange(1500) >= begins) & (np.arange(1500) < ends)
    check_attention(gpu, *Shape(1, 4, 1, 2, 1500).arrays(FLOAT16), mask=mask)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (FLOAT16, Shape(2, 7, 1, 3, 1100, 80)),
        (BFLOAT16, Shape(1, 2, 2, 1, 1100, 256)),
        (FLOAT16, Shape(1, 20, 1, 8, 600, 40, 72)),
        (FLOAT32, Shape(1, 4, 1, 8, 1100, 128)),
        (FLOAT16, Shape(2, 2, 1, 50, 300)),
        (FLOAT32, Shape(1, 1, 1, 64, 300, 24)),
        (FLOAT16, Shape(3, 3, 1, 100, 70, 48, 24)),
        (FLOAT32, Shape(2, 2, 2, 128, 128, 16)),
        (BFLOAT16, Shape(5, 6, 3, 5, 7, 128)),
    ],
    ids=str,
)
def test_every_option_on_every_kind_of_tiling(gpu, dtype, shape):
    check_attention(gpu, *shape.arrays(dtype), **option_values(OPTIONS, shape, dtype))

"""Decoding from codes that are dequantized in registers, and from pages. Without a GPU these run on the stand-in."""

import numpy as np
import pytest

from tests.conformance import targets
from tests.conformance.caches import each_array, paged, quantized
from tests.conformance.checks import assert_same_bits, check_attention, run_attention
from tests.conformance.inputs import BFLOAT16, FLOAT16, FLOAT32, Shape, int32

TURING, MMA, HOPPER = "cuda-turing", "cuda-mma", "cuda-cupy"


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "format", "groups", "scales"),
    [
        (HOPPER, Shape(2, 8, 1, 3, 300, 64), BFLOAT16, "int4", (64, 32), FLOAT32),
        (HOPPER, Shape(2, 20, 1, 3, 300, 32), FLOAT16, "int4", (32, 32), FLOAT16),
        (HOPPER, Shape(2, 4, 1, 1, 300, 256), BFLOAT16, "int4", (128, 64), BFLOAT16),
        (MMA, Shape(2, 4, 1, 1, 300, 192, 96), BFLOAT16, "int8", (64, 32), BFLOAT16),
        (TURING, Shape(2, 4, 1, 1, 300, 96, 64), FLOAT16, "fp8", (32, 32), FLOAT32),
    ],
    ids=str,
)
def test_each_column_meets_its_own_code_and_scale(name, shape, dtype, format, groups, scales):
    """Every 32 columns of every token have another size."""
    q, *kv, _ = shape.arrays(dtype)
    rng = np.random.default_rng(0)
    sizes = [rng.uniform(0.2, 1.5, (*x.shape[:3], x.shape[3] // 32)).repeat(32, -1) for x in kv]
    k, v = (quantized((x * s).astype(scales), format, n) for x, s, n in zip(kv, sizes, groups, strict=True))
    k, v, table = paged(k, v, 7, lengths := int32([shape.keys, 41]))
    with targets.opened(name, may_stand_in=True) as target:
        check_attention(target, q, k, v, block_table=table, kv_lengths=lengths, causal=True)


@pytest.mark.parametrize(("format", "dim"), [("int4", 128), ("fp8", 64), (None, 256)])
def test_the_bits_depend_on_neither_the_batch_nor_the_capacity(format, dim):
    q, k, v, _ = Shape(1, 2, 1, 1, 4700, dim).arrays(BFLOAT16)
    k, v = quantized(k, format), quantized(v, format)
    k_pages, v_pages, table = paged(k, v, 16)
    lengths = int32([4650, 7, 700] + [0] * 257)
    with targets.opened(HOPPER, may_stand_in=True) as target:
        alone = [
            check_attention(target, q, *(each_array(lambda part, n=n: part[:, :, :n], x) for x in (k, v))).out[0]
            for n in lengths[:3]
        ]
        for batch in (3, 130, 260):
            cache = {"block_table": table.repeat(batch, 0), "kv_lengths": lengths[:batch]}
            out = run_attention(target, q.repeat(batch, 0), k_pages, v_pages, **cache).out
            assert_same_bits(tuple(out[:3]), tuple(alone))

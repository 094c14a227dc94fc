"""Tilings of the forward pass that only some sizes get. Without a GPU these run on the stand-in."""

import numpy as np
import pytest

pytest.importorskip("cuda.bindings", reason="compiling needs NVRTC")

from tests.conformance.checks import assert_same_bits, check_attention, run_attention
from tests.conformance.inputs import BFLOAT16, FLOAT16, FLOAT32, Shape, int32, normal
from tests.cuda.attention_calls import plan
from tests.cuda.offline import build, spilled_bytes

pytestmark = [pytest.mark.one_in(3), pytest.mark.cuda_stand_in]

HOPPER = [
    (Shape(1, 130, 10, 250, 250, 64), {}, "256x64"),
    (Shape(2, 270, 10, 200, 200, 64), {"mask": np.arange(200) < int32([131, 200]).reshape(2, 1, 1, 1)}, "256x64"),
    (Shape(1, 270, 10, 150, 150, 128), {"causal": True}, "192x80"),
    (Shape(1, 130, 10, 180, 180, 80), {}, "192x96"),
    (Shape(1, 2, 1, 300, 300, 256), {"causal": True}, "64x64"),
    (Shape(1, 70, 70, 57, 520, 64), {}, "64x112"),
    (Shape(1, 1, 1, 100, 600, 256), {}, "64x80, keys split in a pair"),
]
each_of_hoppers = pytest.mark.parametrize(("shape", "options", "tile"), HOPPER, ids=[str(x) for x, *_ in HOPPER])


def check_forward(target, shape, dtype, **options):
    return check_attention(target, *shape.arrays(dtype)[:3], **options)


@each_of_hoppers
def test_from_one_consumer_to_four(cuda, shape, options, tile):
    check_forward(cuda, shape, BFLOAT16, **options)


@each_of_hoppers
def test_those_shapes_get_those_tiles_and_do_not_spill(shape, options, tile):
    launch, kernels = plan(90, shape, False, dtype="bfloat16", **options)
    assert launch.kernel == f"hopper out {tile}"
    log = build(90, kernels[-1].module).log
    assert spilled_bytes(log) == 0
    assert "serialized" not in log


@pytest.mark.parametrize(("shape", "key_warps"), [(Shape(1, 2, 1, 99, 230, 72), 4), (Shape(1, 24, 24, 99, 99, 128), 2)])
def test_few_float32_rows_share_out_their_keys(cuda, shape, key_warps):
    kernel = plan(90, shape, False, dtype="float32", causal=True)[1][-1]
    assert dict(kernel.module.constants)["KEY_WARPS"] == key_warps
    check_attention(cuda, *shape.arrays(FLOAT32), causal=True)


@pytest.mark.parametrize(
    "shape", [Shape(1, 2, 1, 1, 50, 256), Shape(1, 40, 1, 1, 100, 64), Shape(1, 2, 1, 2, 40, 80)], ids=str
)
def test_one_tile_of_keys_has_the_same_bits_in_a_large_batch(cuda, shape):
    alone = check_forward(cuda, shape, FLOAT16, causal=True).out
    batch = run_attention(cuda, *(x.repeat(270, 0) for x in shape.arrays(FLOAT16)[:3]), causal=True).out
    assert_same_bits((batch,), (alone.repeat(270, 0),))


@pytest.mark.parametrize(
    "shape",
    [
        Shape(100, 8, 4, 1, 530, 32),
        Shape(34, 8, 4, 1, 270, 256),
        Shape(67, 71, 1, 1, 50, 64),
        Shape(67, 71, 1, 1, 100, 64),
    ],
    ids=str,
)
def test_the_leaner_kernels_of_a_large_batch_decode_to_the_same_bits(cuda, shape):
    assert plan(90, shape)[1][0].module != plan(90, shape._replace(batch=1))[1][0].module
    q, k, v, _ = shape.arrays(BFLOAT16)
    together, alone = run_attention(cuda, q, k, v), check_attention(cuda, q[-1:], k[-1:], v[-1:])
    assert_same_bits((together.out[-1:], together.lse[-1:]), alone[:2])


@pytest.mark.parametrize("dim", [88, 120, 128])
def test_an_output_that_passes_through_shared_memory(cuda, dim):
    shape, options = Shape(2, 12, 2, 603, 270, dim), {"q_lengths": [603, 77], "causal": True}
    assert dict(plan(90, shape, **options)[1][-1].module.constants)["STAGED_OUT"]
    check_forward(cuda, shape, FLOAT16, **options)


@pytest.mark.parametrize("keys", [530, 531, 532])
def test_a_bias_whose_rows_start_anywhere(cuda, keys):
    shape = Shape(2, 3, 3, 140, keys, 64)
    (bias,) = normal(FLOAT16, (3, 140, keys))
    assert plan(90, shape, dtype="float16", bias=bias)[1][0].name == "pad_rows"
    check_forward(cuda, shape, FLOAT16, bias=bias)


def test_a_few_float32_keys_need_no_pass_to_f16x2(cuda):
    shape = Shape(1, 2, 2, 300, 77, 64)
    assert [plan(90, shape, backward, "float32")[0].kernel for backward in (False, True)] == ["short", "decode"]
    check_attention(cuda, *shape.arrays(FLOAT32))

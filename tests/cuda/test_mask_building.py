"""The kernels that build a mask from a function. Without a GPU these run on the stand-in."""

import functools
import operator

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance.checks import assert_same_bits, run_attention
from tests.conformance.inputs import BFLOAT16, FLOAT16, Shape
from tests.functions.test_building_masks import check_random_masks, tables
from unified_attn.arrays import library_of
from unified_attn.backends.cuda import mask_building
from unified_attn.masks import build

pytestmark = [
    pytest.mark.cuda_stand_in,
    pytest.mark.every_library,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


@pytest.fixture
def cuda(target):
    if target.backend != "cuda" or target.library.module == "numpy":
        pytest.skip("the kernels build masks for arrays on a CUDA device")
    return target


@pytest.fixture
def kernels_only(monkeypatch):
    monkeypatch.setattr(build, "_Builder", lambda *_: pytest.fail("the library's operators built it"))


def built(cuda, keep, shape, *arrays):
    """`keep` also takes the arrays."""
    like, captured = cuda.put(np.zeros(1, np.float32)), [ua.capture(cuda.put(x)) for x in arrays]
    mask = ua.block_mask(lambda *x: keep(*x, *captured), *shape[2:], batch=shape[0], heads=shape[1], like=like)
    return mask, tables(mask, like)


def check(cuda, keep, shape, *arrays):
    mask, (blocks, bits) = built(cuda, keep, shape, *arrays)
    expected = np.broadcast_to(keep(*np.indices(shape, np.int32, sparse=True), *arrays), shape)
    assert np.array_equal(cuda.get(mask.to_dense()), expected)
    blocks = cuda.get(blocks)
    assert sorted(blocks[blocks > 1]) == list(range(2, 2 + (0 if bits is None else len(bits))))


@pytest.mark.usefixtures("kernels_only")
def test_random_functions(cuda):
    check_random_masks(cuda.library, range(24))


@pytest.mark.usefixtures("kernels_only")
def test_random_functions_without_waiting(cuda, monkeypatch):
    monkeypatch.setattr(type(library_of(cuda.put(np.zeros(1)))), "can_wait_for", lambda *_: False)
    check_random_masks(cuda.library, range(12))


@pytest.mark.usefixtures("kernels_only")
@pytest.mark.parametrize(
    "keep",
    [
        lambda b, h, i, j, x: (i - j + x[0]) // x[1] < x[2],
        lambda b, h, i, j, x: (i - j + x[0]) % x[1] < x[2],
        lambda b, h, i, j, x: abs((i - x[0]) * (x[1] - j)) >> 3 <= x[2] * 40,
        lambda b, h, i, j, x: np.where(i < j, -(i + j), np.maximum(i - j, np.minimum(j - i + x[0], x[1]))) != x[2],
        lambda b, h, i, j, x: ((i // 64 ^ j // 64) & 1).astype(bool) ^ (i + j + x[0] < 0),
    ],
)
def test_bounds_hold_for_any_signs_and_where_integers_wrap(cuda, keep):
    for numbers in (
        [0, 200, 0],
        [-90, 300, 150],
        [50, -200, 1],
        [7, 0, 0],
        [2**31 - 150, 1000, 500],
        [-(2**31), 9, -9],
    ):
        check(cuda, keep, (1, 1, 260, 330), np.array(numbers, np.int32))


@pytest.mark.usefixtures("kernels_only")
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 3, 1100, 70), (3, 2, 5, 2100), (2, 2, 2100, 2200)], ids=str)
def test_tables_of_many_tiles(cuda, shape, monkeypatch):
    monkeypatch.setattr(mask_building, "_WARPS_PER_SM", 1)  # so that a warp takes several entries
    check(cuda, lambda b, h, i, j: j * 3 < i + 2000 * b - 900 * h + 1, shape)


@pytest.mark.usefixtures("kernels_only")
def test_arrays_of_every_dtype_and_views(cuda):
    values = np.random.default_rng(0).integers(-100, 100, (9, 260))
    arrays = [
        values[n].astype(dtype)[::2] for n, dtype in enumerate(["bool", "i1", "u1", "i2", "i8", "f2", "f4", "f8"])
    ]

    def keep(b, h, i, j, limit, *arrays):
        return functools.reduce(operator.xor, [x[i] * 1.0 + x[j] < limit for x in arrays])

    check(cuda, keep, (1, 1, 130, 100), np.array(1, np.int32), values[8].astype(BFLOAT16), *arrays)


@pytest.mark.usefixtures("kernels_only")
def test_a_product_is_rounded_before_it_is_added_to(cuda):
    x = np.random.default_rng(0).standard_normal(70).astype(np.float32)
    check(cuda, lambda b, h, i, j, x, products: x[i] * x[j] - products[i, j] == 0, (1, 1, 70, 70), x, np.outer(x, x))


@pytest.mark.usefixtures("kernels_only")
def test_every_operation_on_floats(cuda):
    def keep(b, h, i, j):
        x = abs((i - j) / 16 + 0.01)
        curves = np.exp(-x) + np.exp2(-x) + np.log(x) + np.log2(x) + np.tanh(x) + np.sqrt(x) + x**1.5 + np.floor(x)
        return (np.clip(curves, -2.0, 1e300) * 0.3).astype(np.int32) % 2 == (x < 1e300)

    check(cuda, keep, (1, 1, 70, 70))


def test_what_the_kernels_refuse_is_still_built(cuda):
    before = cuda.kernels_built()
    check(cuda, lambda b, h, i, j: sum((i - j) * n for n in range(200)) < 9, (1, 1, 70, 70))
    check(cuda, lambda b, h, i, j: sum((i + n) * j for n in range(70)) < 9999, (1, 1, 70, 70))
    check(cuda, lambda b, h, i, j, x: x[i, j], (1, 1, 70, 70), np.broadcast_to(np.arange(70) % 3 == 0, (2**18, 70)))
    assert cuda.kernels_built() == before


@pytest.mark.usefixtures("kernels_only")
def test_new_numbers_and_shapes_compile_nothing(cuda):
    def build_one(window, shape):
        documents = np.arange(shape[3], dtype=np.int32) // 90
        check(cuda, lambda b, h, i, j, x: (x[i] == x[j]) & (i - j < window * (h + 1.5)), shape, documents)

    build_one(10, (1, 1, 70, 70))
    before = cuda.kernels_built()
    build_one(33, (1, 1, 70, 70))
    build_one(20, (2, 3, 130, 200))
    assert cuda.kernels_built() == before


@pytest.mark.usefixtures("kernels_only")
def test_the_op_of_pytorchs_graphs_does_not_wait(cuda, monkeypatch):
    if cuda.library.module != "torch":
        pytest.skip("it is an op of PyTorch")
    torch, like = cuda.library.xp, cuda.put(np.zeros(1, np.float32))
    monkeypatch.setattr("unified_attn.masks.torch_op.is_traced", lambda *_: True)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "item", lambda _: pytest.fail("it waited"))
        mask = ua.block_mask(lambda b, h, i, j: j <= i, 150, 200, like=like)
    assert len(tables(mask, like).bits) == 3 * 4
    assert np.array_equal(cuda.get(mask.to_dense())[0, 0], np.tri(150, 200, dtype=bool))


def test_attention_does_not_depend_on_the_order_of_the_bits(cuda):
    shape = Shape(1, 1, 1, 200, 330)
    mask, (blocks, bits) = built(cuda, lambda b, h, i, j: (i + j) % 150 < 70, shape.scores)
    expected = run_attention(cuda, *shape.arrays(FLOAT16), mask=mask)
    blocks[...] = cuda.put(np.where((x := cuda.get(blocks)) > 1, len(bits) + 3 - x, x))
    bits[...] = cuda.put(cuda.get(bits)[::-1].copy())
    assert_same_bits(run_attention(cuda, *shape.arrays(FLOAT16), mask=mask), expected)


@pytest.mark.parametrize(
    "keep",
    [
        lambda b, h, i, j, document, chosen: (j < 64) | ((j <= i) & (i - j < 500)),
        lambda b, h, i, j, document, chosen: (document[i] == document[j]) & (i >= j),
        lambda b, h, i, j, document, chosen: (abs(i // 64 - j // 64) <= 2) & (abs(i % 64 - j % 64) <= 6),
        lambda b, h, i, j, document, chosen: chosen[i // 128, j // 128] & (i >= j),
    ],
)
def test_only_partly_visible_blocks_are_computed(cuda, keep):
    if not cuda.cuda_stand_in:
        pytest.skip("only the stand-in counts instructions")
    counts = cuda.cuda_stand_in.counts
    _, (_, bits) = built(cuda, keep, (1, 1, 2048, 2048), np.arange(2048) // 700, np.eye(16, dtype=bool))
    assert counts["vote.sync.all.pred"] == 2 * len(bits)  # whether a block is visible, and whether it is hidden


def test_what_depends_on_one_token_is_not_computed_for_each_score(cuda):
    if not cuda.cuda_stand_in:
        pytest.skip("only the stand-in counts instructions")
    _, (_, bits) = built(cuda, lambda b, h, i, j: i % 13 == j % 11, (1, 1, 1024, 1024))
    divisions = sum(count for name, count in cuda.cuda_stand_in.counts.items() if name.startswith(("div", "rem")))
    assert 0 < divisions < 32 * len(bits)  # in one pass, a warp would take 128 for each score's own

"""Sparse masks on every backend, against the oracle under the dense mask that NumPy makes of the same function."""

import numpy as np
import pytest

import unified_attn as ua

from .checks import FORWARD, GRADIENT, assert_close, assert_same_bits, check_attention, run_attention
from .inputs import (
    BFLOAT16,
    DECODING,
    DTYPES,
    FEW_QUERIES,
    FLOAT16,
    FLOAT32,
    OPTIONS,
    SHORT,
    Reading,
    Shape,
    int32,
    option_values,
)

pytestmark = pytest.mark.one_in(3)

SHAPE = Shape(2, 2, 1, 200, 330)  # hidden, whole and partial blocks, with ragged ends
DOCUMENTS = int32([np.searchsorted([70, 71, 200], np.arange(330), "right"), np.arange(330) // 150])
PATTERNS = {
    "causal": lambda b, h, i, j: j <= i,
    "first-keys-and-window": lambda b, h, i, j: (j < 5) | (abs(i + 100 - j) < 40),
    "by-head": lambda b, h, i, j: np.where(h == 0, j >= 192, (i + j) % 3 == 0),
    "documents": Reading(lambda b, h, i, j, document: document[b, i] == document[b, j], DOCUMENTS),
    "rows-without-keys": lambda b, h, i, j: (i >= 130) & (i % 7 > 0) & (j > 140),
    "nothing": lambda b, h, i, j: i < 0,
    "everything": lambda b, h, i, j: i >= 0,
}


def dense(keep, scores):
    function, arrays = (keep.function, keep.arrays) if isinstance(keep, Reading) else (keep, ())
    return np.broadcast_to(function(*np.indices(scores, sparse=True), *arrays), scores)


def built(target, keep, shape):
    keep = keep.on(target.put) if isinstance(keep, Reading) else keep
    return ua.block_mask(keep, shape.queries, shape.keys, batch=shape.batch, heads=shape.heads)


def check(target, keep, shape, dtype, **options):
    mask = built(target, keep, shape)
    result = check_attention(target, *shape.arrays(dtype), mask=mask, **options)
    assert np.array_equal(target.get(mask.to_dense()), dense(keep, shape.scores))
    return result


@pytest.mark.every_path
@pytest.mark.parametrize("name", PATTERNS)
def test_patterns(target, name):
    check(target, PATTERNS[name], SHAPE, FLOAT16)


@pytest.mark.every_path
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(target, dtype):
    check(target, PATTERNS["documents"], SHAPE, dtype)


@pytest.mark.every_library
def test_the_function_itself(target):
    check_attention(target, *SHAPE.arrays(FLOAT16), mask=PATTERNS["documents"])


@pytest.mark.parametrize("shape", [FEW_QUERIES, DECODING, SHORT, Shape(1, 2, 2, 300, 700, 128)], ids=str)
def test_the_sizes_of_other_kernels(target, shape):
    check(target, lambda b, h, i, j: ((j + 64 * h) // 128 % 2 == b % 2) & (j % 50 != i), shape, BFLOAT16)


@pytest.mark.every_path
@pytest.mark.parametrize("names", [("causal", "kv_lengths"), [x for x in OPTIONS if x != "mask"]], ids=["few", "all"])
def test_with_other_options(target, names):
    check(target, PATTERNS["by-head"], SHAPE, FLOAT16, **option_values(names, SHAPE, FLOAT16))


@pytest.mark.every_path
@pytest.mark.parametrize(
    ("block_size", "outer"), [(16, (2, 2)), (64, (1, 2)), (128, (2, 1)), ((48, 80), (1, 1)), ((512, 32), (2, 2))]
)
def test_chosen_blocks(target, block_size, outer):
    rows, columns = np.broadcast_to(block_size, 2)
    keep = np.random.default_rng(1).random((*outer, -(-SHAPE.queries // rows), -(-SHAPE.keys // columns))) < 0.4
    mask = ua.block_mask(target.put(keep), SHAPE.queries, SHAPE.keys, block_size=block_size)
    expected = keep.repeat(rows, 2).repeat(columns, 3)[..., : SHAPE.queries, : SHAPE.keys]
    assert np.array_equal(target.get(mask.to_dense()), expected)
    check_attention(target, *SHAPE.arrays(FLOAT16), mask=mask)


@pytest.mark.every_library
def test_a_dense_array(target):
    keep = dense(PATTERNS["documents"], (2, 1, 200, 330)) & (np.random.default_rng(0).random((200, 330)) < 0.999)
    mask = ua.block_mask(target.put(keep), 200, 330)
    assert np.array_equal(target.get(mask.to_dense()), keep)
    check_attention(target, *SHAPE.arrays(FLOAT16), mask=mask)


@pytest.mark.every_path
def test_hidden_blocks_may_hold_anything(target):
    q, k, v, dout = SHAPE.arrays(FLOAT16)
    mask = built(target, lambda b, h, i, j: (j < 128) & (i + 20 >= j), SHAPE)
    expected = run_attention(target, q, k, v, dout, mask=mask)
    k[:, :, 256:] = 6e4
    assert_same_bits(run_attention(target, q, k, v, dout, mask=mask), expected)


def test_tokens_first_and_two_batch_axes(target):
    shape = SHAPE._replace(batch=4, queries=70)
    arrays = [x.reshape(2, 2, *x.shape[1:]).swapaxes(2, 3) for x in shape.arrays(FLOAT16)]
    check_attention(target, *arrays, layout="bthd", mask=lambda b, h, i, j: j <= i + 60 * b + h)


def test_weights(target):
    q, k, _, _ = SHAPE.arrays(FLOAT32)
    weights = target.call(ua.attention_weights, q, k, mask=PATTERNS["documents"])
    expected = ua.oracle.attention_weights(q, k, mask=dense(PATTERNS["documents"], SHAPE.scores))
    assert_close(weights, expected, FORWARD[FLOAT32])


@pytest.mark.autograd
def test_autograd(target):
    q, k, v, dout = SHAPE.arrays(FLOAT16)
    mask = built(target, PATTERNS["documents"], SHAPE)

    def function(*qkv):
        return [ua.attention(*qkv, mask=mask, backend=target.backend)]

    gradients = target.library.vjp(function, [target.put(x) for x in (q, k, v)], [target.put(dout)])
    expected = run_attention(None, q, k, v, dout, mask=dense(PATTERNS["documents"], SHAPE.scores))
    for found, gradient in zip(gradients, expected[2:5], strict=True):
        assert_close(target.get(found), gradient, GRADIENT[FLOAT16])


def test_a_new_mask_of_a_known_structure_compiles_nothing(target):
    """And no mask compiles attention again."""
    arrays = SHAPE.arrays(FLOAT16)
    run_attention(target, *arrays, mask=PATTERNS["causal"])
    ua.block_mask(PATTERNS["first-keys-and-window"], 70, 70, like=target.put(arrays[0]))
    before = target.kernels_built()
    run_attention(target, *arrays, mask=lambda b, h, i, j: (j < 9) | (abs(i + 20 - j) < 70))
    assert target.kernels_built() == before


def test_built_inside_mx_compile(target):
    if target.library.module != "mlx.core":
        pytest.skip("it is for MLX arrays on Metal")
    arrays = SHAPE.arrays(FLOAT16)[:3]

    @target.library.xp.compile
    def function(q, k, v, documents):
        return ua.attention(q, k, v, mask=Reading(PATTERNS["documents"].function, documents), backend=target.backend)

    for documents in (DOCUMENTS, DOCUMENTS[::-1].copy()):
        expected = ua.oracle.attention(*arrays, mask=Reading(PATTERNS["documents"].function, documents))
        assert_close(target.get(function(*map(target.put, (*arrays, documents)))), expected, FORWARD[FLOAT16])

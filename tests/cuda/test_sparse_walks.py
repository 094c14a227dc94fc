"""Tile walks with holes, in every family of CUDA kernels. Without a GPU these run on the stand-in."""

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance.checks import assert_same_bits, check_attention, run_attention
from tests.conformance.inputs import BFLOAT16, FLOAT16, FLOAT32, Shape, int32
from unified_attn.backends.cuda.attention.passes import dense_mask
from unified_attn.backends.cuda.attention.sm90 import forward_choice, schedule

pytestmark = [pytest.mark.cuda_stand_in, pytest.mark.every_path, pytest.mark.one_in(7)]


def chosen_blocks(cuda, shape, size, density, by_head=True):
    blocks = (shape.batch, shape.heads if by_head else 1, -(-shape.queries // size), -(-shape.keys // size))
    keep = np.random.default_rng(size).random(blocks) < density
    return ua.block_mask(cuda.put(keep), shape.queries, shape.keys, block_size=size)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (Shape(1, 4, 2, 500, 900), FLOAT16),
        (Shape(1, 1, 1, 130, 6000), FLOAT16),  # Hopper splits the keys
        (Shape(1, 2, 1, 300, 600, 256), BFLOAT16),
        (Shape(1, 2, 1, 300, 600), FLOAT32),
        (Shape(1, 2, 1, 300, 400, 260), FLOAT32),  # both passes split their walks
    ],
    ids=str,
)
def test_scattered_blocks(cuda, shape, dtype):
    """Blocks that own keys wait for the next one that adds to the same queries, which may be several further on."""
    arrays = shape.arrays(dtype)
    for size, density in ((128, 0.3), (64, 0.15), (32, 0.1)):
        check_attention(cuda, *arrays, mask=chosen_blocks(cuda, shape, size, density), causal=True)


@pytest.mark.parametrize(("keys", "dim"), [(336, 128), (331, 64), (331, 256)])
def test_a_dense_mask_becomes_blocks(cuda, keys, dim, monkeypatch):
    monkeypatch.setattr(dense_mask, "_LEAST_SCORES", 0)
    shape = Shape(2, 2, 1, 270, keys, dim)
    mask = np.random.default_rng(0).random((2, 1, shape.queries, keys)) < 0.5
    mask[0, :, 100:, 120:270], mask[1, :, 120:, :200] = False, True
    check_attention(cuda, *shape.arrays(BFLOAT16), mask=mask, kv_lengths=int32([keys, 300]))


def test_global_tokens_among_many_short_tiles(cuda, monkeypatch):
    """Hopper hands out their tiles first, and must then pass over them."""
    monkeypatch.setattr(schedule, "_needs_tile_counter", lambda *_: True)
    monkeypatch.setattr(forward_choice, "_MOST_SPLITS", 1)  # a block takes one KV split, so those have no counter
    shape = Shape(1, 2, 1, 1500, 1500, 16)
    check_attention(cuda, *shape.arrays(FLOAT16), mask=lambda b, h, i, j: (i == 3) | (j == 700) | (i == j))


def test_a_sparse_backward_pass_is_split_where_tiles_are_few(cuda):
    shape = Shape(1, 4, 1, 600, 200)
    check_attention(cuda, *shape.arrays(FLOAT16), mask=lambda b, h, i, j: (i // 200 + j // 70 + h) % 3 == 0)


def test_holes_longer_than_one_run_of_the_table(cuda):
    shape = Shape(1, 1, 1, 130, 20000)
    check_attention(cuda, *shape.arrays(FLOAT16), mask=lambda b, h, i, j: (j < 3) | (j // 100 == 190), causal=True)


def test_a_decoded_sequence_has_the_same_bits_in_any_batch(cuda):
    """In a large batch one block takes many KV splits, and must count those that a hole passes over."""
    shape = Shape(140, 2, 1, 1, 5000, 16)
    q, k, v, _ = shape.arrays(FLOAT16)

    def keep(b, h, i, j):
        return (j // 200 % 11 == 9 - h) | (j == 4100)

    many = check_attention(cuda, q, k, v, mask=keep, kv_lengths=int32([4999] * 140))
    alone = run_attention(cuda, q[:1], k[:1], v[:1], mask=keep, kv_lengths=int32([4999]))
    assert_same_bits(alone.out, many.out[:1])


def test_hidden_tiles_cost_no_products(cuda):
    if not cuda.cuda_stand_in:
        pytest.skip("only the stand-in counts instructions")
    shape, counts = Shape(1, 1, 1, 1024, 1024), cuda.cuda_stand_in.counts

    def products(keep):
        counts.clear()
        run_attention(
            cuda,
            *shape.arrays(FLOAT16),
            mask=ua.block_mask(cuda.put(keep), 1024, 1024, block_size=128),
            causal=True,
            q_offset=1024,
        )
        return sum(n for name, n in counts.items() if "mma." in name or "mma_async" in name) or counts["fma.rn.f32"]

    checkered = np.indices((8, 8)).sum(0) % 4 == 0
    assert 0.24 < products(checkered) / products(np.ones((8, 8), bool)) < 0.27

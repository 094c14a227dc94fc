"""Keys that no query sees may hold anything finite, as the unused part of a cache does."""

import numpy as np
import pytest

from .checks import check_attention
from .inputs import FLOAT32, Shape

SHAPE = Shape(1, 2, 1, 140, 200)
KEYS = np.arange(SHAPE.keys)


@pytest.mark.every_path
@pytest.mark.parametrize(
    ("options", "unseen"),
    [
        ({"window": (10, 0), "q_offset": 20}, (KEYS < 10) | (KEYS >= 160)),
        ({"mask": (KEYS >= 10) & (KEYS < 160)}, (KEYS < 10) | (KEYS >= 160)),
    ],
    ids=["position", "mask"],
)
def test_huge_values_at_the_unseen_ends_cost_float32_no_accuracy(target, options, unseen):
    q, k, v, dout = SHAPE.arrays(FLOAT32)
    k[:, :, unseen] = v[:, :, unseen] = 1e25
    check_attention(target, q, k, v, dout, **options)

"""The mma.sync backward kernel for wide heads, whose warps share out the head's columns."""

import numpy as np
import pytest

from tests.conformance import targets
from tests.conformance.checks import check_attention
from tests.conformance.inputs import BFLOAT16, FLOAT16, LONG, OPTIONS, normal, option_values


@pytest.fixture
def gpu():
    with targets.opened("cuda-mma") as target:
        yield target


@pytest.mark.parametrize(("head_dim", "value_dim"), [(256, 256), (136, 200), (16, 256), (232, 8)])
def test_grouped_heads_with_every_option(gpu, head_dim, value_dim):
    shape = LONG._replace(head_dim=head_dim, value_dim=value_dim)
    check_attention(gpu, *shape.arrays(FLOAT16), **option_values(OPTIONS, shape, FLOAT16))


def test_without_turns(gpu):
    check_attention(gpu, *LONG._replace(head_dim=160).arrays(BFLOAT16), causal=True, deterministic=False)


def test_packed_sequences(gpu):
    sums = np.array([0, 170, 170, 171, 300], np.int32)
    q, k, v, dout = normal(BFLOAT16, (380, 2, 256), (380, 1, 256), (380, 1, 256), (380, 2, 256))
    k[300:] = v[300:] = q[300:] = dout[300:] = np.nan
    check_attention(gpu, q, k, v, dout, sums, sums, causal=True)

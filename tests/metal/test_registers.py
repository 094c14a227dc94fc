"""Registers and instructions, by the proxy compiler."""

import pytest

from .helpers import standin_only
from .register_counts import HEAD_DIMS, M3, our_counts

pytestmark = standin_only


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.parametrize("kernel", ["dq", "dkv"])
def test_the_backward_kernels_of_an_m1_fit_104_registers(kernel, head_dim):
    counts = our_counts(kernel, head_dim, knows_strides=False)
    assert counts.registers <= 104 and not counts.spilled_bytes


def test_the_tiles_of_an_m3_would_not():
    assert our_counts("dq", 128, knows_strides=False, gpu=M3).registers > 104


def test_known_strides_spare_wide_products():
    assert our_counts("dq", 64, knows_strides=True).wide_products < our_counts("dq", 64, False).wide_products

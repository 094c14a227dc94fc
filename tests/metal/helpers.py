import contextlib
import io
import re
from unittest import mock

import numpy as np
import pytest

from tests.metal_standin import ON_A_MAC
from unified_attn.backends.metal import device, gpu
from unified_attn.dispatch import clear_plans

standin_only = pytest.mark.skipif(ON_A_MAC, reason="this tests the stand-in, which a Mac does not use")

TOLERANCE = {"float32": 2e-6, "float16": 6e-4, "bfloat16": 5e-3}


def normal(shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)


def assert_close(got, want, slack=1):
    """Within the contract's relative L2 error for the dtype of `got`; gradients get a `slack` of 2."""
    got, want = np.asarray(got), np.asarray(want, np.float64)
    assert got.shape == want.shape
    assert np.linalg.norm(got.astype(np.float64) - want) <= slack * TOLERANCE[got.dtype.name] * np.linalg.norm(want)


@contextlib.contextmanager
def _planning_with(owner, name, value):
    with mock.patch.object(owner, name, value):
        clear_plans()
        try:
            yield
        finally:
            clear_plans()


def piece_flops(limit):
    """As on a GPU so slow that a launch may have no more work than this."""
    return _planning_with(gpu, "_PIECE_FLOPS", limit)


def gpu_named(name):
    return _planning_with(device, "name", lambda: name)


def graph_of(*arrays):
    """The names of the MLX primitives that have yet to run before these arrays have values."""
    import mlx.core as mx

    dot = io.StringIO()
    mx.export_to_dot(dot, *arrays)
    return re.findall(r'label ?="(\w+)"', dot.getvalue())

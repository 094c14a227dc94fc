"""What attention assumes of the GPU is checked once, and matrices are not used if they fail."""

import mlx.core as mx
import numpy as np
import pytest

import unified_attn as ua
from tests.conformance.checks import FORWARD, assert_close, check_attention
from tests.conformance.inputs import FLOAT16, Shape
from tests.metal_standin import CompileError, dispatch
from unified_attn.backends.metal import first_use, mlx_launcher
from unified_attn.dispatch import clear_plans

from .helpers import standin_only

pytestmark = [standin_only, pytest.mark.filterwarnings("error")]

SMALL = Shape(1, 2, 1, 11, 40)


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    def forget():
        first_use.has_matrices.cache_clear()
        clear_plans()

    forget()
    yield
    forget()


def test_the_check_is_one_launch_and_runs_once(metal_target):
    with dispatch.counted() as launches:
        for queries in (11, 12):
            check_attention(metal_target, *SMALL._replace(queries=queries).arrays(FLOAT16))
    assert ["check_" in work.name for work in launches] == [True] + [False] * (len(launches) - 1)


def test_with_another_layout_attention_warns_once_and_is_right(metal_target):
    with dispatch.other_matrix_layout():
        with pytest.warns(RuntimeWarning, match="simdgroup_matrix does not work on Metal stand-in"):
            check_attention(metal_target, *SMALL.arrays(FLOAT16), causal=True)
        with dispatch.counted() as launches:
            check_attention(metal_target, *SMALL._replace(queries=1, keys=200).arrays(FLOAT16))
        assert launches and not any(work.multiplies for work in launches)
        with pytest.raises(ua.UnsupportedError, match="failed their check"):
            metal_target.call(ua.attention, *SMALL.arrays(FLOAT16)[:3], tiles=ua.TileConfig(32, 16))


def test_without_the_check_another_layout_would_give_wrong_numbers():
    q, k, v, _ = SMALL.arrays(FLOAT16)
    out = ua.attention(*map(mx.array, (q, k, v)))
    with dispatch.other_matrix_layout():
        assert np.abs(np.array(out) - ua.oracle.attention(q, k, v)).max() > 0.1


def test_matrices_that_do_not_compile_are_left_out(monkeypatch):
    def compiled(shader, real=mlx_launcher.compiled):
        if shader.function == "check_matrices":
            raise CompileError("no simdgroup_matrix")
        return real(shader)

    monkeypatch.setattr(mlx_launcher, "compiled", compiled)
    with pytest.warns(RuntimeWarning, match="runs without it"):
        assert ua.plan(ua.attention, *map(mx.array, SMALL.arrays(FLOAT16)[:3])).kernel == "attention_plain"


def test_other_simd_groups_are_refused(monkeypatch):
    monkeypatch.setattr(first_use, "_THREADS", 16)
    arrays = SMALL.arrays(FLOAT16)[:3]
    with pytest.raises(ua.UnsupportedError, match="use backend='cpu'"):
        ua.attention(*map(mx.array, arrays))
    assert ua.plan(ua.attention, *arrays).backend != "metal"


def test_the_first_use_may_be_inside_transformations():
    q, k, v, _ = SMALL.arrays(FLOAT16)
    step = mx.compile(mx.vmap(lambda *x: mx.vjp(ua.attention, x, [x[0]])[0][0]))
    assert_close(np.array(step(*map(mx.array, (q, k, v)))), ua.oracle.attention(q, k, v), FORWARD[FLOAT16])

"""How the gradients of the arrays that `score_mod` reads are summed. Without a GPU these run on the stand-in."""

import numpy as np
import pytest

pytest.importorskip("cuda.bindings", reason="compiling needs NVRTC")

import unified_attn as ua
from tests.conformance import targets
from tests.conformance.checks import GRADIENT, assert_close, check_attention, run_attention
from tests.conformance.inputs import BFLOAT16, FLOAT16, FLOAT32, Reading, Shape, int32, normal
from tests.cuda.attention_calls import plan
from tests.cuda.offline import build, shaped, spilled_bytes
from tests.cuda.test_families import HOPPER, MMA
from unified_attn.backends.cuda.attention.passes import captured_terms
from unified_attn.dispatch import clear_plans

pytestmark = pytest.mark.one_in(3)

LONG, SMALL = Shape(1, 16, 16, 16384, 16384, 128), Shape(1, 2, 1, 150, 200, 64)


def relative(score, b, h, i, j, table):
    return score + table[h, i - j + 200]


def every_line(score, b, h, i, j, by_query, by_key, by_distance, by_region):
    """The first three are provably constant along rows, columns and diagonals."""
    return score * (1 + by_query[h, i] / 8) + by_key[h, j] + by_distance[h, (i - j) // 3] + by_region[i // 20, j % 7]


def backward_plan(arch, table):
    captured = ua.capture(shaped(*table, dtype="float32"))
    return plan(arch, LONG, True, causal=True, score_mod=lambda *args: relative(*args, captured))


@pytest.mark.parametrize(("arch", "table", "walks"), [(90, 2**15, 0), (86, 2**15, 1), (90, 2**20, 2)])
def test_walks_beyond_the_backward_pass(arch, table, walks):
    launch, kernels = backward_plan(arch, (16, table))
    assert sum(kernel.name.endswith("_terms") for kernel in kernels) == walks
    assert max(launch.workspaces) < 2**28


def test_the_dq_kernel_spills_nothing():
    log = build(90, backward_plan(90, (16, 2**15))[1][-1].module).log
    assert "attention_backward" in log and spilled_bytes(log) == 0 and "serializ" not in log


@pytest.mark.parametrize("name", [HOPPER, MMA])
def test_every_line_with_rubbish_past_the_lengths(name):
    arrays, tables = SMALL.arrays(FLOAT16), normal(FLOAT32, (2, 150), (2, 200), (2, 140), (8, 7), seed=1)
    for x, length in zip(arrays, (141, 190, 190, 141), strict=True):
        x[..., length:, :] = np.nan
    options = {"q_lengths": int32([141]), "kv_lengths": int32([190]), "causal": True}
    with targets.opened(name, may_stand_in=True) as target:
        check_attention(target, *arrays, score_mod=Reading(every_line, *tables), **options)


def test_a_large_array_takes_two_walks(monkeypatch):
    monkeypatch.setattr(captured_terms, "_FREE_BYTES", 0)
    clear_plans()
    with targets.opened(HOPPER, may_stand_in=True) as target:
        check_attention(target, *SMALL.arrays(FLOAT16), score_mod=Reading(relative, *normal(FLOAT32, (2, 4000))))
    clear_plans()


def test_each_element_keeps_its_own_precision():
    """The heads' gradients lie at the two ends of float32's range. A term that is not finite is not lost."""
    q, k, v, dout = SMALL.arrays(BFLOAT16)
    dout *= np.array([2.0**100, 2.0**-100], BFLOAT16)[:, None, None]
    score_mod = Reading(relative, *normal(FLOAT32, (2, 400)))
    with targets.opened(HOPPER, may_stand_in=True) as target:
        (found,), (expected,) = (run_attention(x, q, k, v, dout, score_mod=score_mod).dcaptured for x in (target, None))
        dout[0, 0, 7, 7] = np.inf
        (spoilt,) = run_attention(target, q, k, v, dout, score_mod=score_mod).dcaptured
    for head in range(2):
        assert_close(found[head], expected[head], GRADIENT[BFLOAT16], f"head {head}")
    assert np.isnan(spoilt).all()


@pytest.mark.parametrize("divisor", [0, 1, -1, 7, -7, 64, -64, 1000003, 2**31 - 1, -(2**31)])
def test_an_index_is_divided_by_a_number_as_in_python(divisor):
    """Its reciprocal comes from the host. A wrong quotient or remainder hides the key."""
    near = np.array([0, divisor, -divisor, 3 * divisor, 2**31, 2**31 // (abs(divisor) or 1) * divisor])
    wide = (near[:, None] + np.arange(-2, 3)).astype(np.int32).astype(np.int64).ravel()
    expected = np.stack(np.divmod(wide, divisor) if divisor else (0 * wide, 0 * wide)).astype(np.int32)

    def score_mod(score, b, h, i, j, x, expected):
        return np.where((x[j] // divisor == expected[0, j]) & (x[j] % divisor == expected[1, j]), score, -np.inf)

    q, k, v, _ = Shape(1, 1, 1, 2, len(wide), 16).arrays(FLOAT16)
    with targets.opened(HOPPER, may_stand_in=True) as target:
        found = run_attention(target, 0 * q, k, v, score_mod=Reading(score_mod, wide.astype(np.int32), expected))
    assert np.allclose(np.exp(found.lse), len(wide), atol=0.1)


def test_buckets_that_most_scores_share():
    """T5's, and from our own `out`: its rounding goes whole into the farthest bucket, whose terms mostly cancel."""

    def score_mod(score, b, h, i, j, table):
        distance = abs(i + 3966 - j)
        far = 8 + (np.log(np.maximum(distance, 1) / 8) * (8 / np.log(16.0)) + 1e-3).astype(np.int32)
        return score + table[np.where(distance < 8, distance, np.minimum(far, 15)), h]

    q, k, v, dout = Shape(1, 1, 1, 130, 4096, 128).arrays(BFLOAT16)
    options = {"causal": True, "score_mod": Reading(score_mod, *normal(FLOAT32, (16, 1)))}
    with targets.opened(HOPPER, may_stand_in=True) as target:
        found = run_attention(target, q, k, v, dout, **options)
    out, lse = ua.oracle.attention(q, k, v, return_lse=True, **options)
    rounding_of_delta = (dout.astype(float) * (out - found.out.astype(float))).sum(-1)
    expected = ua.oracle.attention_backward(dout, q, k, v, out, lse, dlse=rounding_of_delta, **options)
    assert_close(found.dcaptured[0], expected.dcaptured[0], 1e-5)

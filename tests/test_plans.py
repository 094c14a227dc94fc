"""`plan` and `AttentionConfig`."""

import copy
import dataclasses
import gc
import pickle
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import unified_attn as ua
from tests.conformance.inputs import FLOAT32, normal


@pytest.mark.every_library
def test_a_plan_runs_other_arrays_of_its_kind(target):
    first, second = ([target.put(x) for x in normal(FLOAT32, *[(2, 9, 16)] * 3, seed=seed)] for seed in (0, 1))
    plan = ua.plan(ua.attention, *first, causal=True, backend=target.backend)
    assert (plan.backend, plan.accumulator, plan.deterministic) == (target.backend, "float32", True)
    assert_array_equal(
        target.get(plan(*second)), target.get(ua.attention(*second, causal=True, backend=target.backend))
    )


def test_planning_runs_nothing_and_keeps_no_array():
    x, out = np.ones((2, 3)), np.zeros((2, 3))
    ua.plan(ua.softmax, x, out=out)
    assert not out.any()
    plan, reference = ua.plan(ua.softmax, x), weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None
    assert repr(plan).startswith("Plan(softmax, backend=")


@pytest.mark.parametrize(
    ("arrays", "error", "message"),
    [
        ((np.ones((2, 3)), np.ones((2, 4))), ValueError, r"target must have the planned shape, \(2, 3\), got \(2, 4\)"),
        ((np.ones((2, 3), "f4"), np.ones((2, 3))), TypeError, "pred must have the planned dtype, float64, got float32"),
        ((np.ones((2, 3)),), TypeError, "the plan takes 2 arrays, got 1"),
    ],
)
def test_a_plan_refuses_other_arrays(arrays, error, message):
    with pytest.raises(error, match=message):
        ua.plan(ua.mse_loss, np.ones((2, 3)), np.ones((2, 3)))(*arrays)


def test_a_plan_refuses_another_library():
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match="x must be a numpy array, as planned, got a torch array"):
        ua.plan(ua.softmax, np.ones(3, "f4"))(torch.ones(3))


def test_strides_are_free_and_a_positional_axis_is_kept():
    (x,) = normal(FLOAT32, (4, 4))
    plan = ua.plan(ua.softmax, x, 0)
    assert_array_equal(plan(x.T), ua.softmax(x.T, 0))
    assert_array_equal(plan(x, 0), plan(x))
    with pytest.raises(TypeError, match="takes 1 arrays, got 2"):
        plan(x, 1)


def test_numbers_and_lists_of_parts_are_arguments_too():
    x, lse = normal(FLOAT32, (2, 4, 8), (2, 4))
    assert_array_equal(ua.plan(ua.mse_loss_backward, 1.0, x, x)(2.0, x, -x), ua.mse_loss_backward(2.0, x, -x))
    plan = ua.plan(ua.merge_attention, [x, x], [lse, lse])
    assert_array_equal(plan([x, -x], [lse, lse])[0], 0)
    with pytest.raises(ValueError, match="outs must have the planned shape"):
        plan([x], [lse])


def test_arguments_in_other_spellings():
    (x,) = normal(FLOAT32, (4, 4))
    assert_array_equal(ua.plan(ua.softmax, x, np.int64(0))(-x), ua.softmax(-x, 0))
    assert_array_equal(ua.plan(ua.mse_loss, x, target=x)(x, -x), ua.mse_loss(x, -x))
    assert_array_equal(ua.plan(ua.rope, x, range(4))(x, np.ones(4, np.int32)), ua.rope(x, [1] * 4))
    assert_array_equal(ua.plan(ua.mse_loss_backward, 1, x, x)(2.5, x, -x), ua.mse_loss_backward(2.5, x, -x))
    assert ua.plan(ua.mse_loss, [1], [2])([1.5], np.array([3.5])) == 4
    with pytest.raises(ValueError, match=r"^x must be rectangular"):
        ua.plan(ua.softmax, x)([[1], [1, 2]])


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda plan: pickle.loads(pickle.dumps(plan))], ids=["copy", "pickle"]
)
def test_a_plan_is_copied_with_the_model_that_holds_it(clone):
    (x,) = normal(FLOAT32, (4, 4))
    assert_array_equal(clone(ua.plan(ua.softmax, x, 0))(x), ua.softmax(x, 0))


def test_a_plan_under_autocast_is_for_the_cast_call():
    torch = pytest.importorskip("torch")
    q, v = torch.ones(4, 8), torch.ones(4, 8, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(ua.plan(ua.attention, q, q, v)(q, q, v), v)


def test_meta_tensors_cannot_be_planned():
    torch = pytest.importorskip("torch")
    with pytest.raises(ua.UnsupportedError, match="meta"):
        ua.plan(ua.softmax, torch.ones(3, device="meta"))


def test_planning_says_why_a_call_cannot_be_served(target):
    if target.backend == "metal":
        with pytest.raises(ua.UnsupportedError, match="float64"):
            ua.plan(ua.softmax, np.ones(3), backend="metal")
    with pytest.raises(ValueError, match="rotary_dim must be even"):
        ua.plan(ua.rope, np.ones((2, 3), FLOAT32), backend=target.backend)


@pytest.mark.parametrize("op", [np.exp, ua.oracle.softmax, "softmax", ua.attention_weights])
def test_only_our_ops_can_be_planned(op):
    with pytest.raises(TypeError, match="op must be one of"):
        ua.plan(op, np.ones((3, 3)), np.ones((3, 3)))


def test_presets():
    config = ua.AttentionConfig
    whispers = [config.whisper_tiny(), config.whisper_base(), config.whisper_small()]
    assert whispers == [config(heads, 64, 1500, 1500) for heads in (6, 8, 12)]
    assert config.decoder_self_attention(448, 8, 32) == config(8, 32, 448, 448, causal=True)
    assert config.cross_attention(50, 1500, 8, 32) == config(8, 32, 50, 1500)
    assert (whispers[0].scale, whispers[0].d_model) == (0.125, 384)
    with pytest.raises(dataclasses.FrozenInstanceError):
        whispers[0].causal = True


@pytest.mark.parametrize(
    ("q_len", "kv_len", "causal", "scores"),
    [(10, 30, False, 300), (10, 10, True, 50), (10, 30, True, 250), (30, 10, True, 50)],
)
def test_flops_count_the_visible_scores(q_len, kv_len, causal, scores):
    assert ua.AttentionConfig(2, 8, q_len, kv_len, causal).flops(3) == 4 * 3 * 2 * 8 * scores


@pytest.mark.parametrize(
    ("sizes", "error", "name"),
    [
        ((0, 8, 1, 1), ValueError, "num_heads"),
        ((1, 8.0, 1, 1), TypeError, "head_dim"),
        ((1, 8, 1, 1, "no"), TypeError, "causal"),
    ],
)
def test_a_config_refuses_bad_sizes(sizes, error, name):
    with pytest.raises(error, match=name):
        ua.AttentionConfig(*sizes)


@pytest.mark.parametrize("dtype", ["bfloat16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)], ids=repr)
@pytest.mark.parametrize(
    ("options", "shape"), [({}, (3, 2, 5, 8)), ({"layout": "bthd"}, (3, 5, 2, 8)), ({"num_heads": 2}, (3, 5, 16))]
)
def test_a_config_plans_its_shapes(dtype, options, shape):
    arrays = normal(np.dtype(ml_dtypes.bfloat16), *[shape] * 3)
    plan = ua.AttentionConfig.decoder_self_attention(5, 2, 8).plan(dtype=dtype, batch=3, **options)
    assert_array_equal(plan(*arrays), ua.attention(*arrays, causal=True, **options))
    with pytest.raises(ValueError, match="planned shape"):
        plan(*(x[:2] for x in arrays))


def test_a_configs_plan_takes_any_library_of_its_backend():
    torch = pytest.importorskip("torch")
    plan, x = ua.AttentionConfig(1, 8, 4, 4).plan(torch.float32, backend="cpu"), torch.ones(1, 1, 4, 8)
    assert torch.equal(plan(x, x, x), x)
    with pytest.raises(TypeError, match="dtype must be one of"):
        ua.AttentionConfig(1, 8, 4, 4).plan(torch.int32)

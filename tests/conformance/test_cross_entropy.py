"""Cross-entropy and its linear form, forward and backward."""

import numpy as np
import pytest

import unified_attn as ua
from unified_attn import dispatch, oracle
from unified_attn.backends import linear_loss

from .checks import FORWARD, GRADIENT, assert_close, assert_same_bits
from .inputs import BFLOAT16, DTYPES, FLOAT16, FLOAT32, FLOAT64, VIEWS, normal

ALL_TERMS = {"label_smoothing": 0.1, "softcap": 3.0, "z_loss": 0.01}
every_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
plain_and_all_terms = pytest.mark.parametrize("terms", [{}, ALL_TERMS], ids=["plain", "all-terms"])


def labels_for(*shape):
    """The first and the last class, an ignored row, and then any."""
    labels = np.random.default_rng(2).integers(shape[-1], size=shape[:-1])
    labels.reshape(-1)[:3] = [0, shape[-1] - 1, -100][: labels.size]
    return labels


def check(target, logits, labels=None, **options):
    labels = labels_for(*logits.shape) if labels is None else labels
    loss = target.call(ua.cross_entropy, logits, labels, **options)
    assert loss.dtype == (FLOAT64 if logits.dtype == FLOAT64 else FLOAT32)
    assert_close(loss, oracle.cross_entropy(logits, labels, **options), FORWARD[loss.dtype], "loss")
    dloss = np.asarray(100 + 20 * normal(FLOAT64, loss.shape, seed=1)[0], loss.dtype)
    dlogits = target.call(ua.cross_entropy_backward, dloss, logits, labels, **options)
    expected = oracle.cross_entropy_backward(dloss, logits, labels, **options)
    assert dlogits.dtype == logits.dtype
    assert_close(dlogits, expected, GRADIENT[logits.dtype], "dlogits")
    if "softcap" not in options and "label_smoothing" not in options:  # the target's entry would hide the others
        others = np.arange(logits.shape[-1]) != labels[..., None]
        assert_close(dlogits[others], expected[others], GRADIENT[logits.dtype], "dlogits of other classes")
    assert not dlogits[labels == options.get("ignore_index", -100)].any()
    return loss


@pytest.mark.every_library
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(target, dtype):
    check(target, *normal(dtype, (2, 3, 333)))


@pytest.mark.cuda_stand_in
@every_reduction
@plain_and_all_terms
def test_reductions(target, reduction, terms):
    check(target, *normal(FLOAT32, (37, 256)), reduction=reduction, **terms)


@pytest.mark.parametrize("term", ALL_TERMS)
def test_each_term_alone(target, term):
    check(target, *normal(FLOAT32, (5, 256)), **{term: ALL_TERMS[term]})


@pytest.mark.parametrize("classes", [1, 2, 7, 1000, 4097, 32_000, 151_936])
def test_vocabularies(target, classes):
    check(target, *normal(FLOAT32, (3, classes)), reduction="none")


@pytest.mark.cuda_stand_in
@pytest.mark.parametrize(("dtype", "classes"), [(FLOAT32, 2051), (BFLOAT16, 50_257), (FLOAT32, 262_144)], ids=str)
def test_long_rows_with_all_terms(target, dtype, classes):
    check(target, *normal(dtype, (3, classes)), **ALL_TERMS)


def test_rows_too_long_for_a_cluster(target):
    check(target, *normal(FLOAT32, (2, 600_001)), reduction="none")


def test_many_rows(target):
    check(target, *normal(FLOAT32, (17_001, 7)))


def test_a_single_row(target):
    check(target, *normal(FLOAT32, (256,)), np.array(3), reduction="none")


@pytest.mark.parametrize("view", VIEWS)
def test_strides(target, view):
    labels = np.repeat(labels_for(2, 4, 333), 2, -1)[:, ::2]
    check(target, VIEWS[view](*normal(FLOAT16, (2, 4, 333))), labels, reduction="none")


@pytest.mark.every_library
@pytest.mark.parametrize("kind", [np.int32, np.uint8, list])
def test_kinds_of_target_and_a_number_as_dloss(target, kind):
    (logits,), labels = normal(FLOAT32, (3, 256)), [0, 255, 7]
    given = labels if kind is list else np.array(labels, kind)
    dlogits = target.call(ua.cross_entropy_backward, 0.5, logits, given, reduction="none")
    assert_close(dlogits, oracle.cross_entropy_backward(0.5, logits, labels, reduction="none"), GRADIENT[FLOAT32])


def test_known_values(target):
    logits = np.log(np.array([[1, 3], [1, 1]], FLOAT32))
    losses = target.call(ua.cross_entropy, logits, [0, 1], reduction="none", z_loss=1.0)
    assert_close(losses, [np.log(4) + np.log(4) ** 2, np.log(2) + np.log(2) ** 2], FORWARD[FLOAT32])


@pytest.mark.parametrize("terms", [{}, {"label_smoothing": 0.1}, ALL_TERMS], ids=["plain", "smoothed", "all-terms"])
def test_classes_at_minus_infinity(target, terms):
    (logits,) = normal(FLOAT32, (4, 256))
    logits[:, 100:] = logits[3] = -np.inf
    losses = check(target, logits, np.array([5, 99, 200, 0]), reduction="none", **terms)
    assert np.isfinite(losses).sum() == (4 if "softcap" in terms else 0 if terms else 2)


@pytest.mark.parametrize(("scale", "offset"), [(1, 1e6), (1, -1e6), (1e30, 0)])
def test_large_logits(target, scale, offset):
    (logits,) = normal(FLOAT32, (5, 256))
    assert np.isfinite(check(target, logits * scale + offset, label_smoothing=0.1))


@pytest.mark.parametrize("ignore_index", [-100, 7])
def test_ignored_rows_may_hold_anything(target, ignore_index):
    (logits,) = normal(FLOAT32, (4, 256))
    logits[1], logits[2] = np.nan, -np.inf
    labels = np.array([1, ignore_index, ignore_index, 2])
    assert np.isfinite(check(target, logits, labels, ignore_index=ignore_index, **ALL_TERMS))


def test_a_mean_over_no_counted_row_is_zero(target):
    assert check(target, *normal(FLOAT32, (4, 256)), np.full(4, -100)) == 0


@pytest.mark.every_library
@pytest.mark.parametrize("wrong", [256, -1, 2**32 + 1])
def test_a_target_out_of_range(target, wrong):
    (logits,), labels = normal(FLOAT32, (3, 256)), np.array([1, wrong, 2])
    with pytest.raises(ValueError, match=f"target must be between 0 and 255.*got {wrong}"):
        target.call(ua.cross_entropy, logits, labels if target.reads_values else labels.tolist())
    if not target.reads_values:
        assert np.isnan(check(target, logits, labels, reduction="none")).tolist() == [False, True, False]


@pytest.mark.every_library
@every_reduction
def test_empty(target, reduction):
    assert not check(target, np.zeros((2, 0, 9), FLOAT16), reduction=reduction).any()
    assert not check_linear(target, FLOAT16, (2, 0), reduction=reduction)[1].dweight.any()


def test_a_repeat_gives_the_same_bits(target):
    (logits,), labels = normal(FLOAT32, (300, 256)), labels_for(300, 256)
    assert_same_bits(*(target.call(ua.cross_entropy, logits, labels) for _ in range(2)))


@pytest.fixture
def small_chunks(monkeypatch):
    """Of 8 rows."""
    monkeypatch.setattr(linear_loss, "CHUNK_ELEMENTS", {"other": 1})
    dispatch.clear_plans()
    yield
    dispatch.clear_plans()


def check_linear(target, dtype, lead, has_bias=True, weight_grad=True, **options):
    hidden, weight, bias = normal(dtype, (*lead, 16), (256, 16), (256,))
    arrays = hidden, (weight / 4).astype(dtype), labels_for(*lead, 256)
    options["bias"] = bias if has_bias else None
    loss = target.call(ua.linear_cross_entropy, *arrays, **options)
    assert loss.dtype == (FLOAT64 if dtype == FLOAT64 else FLOAT32)
    assert_close(loss, oracle.linear_cross_entropy(*arrays, **options), FORWARD[dtype], "loss")
    dloss, options["weight_grad"] = np.asarray(3 + normal(FLOAT64, loss.shape, seed=1)[0], loss.dtype), weight_grad
    found = target.call(ua.linear_cross_entropy_backward, dloss, *arrays, **options)
    for name, expected in oracle.linear_cross_entropy_backward(dloss, *arrays, **options)._asdict().items():
        if expected is None:
            assert getattr(found, name) is None
        else:
            assert getattr(found, name).dtype == dtype
            assert_close(getattr(found, name), expected, GRADIENT[dtype], name)
    return loss, found


@pytest.mark.every_library
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_linear_dtypes(target, dtype, small_chunks):
    check_linear(target, dtype, (3, 7))


@pytest.mark.cuda_stand_in
@every_reduction
def test_linear_reductions(target, reduction, small_chunks):
    check_linear(target, FLOAT32, (17,), reduction=reduction, **ALL_TERMS)


def test_linear_in_one_chunk_with_a_frozen_weight(target):
    check_linear(target, FLOAT32, (21,), has_bias=False, weight_grad=False)


@pytest.mark.autograd
@pytest.mark.cuda_stand_in
@pytest.mark.parametrize(
    ("classes", "terms"), [(256, ALL_TERMS), (2051, {"softcap": 3.0, "z_loss": 0.01}), (151_936, {})], ids=str
)
def test_a_loss_that_is_computed_with_its_gradients(target, classes, terms):
    hidden, weight = normal(FLOAT32, (4, 2), (classes, 2))
    labels = labels_for(4, classes)
    if target.library.module != "torch":
        pytest.skip("only PyTorch computes them together")
    leaves = [target.put(x).requires_grad_() for x in (hidden, weight)]
    loss = ua.linear_cross_entropy(*leaves, labels, backend=target.backend, **terms)
    loss.backward()
    assert_close(loss.item(), oracle.linear_cross_entropy(hidden, weight, labels, **terms), FORWARD[FLOAT32])
    expected = oracle.linear_cross_entropy_backward(1.0, hidden, weight, labels, **terms)
    assert_close(leaves[1].grad.cpu().numpy(), expected.dweight, GRADIENT[FLOAT32])


def test_the_weights_gradient_is_summed_in_float32(target, small_chunks):
    """In bfloat16, a sum stops growing once its terms are 1/256 of it: here the first chunk is 1,024 times another."""
    hidden, weight = np.ones((8 * 33, 16), BFLOAT16), np.zeros((256, 16), BFLOAT16)
    hidden[:8], labels = 1024, np.zeros(len(hidden), int)
    found = target.call(ua.linear_cross_entropy_backward, 1.0, hidden, weight, labels)
    assert_close(
        found.dweight, oracle.linear_cross_entropy_backward(1.0, hidden, weight, labels)[1], GRADIENT[BFLOAT16]
    )

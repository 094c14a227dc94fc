"""Unusual spellings of an input give the usual result, whatever was called before, or an error that names them."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_allclose, assert_array_equal

import unified_attn as ua
from unified_attn import dispatch

from .conformance.checks import FORWARD, assert_close
from .conformance.inputs import FLOAT32, normal

Q, SCORES = normal(FLOAT32, (2, 4, 8), (4, 4))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["cpu", "cuda"])
def tensor(request, torch):
    if request.param not in ua.available_backends() or (request.param == "cuda" and not torch.cuda.is_available()):
        pytest.skip("needs PyTorch on an NVIDIA GPU")
    return lambda x: torch.tensor(x, device=request.param)


def test_options_may_be_numpy_scalars_or_0d_arrays():
    scale, axis = np.array(0.5), np.array(-2)
    for value in (0.5, 2.0):
        scale[...] = value
        spelled = ua.attention(Q, Q, Q, scale=scale, softcap=ml_dtypes.bfloat16(3), causal=np.array(True))
        assert_array_equal(spelled, ua.attention(Q, Q, Q, scale=value, softcap=3.0, causal=True))
    assert_array_equal(ua.softmax(Q, axis), ua.softmax(Q, 1))
    assert axis == -2


@pytest.mark.parametrize(("op", "sums"), [(ua.attention, ()), (ua.varlen_attention, ([0, 2], [0, 2]))])
def test_a_window_that_is_a_list_is_planned_once(op, sums, monkeypatch):
    expected = op(Q, Q, Q, *sums, window=(1, 0))
    monkeypatch.delattr(dispatch, "prepare")
    assert_array_equal(op(Q, Q, Q, *sums, window=[1, 0]), expected)


def test_a_view_whose_sign_is_a_flag(tensor, torch):
    x = tensor(Q)
    plain, negated = torch.complex(x, x).imag, torch.complex(x, x).conj().imag
    assert negated.is_neg()
    for view, values in ((plain, Q), (negated, -Q)):
        assert_close(ua.softmax(view).cpu().numpy(), ua.oracle.softmax(values), FORWARD[FLOAT32])
    with pytest.raises(ValueError, match=r"^out .*negated"):
        ua.softmax(x, out=negated)


def test_a_field_of_a_record_array_beside_tensors(torch):
    records, q = np.zeros((4, 4), [("bias", "f4"), ("flag", "u1")]), torch.tensor(Q)
    records["bias"] = SCORES
    assert torch.equal(ua.attention(q, q, q, bias=records["bias"]), ua.attention(q, q, q, bias=SCORES))


def test_mlx_biases_of_one_shape_that_are_broadcast_along_different_axes():
    mx = pytest.importorskip("mlx.core")
    for bias in (SCORES[:, :1], SCORES[:1], SCORES):
        out = ua.attention(Q, Q, Q, bias=mx.broadcast_to(mx.array(bias), (4, 4)))
        assert_close(out, ua.oracle.attention(Q, Q, Q, bias=bias), FORWARD[FLOAT32])


def test_weights_under_autocast(torch):
    q = torch.tensor(Q)
    with torch.autocast("cpu", torch.bfloat16):
        weights = ua.attention_weights(q, q)
    assert torch.equal(weights, ua.attention_weights(q.bfloat16(), q.bfloat16()))


@pytest.mark.filterwarnings("error")
def test_weights_take_the_biases_that_attention_takes(torch):
    mx, q = pytest.importorskip("mlx.core"), torch.tensor(Q)
    for bias in (mx.array(SCORES), [0, 0, -1e300, 0], np.array([0, 0, -1e300, 0], ">f8")):
        assert_allclose(ua.attention_weights(q, q, bias=bias) @ q, ua.attention(q, q, q, bias=bias), atol=1e-5)
    with pytest.raises(TypeError, match=r"^attention_weights.*'v'"):
        ua.attention_weights(q, q, v=q)


@pytest.mark.parametrize("name", ["q", "k", "mask", "bias", "sinks"])
def test_a_sparse_tensor_is_named(name, torch):
    q = torch.tensor(Q)
    arguments = {"q": q, "k": q, "v": q, "mask": q[0, 0, :4] > 0, "bias": q[0, 0, :4], "sinks": q[0, 0, :2]}
    with pytest.raises(TypeError, match=f"^{name} must be a dense tensor, got .*sparse"):
        ua.attention(**{**arguments, name: arguments[name].to_sparse()})


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_complex_scores_are_refused(name, torch):
    q = torch.tensor(Q)
    with pytest.raises(TypeError, match=f"^{name} .*complex64"):
        ua.attention(q, q, q, **{name: torch.ones(4, dtype=torch.complex64)})


def test_a_list_of_tensors_that_numpy_cannot_read(torch):
    q = torch.tensor(Q)
    with pytest.raises(TypeError, match=r"^sinks .*stack"):
        ua.attention(q, q, q, sinks=list(torch.ones(2, requires_grad=True)))


def test_a_bool_is_no_offset():
    with pytest.raises(TypeError, match=r"^q_offset .*bool"):
        ua.attention(Q, Q, Q, q_offset=True)


def test_out_is_refused_exactly_when_it_overlaps_itself():
    (x,) = normal(FLOAT32, (3, 3))
    for strides in np.ndindex(6, 6):
        out = as_strided(np.zeros(32, FLOAT32), x.shape, np.multiply(strides, 4))
        if len({np.dot(index, strides) for index in np.ndindex(x.shape)}) == x.size:
            assert_array_equal(ua.softmax(x, out=out, backend="cpu"), ua.softmax(x, backend="cpu"))
        else:
            with pytest.raises(ValueError, match=r"^out .*overlapping"):
                ua.softmax(x, out=out, backend="cpu")


def test_an_inference_tensor_is_written_only_in_inference_mode(torch):
    x = torch.tensor(Q)
    with torch.inference_mode():
        out = ua.softmax(x, out=torch.empty_like(x))
    with pytest.raises(ValueError, match=r"^out .*inference"):
        ua.softmax(x, out=out)


@pytest.mark.filterwarnings("error")
def test_a_dloss_beyond_float32_is_its_largest_value(torch):
    x = torch.tensor(Q)
    assert torch.equal(ua.mse_loss_backward(1e300, x, x), torch.zeros_like(x))


def test_the_torch_drop_ins_read_0d_tensors_as_numbers(torch):
    q, scale = torch.tensor(Q)[None], torch.tensor(0.0)
    for value in (0.5, 2.0):
        expected = ua.attention(q, q, q, scale=value)
        spelled = ua.torch.scaled_dot_product_attention(q, q, q, dropout_p=torch.tensor(0.0), scale=scale.fill_(value))
        assert torch.equal(spelled, expected)
        assert torch.equal(ua.torch.flash_attn_func(*[q.transpose(1, 2)] * 3, 0.0, scale).transpose(1, 2), expected)
    with pytest.raises(TypeError, match=r"^scale .*differentiated"):
        ua.torch.scaled_dot_product_attention(q, q, q, scale=scale.requires_grad_())


def test_the_torch_drop_ins_name_a_bad_argument(torch):
    q, sdpa, flash = torch.ones(2, 2, 4, 8), ua.torch.scaled_dot_product_attention, ua.torch.flash_attn_func
    for function, query, options, error, words in [
        (sdpa, q[0, 0, 0], {}, ValueError, "query"),
        (sdpa, torch.ones(3, 2, 4, 8), {}, ValueError, "batch axes"),
        (sdpa, q, {"dropout_p": None}, TypeError, "dropout_p"),
        (sdpa, q, {"is_causal": "no"}, TypeError, "causal"),
        (flash, q, {"softcap": None}, TypeError, "softcap"),
        (flash, q, {"window_size": (None, 1)}, TypeError, "window_size"),
    ]:
        with pytest.raises(error, match=words):
            function(query, q, q, **options)


def test_the_mlx_drop_ins_read_0d_arrays_as_numbers():
    mx = pytest.importorskip("mlx.core")
    q, half = mx.array(Q)[None], mx.array(0.5)
    ours, theirs = (module.scaled_dot_product_attention(q, q, q, scale=half) for module in (ua.mlx, mx.fast))
    assert_allclose(ours, theirs, atol=1e-5)
    options = {"traditional": False, "base": mx.array(100.0), "scale": half, "offset": 3}
    assert_allclose(ua.mlx.rope(q, 8, **options), mx.fast.rope(q, 8, **options), atol=1e-5)
    with pytest.raises(TypeError, match=r"^scale"):
        ua.mlx.rope(q, 8, **{**options, "scale": "1"})


def peak_bytes(function):
    """Of NumPy's memory, in a call that is already planned."""
    function()
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_broadcast_numpy_mask_stays_small_while_autograd_keeps_it(torch):
    tokens = 4096
    q, row = torch.ones(tokens, 1, requires_grad=True), np.arange(tokens) % 2 == 0
    mask = np.broadcast_to(row, (tokens, tokens))
    assert peak_bytes(lambda: ua.attention(q, q, q, mask=mask, window=(1, 0))) < mask.size / 4
    out = ua.attention(q.detach(), q.detach(), q, mask=mask, window=(1, 0))
    expected, row[:] = 2.0 * row, True
    out.sum().backward()
    assert_allclose(q.grad[:, 0], expected, atol=1e-6)


@pytest.mark.parametrize("op", [ua.softmax, ua.rope], ids=lambda op: op.__name__)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_cpu_tensor_is_written_in_place_without_a_copy(op, dtype, torch):
    x = torch.randn(2, 8, 8192, 32).to(getattr(torch, dtype))
    expected, version = op(x), x._version
    assert op(x, out=x) is x
    assert torch.equal(x, expected)
    assert x._version > version
    assert peak_bytes(lambda: op(x, out=x)) < x.nbytes / 2


def test_the_largest_softcap_is_no_cap(target):
    out = target.call(ua.attention, Q, Q, Q, softcap=np.finfo(FLOAT32).max)
    assert_close(out, ua.oracle.attention(Q, Q, Q), FORWARD[FLOAT32])

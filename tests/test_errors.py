"""Bad input gets the contract's error, with the same words on every backend and library, and harms no later call."""

import re

import numpy as np
import pytest

import unified_attn as ua

from .conformance.checks import FORWARD, assert_close
from .conformance.inputs import FLOAT32


def zeros(*shape, dtype=FLOAT32):
    return np.zeros(shape, dtype)


Q, K, LSE, X = zeros(2, 4, 3, 8), zeros(2, 2, 5, 8), zeros(2, 4, 3), zeros(2, 6)
TOKENS, TABLE = zeros(6, 2, 8), zeros(3, 4)
SOUND = {
    ua.attention: {"q": Q, "k": K, "v": K},
    ua.attention_backward: {"dout": Q, "q": Q, "k": K, "v": K, "out": Q, "lse": LSE},
    ua.varlen_attention: {"q": TOKENS, "k": TOKENS, "v": TOKENS, "cu_seqlens_q": [0, 2, 6], "cu_seqlens_k": [0, 3, 6]},
    ua.merge_attention: {"outs": [Q, Q], "lses": [LSE, LSE]},
    ua.softmax: {"x": X},
    ua.softmax_backward: {"dy": X, "y": X},
    ua.rope: {"x": Q},
    ua.rope_backward: {"dy": Q},
    ua.mse_loss: {"pred": X, "target": X},
    ua.mse_loss_backward: {"dloss": 1.0, "pred": X, "target": X},
    ua.cross_entropy: {"logits": X, "target": [0, 5]},
    ua.linear_cross_entropy_backward: {"dloss": 1.0, "hidden": X, "weight": zeros(3, 6), "target": [0, 2]},
}

# What is changed in a sound call, the error, and the words that its message must hold: the argument first.
MISTAKES = {
    ua.attention: [
        ({"q": Q.astype(np.int32)}, TypeError, "q float32 int32"),
        ({"k": K.astype(np.float16)}, TypeError, "k float32 float16"),
        ({"q": zeros(8), "k": zeros(8), "v": zeros(8)}, ValueError, "q (8,)"),
        ({"k": K[0]}, ValueError, "k (2, 5, 8)"),
        ({"k": K[:1], "v": K[:1]}, ValueError, "k (2,) (1,)"),
        ({"k": zeros(2, 2, 5, 7)}, ValueError, "k 8 7"),
        ({"v": zeros(2, 2, 4, 8)}, ValueError, "v (2, 2, 4, 8)"),
        ({"k": zeros(2, 3, 5, 8), "v": zeros(2, 3, 5, 8)}, ValueError, "heads 3 4"),
        ({"v": zeros(2, 2, 5, 1025)}, ValueError, "v 1024 1025"),
        ({"q": zeros(2, 4, 3, 0), "k": zeros(2, 2, 5, 0)}, ValueError, "q 1024 0"),
        ({"layout": "btdh"}, ValueError, "layout 'bthd' 'btdh'"),
        ({"num_heads": 0}, ValueError, "num_heads 1 0"),
        ({"num_heads": 3}, ValueError, "num_heads 3 8"),
        ({"num_heads": 2.5}, TypeError, "num_heads integer 2.5"),
        ({"scale": float("nan")}, ValueError, "scale finite nan"),
        ({"scale": 1e300}, ValueError, "scale float32 1e+300"),
        ({"softcap": 1e-50}, ValueError, "softcap float32 1e-50"),
        ({"scale": "1"}, TypeError, "scale number '1'"),
        ({"causal": "no"}, TypeError, "causal False 'no'"),
        ({"q_offset": [1, 2, 3]}, ValueError, "q_offset (2,) (3,)"),
        ({"q_offset": 1.5}, ValueError, "q_offset whole 1.5"),
        ({"q_offset": 2**40}, ValueError, f"q_offset {2**40}"),
        ({"window": 3}, TypeError, "window pair 3"),
        ({"window": (-1, 0)}, ValueError, "window None -1"),
        ({"window": (1.5, 0)}, TypeError, "window integer 1.5"),
        ({"mask": zeros(3, 5)}, TypeError, "mask float32 bias"),
        ({"mask": zeros(5, 3, dtype=bool)}, ValueError, "mask (2, 4, 3, 5) (5, 3)"),
        ({"mask": zeros(2, 2, 4, 3, 5, dtype=bool)}, ValueError, "mask (2, 2, 4, 3, 5)"),
        ({"bias": zeros(3, 5, dtype=bool)}, TypeError, "bias bool mask"),
        ({"bias": zeros(2, 3, 5)}, ValueError, "bias (2, 4, 3, 5) (2, 3, 5)"),
        ({"softcap": 0.0}, ValueError, "softcap positive 0.0"),
        ({"softcap": float("inf")}, ValueError, "softcap finite inf"),
        ({"alibi_slopes": zeros(2)}, ValueError, "alibi_slopes (4,) (2,)"),
        ({"sinks": zeros(2, 4)}, ValueError, "sinks (4,) (2, 4)"),
        ({"sinks": ["a"] * 4}, TypeError, "sinks numbers"),
        ({"q_lengths": [1]}, ValueError, "q_lengths (2,) (1,)"),
        ({"q_lengths": [1, -1]}, ValueError, "q_lengths 3 -1"),
        ({"kv_lengths": [1, 6]}, ValueError, "kv_lengths 5 6"),
        ({"kv_lengths": [1, 2.5]}, ValueError, "kv_lengths whole 2.5"),
        ({"kv_lengths": [[1], [2, 3]]}, ValueError, "kv_lengths rectangular"),
        ({"kv_lengths": zeros(2, dtype=bool)}, TypeError, "kv_lengths integers bool"),
        ({"dropout": 1.0}, ValueError, "dropout 1.0"),
        ({"dropout": -0.1}, ValueError, "dropout -0.1"),
        ({"dropout": 0.1, "seed": 1.5}, TypeError, "seed integer"),
        ({"tiles": (64, 64)}, TypeError, "tiles TileConfig (64, 64)"),
    ],
    ua.attention_backward: [
        ({"dout": K}, ValueError, "dout (2, 4, 3, 8) (2, 2, 5, 8)"),
        ({"out": Q.astype(np.float16)}, TypeError, "out float32 float16"),
        ({"lse": zeros(2, 3, 4)}, ValueError, "lse (2, 4, 3) (2, 3, 4)"),
        ({"lse": None}, TypeError, "lse NoneType"),
        ({"dlse": zeros(3)}, ValueError, "dlse (2, 4, 3) (3,)"),
        ({"bias_grad": True}, ValueError, "bias_grad bias"),
        ({"dropout": 0.1}, ValueError, "seed forward"),
        ({"casual": True}, TypeError, "casual"),
    ],
    ua.varlen_attention: [
        ({"q": Q, "k": Q, "v": Q}, ValueError, "q total (2, 4, 3, 8)"),
        ({"cu_seqlens_q": None}, TypeError, "cu_seqlens_q None"),
        ({"cu_seqlens_q": []}, ValueError, "cu_seqlens_q (0,)"),
        ({"cu_seqlens_q": [1, 2, 6]}, ValueError, "cu_seqlens_q start 0"),
        ({"cu_seqlens_q": [0, 4, 3]}, ValueError, "cu_seqlens_q decrease"),
        ({"cu_seqlens_k": [0, 3, 7]}, ValueError, "cu_seqlens_k 6 7"),
        ({"cu_seqlens_k": [0, 6]}, ValueError, "cu_seqlens_k (3,) (2,)"),
        ({"mask": zeros(6, 6, dtype=bool)}, TypeError, "mask"),
        ({"kv_lengths": [1, 1]}, TypeError, "kv_lengths"),
    ],
    ua.merge_attention: [
        ({"outs": []}, ValueError, "outs one"),
        ({"outs": [Q, K]}, ValueError, "outs (2, 4, 3, 8) (2, 2, 5, 8)"),
        ({"outs": [Q, Q.astype(np.float16)]}, TypeError, "outs dtype"),
        ({"lses": [LSE]}, ValueError, "lses (2, 2, 4, 3) (1, 2, 4, 3)"),
        ({"layout": "bthd"}, ValueError, "lses (2, 2, 3, 4)"),
    ],
    ua.softmax: [
        ({"x": X.astype(np.int64)}, TypeError, "x float32 int64"),
        ({"axis": 2}, ValueError, "axis (2, 6) 2"),
        ({"axis": -3}, ValueError, "axis (2, 6) -3"),
        ({"axis": None}, TypeError, "axis integer None"),
        ({"out": zeros(6, 2)}, ValueError, "out (2, 6) (6, 2)"),
        ({"out": X.astype(np.float16)}, TypeError, "out float32 float16"),
    ],
    ua.softmax_backward: [
        ({"dy": zeros(6)}, ValueError, "dy (2, 6) (6,)"),
        ({"dy": X.astype(np.float16)}, TypeError, "dy float32 float16"),
    ],
    ua.rope: [
        ({"x": zeros(8)}, ValueError, "x (8,)"),
        ({"x": zeros(3, 7)}, ValueError, "rotary_dim even 7"),
        ({"rotary_dim": 3}, ValueError, "rotary_dim even 3"),
        ({"rotary_dim": 10}, ValueError, "rotary_dim 8 10"),
        ({"base": 0}, ValueError, "base positive 0"),
        ({"base": float("inf")}, ValueError, "base finite inf"),
        ({"positions": [0, 1]}, ValueError, "positions (3,) (2,)"),
        ({"positions": [0, 1, float("nan")]}, ValueError, "positions between nan"),
        ({"offset": [1, 2, 3]}, ValueError, "offset (2,) (3,)"),
        ({"freqs": zeros(8)}, ValueError, "freqs (4,) (8,)"),
        ({"freqs": [1, 1, 1, float("nan")]}, ValueError, "freqs finite nan"),
        ({"cos": TABLE}, ValueError, "cos sin together"),
        ({"cos": zeros(3, 6), "sin": zeros(3, 6)}, ValueError, "cos width 4 8 (3, 6)"),
        ({"cos": zeros(5, 3, 4), "sin": zeros(5, 3, 4)}, ValueError, "cos batch (5, 3, 4)"),
        ({"cos": zeros(2, 4), "sin": zeros(2, 4)}, ValueError, "cos row 3 2"),
        ({"cos": TABLE, "sin": TABLE, "freqs": [1] * 4}, ValueError, "freqs cos"),
        ({"cos": TABLE, "sin": TABLE, "positions": [0, 1, 1.5]}, ValueError, "positions whole 1.5"),
        ({"cos": TABLE, "sin": TABLE, "positions": [0, 1, 1], "offset": [0, -1]}, ValueError, "positions 3 rows -1"),
        ({"cos": TABLE, "sin": TABLE, "offset": 1}, ValueError, "offset 3 rows cos"),
        ({"norm_weight": zeros(8)}, ValueError, "norm_eps norm_weight"),
        ({"norm_eps": -1.0}, ValueError, "norm_eps negative -1"),
        ({"norm_eps": 1e-6, "norm_weight": zeros(4)}, ValueError, "norm_weight (8,) (4,)"),
        ({"norm_eps": 1e-6, "rotary_dim": 0}, ValueError, "rotary_dim norm_eps"),
    ],
    ua.rope_backward: [
        ({"norm_eps": 1e-6}, ValueError, "x norm_eps"),
        ({"norm_eps": 1e-6, "x": zeros(3, 8)}, ValueError, "dy shape (3, 8)"),
        ({"norm_eps": 1e-6, "x": Q, "out": Q.copy()}, ValueError, "out norm_eps"),
    ],
    ua.mse_loss: [
        ({"target": zeros(6)}, ValueError, "target (2, 6) (6,)"),
        ({"pred": X.astype(np.int64), "target": X.astype(np.int64)}, TypeError, "pred float32 int64"),
        ({"reduction": "max"}, ValueError, "reduction 'mean' 'max'"),
    ],
    ua.cross_entropy: [
        ({"target": [0, 1, 2]}, ValueError, "target (2,) (3,)"),
        ({"target": X}, TypeError, "target integers float32"),
        ({"target": [0, 6]}, ValueError, "target 5 6"),
        ({"logits": zeros()}, ValueError, "logits classes"),
        ({"logits": zeros(2, 0)}, ValueError, "classes 0"),
        ({"reduction": "max"}, ValueError, "reduction 'mean' 'max'"),
        ({"ignore_index": 1.5}, TypeError, "ignore_index 1.5"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing 1.5"),
        ({"softcap": 0}, ValueError, "softcap positive"),
        ({"z_loss": -1.0}, ValueError, "z_loss negative"),
    ],
    ua.linear_cross_entropy_backward: [
        ({"weight": zeros(6, 3)}, ValueError, "weight (2, 6) (6, 3)"),
        ({"weight": zeros(3, 6).astype(np.float16)}, TypeError, "weight float32 float16"),
        ({"bias": zeros(6)}, ValueError, "bias (3,) (6,)"),
        ({"target": [0, 3]}, ValueError, "target 2 3"),
        ({"dloss": zeros(2)}, ValueError, "dloss () (2,)"),
    ],
    ua.mse_loss_backward: [
        ({"dloss": X}, ValueError, "dloss () (2, 6)"),
        ({"dloss": zeros(6), "reduction": "none"}, ValueError, "dloss (2, 6) (6,)"),
    ],
}


def assert_still_works(target):
    assert_close(target.call(ua.softmax, X), np.full(X.shape, 1 / 6), FORWARD[FLOAT32])


@pytest.mark.every_library
@pytest.mark.parametrize("op", MISTAKES, ids=lambda op: op.__name__)
def test_mistakes(target, op):
    for change, error, words in MISTAKES[op]:
        arguments = {**SOUND[op], **change}
        with pytest.raises(error) as on_numpy:
            op(**arguments, backend="cpu")
        for word in re.findall(r"\(.*?\)|\S+", words):
            assert re.search(rf"(?<!\w){re.escape(word)}(?!\w)", str(on_numpy.value)), (word, on_numpy.value)
        with pytest.raises(error) as on_target:
            target.call(op, **arguments)
        assert str(on_target.value) == str(on_numpy.value)
    assert_still_works(target)


@pytest.mark.parametrize("op", SOUND, ids=lambda op: op.__name__)
def test_the_calls_are_sound_without_their_mistakes(op):
    assert op(**SOUND[op], backend="cpu") is not None


@pytest.mark.parametrize(("name", "sound", "bad"), [("kv_lengths", [1, 5], [1, 6]), ("q_offset", 1, 2**40)])
def test_values_are_checked_in_every_call_and_not_only_the_first(name, sound, bad):
    ua.attention(Q, K, K, backend="cpu", **{name: sound})
    with pytest.raises(ValueError, match=name):
        ua.attention(Q, K, K, backend="cpu", **{name: bad})


@pytest.mark.parametrize(
    "x",
    [None, "1 2 3", {1.0: 2.0}, ["a"], zeros(3, dtype=complex), zeros(3, dtype=object), np.ma.zeros(3)],
    ids=["None", "str", "dict", "strings", "complex", "object", "masked"],
)
def test_what_is_no_array_of_floats(x):
    with pytest.raises(TypeError, match=r"^x must"):
        ua.softmax(x)


@pytest.mark.every_library
@pytest.mark.parametrize("op", [ua.softmax, ua.rope], ids=lambda op: op.__name__)
def test_an_out_that_cannot_hold_the_result(target, op):
    buffer = target.put(zeros(5, 8))
    outs = {"immutable": buffer[:4]}
    if target.library.is_mutable:
        op(buffer[:2], out=buffer[2:4], backend=target.backend)
        outs = {"overlaps": buffer[1:], "broadcast|read-only": target.library.xp.broadcast_to(buffer[4], (4, 8))}
    for reason, out in outs.items():
        with pytest.raises(ValueError, match=f"^out .*({reason})"):
            op(buffer[:4], out=out, backend=target.backend)
    assert_still_works(target)


@pytest.mark.parametrize("which", ["x", "out"])
def test_out_is_refused_when_a_gradient_is_required(which):
    torch = pytest.importorskip("torch")
    x, out = (torch.zeros(3, requires_grad=name == which) for name in ("x", "out"))
    with pytest.raises(ValueError, match=r"^out .*gradient"):
        ua.softmax(x, out=out)


def test_arrays_of_two_libraries():
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match=r"^target must be a torch array.*numpy"):
        ua.mse_loss(torch.zeros(2, 6), X)
    with pytest.raises(TypeError, match=r"^target must be a numpy array.*torch"):
        ua.mse_loss(X, torch.zeros(2, 6))


def test_an_unknown_backend(monkeypatch):
    with pytest.raises(ValueError, match=r"^backend .*'cuda'.*'tpu'"):
        ua.softmax(X, backend="tpu")
    monkeypatch.setenv("UNIFIED_ATTN_BACKEND", "tpu")
    with pytest.raises(ValueError, match=r"^UNIFIED_ATTN_BACKEND .*'tpu'"):
        ua.softmax(X)
    assert_close(ua.softmax(X, backend="cpu"), np.full(X.shape, 1 / 6), FORWARD[FLOAT32])


@pytest.mark.parametrize("backend", ["cuda", "metal"])
def test_an_absent_backend_is_never_replaced_by_another(backend, monkeypatch):
    if backend in ua.available_backends():
        pytest.skip(f"{backend} is present")
    with pytest.raises(ua.BackendUnavailableError, match=backend):
        ua.softmax(X, backend=backend)
    monkeypatch.setenv("UNIFIED_ATTN_BACKEND", backend)
    with pytest.raises(ua.BackendUnavailableError, match=backend):
        ua.softmax(X)


def test_float64_is_refused_only_by_metal(target):
    x = X.astype(np.float64)
    if target.backend == "metal":
        with pytest.raises(ua.UnsupportedError, match="float32"):
            ua.softmax(x, backend="metal")
    else:
        assert ua.plan(ua.softmax, x, backend=target.backend).accumulator == "float64"

"""The drop-ins for `mx.fast`, against the originals, and mlx-lm's models on them."""

import contextlib
import inspect
import re
import warnings

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance import checks, targets
from tests.conformance.caches import hard_rows
from unified_attn import dispatch
from unified_attn.backends.metal import tuning

mx = pytest.importorskip("mlx.core")


@pytest.fixture(params=["cpu", "metal"])
def backend(request, monkeypatch):
    with targets.opened(f"{request.param}-mlx"):
        monkeypatch.setenv("UNIFIED_ATTN_BACKEND", request.param)
        yield request.param


def normal(*shapes):
    return [mx.random.normal(shape, key=mx.random.key(seed)) for seed, shape in enumerate(shapes)]


def assert_same_function(ours, theirs, inputs, compiled):
    cotangent = normal(theirs(*inputs).shape)

    def both_passes(function):
        return lambda *inputs: [x for part in mx.vjp(function, inputs, cotangent) for x in part]

    actual = (mx.compile(both_passes(ours)) if compiled else both_passes(ours))(*inputs)
    for pair in zip(actual, both_passes(theirs)(*inputs), strict=True):
        checks.assert_close(*map(np.array, pair), 5e-6)


@pytest.mark.parametrize("name", ["scaled_dot_product_attention", "rope"])
def test_signatures(name):
    declared = re.search(r"\((.*)\)", getattr(mx.fast, name).__doc__.splitlines()[0])[1]
    ours = inspect.signature(getattr(ua.mlx, name))
    bare = ours.replace(parameters=[x.replace(annotation=x.empty) for x in ours.parameters.values()])
    assert str(bare).startswith("(" + re.sub(r": [^=,]*(= )?", lambda m: "=" if m[1] else "", declared) + ")")


ATTENTION = {
    "plain": lambda: {},
    "causal-window-sinks": lambda: {"mask": "causal", "window_size": 3, "sinks": normal((4,))[0]},
    "window": lambda: {"window_size": 2},
    "boolean": lambda: {"mask": mx.arange(7) != mx.arange(5)[:, None], "window_size": 3},
    "additive": lambda: {"mask": normal((2, 1, 5, 7))[0]},
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_means_what_mlx_means(name, backend):
    options = {"scale": 0.3, **ATTENTION[name]()}
    assert_same_function(
        lambda *qkv: ua.mlx.scaled_dot_product_attention(*qkv, **options),
        lambda *qkv: mx.fast.scaled_dot_product_attention(*qkv, **options),
        normal((2, 4, 5, 16), (2, 2, 7, 16), (2, 2, 7, 16)),
        compiled=backend == "metal",
    )


ROPE = {
    "halves": ((2, 3, 5, 16), lambda: {"offset": 3}),
    "traditional-scaled": ((2, 5, 16), lambda: {"traditional": True, "scale": 0.25, "offset": mx.array([2])}),
    "offsets": ((2, 3, 2, 5, 16), lambda: {"offset": mx.array([-2, 9])}),
    "freqs": ((2, 3, 5, 16), lambda: {"base": None, "freqs": mx.array([1, 3, 9, 27, 81, np.inf]), "scale": 0.5}),
}


@pytest.mark.parametrize("name", ROPE)
def test_rope_means_what_mlx_means(name, backend):
    options = {"traditional": False, "base": 500.0, "scale": 1.0, "offset": 0, **ROPE[name][1]()}
    ours, theirs = (lambda a, f=f: f(a, 12, **options) for f in (ua.mlx.rope, mx.fast.rope))
    assert_same_function(ours, theirs, normal(ROPE[name][0]), compiled=backend == "metal")


def test_dtypes_are_promoted_and_a_cpu_stream_is_honoured(backend, monkeypatch):
    q, k = normal((1, 2, 5, 16), (1, 2, 7, 16))
    arguments = (q.astype(mx.float16), k, k.astype(mx.bfloat16))
    monkeypatch.setenv("UNIFIED_ATTN_BACKEND", "cuda")  # which the stream overrides
    out = ua.mlx.scaled_dot_product_attention(*arguments, scale=0.3, stream=mx.cpu, force_fused=True)
    assert out.dtype == mx.float32
    checks.assert_close(np.array(out), np.array(mx.fast.scaled_dot_product_attention(*arguments, scale=0.3)), 5e-6)


@pytest.fixture
def on_nvidia(monkeypatch):
    """MLX poses as its CUDA build, on a machine where the cuda backend is unavailable."""
    from unified_attn.arrays.mlx import MLX

    monkeypatch.setattr(mx.cuda, "is_available", lambda: True)
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    monkeypatch.setattr("unified_attn.backends.cuda.absence", lambda: "no NVRTC")
    monkeypatch.setattr(MLX, "has_warned", False)
    monkeypatch.delenv("UNIFIED_ATTN_BACKEND", raising=False)
    dispatch.clear_plans()
    yield
    dispatch.clear_plans()


def test_an_array_on_an_nvidia_gpu_warns_once_and_runs(on_nvidia):
    (x,) = normal((1, 2, 5, 16))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        expected = ua.attention(x, x, x, backend="cpu")
        with pytest.warns(RuntimeWarning, match="MLX arrays from the NVIDIA GPU.*backend='cpu'"):
            assert mx.array_equal(ua.attention(x, x, x), expected)
        ua.softmax(x)


def test_bad_arguments_are_named():
    (x,) = normal((1, 2, 5, 16))
    rope = {"traditional": False, "scale": 1.0, "offset": 0}
    for name, call in [
        ("mask", lambda: ua.mlx.scaled_dot_product_attention(x, x, x, scale=1.0, mask="upper")),
        ("window_size", lambda: ua.mlx.scaled_dot_product_attention(x, x, x, scale=1.0, window_size=0)),
        ("base and freqs", lambda: ua.mlx.rope(x, 16, base=None, **rope)),
        ("dims", lambda: ua.mlx.rope(x, 18, base=1e4, **rope)),
    ]:
        with pytest.raises(ValueError, match=name):
            call()


# mlx-lm

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "intermediate_size": 64, "vocab_size": 50, "rms_norm_eps": 1e-5}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
MODELS = {"llama": {}, "gpt_oss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1}}


def small_model(name):
    module = pytest.importorskip(f"mlx_lm.models.{name}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs(model_type=name, **SMALL, **HEADS, **MODELS[name]))
    mx.eval(model.parameters())
    return model


@pytest.fixture(params=["patch_mlx_lm", "patch"])
def patch(request):
    """Patches until the test ends, and returns the report."""
    pytest.importorskip("mlx_lm.models.base")
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(ua.patch() if request.param == "patch" else ua.mlx.patch_mlx_lm())


@pytest.mark.parametrize(("name", "options"), [("llama", {}), ("llama", {"max_kv_size": 6}), ("gpt_oss", {})])
def test_generation(name, options, backend, patch):
    model = small_model(name)
    from mlx_lm.generate import generate_step

    def generate():
        tokens, logprobs = zip(*generate_step(mx.arange(1, 8), model, max_tokens=5, **options), strict=True)
        return tokens, np.array(mx.stack(logprobs))

    expected, report = generate(), patch()
    tokens, logprobs = generate()
    assert report.served >= 10 and not report.left and tokens == expected[0]
    checks.assert_close(logprobs, expected[1], 5e-6)


def test_a_left_padded_batch(backend, patch):
    model = small_model("llama")
    from mlx_lm.models.cache import BatchKVCache

    def logits():
        cache = [BatchKVCache([3, 0]) for _ in model.layers]
        model(mx.array([[0, 0, 0, 4, 5], [1, 2, 3, 4, 5]]), cache=cache)
        return np.array(model(mx.array([[6], [7]]), cache=cache))

    expected, report = logits(), patch()
    checks.assert_close(logits(), expected, 5e-6)
    assert (report.served, report.left) == (4, 0)


@pytest.mark.parametrize("bits", [4, 8])
def test_generation_with_a_quantized_cache(bits, backend, patch, monkeypatch):
    model = small_model("llama")
    from mlx_lm.generate import generate_step

    def generate():
        options = {"kv_bits": bits, "kv_group_size": 32, "quantized_kv_start": 0, "prefill_step_size": 3}
        tokens, logprobs = zip(*generate_step(mx.arange(1, 8), model, max_tokens=4, **options), strict=True)
        return tokens, np.array(mx.stack(logprobs))

    expected, report = generate(), patch()
    monkeypatch.setattr(mx, "quantized_matmul", None)
    monkeypatch.setattr(mx, "dequantize", None)
    actual = generate()
    assert actual[0] == expected[0]
    checks.assert_close(actual[1], expected[1], 5e-6)
    assert report.served and not report.left


@pytest.mark.parametrize("name", ["cpu", "metal"])
@pytest.mark.parametrize("bits", [6, 8])
def test_unasked_only_a_mac_serves_a_quantized_cache(name, bits, patch, monkeypatch):
    monkeypatch.delenv("UNIFIED_ATTN_BACKEND", raising=False)
    from mlx_lm.models.cache import QuantizedKVCache

    with targets.opened(f"{name}-mlx"):
        model, report = small_model("llama"), patch()
        mx.eval(model(mx.array([[1, 2, 3]]), cache=[QuantizedKVCache(32, bits) for _ in model.layers]))
    assert (report.served, report.left) == ((2, 0) if (name, bits) == ("metal", 8) else (0, 2))


@pytest.mark.parametrize(
    ("dtype", "bits", "group_size"), [("float32", 4, 32), ("float16", 8, 64), ("bfloat16", 4, 128)]
)
def test_quantize_gives_the_bits_of_mlx(dtype, bits, group_size, backend):
    x = mx.concatenate([normal((200, 128))[0], mx.array(hard_rows(np.float32))]).astype(getattr(mx, dtype))
    ours, theirs = ua.quantize(x, f"int{bits}", group_size), mx.quantize(x, group_size, bits, stream=mx.cpu)
    for mine, other in zip(ours[1:], theirs, strict=True):
        assert mine.dtype == other.dtype and mx.array_equal(mine, other)
    wide = [part.astype(mx.float32) for part in theirs[1:]]
    expected = mx.dequantize(theirs[0], *wide, group_size=group_size, bits=bits)
    checks.assert_close(np.array(ua.dequantize(ours, mx.float32)), np.array(expected), 2e-7)


@pytest.mark.parametrize("bits", [4, 8])
def test_attention_takes_triples(bits, backend):
    q, k, v = normal((1, 4, 2, 64), (1, 2, 9, 64), (1, 2, 9, 32))
    k, v = (mx.quantize(x, 32, bits) for x in (k, v))

    def ours(q, k, v):
        return ua.mlx.scaled_dot_product_attention(q, k, v, scale=0.2, mask="causal")

    values = [mx.dequantize(*x, group_size=32, bits=bits) for x in (k, v)]
    expected = mx.fast.scaled_dot_product_attention(q, *values, scale=0.2, mask="causal")
    checks.assert_close(np.array((mx.compile(ours) if backend == "metal" else ours)(q, k, v)), np.array(expected), 2e-6)
    for words, error, call in [
        ("has no derivative", ua.UnsupportedError, lambda: mx.grad(lambda q: ours(q, k, v).sum())(q)),
        ("v must be the data", TypeError, lambda: ours(q, k, values[1])),
        ("4 or 8 bits", ua.UnsupportedError, lambda: ours(q, mx.quantize(values[0], 32, 6), v)),
        ("same bits", ua.UnsupportedError, lambda: ours(q, k, mx.quantize(values[1], 32, 12 - bits))),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_a_compiled_step_over_quantized_pages():
    def step(q, k, v, table, lengths):
        v = ua.quantize(v, "fp8")
        return ua.attention(q, k, v, block_table=table, kv_lengths=lengths), ua.dequantize(v)

    with targets.opened("metal-mlx"):
        (q, k, v), compiled = normal((2, 2, 1, 32), (3, 1, 4, 32), (3, 1, 4, 32)), mx.compile(step)
        for table, lengths in [([[0, 1], [2, 9]], [8, 3]), ([[2, 0], [1, 1]], [5, 7])]:
            given = q, ua.quantize(k, "fp8"), v, mx.array(table), mx.array(lengths)
            assert all(map(mx.array_equal, compiled(*given), step(*given)))


@pytest.mark.parametrize("is_compiled", [True, False])
def test_lora_training(is_compiled, backend, patch, tmp_path, request):
    """The trainer compiles its step, where the cpu backend would find no values."""
    trainer = pytest.importorskip("mlx_lm.tuner.trainer")
    from mlx import optimizers, utils
    from mlx_lm.tuner.utils import linear_to_lora_layers

    if not is_compiled:
        mx.disable_compile()
        request.addfinalizer(mx.enable_compile)

    def batches(**_):
        while True:
            yield mx.arange(24).reshape(2, 12), mx.array([[0, 12], [0, 9]])

    def train():
        model = small_model("llama")
        model.freeze()
        linear_to_lora_layers(model, 2, {"rank": 2, "scale": 10.0, "dropout": 0.0})
        arguments = trainer.TrainingArgs(batch_size=2, iters=3, adapter_file=str(tmp_path / "adapters.safetensors"))
        trainer.train(model, optimizers.SGD(0.01), None, None, args=arguments, iterate_batches=batches)
        return {name: np.array(x) for name, x in utils.tree_flatten(model.trainable_parameters()) if "lora_b" in name}

    expected, report = train(), patch()
    for name, x in train().items():
        assert x.any()
        checks.assert_close(x, expected[name], 2e-5, name)
    assert (report.served > 0, report.left > 0) == (
        (False, True) if is_compiled and backend == "cpu" else (True, False)
    )


def test_both_patches_count_a_call_once_and_can_be_undone(monkeypatch):
    monkeypatch.delenv("UNIFIED_ATTN_BACKEND", raising=False)
    model = small_model("llama")
    from mlx_lm.models import base, llama

    def state():
        return [dict(vars(module)) for module in (mx, mx.fast, base, llama)]

    before = state()
    with ua.mlx.patch_mlx_lm() as first, ua.patch() as second:
        mx.grad(lambda x: (model(mx.array([[1, 2]])) * x).sum())(mx.ones(()))
    assert first.served + first.left == second.served + second.left == 2
    assert state() == before


# ua.patch()


def fast_attention(q):
    return mx.fast.scaled_dot_product_attention(q, q, q, scale=0.2, mask="causal")


def gradient(q):
    return mx.grad(lambda q: fast_attention(q).square().sum())(q)


def same_when_patched(function, head_dim):
    (q,) = normal((1, 2, 9, head_dim))
    expected = np.array(function(q))
    with ua.patch() as report:
        checks.assert_close(np.array(function(q)), expected, 5e-6)
    return report


@pytest.mark.parametrize(
    ("function", "head_dim", "reason"),
    [
        (fast_attention, 64, "fused kernel"),
        (fast_attention, 16, None),
        (gradient, 64, None),
        (lambda q: mx.compile(lambda q: gradient(q))(q), 64, None),
        (lambda q: mx.grad(lambda q: gradient(q).square().sum())(q), 16, "second derivative"),
        (lambda q: mx.jvp(fast_attention, [q], [q])[1][0], 16, "forward mode"),
        (lambda q: mx.compile(lambda q: fast_attention(q), shapeless=True)(q), 16, "shapeless"),
        (lambda q: mx.fast.scaled_dot_product_attention(q, q, q, scale=1, stream=mx.cpu), 16, "not on an Apple GPU"),
    ],
    ids=["fused", "unfused", "training", "compiled", "second", "forward", "shapeless", "stream"],
)
def test_what_the_patch_takes_on_a_mac(function, head_dim, reason, monkeypatch):
    monkeypatch.setattr(tuning, "saved", tuning.Tuning)
    monkeypatch.delenv("UNIFIED_ATTN_BACKEND", raising=False)
    with targets.opened("metal-mlx"):
        report = same_when_patched(function, head_dim)
    (name,) = report.reasons if reason else report.kernels
    assert (reason or "metal: ") in name and report.served + report.left == 1


@pytest.mark.parametrize(("function", "speedup", "served"), [(fast_attention, 1.2, 1), (gradient, 0.8, 0)])
def test_a_saved_measurement_decides(function, speedup, served, monkeypatch):
    measured = tuning.Comparison("mlx", "float32", 64, function is gradient, 256, 256, speedup)
    monkeypatch.setattr(tuning, "saved", lambda: tuning.Tuning(comparisons=(measured,)))
    monkeypatch.delenv("UNIFIED_ATTN_BACKEND", raising=False)
    with targets.opened("metal-mlx"):
        report = same_when_patched(function, 64)
    assert (report.served, report.left) == (served, 1 - served)


def test_without_an_apple_gpu_the_patch_takes_nothing(on_nvidia, monkeypatch):
    monkeypatch.setattr("unified_attn.backends.metal.device.mlx_has_gpu", lambda: False)
    assert same_when_patched(gradient, 16).reasons == {"not on an Apple GPU, where the original is faster": 1}

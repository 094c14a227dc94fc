"""`ua.patch()` on PyTorch's functions and layers, against their unpatched results."""

import concurrent.futures
import copy
import gc
import importlib.metadata
import importlib.util
import pickle
import sys
import types

import pytest

import unified_attn as ua

from .tensors import assert_close, assert_equal, needs_cuda, randn, torch, with_gradients

F, nn = torch.nn.functional, torch.nn


@pytest.fixture(autouse=True)
def forced(monkeypatch):
    """Otherwise tensors on the CPU stay with PyTorch."""
    monkeypatch.setenv("UNIFIED_ATTN_BACKEND", "cpu")
    torch.manual_seed(0)


def sdpa(*args, **options):
    return F.scaled_dot_product_attention(*args, **options)


def qkv(**options):
    return randn(*[(2, 2, 6, 8)] * 3, **options)


def same_when_patched(program, tolerance=5e-6):
    expected = program()
    with ua.patch() as report:
        assert_close(program(), expected, tolerance)
    return report


def only_reason(report):
    assert report.served == 0
    (reason,) = report.reasons
    return reason


def test_sdpa_is_served_and_counted_by_kernel():
    report = same_when_patched(lambda: with_gradients(lambda *x: sdpa(*x, is_causal=True, scale=0.2), *qkv()))
    assert report.kernels == {f"cpu: {ua.plan(ua.attention, *qkv()).kernel}": 1} and report.left == 0
    assert str(report).startswith("unified_attn served 1 of 1 calls.")


def test_a_repeated_call_skips_the_decision_and_follows_its_own_tensors(monkeypatch):
    from unified_attn.patches import torch_sdpa

    decided, obstacle = [], torch_sdpa.obstacle
    monkeypatch.setattr(torch_sdpa, "obstacle", lambda *tensors: decided.append(1) or obstacle(*tensors))
    inputs = [[torch.randn(2, 2, 6, 6, requires_grad=True) for _ in range(4)] for _ in range(3)]
    report = same_when_patched(lambda: [with_gradients(sdpa, *x) for x in inputs])
    assert len(decided) == 1 and list(report.kernels.values()) == [3]


def test_a_repeated_call_notices_all_that_has_changed():
    q, k, v = qkv()

    def program():
        found = [sdpa(q, q, q), sdpa(q, k, v), sdpa(q, k, v, is_causal=True), sdpa(q, k, v, scale=2.0)]
        found += [sdpa(q, k[:1], v[:1]), sdpa(q, k[1:], v[1:]), sdpa(q, k, v, q[0, 0, :, :6] > -1)]
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                assert sdpa(q, k, v).dtype == torch.bfloat16
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            found.append(sdpa(q, k, v))
        leaf = q.detach().requires_grad_()
        with torch.no_grad():
            assert not sdpa(leaf, k, v).requires_grad
        assert sdpa(leaf, k, v).requires_grad
        return found

    report = same_when_patched(program)
    assert (report.served, report.left) == (11, 1)


def test_cpu_tensors_stay_with_pytorch_unless_a_backend_is_chosen(monkeypatch):
    monkeypatch.delenv("UNIFIED_ATTN_BACKEND")
    layer = nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True)
    x = randn((2, 5, 16))[0]

    def program():
        with torch.no_grad():
            return [sdpa(*qkv()), layer.train()(x), layer.eval()(x), layer.self_attn(x, x, x)[0]]

    report = same_when_patched(program, 0)
    assert "CPU" in only_reason(report) and report.left == 4


@needs_cuda
def test_on_a_gpu_the_rule_decides(monkeypatch):
    monkeypatch.delenv("UNIFIED_ATTN_BACKEND")
    usual, odd = (randn(*[(2, 4, 256, dim)] * 3, device="cuda") for dim in (64, 20))
    report = same_when_patched(lambda: [sdpa(*usual), sdpa(*odd)])
    assert report.served == (torch.cuda.get_device_capability()[0] in (8, 9, 12)) and report.served + report.left == 2


def test_undo_restores_everything(monkeypatch):
    early = types.ModuleType("imported_before_the_patch")
    early.scaled_dot_product_attention = F.scaled_dot_product_attention
    monkeypatch.setitem(sys.modules, early.__name__, early)

    def state():
        owners = (F, early, nn.MultiheadAttention, nn.TransformerEncoderLayer)
        return [dict(vars(x)) for x in owners], list(sys.meta_path)

    before = state()
    outer, inner = ua.patch(), ua.patch()
    kept = F.scaled_dot_product_attention
    assert pickle.loads(pickle.dumps(kept)) is kept
    early.scaled_dot_product_attention(*qkv())
    outer.undo()
    outer.undo()
    kept(*qkv())
    inner.undo()
    assert state() == before
    with ua.patch() as later:
        assert_equal(kept(*qkv()), torch.ops.aten.scaled_dot_product_attention(*qkv()))
    assert (outer.served, inner.served, later.served) == (1, 2, 0)
    assert "no call reached us" in str(later)


def test_threads_are_all_counted_while_other_patches_come_and_go():
    inputs = qkv(grad=False)
    expected = sdpa(*inputs)

    def work(_):
        with ua.patch():
            return [sdpa(*inputs) for _ in range(10)][-1]

    with ua.patch() as report, concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(work, range(12))), [expected] * 12)
    assert (report.served, report.left) == (120, 0)


def second_derivative():
    q, k, v = qkv()
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        (dq,) = torch.autograd.grad(sdpa(q, k, v).square().sum(), q, create_graph=True)
    return torch.autograd.grad(dq.square().sum(), k)


def nested():
    x = torch.nested.nested_tensor(randn((2, 3, 8), (2, 5, 8), grad=False))
    return sdpa(x, x, x).unbind()


LEFT = {
    "head dim": lambda: sdpa(*randn(*[(1, 1, 2, 1032)] * 3)),
    "math backend": second_derivative,
    "torch.func": lambda: torch.func.jvp(sdpa, *[tuple(x[0] for x in qkv())] * 2),
    "nested": nested,
    "refused: scale": lambda: sdpa(*qkv(), scale=float("inf")).isfinite() + 1.0,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reason", LEFT)
def test_what_we_cannot_serve_goes_to_the_original(reason):
    assert reason in only_reason(same_when_patched(LEFT[reason], 0))


@pytest.mark.filterwarnings("ignore")
def test_torchscript_takes_no_later_function_for_an_undone_patch():
    """It knows its builtins by address, and PyTorch's first jvp scripts functions that it has just made."""
    addresses = set()
    for _ in range(20):
        with ua.patch():
            addresses.add(id(F.scaled_dot_product_attention))
    gc.collect()
    made = [lambda: None for _ in range(100_000)]
    heirs = [function for function in made if id(function) in addresses]
    assert heirs and not any(map(torch.jit._builtins._find_builtin, heirs))


def test_a_backend_that_is_missing_fails_nothing(monkeypatch):
    missing = next(name for name in ("metal", "cuda") if name not in ua.available_backends())
    for name, reason in [(missing, "unavailable"), ("gpu", "names no backend")]:
        monkeypatch.setenv("UNIFIED_ATTN_BACKEND", name)
        assert reason in only_reason(same_when_patched(lambda: sdpa(*qkv()), 0))


def test_a_mistake_gets_pytorchs_own_error():
    q, k, v = qkv()
    with pytest.raises(RuntimeError) as expected:
        sdpa(q, k.double(), v)
    with ua.patch() as report, pytest.raises(RuntimeError) as actual:
        sdpa(q, k.double(), v)
    assert str(actual.value) == str(expected.value) and report.left == 0


@pytest.mark.parametrize("kind", ["causal_upper_left", "causal_lower_right"])
def test_a_causal_bias_keeps_its_meaning(kind):
    from torch.nn.attention import bias

    (q, k, v), mask, unpatched = qkv(), getattr(bias, kind)(4, 6), F.scaled_dot_product_attention
    report = same_when_patched(lambda: [sdpa(q[:, :, :4], k, v, mask), unpatched(q[:, :, :4], k, v, mask)])
    assert (report.served, report.left) == (2, 0)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_counting_leaves_the_generator_alone_so_checkpoints_drop_the_same_weights(use_reentrant):
    from torch.utils.checkpoint import checkpoint

    def gradients(wrap):
        inputs = randn(*[(1, 1, 4, 24 + use_reentrant)] * 3)  # the first call of this shape looks its kernel up
        torch.manual_seed(1)
        wrap(lambda *x: sdpa(*x, dropout_p=0.5), *inputs).square().sum().backward()
        return [x.grad for x in inputs], torch.get_rng_state()

    with ua.patch():
        checkpointed = gradients(lambda *x: checkpoint(*x, use_reentrant=use_reentrant))
        assert_equal(checkpointed, gradients(lambda function, *x: function(*x)))


# Layers

HIDDEN = torch.tensor([[0, 0, 0, 0, 0], [0, 0, 0, 1, 1]]).bool()
CAUSAL = torch.ones(5, 5, dtype=torch.bool).triu(1)
CALLS = {
    "weights": {},
    "each head's weights": {"key_padding_mask": HIDDEN, "attn_mask": CAUSAL, "average_attn_weights": False},
    "hint": {"need_weights": False, "attn_mask": CAUSAL, "is_causal": True},
    "hint and padding": {"need_weights": False, "attn_mask": CAUSAL, "is_causal": True, "key_padding_mask": HIDDEN},
    "bias": {"attn_mask": randn((4, 5, 5), grad=False)[0], "key_padding_mask": HIDDEN},
}


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("built", [{"batch_first": True}, {"bias": False}, {"kdim": 8, "vdim": 4}], ids=str)
def test_multihead_attention(built, call):
    layer = nn.MultiheadAttention(16, 2, **built)
    for x in layer.parameters():
        nn.init.normal_(x, std=0.3)
    lead = (2, 5) if layer.batch_first else (5, 2)
    inputs = randn((*lead, 16), (*lead, layer.kdim), (*lead, layer.vdim))[: 1 if layer.batch_first else 3]

    def function(*x):
        return [y for y in layer(*(x[: len(inputs)] * 3)[:3], **CALLS[call]) if y is not None]

    def program():
        layer.train()
        results = with_gradients(function, *inputs, *layer.parameters())
        layer.eval()
        with torch.no_grad():
            return results + function(*inputs)

    report = same_when_patched(program)
    assert (report.served, report.left) == (2, 0)


def test_unusual_multihead_attention_is_counted_once():
    layer, (x,) = nn.MultiheadAttention(16, 2, add_bias_kv=True), randn((5, 2, 16))
    report = same_when_patched(lambda: [layer(x, x, x)[0], layer(x, x, x, need_weights=False)[0]])
    assert (report.served, report.left) == (1, 1)


def test_a_parametrized_weight_is_read_as_often_as_without_the_patch():
    def program():
        torch.manual_seed(0)
        layer, (x,) = nn.MultiheadAttention(16, 2), randn((5, 2, 16))
        nn.utils.parametrize.register_parametrization(layer.out_proj, "weight", nn.Dropout())
        return layer(x, x, x, need_weights=False)[0]

    assert same_when_patched(program).served == 1


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("masks", [{}, {"src_key_padding_mask": HIDDEN}, {"mask": CAUSAL}], ids=",".join)
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_transformer_encoder(training, norm_first, masks):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True, norm_first=norm_first)
    model, (x,) = nn.TransformerEncoder(layer, 2).train(training), randn((2, 5, 16))

    def program():
        with torch.set_grad_enabled(training):
            return with_gradients(lambda x: model(x, **masks), x) if training else model(x, **masks)

    report = same_when_patched(program)
    assert (report.served, report.left) == (2, 0)


def test_a_whole_transformer():
    model, inputs = nn.Transformer(16, 2, 1, 1, 16, 0.0, batch_first=True), randn((2, 7, 16), (2, 5, 16))
    report = same_when_patched(lambda: with_gradients(lambda *x: model(*x, tgt_mask=CAUSAL), *inputs))
    assert (report.served, report.left) == (3, 0)


# Compilers


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True)

    def forward(self, x):
        x = self.layer(x).unsqueeze(1)
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)


def count_ours(graph):
    return sum("unified_attn" in str(node.target) for node in graph.graph.nodes)


@pytest.mark.parametrize("training", [False, True])
def test_a_compiled_model_follows_the_patch(training, monkeypatch):
    torch.compiler.reset()
    graphs, model, (x,) = [], Model().train(training), randn((2, 5, 16))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g)
    with torch.set_grad_enabled(training):
        expected = compiled(x)
        with ua.patch() as report:
            assert_close([compiled(x), compiled(x)], [expected] * 2)
        assert_equal(compiled(x), expected)
        monkeypatch.delenv("UNIFIED_ATTN_BACKEND")
        torch.compiler.reset()
        with ua.patch() as on_the_cpu:
            assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), expected)
    assert [count for count in map(count_ours, graphs) if count] == [2]
    assert (report.served, report.left, on_the_cpu.served, on_the_cpu.left) == (2, 0, 0, 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["script", "trace", "export", "strict export"])
def test_a_saved_graph_does_not_need_us(how):
    model, (x,) = Model(), randn((2, 5, 16))
    with ua.patch():
        if "export" in how:
            saved = torch.export.export(model, (x,), strict="strict" in how).module()
        else:
            saved = torch.jit.script(copy.deepcopy(model)) if how == "script" else torch.jit.trace(model, x)
    text = str(getattr(saved, "inlined_graph", saved.graph))
    assert "scaled_dot_product_attention" in text and "unified_attn::" not in text and "ops.unified_attn" not in text
    assert_close(saved(x), model(x))


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_the_rule_of_speed_is_traced_with_lengths_that_change(device, monkeypatch):
    """The tensors are on the CPU, and the rule is told otherwise."""
    from unified_attn.patches import torch_calls, torch_sdpa

    like = types.SimpleNamespace(is_cuda=device == "cuda", device=torch.device(device, 0), dtype=torch.float32)
    monkeypatch.delenv("UNIFIED_ATTN_BACKEND")
    monkeypatch.setattr(torch_calls, "_capability", lambda index: (9, 0))
    monkeypatch.setattr(torch_sdpa, "obstacle", lambda *tensors: None)
    monkeypatch.setattr(torch_sdpa, "reason_to_leave", lambda call, _: torch_calls.reason_to_leave(call, like))
    torch.compiler.reset()
    compiled = torch.compile(sdpa, fullgraph=True, dynamic=True, backend="eager")
    for function in (sdpa, compiled):
        with ua.patch() as report, torch.no_grad():
            for tokens, dim in [(5, 16), (7, 16), (7, 20 if device == "cuda" else 256)]:
                function(*randn(*[(2, 3, tokens, dim)] * 3))
        assert (report.served, report.left) == (1 if function is compiled else 2, 1)


# FlexAttention


def slopes(score, b, h, i, j):
    return score + (j - i) * 0.25


def untraceable(score, b, h, i, j):
    return torch.lgamma(score * score + 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_flex_attention(is_compiled):
    from torch.nn.attention import flex_attention as flex

    q, k, v = randn((2, 4, 20, 16), (1, 2, 20, 16), (1, 2, 20, 16), grad=False)
    blocks = flex.create_block_mask(lambda b, h, i, j: j <= i, 2, None, 20, 20, "cpu")

    def run(score_mod):
        function = flex.flex_attention
        function = torch.compile(function, fullgraph=True, backend="eager") if is_compiled else function
        return function(q, k, v, score_mod, blocks, 0.2, enable_gqa=True)

    report = same_when_patched(lambda: [run(slopes), run(untraceable)])
    assert (report.served, report.left) == (1, 1)
    assert "lgamma" in next(iter(report.reasons))


# flash-attn's names

without_flash_attn = pytest.mark.skipif(bool(importlib.util.find_spec("flash_attn")), reason="it is installed")


@without_flash_attn
def test_flash_attn_can_be_imported_only_within_a_patch():
    with ua.patch() as report:
        assert importlib.metadata.version("flash-attn") == ua.flash_attn.__version__
        import flash_attn
        import flash_attn_interface
        from flash_attn.bert_padding import pad_input
        from flash_attn.layers.rotary import apply_rotary_emb
        from flash_attn.ops.triton.rotary import apply_rotary

        assert flash_attn.flash_attn_func is flash_attn.flash_attn_interface.flash_attn_func is ua.torch.flash_attn_func
        assert flash_attn_interface.flash_attn_func is ua.flash_attn.hopper.flash_attn_func
        assert importlib.metadata.version("flash_attn_3") == flash_attn_interface.__version__
        assert {x.__module__.partition(".")[0] for x in (pad_input, apply_rotary_emb, apply_rotary)} == {"unified_attn"}
        assert importlib.util.find_spec("flash_attn.modules") is None
        flash_attn.flash_attn_func(*qkv())
    assert report.served == 1
    assert [name for name in sys.modules if name.startswith("flash_attn")] == []
    assert importlib.util.find_spec("flash_attn") is None
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("flash_attn")


@without_flash_attn
def test_an_installed_flash_attn_wins(tmp_path, monkeypatch, request):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn/__init__.py").write_text("is_theirs = True")
    monkeypatch.syspath_prepend(tmp_path)
    with ua.patch():
        import flash_attn

        request.addfinalizer(lambda: sys.modules.pop("flash_attn"))
        assert flash_attn.is_theirs and importlib.util.find_spec("flash_attn.bert_padding") is None
        assert list(importlib.metadata.distributions(name="flash_attn")) == []
    assert sys.modules["flash_attn"] is flash_attn

"""A call that is like an earlier one but for its lengths is not analysed again, and means the same as if it were."""

from dataclasses import replace

import pytest

import unified_attn as ua
from unified_attn import dispatch
from unified_attn.problems import SCALAR

from . import address_backend
from .integrations.tensors import assert_close, on_each_device, randn, torch, with_gradients


@pytest.fixture
def log():
    with address_backend.installed() as log:
        yield log


def qkv(t, s, shape=lambda heads, tokens, dim: (2, heads, tokens, dim), **options):
    return randn(shape(4, t, 16), shape(2, s, 16), shape(2, s, 8), **options)


def tokens_first(t, s):
    return qkv(t, s, lambda heads, tokens, dim: (2, tokens, heads, dim))


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def visible(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.8


# From the lengths to a call's arrays and options.
CALLS = {
    "bhtd": lambda t, s: (qkv(t, s), {"causal": True}),
    "bthd": lambda t, s: (tokens_first(t, s), {"layout": "bthd"}),
    "token-major": lambda t, s: ([x.transpose(1, 2) for x in tokens_first(t, s)], {}),
    "prefixes": lambda t, s: ([x[:, :, :n] for x, n in zip(qkv(20, 20), (t, s, s), strict=True)], {}),
    "no-batch": lambda t, s: (qkv(t, s, lambda *axes: axes), {}),
    "one-head": lambda t, s: (qkv(t, s, lambda heads, *axes: axes), {"mask": visible(t, s)}),
    "num_heads": lambda t, s: (qkv(t, s, lambda heads, tokens, dim: (2, tokens, heads * dim)), {"num_heads": 4}),
    "num_heads-no-batch": lambda t, s: (qkv(t, s, lambda heads, tokens, dim: (tokens, heads * dim)), {"num_heads": 4}),
    "padding": lambda t, s: (qkv(t, s), {"mask": visible(2, 1, 1, s)}),
    "expanded": lambda t, s: (qkv(t, s), {"mask": visible(s).expand(2, 4, t, s)}),
    "bias": lambda t, s: (qkv(t, s), {"bias": randn((4, s, t), grad=False)[0].mT}),
    "integers": lambda t, s: (qkv(t, s), {"causal": True, "q_offset": t, "dropout": 0.5, "seed": s}),
    "lengths": lambda t, s: (qkv(t, s), {"kv_lengths": ints(s, 2), "alibi_slopes": torch.ones(4)}),
    "varlen": lambda t, s: (
        qkv(t, s, lambda heads, tokens, dim: (tokens, heads, dim)),
        {"cu_seqlens_q": ints(0, 1, t), "cu_seqlens_k": ints(0, 2, s)},
    ),
}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Small operands that are tensors on the CPU are otherwise read as NumPy's, and converted in each call."""
    monkeypatch.setattr(ua.arrays.library_of(torch.ones(())), "device", "cuda-like")


def both_passes(arrays, options, wrap=lambda function: function):
    op = ua.varlen_attention if "cu_seqlens_q" in options else ua.attention
    return with_gradients(wrap(lambda *arrays: op(*arrays, return_lse=True, **options)), *arrays)


def significant(problem):
    """Without the strides of axes of one."""

    def cleared(spec):
        return spec._replace(strides=[x * (n > 1) for n, x in zip(spec.shape, spec.strides, strict=True)])

    return replace(problem, operands=[x if x in (None, SCALAR) else cleared(x) for x in problem.operands])


@pytest.mark.parametrize("lengths", [(5, 9), (3, 7), (6, 4)], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_the_problem_and_the_results_are_those_of_a_full_analysis(name, lengths, log, as_on_a_gpu):
    both_passes(*CALLS[name](5, 7))
    quick = both_passes(*CALLS[name](*lengths))
    assert (len(log.prepared), len(log.resized)) == (2, 2)
    both_passes(*CALLS[name](*lengths))
    assert (len(log.prepared), len(log.resized)) == (2, 2), "a resized plan is kept"

    dispatch.clear_plans()
    for actual, expected in zip(quick, both_passes(*CALLS[name](*lengths)), strict=True):
        assert torch.equal(actual, expected) and actual.stride() == expected.stride()
    assert list(map(significant, log.resized)) == list(map(significant, log.prepared[2:]))


def test_in_a_compiled_graph(log):
    torch.compiler.reset()
    compiled = torch.compile(ua.attention, dynamic=True, fullgraph=True, backend="aot_eager")
    for lengths in ((5, 7), (6, 9)):
        results = with_gradients(compiled, *qkv(*lengths))
    assert (len(log.prepared), len(log.resized)) == (2, 2)
    assert_close(results, with_gradients(ua.attention, *qkv(6, 9)))


def plain(t, s):
    return qkv(t, s, grad=False)


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


PLANNED = (plain(5, 7), {"mask": visible(2, 1, 1, 7)})
q, k, v = plain(6, 9)
MASK = {"mask": visible(2, 1, 1, 9)}
OTHERS = {
    "batch": ((q[:1], k[:1], v[:1]), {"mask": visible(9)}),
    "heads": ((q[:, :2], k, v), MASK),
    "value-dim": ((q, k, k), MASK),
    "dtype": ((q.double(), k.double(), v.double()), MASK),
    "token-major": ((q.transpose(1, 2).contiguous().transpose(1, 2), k, v), MASK),
    "alignment": ((q, misaligned(k), v), MASK),
    "mask-with-rows": ((q, k, v), {"mask": visible(2, 1, 6, 9)}),
    "mask-for-all": ((q, k, v), {"mask": visible(9)}),
    "mask-expanded": ((q, k, v), {"mask": visible(9).expand(2, 1, 1, 9)}),
    "option": ((q, k, v), {**MASK, "causal": True}),
}


def expected_of(arrays, options):
    on_host = {name: x.numpy() if torch.is_tensor(x) else x for name, x in options.items()}
    return ua.oracle.attention(*(x.numpy() for x in arrays), **on_host)


@pytest.mark.parametrize("name", OTHERS)
def test_a_call_that_differs_in_more_is_planned_in_full(name, log, as_on_a_gpu):
    ua.attention(*PLANNED[0], **PLANNED[1])
    arrays, options = OTHERS[name]
    assert_close(ua.attention(*arrays, **options), expected_of(arrays, options))
    assert (len(log.prepared), len(log.resized)) == (2, 0)
    ua.attention(q, k, v, **MASK)
    assert len(log.resized) == 1, "the first plan still serves its own kind"


@pytest.mark.parametrize(
    ("arrays", "mask", "message"),
    [
        ((q, k, v[:, :, 1:]), MASK["mask"], "v must match k"),
        ((q, k[0], v), MASK["mask"], "k must have as many axes"),
        ((q, k, v), visible(2, 1, 1, 7), "mask must broadcast"),
        ((q, k, v), visible(3, 2, 1, 1, 9), "mask must broadcast"),
    ],
)
def test_a_mistake_is_still_named(arrays, mask, message, log, as_on_a_gpu):
    ua.attention(*PLANNED[0], **PLANNED[1])
    with pytest.raises(ValueError, match=message):
        ua.attention(*arrays, mask=mask)


def test_lengths_on_the_host_are_checked_against_the_new_length(log):
    ua.attention(*plain(5, 9), kv_lengths=[9, 1])
    with pytest.raises(ValueError, match="between 0 and 7, got 9"):
        ua.attention(*plain(5, 7), kv_lengths=[9, 1])
    assert_close(ua.attention(*plain(5, 11), kv_lengths=[11, 1]), expected_of(plain(5, 11), {"kv_lengths": [11, 1]}))


def test_no_keys_reach_no_backend(log):
    ua.attention(*plain(5, 7))
    assert not ua.attention(q, k[:, :, :0], v[:, :, :0]).any()
    assert not log.resized


def test_a_growing_cache_pushes_no_other_plan_out(log):
    (x,) = randn((1, 1, 1100, 8), grad=False)
    for length in range(1, 1100):
        ua.attention(x[:, :, :1], x[:, :, :length], x[:, :, :length])
        ua.attention(x[:, :, :1], x[:, :, :1], x[:, :, :1], kv_lengths=[1])  # which cannot be resized
    assert len(log.prepared) == 2


def test_a_backend_may_decline(log):
    log.declines = True
    ua.attention(*plain(5, 7))
    assert_close(ua.attention(q, k, v), expected_of((q, k, v), {}))
    assert len(log.prepared) == 2


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_bits_do_not_depend_on_the_lengths_that_came_before(dtype, device):
    """These cross from one family of CUDA kernels into another."""
    lengths = [(1, 7), (1, 600), (1, 5000), (9, 9), (40, 900), (300, 300), (301, 517), (1, 601)]

    def run(t, s):
        arrays = randn((2, 4, t, 64), *[(2, 2, s, 64)] * 2, dtype=dtype, device=device)
        return with_gradients(lambda *arrays: ua.attention(*arrays, causal=True), *arrays)

    dispatch.clear_plans()
    for pair, results in [(pair, run(*pair)) for pair in lengths]:
        dispatch.clear_plans()
        assert all(map(torch.equal, results, run(*pair))), pair

"""Streams, graphs and memory, which only a GPU has."""

import gc

import pytest

import unified_attn as ua

from .tensors import assert_close, assert_equal, needs_cuda, randn, torch, with_gradients

pytestmark = needs_cuda


def inputs(tokens=300, seed=0):
    return randn(*[(2, 4, tokens, 64)] * 3, dtype=torch.bfloat16, device="cuda", seed=seed)


def step(q, k, v, **options):
    out = ua.attention(ua.rope(q), ua.rope(k), v, causal=True, **options)
    loss = ua.mse_loss(ua.softmax(out), v)
    return [out.detach(), loss.detach(), *torch.autograd.grad(loss, (q, k, v))]


def captured(function):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        results = function()
    return graph, results


def test_a_replay_reads_the_new_inputs():
    static = inputs()
    graph, results = captured(lambda: step(*static))
    for seed in (1, 2):
        fresh = inputs(seed=seed)
        with torch.no_grad():
            torch._foreach_copy_(static, fresh)
        expected = step(*fresh)  # the same plans, at other addresses
        graph.replay()
        assert_equal(results, expected)


def test_a_replay_builds_its_mask_anew():
    qkv, document = [x.detach() for x in inputs()], torch.arange(300, device="cuda") // 100

    def attend():
        return ua.attention(*qkv, mask=lambda b, h, i, j: document[i] == document[j])

    graph, out = captured(attend)
    document.copy_(torch.arange(300, device="cuda") // 170)
    graph.replay()
    assert_equal(out, attend())


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_list_of_lengths_is_refused_during_a_capture():
    qkv = [x.detach() for x in inputs()]
    with pytest.raises(ua.UnsupportedError, match=r"^kv_lengths is on the host.*pass a torch array on cuda:0"):
        captured(lambda: ua.attention(*qkv, kv_lengths=[300, 100]))
    lengths = torch.tensor([300, 100], device="cuda")
    graph, out = captured(lambda: ua.attention(*qkv, kv_lengths=lengths))
    graph.replay()
    assert_equal(out, ua.attention(*qkv, kv_lengths=[300, 100]))


def test_a_replay_draws_new_dropout_and_its_backward_follows():
    q, k, _ = inputs(tokens=64)
    v = torch.eye(64).repeat(2, 4, 1, 1).to(q).requires_grad_()  # the output is the dropped weights

    def function():
        out = ua.attention(q, k, v, dropout=0.5)
        return out.detach(), torch.autograd.grad(out.sum(), v)[0]

    graph, (weights, dv) = captured(function)
    kept = []
    for _ in range(2):
        graph.replay()
        kept.append(weights != 0)
        assert_close(dv[..., 0], weights.float().sum(2), 1e-2)
    assert 0.45 < (kept[0] == kept[1]).float().mean() < 0.55


def test_work_is_queued_on_the_current_stream():
    source = inputs()
    expected = step(*source)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(*inputs())  # fills the stream's memory pool, since allocating would synchronise
        late = [torch.zeros_like(x) for x in source]
        torch.cuda._sleep(200_000_000)  # a launch on any other stream would read the zeros
        torch._foreach_copy_(late, [x.detach() for x in source])
        results = step(*(x.requires_grad_() for x in late))
    side.synchronize()
    assert_equal(results, expected)


def test_a_training_step_never_waits_for_the_gpu():
    qkv, lengths = inputs(), torch.tensor([300, 100], device="cuda")
    step(*qkv, kv_lengths=lengths, dropout=0.1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step(*qkv, kv_lengths=lengths, dropout=0.1)[1]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def test_memory_comes_from_pytorch_and_goes_back():
    import cupy

    qkv = inputs(tokens=4096)
    gc.collect()  # or what earlier tests left might be freed on the way
    pool, before = cupy.get_default_memory_pool().total_bytes(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with torch.autograd.set_multithreading_enabled(False):  # its own thread would hold the gradients a moment longer
        step(*qkv)
    assert 4 * qkv[0].nbytes <= torch.cuda.max_memory_allocated() - before < 24 * qkv[0].nbytes
    assert torch.cuda.memory_allocated() == before
    assert cupy.get_default_memory_pool().total_bytes() == pool


def test_parameters_on_the_host_get_their_gradient_there():
    q, k, v = inputs()
    (sinks,) = randn((4,))
    expected = with_gradients(lambda sinks: ua.attention(q, k, v, sinks=sinks.cuda()), sinks)
    assert_equal(with_gradients(lambda sinks: ua.attention(q, k, v, sinks=sinks), sinks), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_compiled_into_cuda_graphs():
    def function(q, k, v):
        return ua.attention(ua.rope(q), k, v, causal=True)

    compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    for seed in range(4):  # warm-up, capture, replays
        qkv = inputs(seed=seed)
        torch.compiler.cudagraph_mark_step_begin()
        assert_equal([x.clone() for x in with_gradients(compiled, *qkv)], with_gradients(function, *qkv))

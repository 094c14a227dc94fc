"""`unified_attn.flash_attn`, against the oracle applied to one sequence at a time."""

import inspect
import itertools
import math

import numpy as np
import pytest

import unified_attn as ua

from .tensors import assert_close, assert_equal, float64, randn, torch, with_gradients

flash = ua.flash_attn
hopper, padding, rotary = (
    pytest.importorskip(f"unified_attn.flash_attn.{name}") for name in ("hopper", "bert_padding", "layers.rotary")
)


@pytest.fixture
def device(target, monkeypatch):
    if target.library.module != "torch":
        pytest.skip("not a PyTorch target")
    monkeypatch.setenv("UNIFIED_ATTN_BACKEND", target.backend)
    return target.library.device


def ints(*values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def attended(q, k, v, **options):
    return ua.oracle.attention(*map(float64, (q, k, v)), layout="bthd", **options)


def tables(rows=16, pairs=3, device="cpu"):
    (angles,) = randn((rows, pairs), grad=False, seed=5, device=device)
    return angles.cos(), angles.sin()


def turned(x, cos, sin, positions, interleaved):
    """`[T, H, D]` at a list of positions."""
    rows = {"cos": float64(cos[positions]), "sin": float64(sin[positions]), "rotary_dim": 2 * cos.shape[1]}
    return torch.from_numpy(ua.oracle.rope(float64(x), **rows, interleaved=interleaved, layout="bthd")).to(x)


TAIL_2 = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
TAIL_3 = (
    "softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None, window_size=(-1, -1), "
    "attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False, sm_margin=0, "
    "return_attn_probs=False"
)
PACKING = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    flash.flash_attn_qkvpacked_func: f"qkv, {TAIL_2}",
    flash.flash_attn_kvpacked_func: f"q, kv, {TAIL_2}",
    flash.flash_attn_varlen_qkvpacked_func: f"qkv, cu_seqlens, max_seqlen, {TAIL_2}",
    flash.flash_attn_varlen_kvpacked_func: f"q, kv, {PACKING}, {TAIL_2}",
    ua.torch.flash_attn_with_kvcache: (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
        "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
        "return_softmax_lse=False"
    ),
    hopper.flash_attn_func: f"q, k, v, {TAIL_3}",
    hopper.flash_attn_varlen_func: f"q, k, v, {PACKING}, seqused_q=None, seqused_k=None, {TAIL_3}",
    rotary.apply_rotary_emb: (
        "x, cos, sin, interleaved=False, inplace=False, seqlen_offsets=0, cu_seqlens=None, max_seqlen=None"
    ),
}


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda x: x.__name__)
def test_signatures(function):
    bare = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
    assert str(inspect.Signature(bare)) == f"({SIGNATURES[function]})"


def test_packed_projections():
    (qkv,) = randn((2, 6, 3, 2, 8))
    sums, options = ints(0, 6, 12), (0.0, 0.4, True, (3, -1), 2.0)

    def plain(qkv):
        return ua.attention(*qkv.unbind(2), layout="bthd", scale=0.4, causal=True, window=(3, None), softcap=2.0)

    def flat(function):
        return lambda qkv: function(qkv.flatten(0, 1)).view(2, 6, 2, 8)

    for function in [
        lambda x: flash.flash_attn_qkvpacked_func(x, *options),
        lambda x: flash.flash_attn_kvpacked_func(x[:, :, 0], x[:, :, 1:], *options),
        flat(lambda x: flash.flash_attn_varlen_qkvpacked_func(x, sums, 6, *options)),
        flat(lambda x: flash.flash_attn_varlen_kvpacked_func(x[:, 0], x[:, 1:], sums, sums, 6, 6, *options)),
        lambda x: hopper.flash_attn_qkvpacked_func(x, 0.4, True, window_size=(3, -1), softcap=2.0),
        lambda x: hopper.flash_attn_qkvpacked_func(
            x.flatten(2, 3), 0.4, True, window_size=(3, -1), softcap=2.0, num_heads_q=2
        ),
    ]:
        assert function(qkv).is_contiguous()
        assert_close(with_gradients(function, qkv), with_gradients(plain, qkv))


def test_the_passes_that_diffusers_calls():
    interface = flash.flash_attn_interface
    qkv, options = randn(*[(2, 6, 2, 8)] * 3, grad=False), (0.25, 0.3, True, 4, -1, 0.0, None)
    out, lse, _, state = interface._wrapped_flash_attn_forward(*qkv, *options, False)
    same = {"dropout": 0.25, "seed": state.item(), "scale": 0.3, "causal": True, "window": (4, None)}
    assert_close((out, lse), attended(*qkv, return_lse=True, **same))
    gradients = [torch.empty_like(x) for x in qkv]
    interface._wrapped_flash_attn_backward(out, *qkv, out, lse, *gradients, *options, False, state)
    expected = ua.oracle.attention_backward(*map(float64, (out, *qkv, out, lse)), layout="bthd", **same)
    assert_close(gradients, expected[:3])


# KV caches


@pytest.mark.parametrize("storage", ["rows", "batch_idx", "pages"])
@pytest.mark.parametrize(("is_padded", "causal", "interleaved"), [(False, True, True), (True, False, False)])
def test_a_step_over_a_cache(storage, is_padded, causal, interleaved, device):
    """What a sequence does not own is NaN, and must be neither read nor written."""
    q, k, v, old_k, old_v = randn((2, 3, 4, 8), *[(2, 3, 2, 8)] * 2, *[(2, 12, 2, 8)] * 2, grad=False, device=device)
    (cos, sin), (slopes,) = tables(device=device), randn((2, 4), grad=False, device=device)
    lengths, starts = (9, 2), (4, 1) if is_padded else (0, 0)
    table = {"rows": [[0], [1]], "batch_idx": [[2], [0]], "pages": [[5, 0, 3], [1, 4, 99]]}[storage]
    size = 4 if storage == "pages" else 12

    def stored(old, new=()):
        cache = old.new_full((6, size, 2, 8), math.nan)
        for b, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            for j, token in enumerate([*old[b, start:length], *(new[b] if len(new) else ())], start):
                cache[table[b][j // size], j % size] = token
        return cache

    caches, indices = (stored(old_k), stored(old_v)), torch.tensor(table, dtype=torch.int32, device=device)
    out, lse = ua.torch.flash_attn_with_kvcache(
        *(q, *caches, k, v, cos, sin, ints(*lengths, device=device)),
        cache_batch_idx=indices[:, 0] if storage == "batch_idx" else None,
        block_table=indices if storage == "pages" else None,
        cache_leftpad=ints(*starts, device=device) if is_padded else None,
        causal=causal,
        rotary_interleaved=interleaved,
        alibi_slopes=slopes,
        return_softmax_lse=True,
    )
    new_k = [turned(k[b], cos, sin, [n, n + 1, n + 2], interleaved) for b, n in enumerate(lengths)]
    torch.testing.assert_close(caches, (stored(old_k, new_k), stored(old_v, v)), equal_nan=True)
    for b, (start, n) in enumerate(zip(starts, lengths, strict=True)):
        queries = turned(q[b], cos, sin, [n, n + 1, n + 2] if causal else [n] * 3, interleaved)
        keys, values = torch.cat([old_k[b, start:n], new_k[b]]), torch.cat([old_v[b, start:n], v[b]])
        expected = attended(queries, keys, values, causal=causal, alibi_slopes=float64(slopes[b]), return_lse=True)
        assert_close((out[b], lse[b]), expected)


def test_decoding_token_by_token_is_causal_attention():
    q, k, v = randn(*[(2, 5, 2, 8)] * 3)
    caches = torch.empty(3, 8, 2, 8), torch.empty(3, 8, 2, 8)
    steps = [flash.flash_attn_with_kvcache(q[:, [t]], *caches, k[:, [t]], v[:, [t]], cache_seqlens=t) for t in range(5)]
    assert not steps[0].requires_grad and not caches[0].requires_grad
    assert_close(torch.cat(steps, 1), attended(q, k, v, causal=True))
    assert_close(flash.flash_attn_with_kvcache(q, k, v), attended(q, k, v))


@pytest.mark.parametrize(("lengths", "written"), [((3, 0), [3, 4, 5]), ((4, 9), []), ((-1, 2**31 - 9), [0])])
def test_tokens_that_do_not_fit_are_dropped(lengths, written, monkeypatch):
    monkeypatch.setattr(ua.torch.kvcache, "is_transformed", lambda: True)  # then lengths go unchecked, as on a GPU
    memory, (new,) = torch.zeros(4, 4, 1, 8), randn((2, 2, 1, 8), grad=False)
    flash.flash_attn_with_kvcache(new, memory[1:3], torch.zeros(2, 4, 1, 8), new, new, cache_seqlens=ints(*lengths))
    expected = torch.zeros(16, 1, 8)
    for slot in written:
        expected[4 + slot] = new[slot // 4, slot % 4 - lengths[slot // 4]]
    assert_equal(memory.flatten(0, 1), expected)


def test_a_page_that_does_not_exist_is_not_written():
    cache, (new,) = torch.zeros(2, 2, 1, 8), randn((3, 1, 1, 8), grad=False)
    table = ints([-1], [0], [2])
    flash.flash_attn_with_kvcache(new, cache, cache.clone(), new, new, cache_seqlens=0, block_table=table)
    assert_equal(cache[0, 0], new[1, 0])
    assert cache.count_nonzero() == 8


@pytest.mark.parametrize("argument", ["cache_batch_idx", "cache_leftpad", "block_table"])
def test_a_step_reads_no_value_on_the_host(argument):
    """Meta tensors have none."""
    x, lengths = torch.empty(2, 4, 2, 8, device="meta"), torch.empty(2, dtype=torch.int32, device="meta")
    indices = {argument: lengths[:, None] if argument == "block_table" else lengths}
    out = flash.flash_attn_with_kvcache(x, x, x, x, x, *tables(device="meta"), lengths, **indices)
    assert out.shape == x.shape


@pytest.mark.parametrize("argument", ["cache_batch_idx", "cache_leftpad", "block_table"])
def test_a_cache_is_read_where_it_lies(argument, monkeypatch):
    q, k, v = randn((2, 1, 2, 8), (3, 4, 2, 8), (3, 4, 2, 8), grad=False)
    monkeypatch.setattr(ua.torch.kvcache, "attention", lambda q, k, v, **options: (k.data_ptr(), v.data_ptr()))
    indices = ints([2], [1]) if argument == "block_table" else ints(2, 1)
    assert flash.flash_attn_with_kvcache(q, k, v, **{argument: indices}) == (k.data_ptr(), v.data_ptr())


def test_packed_queries_over_pages():
    q, k, v = randn((5, 2, 8), (4, 3, 1, 8), (4, 3, 1, 8))
    table = ints([3, 1], [0, -1])
    out = flash.flash_attn_varlen_func(q, k, v, ints(0, 4, 5), ints(0, 5, 7), 4, 5, causal=True, block_table=table)
    assert_close(out[:4], attended(q[:4], *(x[[3, 1]].flatten(0, 1)[:5] for x in (k, v)), causal=True))
    assert_close(out[4:], attended(q[4:], k[0, :2], v[0, :2]))


# FlashAttention-3


def test_version_3_takes_the_scale_fourth_and_value_queries():
    q, k, v, qv = randn((1, 5, 2, 8), (1, 3, 2, 8), (1, 3, 2, 4), (1, 5, 2, 4))
    out, lse = hopper.flash_attn_func(q, k, v, 0.125, True, return_attn_probs=True)
    assert_close(out, attended(q, k, v, scale=0.125, causal=True))
    assert lse[..., :2].isneginf().all()
    bias = float64(torch.einsum("bihd,bjhd->bhij", qv, v)) * 12**-0.5
    assert_close(hopper.flash_attn_func(q, k, v, qv=qv), attended(q, k, v, scale=12**-0.5, bias=bias))


def test_unused_tokens_of_packed_sequences(device):
    def function(q, k, v):
        sums, used_q, used_k = (ints(*x, device=device) for x in [(0, 4, 4, 9), (3, 0, 5), (2, 0, 3)])
        return hopper.flash_attn_varlen_func(q, k, v, sums, sums, 5, 5, used_q, used_k, causal=True)

    def one_by_one(q, k, v):
        first, last = (
            ua.attention(q[rows], k[keys], v[keys], layout="bthd", causal=True)
            for rows, keys in [np.s_[:3, :2], np.s_[4:, 4:7]]
        )
        return torch.cat([first, torch.zeros_like(q[:1]), last])

    qkv = randn(*[(9, 2, 8)] * 3, device=device)
    with torch.no_grad():
        qkv[1][[2, 3, 7, 8]] = qkv[2][[2, 3, 7, 8]] = math.nan
    assert_close(with_gradients(function, *qkv), with_gradients(one_by_one, *qkv))


def test_version_3_appends_packed_tokens():
    q, k, v, old_k, old_v = randn((4, 2, 8), (5, 1, 8), (5, 1, 8), (2, 8, 1, 8), (2, 8, 1, 8), grad=False)
    (cos, sin), caches, lengths = tables(), (old_k.clone(), old_v.clone()), ints(2, 5)
    out, lse, *_ = hopper.flash_attn_with_kvcache(
        *(q, *caches, k, v, None, cos, sin, lengths),
        cu_seqlens_q=ints(0, 3, 4),
        cu_seqlens_k_new=ints(0, 3, 4),
        rotary_seqlens=ints(7, 11),
        causal=True,
        scheduler_metadata=hopper.get_scheduler_metadata(2, 3, 8, 2, 1, 8, lengths),
        return_softmax_lse=True,
    )
    for b, (tokens, positions, n) in enumerate([(np.s_[:3], [7, 8, 9], 2), (np.s_[3:4], [11], 5)]):
        stop = n + len(positions)
        old_k[b, n:stop], old_v[b, n:stop] = turned(k[tokens], cos, sin, positions, True), v[tokens]
        queries = turned(q[tokens], cos, sin, positions, True)
        expected = attended(queries, old_k[b, :stop], old_v[b, :stop], causal=True, return_lse=True)
        assert_close((out[tokens], lse[:, tokens]), expected)
    assert_close(caches, (old_k, old_v))


def test_combining_parts():
    q, k, v = randn(*[(2, 6, 3, 8)] * 3, grad=False)
    parts = [hopper.flash_attn_func(q, k[:, s], v[:, s], return_attn_probs=True) for s in np.s_[:2, 2:]]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    destination = torch.empty_like(q)
    out, lse = hopper.flash_attn_combine(outs, lses.mT, destination)
    assert out is destination
    assert_close((out, lse.mT), attended(q, k, v, return_lse=True))
    assert hopper.flash_attn_combine(outs, lses.mT, out_dtype=torch.bfloat16)[0].dtype == torch.bfloat16


# Padding


def test_unpadding_and_padding():
    (x,), mask = randn((2, 4, 3)), torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1]])
    tokens, indices, sums, longest, used = padding.unpad_input(x, mask, torch.tensor([[0, 0, 1, 0], [0] * 4]))
    assert (indices.tolist(), longest) == ([0, 1, 2, 5, 6, 7], 3)
    assert_equal((tokens, sums, used), (x.flatten(0, 1)[indices], ints(0, 3, 6), ints(2, 3)))
    there_and_back = with_gradients(lambda x: padding.pad_input(*padding.unpad_input(x, mask.bool())[:2], 2, 4), x)
    assert_equal(there_and_back, with_gradients(lambda x: x * mask[..., None], x))
    rows, same = padding.index_first_axis_residual(x, torch.tensor([1]))
    assert_equal((rows, same), (x[1:], x))

    _, indices, sums, longest = padding.unpad_input_for_concatenated_sequences(x, ints([1, 2, 0, 0], [4, 0, 0, 0]))
    assert (indices.tolist(), sums.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


# Rotary embeddings


@pytest.mark.parametrize(("interleaved", "inplace", "is_packed"), list(itertools.product([False, True], repeat=3)))
@pytest.mark.parametrize("offsets", [2, (3, 9)])
def test_rotary(interleaved, inplace, is_packed, offsets):
    (x,), (cos, sin) = randn((2, 5, 2, 8)), tables()
    positions = torch.arange(5) + torch.tensor(offsets).expand(2)[:, None]
    reference = with_gradients(
        lambda x: rotary.apply_rotary_emb_torch(x, cos[positions], sin[positions], interleaved), x
    )
    assert_close(reference[0][1], turned(x[1], cos, sin, positions[1], interleaved))

    def function(x):
        x = torch.stack([x, x]).unbind()[0]  # which PyTorch's own in-place ops refuse
        given = x.flatten(0, 1) if is_packed else x
        starts = offsets if isinstance(offsets, int) else ints(*offsets)
        out = rotary.apply_rotary_emb(
            given, cos, sin, interleaved, inplace, starts, ints(0, 5, 10) if is_packed else None
        )
        assert (out.data_ptr() == x.data_ptr()) == inplace
        return out.view_as(x)

    assert_close(with_gradients(function, x), reference)


@pytest.mark.parametrize("scale_base", [None, 8])
def test_the_rotary_module(scale_base):
    module, (qkv,) = rotary.RotaryEmbedding(4, base=100, scale_base=scale_base), randn((2, 5, 3, 2, 8))
    module(qkv.detach()[:, :2].clone())  # its tables have to grow

    def plain(qkv):
        q, k, v = qkv.unbind(2)
        decay = torch.tensor([0.4, 0.9] * 2) / 1.4
        decay = decay ** ((torch.arange(3, 8) - 4) / scale_base)[:, None, None] if scale_base else torch.ones(5, 1, 4)
        decay = torch.cat([decay, torch.ones(5, 1, 4)], -1)
        q, k = (ua.rope(x, base=100, offset=3, rotary_dim=4, interleaved=False, layout="bthd") for x in (q, k))
        return torch.stack([q * decay, k / decay, v], 2)

    def apart(qkv):
        q, kv = module(qkv[:, :, 0].clone(), qkv[:, :, 1:].clone(), ints(3, 3), max_seqlen=8)
        return torch.cat([q.unsqueeze(2), kv], 2)

    for function in [
        lambda x: module(x.clone(), seqlen_offset=3),
        lambda x: module(x.flatten(2, 3).clone(), seqlen_offset=3, num_heads_q=2).view_as(x),
        apart,
    ]:
        assert_close(with_gradients(function, qkv), with_gradients(plain, qkv))
    assert not module.state_dict()


def test_mistakes_are_named_before_anything_is_written():
    (x,), cache, (cos, sin) = randn((2, 3, 2, 8), grad=False), torch.zeros(2, 4, 2, 8), tables()

    def step(*args, **options):
        return lambda: flash.flash_attn_with_kvcache(x, cache, cache, *args, **options)

    for name, error, call in [
        ("cache_seqlens must be given", ValueError, step(x, x)),
        ("room for the new tokens", ValueError, step(x, x, cache_seqlens=2)),
        ("room for the new tokens", ValueError, step(x, x, cache_seqlens=ints(0, 2))),
        ("cache_seqlens must have 2", ValueError, step(x, x, cache_seqlens=ints(1))),
        ("cache_seqlens must be int32", TypeError, step(x, x, cache_seqlens=torch.zeros(2))),
        ("v must be a tensor", TypeError, step(x, cache_seqlens=0)),
        ("v must have shape", ValueError, step(x, x[:, :2], cache_seqlens=0)),
        ("k must be like its cache", TypeError, step(x.half(), x, cache_seqlens=0)),
        ("only with new k", ValueError, step(None, None, cos, sin)),
        ("must be tensors", TypeError, step(x, x, cos, None, 0)),
        ("cache_batch_idx cannot", ValueError, step(cache_batch_idx=ints(0, 1), block_table=ints([0], [1]))),
        ("qkv must be", ValueError, lambda: flash.flash_attn_qkvpacked_func(x[:, :, None])),
        ("num_heads_q", ValueError, lambda: hopper.flash_attn_qkvpacked_func(x)),
        ("k_descale", ua.UnsupportedError, lambda: hopper.flash_attn_func(x, x, x, k_descale=cos)),
        ("attention_chunk", ua.UnsupportedError, lambda: hopper.flash_attn_func(x, x, x, attention_chunk=2)),
        ("16 rows", ValueError, lambda: rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=14)),
        ("max_seqlen", ValueError, lambda: rotary.RotaryEmbedding(4)(x, x, ints(0, 0))),
        ("mask must have", ValueError, lambda: padding.unpad_input(x, torch.ones(2, 4))),
    ]:
        with pytest.raises(error, match=name):
            call()
    assert not cache.any()

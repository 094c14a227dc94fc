"""The public names and signatures are a promise: this file changes only by addition."""

import inspect
import pickle

import pytest

import unified_attn as ua

ROPE = (
    "base=10000.0, interleaved=True, offset=0, rotary_dim=None, freqs=None, cos=None, sin=None, "
    "layout='bhtd', norm_eps=None, norm_weight=None, out=None, backend=None"
)
LOSS = "reduction='mean', ignore_index=-100, label_smoothing=0.0, softcap=None, z_loss=0.0, backend=None"
SIGNATURES = {
    "attention": (
        "q, k, v, *, layout='bhtd', num_heads=None, scale=None, causal=False, q_offset=None, window=None, mask=None, "
        "bias=None, score_mod=None, softcap=None, alibi_slopes=None, sinks=None, q_lengths=None, kv_lengths=None, "
        "block_table=None, dropout=0.0, seed=None, return_lse=False, deterministic=True, invariant=False, tiles=None, "
        "backend=None"
    ),
    "attention_backward": "dout, q, k, v, out, lse, *, dlse=None, bias_grad=False, **options",
    "attention_jvp": "primals, tangents, **options",
    "attention_weights": "q, k, **options",
    "varlen_attention": "q, k, v, cu_seqlens_q, cu_seqlens_k, **options",
    "varlen_attention_backward": "dout, q, k, v, out, lse, cu_seqlens_q, cu_seqlens_k, **options",
    "merge_attention": "outs, lses, *, layout='bhtd', backend=None",
    "softmax": "x, axis=-1, *, out=None, backend=None",
    "softmax_backward": "dy, y, axis=-1, *, backend=None",
    "rope": f"x, positions=None, *, {ROPE}",
    "rope_backward": f"dy, positions=None, *, x=None, {ROPE}",
    "mse_loss": "pred, target, *, reduction='mean', backend=None",
    "mse_loss_backward": "dloss, pred, target, *, reduction='mean', backend=None",
    "cross_entropy": f"logits, target, *, {LOSS}",
    "cross_entropy_backward": f"dloss, logits, target, *, {LOSS}",
    "linear_cross_entropy": f"hidden, weight, target, *, bias=None, {LOSS}",
    "linear_cross_entropy_backward": f"dloss, hidden, weight, target, *, bias=None, weight_grad=True, {LOSS}",
    "quantize": "x, format='int8', group_size=64, *, backend=None",
    "dequantize": "quantized, dtype=None",
    "Quantized": "format, data, scales, biases=None",
    "block_mask": "keep, q_len, kv_len, *, batch=1, heads=1, block_size=None, like=None",
    "BlockMask.to_dense": "self",
    "capture": "array",
    "plan": "op, *args, **options",
    "available_backends": "",
    "patch": "",
    "AttentionConfig": "num_heads, head_dim, seq_len_q, seq_len_kv, causal=False",
    "AttentionConfig.whisper_tiny": "",
    "AttentionConfig.whisper_base": "",
    "AttentionConfig.whisper_small": "",
    "AttentionConfig.decoder_self_attention": "seq_len, num_heads, head_dim",
    "AttentionConfig.cross_attention": "seq_len_q, seq_len_kv, num_heads, head_dim",
    "AttentionConfig.flops": "self, batch=1",
    "AttentionConfig.plan": "self, dtype='float32', batch=1, **options",
    "TileConfig": "block_q, block_kv, threads=None, *, device=None",
    "TileConfig.for_device": "name",
    "TileConfig.num_q_tiles": "self, n",
    "TileConfig.num_kv_tiles": "self, n",
    "TileConfig.shared_memory_bytes": "self, head_dim, dtype='float16'",
}


def test_names():
    others = {"BackendUnavailableError", "UnsupportedError", "oracle"}
    assert set(ua.__all__) == {name.partition(".")[0] for name in SIGNATURES} | others


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    owner, _, member = name.partition(".")
    function = getattr(getattr(ua, owner), member) if member else getattr(ua, owner)
    bare = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
    assert str(inspect.Signature(bare)) == f"({SIGNATURES[name]})"


def test_the_oracle_has_every_op():
    ops = [name for name in SIGNATURES if getattr(getattr(ua, name, None), "__module__", "") == "unified_attn.api"]
    assert len(ops) == 18
    assert all(callable(getattr(ua.oracle, name)) for name in ops)


def test_results_and_errors():
    assert ua.attention_backward(*[[[1.0]]] * 5, [0.0])._fields == ("dq", "dk", "dv", "dbias", "dsinks")
    described = {name for name in vars(ua.plan(ua.softmax, [1.0])) if not name.startswith("_")}
    assert described == {"backend", "kernel", "workspace_bytes", "accumulator", "deterministic"}
    assert issubclass(ua.BackendUnavailableError, RuntimeError)
    assert issubclass(ua.UnsupportedError, NotImplementedError)


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("attention", ["attention", "attention_backward", "varlen_attention", "varlen_attention_backward"]),
        ("weights", ["attention_weights"]),
        ("merge", ["merge_attention"]),
        ("softmax", ["softmax", "softmax_backward"]),
        ("rope", ["rope", "rope_backward"]),
        ("mse", ["mse_loss", "mse_loss_backward"]),
    ],
)
def test_a_function_pickled_under_the_module_of_its_op_loads(module, names):
    for name in names:
        assert pickle.loads(f"cunified_attn.ops.{module}\n{name}\n.".encode()) is getattr(ua, name)
        assert pickle.loads(pickle.dumps(getattr(ua, name))) is getattr(ua, name)

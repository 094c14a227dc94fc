"""transformers' models with `attn_implementation="unified_attn"`, against their eager attention."""

import copy
from unittest import mock

import numpy as np
import pytest

import unified_attn as ua

from .tensors import assert_close, assert_equal, on_each_device, randn, torch

pytestmark = pytest.mark.one_in(3)

transformers = pytest.importorskip("transformers")
ua.transformers.register()

SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**SMALL, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2, "pad_token_id": 0}
CONFIGS = {
    "llama": DECODER,
    "gemma2": {**DECODER, "sliding_window": 4, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gpt_oss": {**DECODER, "sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": {**DECODER, "attention_chunk_size": 4, "moe_layers": [], "intermediate_size_mlp": 32},
    "modernbert": {**SMALL, "local_attention": 4, "pad_token_id": 0, "initializer_range": 0.2},
    "t5": {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4},
}
LENGTH = 11
TOKENS = torch.randint(3, 64, (2, LENGTH), generator=torch.Generator().manual_seed(0))
RIGHT = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [7]])).long()
PACKED = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5, 0, 1], [0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2]])
BATCHES = {
    "whole": {},
    "right": {"attention_mask": RIGHT},
    "left": {"attention_mask": RIGHT.flip(1)},
    "packed": {"position_ids": PACKED},
}


def both(model):
    """The model on our attention, and on eager attention."""
    ours = copy.deepcopy(model)
    ours.set_attn_implementation("unified_attn")
    assert (ours.config._attn_implementation, model.config._attn_implementation) == ("unified_attn", "eager")
    return ours, model


def small(name, device="cpu", auto=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name], experts_implementation="eager")
    return both(auto.from_config(config, attn_implementation="eager").to(device).eval())


def outputs_and_gradients(model, keep=None, **inputs):
    """Of the positions in `keep`: eager attention leaves garbage at padded ones."""
    out = model(**{name: x.to(model.device) if torch.is_tensor(x) else x for name, x in inputs.items()})[0]
    out = out if keep is None else out[keep.bool()]
    model.zero_grad()
    out.backward(randn(out.shape, device=out.device, grad=False)[0])
    return [out, *[x.grad for x in model.parameters() if x.grad is not None]]


@pytest.fixture
def no_square_mask():
    """Fails a call of ours that gets a mask or bias with both a query and a key axis."""

    def attention(*qkv, **options):
        assert all(options[name].shape[-2] == 1 for name in ("mask", "bias") if torch.is_tensor(options.get(name)))
        return ua.attention(*qkv, **options)

    with mock.patch.object(ua.transformers.forward, "attention", attention):
        yield


@on_each_device
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_training(name, batch, device, no_square_mask):
    inputs = {"input_ids": TOKENS, "use_cache": False, **BATCHES[batch]}
    ours, eager = small(name, device)
    expected = outputs_and_gradients(eager, inputs.get("attention_mask"), **inputs)
    with mock.patch.object(transformers.masking_utils, "sdpa_mask", side_effect=AssertionError("a mask was built")):
        assert_close(outputs_and_gradients(ours, inputs.get("attention_mask"), **inputs), expected, 5e-5)


@on_each_device
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_generation(name, cache, device, no_square_mask):
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": cache, "disable_compile": True, "prefill_chunk_size": 6}
    for mask in (torch.ones_like(RIGHT), RIGHT.flip(1)):
        inputs = {"input_ids": TOKENS.to(device), "attention_mask": mask.to(device)}
        ours, eager = (model.generate(**inputs, **options) for model in small(name, device))
        assert_equal(ours.sequences, eager.sequences)
        assert_close(ours.logits, eager.logits, 2e-5)


@pytest.mark.parametrize("batch", ["right", "packed"])
def test_an_encoder_with_local_attention(batch, no_square_mask):
    inputs = {"input_ids": TOKENS, **BATCHES[batch]}
    models = small("modernbert", auto=transformers.AutoModel)
    assert_close(*(outputs_and_gradients(model, inputs.get("attention_mask"), **inputs) for model in models), 5e-5)


def test_a_learned_position_bias_and_cross_attention():
    inputs = {"input_ids": TOKENS, "attention_mask": RIGHT, "decoder_input_ids": TOKENS[:, :5]}
    models = small("t5", auto=transformers.AutoModelForSeq2SeqLM)
    assert_close(*(outputs_and_gradients(model, **inputs) for model in models), 5e-5)


@pytest.mark.parametrize("batch", BATCHES)
def test_chunked_attention_is_not_dense(batch, no_square_mask):
    inputs = {"input_ids": TOKENS, "use_cache": False, **BATCHES[batch]}
    results = (outputs_and_gradients(model, inputs.get("attention_mask"), **inputs) for model in small("llama4_text"))
    assert_close(*results, 5e-5)


def pattern_of(function, **request):
    """Checked against transformers' dense mask."""
    request = {"batch_size": 2, "q_length": LENGTH, "kv_length": LENGTH, "mask_function": function, **request}
    mask = transformers.AttentionMaskInterface()["unified_attn"](**request)
    dense = transformers.masking_utils.sdpa_mask(**request, allow_is_causal_skip=False)
    q, k = randn((2, 2, request["q_length"], 8), (2, 2, LENGTH, 8))
    out, _ = transformers.AttentionInterface()["unified_attn"](None, q, k, k, mask)
    assert_close(out.transpose(1, 2), ua.attention(q, k, k, mask=dense))
    return getattr(mask, "pattern", None)


def test_windows_padding_and_packing_become_options():
    utils, sequences = transformers.masking_utils, (PACKED == 0).cumsum(1)
    assert pattern_of(utils.causal_mask_function).options == {"causal": True, "q_offset": 0}
    options = pattern_of(utils.sliding_window_causal_mask_function(4), attention_mask=RIGHT.bool()).options
    assert (options["causal"], options["window"], options["kv_lengths"].tolist()) == (True, (3, None), [LENGTH, 7])
    assert pattern_of(utils.sliding_window_bidirectional_mask_function(4)).options["window"] == (4, 4)
    assert pattern_of(lambda b, h, i, j: (i + 2 >= j) & (i - j < 6)).options["window"] == (5, 2)

    def by_position(b, h, i, j):
        return (PACKED[b, j] <= PACKED[b, i]) & (sequences[b, i] == sequences[b, j])

    packed = pattern_of(by_position)
    assert (packed.options, packed.cu_seqlens.tolist()) == ({"causal": True}, [0, 3, 9, 11, 19, 22])


@pytest.mark.parametrize(
    "function",
    [
        lambda b, h, i, j: j < i,
        lambda b, h, i, j: i == j,
        lambda b, h, i, j: i + j <= 9,
        lambda b, h, i, j: (j <= i) & (i >= 2),
        lambda b, h, i, j: PACKED[b, j] <= PACKED[b, i],  # positions without sequences
        lambda b, h, i, j: PACKED[b, i] == PACKED[b, j],  # groups that are not runs
        lambda b, h, i, j: (PACKED[b, j] <= PACKED[b, i]) & (RIGHT.flip(1)[b, i] == RIGHT.flip(1)[b, j]),
        lambda b, h, i, j: (j <= i) | ((PACKED[b, i] > 2) & (PACKED[b, j] > 2)),  # as a picture's tokens are
    ],
)
def test_what_only_resembles_an_option_becomes_a_block_mask(function):
    assert isinstance(pattern_of(function).options["mask"], ua.BlockMask)


def test_a_block_mask_with_offsets_and_padding():
    request = {"q_length": 4, "q_offset": torch.tensor(9), "kv_offset": 2, "attention_mask": torch.ones(2, 12).bool()}
    assert isinstance(pattern_of(lambda b, h, i, j: (i - j) % 3 == b, **request).options["mask"], ua.BlockMask)


def test_a_function_that_cannot_be_traced_becomes_a_dense_mask():
    assert pattern_of(lambda b, h, i, j: torch.atan2(i + 1, j + 1) > 0.5) is None


def test_the_callers_own_mask_is_all_that_counts():
    (mask,) = randn((2, 1, LENGTH, LENGTH), grad=False)
    assert_close(
        *(outputs_and_gradients(model, input_ids=TOKENS, attention_mask=mask) for model in small("llama")), 5e-5
    )


@pytest.mark.parametrize("padded", [False, True])
def test_cu_seq_lens_separate_sequences(padded):
    ours, eager = small("gemma2")
    inputs = {"input_ids": TOKENS[:1], "position_ids": PACKED[:1]}
    sums, keep = torch.tensor([0, 3, 9, 11], dtype=torch.int32), RIGHT[1:] if padded else None
    actual = outputs_and_gradients(ours, keep, **inputs, attention_mask=keep, cu_seq_lens_q=sums, cu_seq_lens_k=sums)
    assert_close(actual, outputs_and_gradients(eager, keep, **inputs, use_cache=False), 5e-5)


def test_a_model_that_computes_with_its_mask_sees_the_eager_one():
    embeddings = torch.zeros(2, LENGTH, 1)
    make = transformers.masking_utils.create_sliding_window_causal_mask
    lazy, eager = (make(model.config, embeddings, RIGHT, None) for model in small("gemma2"))
    assert_equal(lazy + 1, eager + 1)
    lazy[:, :, :, 0] = eager[:, :, :, 0] = 0
    (x,) = randn((2, 1, LENGTH, 8))
    out, _ = transformers.AttentionInterface()["unified_attn"](None, x, x, x, lazy)
    assert_close(out[0], ua.attention(x, x, x, bias=eager).transpose(1, 2)[0])


@pytest.mark.parametrize(("name", "dtype"), [("llama", torch.bool), ("gpt_oss", torch.float32)])
def test_only_models_that_support_sdpa_get_boolean_masks(name, dtype):
    mask = transformers.masking_utils.create_causal_mask(small(name)[0].config, torch.zeros(2, 1, 1), RIGHT, None)
    assert mask.dtype == dtype


def test_without_a_mask_the_layers_flags_count():
    q, k = randn((1, 2, 6, 8), (1, 2, 16, 8))
    out, _ = transformers.AttentionInterface()["unified_attn"](None, q, k, k, None, is_causal=True, sliding_window=3)
    assert_close(out.transpose(1, 2), ua.attention(q, k, k, window=(2, 0), q_offset=0))


def test_checkpointing_with_dropout():
    def gradients(checkpointing):
        model = small("llama")[0].train()
        for layer in model.model.layers:
            layer.self_attn.attention_dropout = 0.3
        if checkpointing:
            model.gradient_checkpointing_enable()
        return outputs_and_gradients(model, input_ids=TOKENS, attention_mask=RIGHT, use_cache=False)

    assert_equal(gradients(True), gradients(False))


@pytest.mark.parametrize("part", ["model", "layers"])
def test_compiled(part, monkeypatch):
    ours, eager = small("gemma2")
    torch.compiler.reset()
    for module in [ours] if part == "model" else ours.model.layers:
        module.compile(fullgraph=True, backend="aot_eager")
    inputs = {"input_ids": TOKENS, "attention_mask": RIGHT, "use_cache": False}
    expected = outputs_and_gradients(eager, RIGHT, **inputs)
    if part == "layers":
        monkeypatch.setattr(transformers.masking_utils, "sdpa_mask", lambda **_: pytest.fail("a mask was built"))
    assert_close(outputs_and_gradients(ours, RIGHT, **inputs), expected, 5e-5)


@pytest.mark.parametrize(
    ("name", "batch", "extra"),
    [
        ("gemma2", "left", {}),
        ("llama4_text", "packed", {}),
        ("llama", "packed", dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 3, 9, 11, 19, 22]))),
    ],
    ids=["padded", "chunked-and-packed", "with-sums"],
)
def test_a_compiled_model_makes_no_dense_mask(name, batch, extra):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    graphs = []

    def compiler(graph, _):
        graphs.append(graph)
        return make_boxed_func(graph)

    ours, eager = small(name)
    torch.compiler.reset()
    ours.compile(fullgraph=True, backend=aot_autograd(fw_compiler=compiler))
    inputs = {"input_ids": TOKENS, "use_cache": False, **BATCHES[batch]}
    keep = inputs.get("attention_mask")
    assert_close(
        outputs_and_gradients(ours, keep, **inputs, **extra), outputs_and_gradients(eager, keep, **inputs), 5e-5
    )
    values = [node.meta.get("val") for node in graphs[0].graph.nodes]
    assert not [x for x in values if torch.is_tensor(x) and x.shape[-2:] == (LENGTH, LENGTH)]
    assert ("unified_attn.block_mask" in graphs[0].code) == (name == "llama4_text")


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("writes", [False, True])
def test_compiled_code_may_write_to_its_mask_and_break_its_graph(writes, breaks):
    def attend(x):
        mask = transformers.masking_utils.create_causal_mask(config, x[:, 0], RIGHT, None)
        if breaks:
            torch._dynamo.graph_break()
        if writes:
            mask[:, :, 5:, 1] = -torch.inf
        return ua.transformers.forward.attention_forward(None, x, x, x, mask)[0]

    config, (x,) = small("gpt_oss")[0].config, randn((2, 1, LENGTH, 8))
    torch.compiler.reset()
    assert_close(torch.compile(attend, fullgraph=not breaks, backend="aot_eager")(x), attend(x))


def test_what_cannot_be_honoured_is_named():
    (x,) = randn((1, 2, 4, 8))
    for name in ("indices", "block_indices", "head_mask"):
        with pytest.raises(ua.UnsupportedError, match=name):
            transformers.AttentionInterface()["unified_attn"](None, x, x, x, None, **{name: x})
    with pytest.raises(ua.UnsupportedError, match="output_attentions"):
        small("llama")[0](TOKENS, output_attentions=True)
    config = transformers.BloomConfig(vocab_size=64, hidden_size=16, n_layer=1, n_head=2)
    with pytest.raises(ua.UnsupportedError, match="bloom"):
        transformers.AutoModel.from_config(config, attn_implementation="unified_attn")(TOKENS)


def test_a_release_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(ua.transformers._transformers, "__version__", "4.56.2")
    with pytest.raises(ImportError, match=r"transformers 4\.57 and later, got 4\.56\.2"):
        ua.transformers.register()


def test_queries_given_by_their_positions_as_before_transformers_5_4():
    q, k = randn((2, 1, 4, 8), (2, 1, LENGTH, 8))
    request = {"batch_size": 2, "cache_position": torch.arange(5, 9), "kv_length": LENGTH}
    mask = transformers.AttentionMaskInterface()["unified_attn"](**request, attention_mask=RIGHT[:, :9])
    out, _ = transformers.AttentionInterface()["unified_attn"](None, q, k, k, mask)
    assert_close(out.transpose(1, 2), ua.attention(q, k, k, causal=True, q_offset=5, kv_lengths=[9, 7]))


def pretrained(auto, name, **options):
    try:
        return auto.from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")


def assert_same_generation(model, **inputs):
    options = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with mock.patch.object(ua.transformers.forward, "attention", wraps=ua.attention) as attention:
        ours = model.generate(**inputs, **options)
    assert attention.called
    model.set_attn_implementation("sdpa")
    # In float32 the reference would be as far from the truth as we are.
    wide = {name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in inputs.items()}
    exact = model.double().generate(**wide, **options)
    assert_equal(ours.sequences, exact.sequences)
    assert_close(ours.logits, exact.logits, 2e-5)


OURS = {"attn_implementation": "unified_attn", "dtype": torch.float32}


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_pretrained_language_model(name):
    model, tokenizer = (
        pretrained(transformers.AutoModelForCausalLM, name, **OURS),
        pretrained(transformers.AutoTokenizer, name),
    )
    tokenizer.pad_token = tokenizer.eos_token
    prompts = ["The capital of France is", "Water boils at one hundred degrees, and it freezes at"]
    left, right = (
        tokenizer(prompts, padding=True, padding_side=side, return_tensors="pt") for side in ("left", "right")
    )
    with torch.inference_mode():
        ours = model(**right).logits[right.attention_mask.bool()]
        assert_same_generation(model, **left)
        assert_close(ours, model(**right).logits[right.attention_mask.bool()], 2e-5)


def test_pretrained_whisper():
    name = "openai/whisper-tiny"
    model = pretrained(transformers.AutoModelForSpeechSeq2Seq, name, **OURS)
    seconds = np.arange(32000) / 16000
    sounds = [np.sin(2000 * seconds**2), np.sin(3000 * seconds[:9000])]  # a sweep and a shorter tone, padded
    features = pretrained(transformers.AutoFeatureExtractor, name)
    assert_same_generation(
        model, **features(sounds, sampling_rate=16000, return_tensors="pt", return_attention_mask=True), language="en"
    )


@on_each_device
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_generate_batch(name, device):
    """Prompts are cut into chunks, and cross pages and the window."""
    if not hasattr(transformers, "ContinuousBatchingConfig"):
        pytest.skip("this transformers configures continuous batching in another way")
    ours, theirs = small(name, device)
    if name == "llama":  # the others need softcap or sinks
        theirs.set_attn_implementation("sdpa")
    prompts = [TOKENS[0].tolist(), TOKENS[1, :3].tolist(), TOKENS[1, 2:].tolist()]
    settings = transformers.GenerationConfig(max_new_tokens=7, do_sample=False, eos_token_id=-1, pad_token_id=0)
    expected = [theirs.generate(torch.tensor([x], device=device), settings)[0, len(x) :].tolist() for x in prompts]

    sizes = transformers.ContinuousBatchingConfig(block_size=4, num_blocks=64, max_batch_tokens=8)
    with mock.patch.object(ua.transformers.batching, "attention", wraps=ua.attention) as from_pages:
        found = ours.generate_batch(prompts, settings, continuous_batching_config=sizes, progress_bar=False)
    assert [x.generated_tokens for x in found.values()] == expected
    assert ours.config._attn_implementation == "unified_attn"
    has_tables = hasattr(transformers.generation.continuous_batching.initialization, "ensure_block_table_is_available")
    assert from_pages.called == (has_tables and name == "llama")


def test_a_window_is_refused_where_old_releases_batch():
    layer = mock.Mock(sliding_window=4, config=mock.Mock(_attn_implementation="paged|unified_attn"))
    (x,) = randn((1, 2, 3, 8))
    with pytest.raises(ua.UnsupportedError, match="sliding window"):
        transformers.AttentionInterface()["paged|unified_attn"](layer, x, x, x, None, read_index=[])

"""`ua.transformers.patch` on tiny models, beside unpatched copies."""

import copy

import pytest

import unified_attn as ua

from .tensors import assert_close, torch

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "output_router_logits": True}
FAMILIES = {
    **{name: {} for name in ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma3_text", "phi", "smollm3")},
    "ministral": {"sliding_window": 4},
    "mixtral": {"num_local_experts": 2},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": EXPERTS,
    "gemma2": {"final_logit_softcapping": 0.5, "sliding_window": 4},
    "phi3": {"partial_rotary_factor": 0.5},
}
FUSED, STORED = "linear_cross_entropy", "cross_entropy, of stored logits"
HEAD_NORMS = "rms_norm of the heads, within rope"
IDS = torch.randint(3, 99, (2, 9), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": IDS, "labels": IDS.masked_fill(IDS % 5 == 0, -100)}


def pair(family="qwen3"):
    """Two equal models that share their config."""
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES.get(family, {}))
    torch.manual_seed(0)
    stock, model = (transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager") for _ in "ab")
    with torch.no_grad():
        for weight in stock.parameters():
            weight += 0.1 * torch.randn_like(weight)
    model.load_state_dict(stock.state_dict())
    return stock.train(), model.train()


def gradients(model):
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad])


def assert_trains_alike(stock, model, loss=lambda out: out.loss, tolerance=1e-5, **inputs):
    losses = [loss(x(**BATCH, **inputs)) for x in (model, stock)]
    assert_close(*losses, tolerance)
    sum(losses).backward()
    assert_close(gradients(model), gradients(stock), tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_as_before(family):
    stock, model = pair(family)
    with ua.transformers.patch(model) as report:
        assert_trains_alike(stock, model)
        assert_close(model(**BATCH).logits.detach(), stock(**BATCH).logits.detach(), 1e-5)
    assert [report.kernels[name] for name in ("attention", "rope", FUSED, STORED)] == [4, 4, 2, 0]
    assert bool(report.kernels["PyTorch's rms_norm"]) == (family != "phi")
    assert report.kernels[HEAD_NORMS] == (8 if family.startswith(("qwen3", "gemma3")) else 0)
    assert "Left" not in str(report)
    assert model.state_dict().keys() == stock.state_dict().keys()


def test_it_changes_that_model_alone_until_it_is_undone():
    stock, model = pair()
    expected = stock(**BATCH).loss
    with ua.transformers.patch(model) as report:
        assert stock(**BATCH).loss == expected
        assert (report.served, stock.config._attn_implementation) == (0, "eager")
        twin = copy.deepcopy(model)
        twin(**BATCH).loss.backward()
        assert all(x.grad is None for x in model.parameters())
    assert model(**BATCH).loss == expected
    assert not any("forward" in vars(x) or "_loss_function" in vars(x) for x in model.modules())


def test_accumulation_with_checkpointing():
    stock, model = pair()
    with ua.transformers.patch(model) as report:
        model.gradient_checkpointing_enable()
        assert_trains_alike(stock, model, num_items_in_batch=torch.tensor(50), shift_labels=IDS.flip(1))
    assert report.kernels[FUSED] == 1


def test_a_hook_on_the_norm_of_the_heads_still_sees_its_result():
    (stock, model), seen = pair(), []
    with ua.transformers.patch(model) as report:
        for x in (stock, model):
            x.model.layers[0].self_attn.k_norm.register_forward_hook(lambda *call: seen.append(call[-1].detach()))
        assert_trains_alike(stock, model)
    assert_close(*seen, 1e-5)
    assert report.kernels[HEAD_NORMS] == 2


def test_autocast():
    stock, model = pair()
    with ua.transformers.patch(model), torch.autocast("cpu", torch.bfloat16):
        assert_trains_alike(stock, model, tolerance=3e-2)
        logits = model(**BATCH).logits.float()
        assert (logits.dtype, logits.shape, logits.computed) == (torch.float32, (2, 9, 99), None)


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().mean()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2 * ctx.saved_tensors[0] / ctx.saved_tensors[0].numel()


@pytest.mark.parametrize(
    "term", [lambda x: x[:, 1:].float().logsumexp(-1).mean(), Squares.apply], ids=["ops", "custom"]
)
def test_logits_that_are_read_have_their_gradient(term):
    stock, model = pair("gemma2")
    with ua.transformers.patch(model):
        assert_trains_alike(stock, model, lambda out: out.loss + 10 * term(out.logits))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("keep_logits", [False, True])
def test_logits_of_weights_that_have_changed_are_refused_unless_kept(keep_logits, fused):
    stock, model = pair()
    with ua.transformers.patch(model, keep_logits=keep_logits):
        out = model(**BATCH)
        out.loss.backward()
        torch.optim.AdamW(model.parameters(), fused=fused).step()
    if keep_logits:
        assert_close(out.logits, stock(**BATCH).logits, 1e-5)
    else:
        with pytest.raises(RuntimeError, match="keep_logits=True"):
            out.logits.argmax(-1)


def test_evaluation_and_generation():
    stock, model = (x.eval() for x in pair())
    with ua.transformers.patch(model) as report:
        assert_close(model(**BATCH).loss, stock(**BATCH).loss, 1e-5)
        assert torch.equal(*(x.generate(IDS, max_new_tokens=3, do_sample=False) for x in (model, stock)))
    assert report.kernels[STORED] == 1


def test_a_compiled_model():
    stock, model = pair()
    with ua.transformers.patch(model) as report:
        assert_trains_alike(stock, torch.compile(model, backend="eager", fullgraph=True), use_cache=False)
    assert (report.kernels["rope"], report.kernels[STORED]) == (2, 1)


def test_what_is_not_known_is_left_and_named():
    stock, model = pair("olmo2")
    with ua.transformers.patch(model) as report:
        assert_trains_alike(stock, model)
    for part in ("norm of Olmo2RMSNorm", "RoPE of Olmo2Attention", "loss of Olmo2ForCausalLM"):
        assert part in str(report)
    with pytest.raises(TypeError, match=r"PreTrainedModel.*Linear"):
        ua.transformers.patch(torch.nn.Linear(2, 2))


def test_a_loss_of_the_users_own_stays():
    _, model = pair()
    model.loss_function = lambda logits, **_: logits.sum() * 0
    with ua.transformers.patch(model) as report:
        assert model(**BATCH).loss == 0
    assert "loss_function has been replaced" in str(report)


@pytest.mark.parametrize("patched_first", [False, True])
@pytest.mark.parametrize(("adapted", "kernel"), [("v_proj", FUSED), ("lm_head", STORED)])
def test_lora(adapted, kernel, patched_first):
    peft = pytest.importorskip("peft")

    def with_lora(model):
        torch.manual_seed(0)
        return peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", adapted], init_lora_weights=False)
        )

    stock, model = pair()
    with ua.transformers.patch(model if patched_first else (model := with_lora(model))) as report:
        assert_trains_alike(with_lora(stock), with_lora(model) if patched_first else model)
    assert report.kernels[kernel] == 1


def test_trainer_with_accumulation(tmp_path):
    pytest.importorskip("accelerate")
    rows = [{name: x[index % 2] for name, x in BATCH.items()} for index in range(8)]

    def trained(model):
        sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "max_steps": 2}
        arguments = transformers.TrainingArguments(tmp_path, **sizes, use_cpu=True, report_to=[], learning_rate=1e-2)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        return trainer.train().training_loss, trainer.evaluate()["eval_loss"]

    stock, model = pair()
    with ua.transformers.patch(model) as report:
        assert trained(model) == pytest.approx(trained(stock), rel=1e-4)
    assert report.kernels[FUSED] == 8


@pytest.mark.parametrize(("shards_head", "kernel"), [(False, FUSED), (True, STORED)])
def test_fsdp2_on_one_rank(shards_head, kernel):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    stock, model = pair()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with ua.transformers.patch(model) as report:
            mesh = init_device_mesh("cpu", (1,))
            for module in (*model.model.layers, *[model.lm_head] * shards_head, model):
                fully_shard(module, mesh=mesh)
            (model(**BATCH).loss + stock(**BATCH).loss).backward()
        assert_close(torch.cat([x.grad.to_local().flatten() for x in model.parameters()]), gradients(stock), 1e-5)
        assert report.kernels[kernel] == 1
    finally:
        torch.distributed.destroy_process_group()

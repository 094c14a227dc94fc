"""A model that calls us exports to ONNX, and onnxruntime then gives our results."""

import pytest

import unified_attn as ua

from .tensors import assert_close, randn, torch

pytest.importorskip("onnxscript")
onnxruntime = pytest.importorskip("onnxruntime")


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(function, example, **options):
    program = torch.onnx.export(Model(function).eval(), tuple(example), dynamo=True, verbose=False, **options)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    names = [x.name for x in session.get_inputs()]
    return lambda *inputs: map(
        torch.tensor, session.run(None, {n: x.numpy() for n, x in zip(names, inputs, strict=True)})
    )


def test_every_option():
    def function(q, k, v, bias, mask, lengths):
        options = {"alibi_slopes": [0.5, 0.25, 0.1, 0.0], "sinks": bias[0, :4], "softcap": 3.0, "window": (4, 1)}
        first = ua.attention(q, k, v, bias=bias, mask=mask, kv_lengths=lengths, return_lse=True, **options)
        q, k = (x.transpose(1, 2).flatten(2) for x in (q, k))
        second = ua.attention(q, k[:, :5], k[:, :5], num_heads=4, causal=True, q_lengths=[5, 2], q_offset=-1, scale=0.2)
        return *first, second, ua.softmax(bias.masked_fill(~mask, -torch.inf)), ua.mse_loss(q, q.sin())

    def inputs(seed, lengths):
        q, k, v, bias = randn((2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 6), (5, 7), grad=False, seed=seed)
        mask = (bias > -1) & (torch.arange(5) > 0)[:, None]
        v[1, :, lengths[1] :] = torch.nan
        return q, k, v, bias, mask, torch.tensor(lengths)

    other = inputs(1, [6, 3])
    assert_close(list(exported(function, inputs(0, [7, 5]))(*other)), function(*other))


def test_rope_with_a_norm_and_a_models_tables():
    def function(x, weight, table):
        options = {"cos": table.cos(), "sin": table.sin(), "norm_eps": 0.1, "norm_weight": weight}
        return (ua.rope(x, layout="bthd", offset=2, **options),)

    example, other = (randn((2, 5, 3, 8), (8,), (1, 7, 3, 8), grad=False) for _ in range(2))
    assert_close(list(exported(function, example)(*other)), function(*other))


def test_a_layer_with_rope_at_other_sizes():
    def function(x):
        q = ua.rope(x, layout="bthd", offset=10**6)
        k = ua.rope(x, layout="bthd", interleaved=False, rotary_dim=4, freqs=[1.0, 0.1])
        sdpa = ua.torch.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3, is_causal=True)
        return ua.attention(q, k, x, layout="bthd", causal=True), sdpa

    example, other = randn((2, 9, 2, 8), (3, 20, 2, 8), grad=False)
    run = exported(function, [example], dynamic_shapes={"inputs": ({0: "batch", 1: "tokens"},)})
    assert_close(list(run(other)), function(other))


@pytest.mark.parametrize(
    "options", [{"dropout": 0.1}, {"score_mod": lambda s, b, h, i, j: -s}], ids=["dropout", "flex"]
)
def test_what_has_no_formula_is_refused(options):
    """After our refusal the exporter tries Dynamo, and then finds an op that it cannot translate."""
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"unified_attn\.\w*attention"):
        exported(lambda x: ua.attention(x, x, x, **options), randn((1, 4, 8), grad=False))

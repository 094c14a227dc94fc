"""A character-level GPT in MLX, trained on Python's own manual. It needs mlx and tqdm."""

import argparse
import pydoc_data.topics

import mlx.core as mx
from mlx import nn, optimizers
from tqdm import trange

import unified_attn as ua

TEXT = mx.array(list("".join(pydoc_data.topics.topics.values()).encode()))
ON_A_GPU = {"steps": 500, "batch": 8, "context": 256, "layers": 6, "width": 384, "heads": 6}
ON_A_CPU = {"steps": 300, "batch": 8, "context": 64, "layers": 2, "width": 64, "heads": 2}


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def __call__(self, x: mx.array) -> mx.array:
        q, k, v = mx.unflatten(self.qkv(x), -1, (3 * self.heads, -1)).split(3, axis=2)
        q, k = ua.rope(q, layout="bthd"), ua.rope(k, layout="bthd")
        x = x + self.out(ua.attention(q, k, v, layout="bthd", causal=True).flatten(2))
        return x + self.mlp(x)


def gpt(layers: int, width: int, heads: int) -> nn.Module:
    blocks = [Block(width, heads) for _ in range(layers)]
    return nn.Sequential(nn.Embedding(256, width), *blocks, nn.LayerNorm(width), nn.Linear(width, 256))


def sample(batch: int, context: int) -> mx.array:
    return TEXT[mx.random.randint(0, len(TEXT) - context, (batch, 1)) + mx.arange(context + 1)]


def loss_of(model: nn.Module, tokens: mx.array) -> mx.array:
    return nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:], reduction="mean")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    has_gpu = ua.plan(ua.softmax, mx.zeros(1)).backend != "cpu"
    for name, default in (ON_A_GPU if has_gpu else ON_A_CPU).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()

    mx.random.seed(0)
    model = gpt(arguments.layers, arguments.width, arguments.heads)
    optimizer = optimizers.AdamW(learning_rate=1e-3, bias_correction=True)
    state = [model.state, optimizer.state]

    def step(tokens: mx.array) -> mx.array:
        loss, gradients = nn.value_and_grad(model, loss_of)(model, tokens)
        optimizer.update(model, gradients)
        return loss

    if has_gpu:  # the cpu backend needs values, which a compiled function does not have
        step = mx.compile(step, inputs=state, outputs=state)

    losses = []
    for _ in (progress := trange(arguments.steps)):
        loss = step(sample(arguments.batch, arguments.context))
        mx.eval(loss, state)
        losses.append(loss.item())
        progress.set_postfix(loss=losses[-1], refresh=False)
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")


if __name__ == "__main__":
    main()

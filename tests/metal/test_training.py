"""A small transformer trains on our kernels, and its loss follows the same model in plain MLX operations."""

import mlx.core as mx
import numpy as np
from mlx import nn, optimizers

import unified_attn as ua

from .helpers import graph_of

VOCABULARY, TOKENS, BATCH = 4, 24, 4
HEADS, KV_HEADS, HEAD_DIM = 4, 2, 16
WIDTH = HEADS * HEAD_DIM
STEPS = 40


class PlainOps:
    """The four operations as the model calls them, without any fused kernel."""

    @staticmethod
    def softmax(x):
        weights = mx.exp(x - mx.stop_gradient(x.max(-1, keepdims=True)))
        return weights / weights.sum(-1, keepdims=True)

    @staticmethod
    def rope(x, interleaved):
        angles = mx.array(np.outer(np.arange(TOKENS), 10000.0 ** -np.arange(0, 1, 2 / HEAD_DIM)))
        a, b = mx.split(x, 2, axis=-1)
        return mx.concatenate([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], axis=-1)

    @staticmethod
    def attention(q, k, v, causal):
        k, v = (mx.repeat(x, HEADS // KV_HEADS, axis=1) for x in (k, v))
        scores = mx.where(mx.tri(TOKENS, dtype=mx.bool_), q @ k.swapaxes(-1, -2) * HEAD_DIM**-0.5, -mx.inf)
        return PlainOps.softmax(scores) @ v

    @staticmethod
    def mse_loss(pred, target):
        return (pred - target).square().mean()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = [nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)]
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), mx.tanh, nn.Linear(2 * WIDTH, WIDTH))

    def __call__(self, ops, x):
        heads = self.qkv(self.norms[0](x)).reshape(BATCH, TOKENS, -1, HEAD_DIM).swapaxes(1, 2)
        q, k, v = mx.split(heads, [HEADS, HEADS + KV_HEADS], axis=1)
        attended = ops.attention(ops.rope(q, interleaved=False), ops.rope(k, interleaved=False), v, causal=True)
        x = x + self.out(attended.swapaxes(1, 2).reshape(x.shape))
        return x + self.mlp(self.norms[1](x))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = [Block(), Block()]
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def __call__(self, ops, tokens):
        """The Brier score of naming the token before each, which only attention can see."""
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(ops, x)
        return ops.mse_loss(ops.softmax(self.head(x)[:, 1:]), mx.eye(VOCABULARY)[tokens[:, :-1]])


def train(ops):
    mx.random.seed(0)
    model, optimizer = Transformer(), optimizers.Adam(1e-3, bias_correction=True)
    losses, launches = [], 0
    for tokens in np.random.default_rng(0).integers(VOCABULARY, size=(STEPS, BATCH, TOKENS)):
        loss, gradients = nn.value_and_grad(model, lambda tokens: model(ops, tokens))(mx.array(tokens))
        launches = graph_of(loss).count("CustomKernel")
        optimizer.update(model, gradients)
        mx.eval(loss, model.state, optimizer.state)
        losses.append(loss.item())
    return losses, launches


def test_training_follows_plain_mlx():
    (ours, our_launches), (plain, plain_launches) = train(ua), train(PlainOps)
    assert our_launches >= 8
    assert plain_launches == 0
    assert ours[-1] < ours[0] / 2
    np.testing.assert_allclose(ours, plain, rtol=1e-3)

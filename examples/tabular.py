"""An in-context regressor for tables, in plain NumPy or CuPy (--cupy), with no autograd. It needs tqdm.

Each table has a linear law of its own. Every row attends to the table's labelled rows, and the model predicts the
labels of the last few. Always guessing zero has a loss of 1.
"""

import argparse
import importlib
from typing import Any

import numpy as np
from tqdm import trange

import unified_attn as ua

Array = Any  # NumPy's or CuPy's
FEATURES, LABELLED, ASKED = 3, 32, 16
WIDTH, HEADS, LAYERS = 32, 2, 2


def tables(rng: np.random.Generator, batch: int) -> tuple[Array, Array, Array]:
    """Rows of features and label, how many of them are labelled in each table, and the labels to predict."""
    x = rng.standard_normal((batch, LABELLED + ASKED, FEATURES), np.float32)
    y = x @ rng.standard_normal((batch, FEATURES, 1), np.float32) / FEATURES**0.5
    known = rng.integers(LABELLED // 2, LABELLED + 1, batch)
    is_known = np.arange(LABELLED + ASKED)[:, None] < known[:, None, None]
    return np.concatenate([x, y * is_known], -1), known, y[:, LABELLED:]


def initial_weights(rng: np.random.Generator) -> dict[str, Array]:
    shapes = {"embed": (FEATURES + 1, WIDTH), "head": (WIDTH, 1)}
    shapes |= {f"{name}{layer}": (WIDTH, WIDTH) for name in "qkvo" for layer in range(LAYERS)}
    return {name: rng.standard_normal(shape, np.float32) * 0.5 / shape[0] ** 0.5 for name, shape in shapes.items()}


def loss_and_gradients(w: dict[str, Array], rows: Array, known: Array, labels: Array) -> tuple[Array, dict[str, Array]]:
    options = {"num_heads": HEADS, "kv_lengths": known}  # the heads stay packed in the last axis
    h, saved = rows @ w["embed"], []
    for layer in range(LAYERS):
        qkv = [h @ w[f"{name}{layer}"] for name in "qkv"]
        out, lse = ua.attention(*qkv, return_lse=True, **options)
        saved.append((h, qkv, out, lse))
        h = h + out @ w[f"o{layer}"]
    pred = h[:, LABELLED:] @ w["head"]
    gradients = {}

    def through(name: str, x: Array, dy: Array) -> Array:
        """The backward pass of `x @ w[name]`."""
        gradients[name] = x.reshape(-1, x.shape[-1]).T @ dy.reshape(-1, dy.shape[-1])
        return dy @ w[name].T

    dh = np.zeros_like(h)
    dh[:, LABELLED:] = through("head", h[:, LABELLED:], ua.mse_loss_backward(1.0, pred, labels))
    for layer, (h, qkv, out, lse) in reversed(list(enumerate(saved))):
        dqkv = ua.attention_backward(through(f"o{layer}", out, dh), *qkv, out, lse, **options)[:3]
        dh = dh + sum(through(f"{name}{layer}", h, dx) for name, dx in zip("qkv", dqkv, strict=True))
    through("embed", rows, dh)
    return ua.mse_loss(pred, labels), gradients


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--cupy", action="store_true")
    arguments = parser.parse_args()

    xp, rng = importlib.import_module("cupy" if arguments.cupy else "numpy"), np.random.default_rng(0)
    weights = {name: xp.asarray(x) for name, x in initial_weights(rng).items()}
    means, squares = (dict.fromkeys(weights, 0.0) for _ in range(2))
    losses = []
    for _ in (progress := trange(arguments.steps)):
        loss, gradients = loss_and_gradients(weights, *map(xp.asarray, tables(rng, arguments.batch)))
        for name, gradient in gradients.items():  # Adam
            means[name] = 0.9 * means[name] + 0.1 * gradient
            squares[name] = 0.99 * squares[name] + 0.01 * gradient**2
            weights[name] -= 5e-3 * means[name] / (squares[name] ** 0.5 + 1e-8)
        losses.append(loss.item())
        progress.set_postfix(loss=losses[-1], refresh=False)
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")


if __name__ == "__main__":
    main()

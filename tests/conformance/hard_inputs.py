"""A seeded generator of inputs that are finite, but far from unit normal.

Each kind changes unit-normal float64 arrays in place. The seed draws the arrays, and how extreme the case is.
"""

import ml_dtypes
import numpy as np

from .inputs import FLOAT16, FLOAT64

KINDS = {}


def kind(function):
    KINDS[function.__name__] = function
    return function


class Draw:
    def __init__(self, shape, dtype, seed):
        self.shape, self.dtype, self.seed, self.rng = shape, dtype, seed, np.random.default_rng([seed, 1])
        self.q, self.k, self.v, self.dout = shape.arrays(FLOAT64, seed)
        self.bias = None

    def size(self, low, high, in_float16=None):
        """Log-uniform. float16 has a narrower range, so it may have an upper end of its own."""
        high = in_float16 if self.dtype == FLOAT16 and in_float16 else high
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def in_turn(self, *choices):
        """Successive seeds go through all choices."""
        return choices[self.seed % len(choices)]

    def add_to_logits(self, by_key):
        """Through channel 0, as a model without a bias would."""
        self.q[..., 0] = 4
        self.k[..., 0] = by_key * self.shape.head_dim**0.5 / 4


def hard_input(name, shape, dtype, seed):
    """`[q, k, v, dout]` and a bias, or None."""
    draw = Draw(shape, dtype, seed)
    KINDS[name](draw)
    arrays = [x.astype(dtype) for x in (draw.q, draw.k, draw.v, draw.dout)]
    assert all(np.isfinite(x.astype(FLOAT64)).all() for x in arrays)
    return arrays, None if draw.bias is None else draw.bias.astype(dtype)


@kind
def sink(draw):
    """One key takes nearly all the weight and has next to no value, so the result is made of the lightest weights."""
    key = draw.in_turn(0, 0, draw.shape.keys // 2)
    draw.add_to_logits(draw.size(10, 40, in_float16=14) * (np.arange(draw.shape.keys) == key))
    # The sink's logit differs by row and head. One number's rounding would favour either kernel by chance.
    draw.q[..., 0] *= draw.rng.uniform(0.9, 1, draw.q.shape[:-1])
    draw.k[..., 0] *= draw.rng.uniform(0.9, 1, (*draw.k.shape[:-2], 1))
    draw.v[..., key, :] *= draw.in_turn(0, 1e-3)


@kind
def sharp_heads(draw):
    draw.q *= draw.size(*draw.in_turn((3, 10), (10, 100), (100, 1000)))


@kind
def own_key(draw):
    """Each query points at the key in its own position."""
    logit = draw.size(*draw.in_turn((12, 30), (30, 1e3)))
    draw.k *= (logit * draw.shape.head_dim**0.5) ** 0.5 / np.linalg.norm(draw.k, axis=-1, keepdims=True)
    draw.q[...] = draw.k[..., -draw.shape.queries :, :]


@kind
def common_component(draw):
    """The logits are large and their differences are not, as where keys have a bias."""
    channel = draw.in_turn(1, -1, draw.shape.head_dim // 2, 4)
    draw.q[..., channel] = draw.k[..., channel] = (draw.size(30, 3000) * draw.shape.head_dim**0.5) ** 0.5
    draw.q *= draw.in_turn(1, 3)


@kind
def common_direction(draw):
    """The same, spread over all channels."""
    direction = draw.rng.standard_normal(draw.shape.head_dim) * draw.size(2, 10)
    draw.q += direction
    draw.k += direction


@kind
def outlier_tokens(draw):
    """Several, as the errors of two kernels in a single row are in any ratio."""
    x = draw.in_turn(draw.v, draw.k, draw.dout, draw.q)
    x[..., x.shape[-2] // 2 :: 16, :] *= draw.size(30, 1e12, in_float16=300)


@kind
def outlier_channels(draw):
    """What one factor of a product gains in a channel, the other loses."""
    first, second = draw.in_turn((draw.q, draw.k), (draw.k, draw.q), (draw.dout, draw.v), (draw.v, draw.dout))
    channels, gain = draw.rng.choice(first.shape[-1], 2, replace=False), draw.size(30, 1e12, in_float16=300)
    first[..., channels] *= gain
    second[..., channels] /= gain


@kind
def rising_logits(draw):
    draw.add_to_logits(np.linspace(0, draw.size(5, 500), draw.shape.keys))


@kind
def falling_logits(draw):
    draw.add_to_logits(np.linspace(draw.size(5, 500), 0, draw.shape.keys))


@kind
def huge_bias(draw):
    """Padding on the left under a causal mask, both as a finite bias. The first rows have it at every key."""
    _, _, queries, keys = draw.shape.scores
    position, key = np.arange(keys - queries, keys)[:, None], np.arange(keys)
    lowest = float(ml_dtypes.finfo(draw.dtype).min)
    fill = max(draw.in_turn(lowest, -1e30, -1e4), lowest)
    draw.bias = np.where((key > position) | (key <= position[queries // 4]), fill, 0)


@kind
def mixed_scales(draw):
    """Tokens of v and dout, and channels of q against those of k, are each of a size of their own."""

    def gains(*shape):
        return spread ** draw.rng.uniform(-1, 1, shape)

    spread = draw.size(3, 1e6, in_float16=10)
    by_channel = gains(draw.shape.head_dim)
    draw.q *= by_channel
    draw.k /= by_channel
    draw.v *= gains(draw.shape.keys, 1)
    draw.dout *= gains(draw.shape.queries, 1)


def scale_values(draw, gain):
    """Under logits that rise, so that no early maximum serves the later keys."""
    draw.add_to_logits(np.linspace(0, draw.size(5, 30), draw.shape.keys))
    draw.v *= gain
    draw.dout /= gain**0.5


@kind
def huge_values(draw):
    scale_values(draw, float(ml_dtypes.finfo(draw.dtype).max) / 2**10)


@kind
def tiny_values(draw):
    scale_values(draw, float(ml_dtypes.finfo(draw.dtype).smallest_normal) * 2**10)

"""Attention calls to plan without a GPU."""

import pytest

import unified_attn as ua
from tests.conformance.inputs import Shape
from tests.cuda.offline import planned, shaped
from unified_attn.dtypes import accumulator

both_passes = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])


def plan(arch, shape, backward=False, dtype="bfloat16", **options):
    """The launch and kernels."""
    rows, keys = shape.scores[:3], (shape.batch, shape.kv_heads, shape.keys)
    dims = shape.head_dim, shape.value_dim or shape.head_dim
    (q, out), (k, v) = ([shaped(*lead, dim, dtype=dtype) for dim in dims] for lead in (rows, keys))
    if not backward:
        return planned(arch, ua.attention, q, k, v, **options)
    lse = shaped(*rows, dtype=accumulator(dtype))
    return planned(arch, ua.attention_backward, out, q, k, v, out, lse, **options)


def attention_call(arch, backward, dtype, head_dim, value_dim=None, tokens=2048, every_option=False, **options):
    """A batch of 2 with 4 heads, by default long enough for the general kernels to get it."""
    if every_option:
        options |= {
            "window": (100, 5),
            "q_offset": [3, 4],
            "mask": shaped(2, 1, tokens, tokens, dtype="bool"),
            "bias": shaped(4, 1, tokens, dtype=dtype),
            "softcap": 3.0,
            "alibi_slopes": [1, 2, 3, 4],
            "sinks": [1, 2, 3, 4],
            "kv_lengths": [5, 6],
            "dropout": 0.1,
            "seed": 1,
        }
    if backward:
        options["bias_grad"] = every_option
    return plan(arch, Shape(2, 4, 4, tokens, tokens, head_dim, value_dim), backward, dtype, **options)

"""Attention calls to plan without a GPU, long enough for the general kernels to get them."""

from offline import planned, shaped

import unified_attn as ua
from unified_attn.dtypes import accumulator


def attention_call(arch, backward, dtype, head_dim, value_dim=None, tokens=2048, every_option=False, **options):
    """The launch and kernels for a batch of 2 with 4 heads."""
    q, v = (shaped(2, 4, tokens, dim, dtype=dtype) for dim in (head_dim, value_dim or head_dim))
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
    if not backward:
        return planned(arch, ua.attention, q, q, v, **options)
    lse = shaped(2, 4, tokens, dtype=accumulator(dtype))
    return planned(arch, ua.attention_backward, v, q, q, v, v, lse, bias_grad=every_option, **options)

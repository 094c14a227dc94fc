"""Attention problems of every kind, as the facade would hand them to a backend."""

import random

from unified_attn.dtypes import accumulator
from unified_attn.problems import SCALAR, AttentionOperands, AttentionProblem, Repeat, Spec, dense_strides

CAPACITY = 2**17  # of a cache that keys are a view of


def _strides(shape, memory):
    batch, heads, tokens, dim = shape
    if memory == "reversed":
        return tuple(-stride for stride in dense_strides(shape))
    room = {"cache": (batch, heads, CAPACITY, dim), "odd pitch": (batch, heads, tokens, dim + tokens % 3)}
    return dense_strides(room.get(memory, shape), token_major=memory == "token-major")


def attention_problem(seed, q_len, kv_len, **fixed):
    """`seed` chooses all but the lengths and the choices that are `fixed`."""
    rng = random.Random(seed)

    def choose(name, *values):
        return fixed.get(name, rng.choice(values))

    def option(name, value):
        return value if choose(name, True, *[False] * 4) and (name in fixed or has_options) else None

    def array(*shape, dtype, memory="dense"):
        return Spec(shape, dtype, _strides(shape, memory) if len(shape) == 4 else dense_strides(shape))

    def rows(name, heads, tokens, dim):
        memory = choose(name, *[usual_memory] * 30, "reversed", "odd pitch") if "memory" not in fixed else usual_memory
        return array(1 if packed else batch, heads, tokens, dim, dtype=dtype, memory=memory)

    def by_score(name, dtype):
        shape = [rng.choice((size, size, 1)) for size in (batch, heads, q_len, kv_len)]
        repeats = (Repeat(2, batch // 2),) if shape[0] == 8 and rng.random() < 0.5 else ()
        spec = option(name, array(shape[0] // 2 if repeats else shape[0], *shape[1:], dtype=dtype))
        return (spec, repeats) if spec and not packed else (None, ())

    has_options, backward = choose("options", False, True), choose("backward", False, True)
    dtype = choose("dtype", "float16", "bfloat16", "bfloat16", "float32", "float32", "float64")
    batch, kv_heads, group = choose("batch", 1, 1, 2, 8, 40), choose("kv_heads", 1, 2, 8), choose("group", 1, 1, 4)
    head_dim = choose("head_dim", 16, 20, 32, 64, 64, 64, 80, 128, 128, 128, 192, 256, 320)
    value_dim = choose("value_dim", *[head_dim] * 7, 64)
    heads, wide, packed = kv_heads * group, accumulator(dtype), option("packed", True)
    usual_memory, by_sequence = choose("memory", "dense", "token-major", "cache"), array(batch, dtype="int32")
    (mask, mask_repeats), (bias, bias_repeats) = by_score("mask", "bool"), by_score("bias", rng.choice((dtype, wide)))
    dropout, q = option("dropout", 0.25) or 0.0, rows("q", heads, q_len, head_dim)
    operands = {
        "k": rows("k", kv_heads, kv_len, head_dim),
        "v": rows("v", kv_heads, kv_len, value_dim),
        "alibi_slopes": option("alibi_slopes", array(rng.choice((1, batch)), heads, dtype=wide)),
        "sinks": option("sinks", array(heads, dtype=wide)),
        "q_offset": option("q_offset", rng.choice((SCALAR, by_sequence))),
        "seed": rng.choice((SCALAR, array(1, dtype="int64"))) if dropout else None,
    }
    if packed:
        operands |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), array(batch + 1, dtype="int32"))
    else:
        operands |= {name: option(name, by_sequence) for name in ("q_lengths", "kv_lengths")}
    if backward:
        operands |= {name: rows(name, heads, q_len, value_dim) for name in ("dout", "out")}
        operands |= {"lse": (lse := array(*q.shape[:3], dtype=wide)), "dlse": option("dlse", lse)}
    return AttentionProblem(
        AttentionOperands(q, mask=mask, bias=bias, **operands),
        backward=backward,
        dtype=dtype,
        batch=batch,
        heads=heads,
        kv_heads=kv_heads,
        q_len=q_len,
        kv_len=kv_len,
        head_dim=head_dim,
        value_dim=value_dim,
        scale=option("scale", -1e39) or head_dim**-0.5,
        window=choose("window", (None, None), (None, None), (None, 0), (None, 0), (300, 0), (40, 7)),
        softcap=option("softcap", 30.0),
        dropout=dropout,
        wants_lse=choose("wants_lse", False, True) and not backward,
        wants_dbias=choose("wants_dbias", False, True) and backward and bool(bias),
        deterministic=choose("deterministic", False, True),
        token_major=usual_memory == "token-major",
        tiles=None,
        mask_repeats=mask_repeats,
        bias_repeats=bias_repeats,
    )


def operands_for(problem, salt=0):
    """An address for each array, and a value for each int."""
    return [
        None if spec is None else 5 + salt if spec is SCALAR else (slot + 1 << 20) + 256 * salt
        for slot, spec in enumerate(problem.operands)
    ]

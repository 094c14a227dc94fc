"""Attention's options: each alone, all together, in seeded random combinations, and at their corners."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import unified_attn as ua
from unified_attn import oracle, plans
from unified_attn.problems import MAX_POSITION

from .checks import FORWARD, assert_close, assert_same_bits, check_attention, run_attention
from .inputs import (
    BFLOAT16,
    DECODING,
    FEW_QUERIES,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    LONG,
    OPTIONS,
    SHORT,
    SMALL,
    VIEWS,
    Shape,
    int32,
    normal,
    one_head,
    option_values,
)

pytestmark = [pytest.mark.every_path, pytest.mark.one_in(5)]

INT32 = np.iinfo(np.int32)


@pytest.mark.parametrize("name", OPTIONS)
def test_alone(target, name):
    # Positions matter only to an option that reads them.
    options = option_values([name, "causal"] if name == "q_offset" else [name], LONG, FLOAT16)
    check_attention(target, *LONG.arrays(FLOAT16), **options)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        pytest.param(FLOAT16, LONG, marks=pytest.mark.every_library),
        (BFLOAT16, Shape(1, 2, 1, head_dim=128)),
        (FLOAT16, one_head(head_dim=256)),
        (FLOAT32, LONG),
        (FLOAT64, LONG),
        (FLOAT16, LONG._replace(batch=1, queries=144, keys=272)),  # rows of mask and bias on 16-byte boundaries
        (FLOAT16, FEW_QUERIES),
        (FLOAT16, DECODING),
        (FLOAT16, SHORT),
        (FLOAT32, SHORT),
    ],
    ids=str,
)
def test_all_together(target, dtype, shape):
    check_attention(target, *shape.arrays(dtype), **option_values(OPTIONS, shape, dtype))


@pytest.mark.parametrize("seed", range(9))
def test_random_combination(target, seed):
    rng = np.random.default_rng(seed)
    shape = [LONG._replace(batch=1), DECODING, SHORT][seed % 3]
    shape = shape._replace(keys=int(rng.integers(shape.keys * 3 // 4, shape.keys + 1)))
    dtype = [FLOAT16, BFLOAT16, FLOAT32][seed // 3]
    names = [name for name in OPTIONS if rng.random() < 0.4]
    check_attention(target, *shape.arrays(dtype, seed), **option_values(names, shape, dtype, seed))


def test_a_repeat_gives_the_same_bits(target):
    arrays, options = LONG.arrays(FLOAT16), option_values(OPTIONS, LONG, FLOAT16)
    assert_same_bits(*(run_attention(target, *arrays, **options) for _ in range(2)))


@pytest.mark.parametrize("form", ["bthd", "packed", "two-batch-axes"])
def test_options_mean_the_same_in_every_layout(target, form):
    shape = SMALL._replace(batch=4)
    arrays, options = shape.arrays(FLOAT16), option_values(OPTIONS, shape, FLOAT16)
    if form == "bthd":
        arrays, options["layout"] = [x.swapaxes(1, 2) for x in arrays], "bthd"
    elif form == "packed":
        arrays, options["num_heads"] = [x.swapaxes(1, 2).reshape(4, x.shape[2], -1) for x in arrays], shape.heads
    else:
        arrays = [x.reshape(2, 2, *x.shape[1:]) for x in arrays]
        options.update({name: options[name].reshape(2, 2, *options[name].shape[1:]) for name in ("mask", "dlse")})
    check_attention(target, *arrays, **options)


@pytest.mark.every_library
@pytest.mark.parametrize("spelling", ["list", "int64", "int16", "float32", "strided"])
def test_lengths_offsets_slopes_and_sinks_in_any_spelling(target, spelling):
    arrays, options = SMALL.arrays(FLOAT16)[:3], option_values(OPTIONS[:-1], SMALL, FLOAT16)
    respelled = dict(options)
    for name in ("q_offset", "q_lengths", "kv_lengths", "alibi_slopes", "sinks"):
        if spelling == "list":
            respelled[name] = options[name].tolist()
        elif spelling == "strided":
            respelled[name] = VIEWS["every-other"](options[name])
        elif options[name].dtype.kind == "i":
            respelled[name] = options[name].astype(spelling)
    assert_same_bits(run_attention(target, *arrays, **respelled), run_attention(target, *arrays, **options))


# Positions


def keys_seen(target, queries, keys, **options):
    """With equal scores, lse is the log of the number of visible keys."""
    q, k, v, _ = one_head(queries, keys).arrays(FLOAT16)
    return np.exp(run_attention(target, np.zeros_like(q), k, v, **options).lse[0, 0]).round()


def test_the_last_query_meets_the_last_key(target):
    assert_array_equal(keys_seen(target, 32, 1024, causal=True), np.arange(993, 1025))
    assert_array_equal(keys_seen(target, 32, 1024, causal=True, q_offset=0), np.arange(1, 33))


def test_more_queries_than_keys(target):
    result = check_attention(target, *one_head(5, 2).arrays(FLOAT16), causal=True, floor=1.0)
    assert not result.out[0, 0, :3].any() and not result.dq[0, 0, :3].any()
    assert_array_equal(result.lse[0, 0] == -np.inf, [True, True, True, False, False])


def test_a_window_of_three_holds_four_keys(target):
    assert_array_equal(keys_seen(target, 131, 131, window=(3, 0)), np.minimum(np.arange(1, 132), 4))


@pytest.mark.parametrize("window", [(0, 0), (0, 5), (64, 0), (127, 128), (None, 9), (9, None), (2**31, 2**40)], ids=str)
def test_windows(target, window):
    check_attention(target, *one_head(131, 270).arrays(FLOAT16), window=window)


@pytest.mark.parametrize("q_offset", [0, -70, -131, 64, 149, 1000])
def test_q_offsets(target, q_offset):
    check_attention(target, *one_head().arrays(FLOAT16), causal=True, q_offset=q_offset)


@pytest.mark.parametrize("options", [{"causal": True}, {"window": (75, 18)}], ids=["causal", "window"])
def test_q_offsets_at_the_ends_of_int32(target, options):
    shape = SMALL._replace(batch=4, heads=1)
    limit = MAX_POSITION if target.reads_values else INT32.max
    q_offset = int32([limit, -limit, limit - 200, -7])
    check_attention(target, *shape.arrays(FLOAT16), q_offset=q_offset, **options)


@pytest.mark.parametrize("scale", [0.0, -0.125])
def test_zero_and_negative_scale(target, scale):
    q, k, v, dout = one_head().arrays(FLOAT16)
    result = check_attention(target, q, k, v, dout, causal=True, scale=scale)
    if scale == 0:
        means = np.cumsum(v.astype(FLOAT64), -2) / np.arange(1, 151)[:, None]
        assert_close(result.out, means[..., -131:, :], FORWARD[FLOAT16])


def test_alibi_slopes_for_each_sequence(target):
    slopes = np.array([[0.03, 0.01], [0.0, 0.06]], FLOAT32)
    check_attention(target, *SMALL.arrays(FLOAT16), alibi_slopes=slopes)


# Masks and biases

BROADCAST_SHAPES = [(131,), (67, 131), (2, 1, 131), (2, 1, 1, 131), (2, 1, 67, 131), (2, 2, 67, 131), (67, 1)]


@pytest.mark.parametrize("shape", BROADCAST_SHAPES, ids=str)
def test_mask_broadcasts(target, shape):
    check_attention(target, *SMALL.arrays(FLOAT16), mask=normal(FLOAT32, shape)[0] > -0.5)


@pytest.mark.parametrize("shape", BROADCAST_SHAPES[:-1], ids=str)
def test_bias_broadcasts_and_its_gradient_is_summed(target, shape):
    result = check_attention(target, *SMALL.arrays(FLOAT16), bias=normal(FLOAT16, shape, seed=1)[0])
    assert (result.dbias.shape, result.dbias.dtype) == (shape, FLOAT16)


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("shape", [(67, 1), (2, 1, 1)], ids=str)
def test_a_bias_that_is_the_same_for_all_keys_gets_its_gradient_from_sinks_and_dlse(target, shape, dtype):
    options = option_values(["sinks", "dlse"], SMALL, dtype)
    check_attention(target, *SMALL.arrays(dtype), bias=normal(dtype, shape, seed=1)[0], **options)


def over_batch_axes(lead, shape, dtype):
    return [x.reshape(*lead, *x.shape[1:]) for x in shape._replace(batch=math.prod(lead)).arrays(dtype)]


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        pytest.param(FLOAT16, SMALL._replace(keys=136), marks=pytest.mark.every_library),  # aligned rows
        (FLOAT32, SMALL),
        (FLOAT16, DECODING),
        (FLOAT16, SHORT),
    ],
    ids=str,
)
def test_a_pair_bias_beside_a_mask_for_each_row_of_an_alignment(target, dtype, shape):
    """AlphaFold's bias, and a mask that is shared along the other batch axis."""
    (bias,) = normal(dtype, (2, 1, *shape.scores[1:]), seed=1)
    mask = np.arange(shape.keys) < shape.keys // int32([1, 4, 2]).reshape(3, 1, 1, 1)
    check_attention(target, *over_batch_axes((2, 3), shape, dtype), bias=bias, mask=mask)


@pytest.mark.parametrize(
    ("lead", "of_bias", "of_mask"),
    [
        ((2, 3), (1, 3, 2, 1), (2, 1, 1, 9)),
        ((2, 1, 3, 2), (2, 1, 1, 1, 1, 9), (1, 1, 1, 2, 2, 1)),
        ((3, 2, 2), (1, 2, 1, 2, 9), (3, 1, 2, 1, 9)),
        ((2, 2, 3, 2), (2, 1, 3, 1, 1, 1), (1, 2, 3, 1, 1, 1)),
    ],
    ids=str,
)
def test_mask_and_bias_broadcast_along_any_batch_axes(target, lead, of_bias, of_mask):
    bias, noise = normal(FLOAT16, (*of_bias, 20), (*of_mask, 20), seed=1)
    arrays = over_batch_axes(lead, Shape(1, 2, 1, 9, 20, 16), FLOAT16)
    lengths = int32(20 - 3 * (np.arange(math.prod(lead)) % 3 == 1))
    check_attention(target, *arrays, bias=bias, mask=noise > -0.5, kv_lengths=lengths)


def test_a_bias_that_rows_share_is_not_copied_for_each(target):
    """Neither the arrays that the launch gets, nor the gradient that it makes, nor its workspace hold 64 of them."""
    q, bias, lse = (np.zeros(shape, FLOAT32) for shape in [(2, 64, 1, 512, 8), (2, 1, 1, 512, 512), (2, 64, 1, 512)])
    q, mask, bias, lse = map(target.put, (q, bias == 0, bias, lse))
    options = {"mask": mask, "bias": bias, "bias_grad": True, "backend": target.backend}
    prepared = plans.prepared(ua.attention_backward, q, q, q, q, q, lse, **options)
    assert prepared.problem.operands.mask.shape == prepared.problem.operands.bias.shape == (2, 1, 512, 512)
    spares = sum(x.nbytes for x in (*[q] * 8, lse, mask, bias, bias)) if target.is_mlx_on_cuda else 0  # of each array
    assert prepared.launch.workspace_bytes - spares < 16 * bias.nbytes


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_mask_and_bias_with_aligned_rows(target, name):
    shape = one_head(131, 272)
    check_attention(target, *shape.arrays(FLOAT16), **option_values([name], shape, FLOAT16))


@pytest.mark.parametrize("view", ["transposed", "misaligned", "odd-row-pitch", "reversed"])
@pytest.mark.parametrize("name", ["mask", "bias"])
def test_mask_and_bias_strides(target, name, view):
    value = option_values([name], SMALL, FLOAT16)[name]
    check_attention(target, *SMALL.arrays(FLOAT16), **{name: VIEWS[view](value)})


@pytest.mark.parametrize(("dtype", "true"), [(np.uint8, 2), (np.int32, 256), (np.int64, -(2**32))])
def test_an_integer_mask_hides_its_zeros(target, dtype, true):
    mask = option_values(["mask"], SMALL, FLOAT16)["mask"]
    check_attention(target, *SMALL.arrays(FLOAT16), mask=mask.astype(dtype) * dtype(true))


def test_a_float32_bias_keeps_its_precision_beside_float16(target):
    bias = 100 + normal(FLOAT32, SMALL.scores, seed=1)[0]
    assert check_attention(target, *SMALL.arrays(FLOAT16), bias=bias).dbias.dtype == FLOAT32


def test_dbias_is_computed_only_on_request(target):
    q, k, v, dout = SMALL.arrays(FLOAT16)
    options = option_values(["bias"], SMALL, FLOAT16)
    result = run_attention(target, q, k, v, dout, **options)
    gradients = target.call(ua.attention_backward, dout, q, k, v, result.out, result.lse, **options)
    assert gradients.dbias is None and gradients.dsinks is None
    assert_close(gradients.dq, result.dq, FORWARD[FLOAT16])


def hiding(name, visible, dtype=FLOAT16):
    return {"mask": visible} if name == "mask" else {"bias": np.where(visible, 0, -np.inf).astype(dtype)}


@pytest.mark.parametrize("name", ["mask", "bias"])
@pytest.mark.parametrize("size", [8, 132])
def test_wholly_hidden_rows_give_zeros(target, size, name):
    visible = np.zeros((size, size), bool)
    visible[: size // 2, : size // 2] = True
    result = check_attention(target, *one_head(size, size).arrays(FLOAT16), **hiding(name, visible))
    assert not any(x[..., size // 2 :, :].any() for x in (result.out, result.dq, result.dk, result.dv))


@pytest.mark.parametrize("name", ["mask", "bias"])
@pytest.mark.parametrize("queries", [1, 67])
def test_wholly_hidden_leading_tiles(target, queries, name):
    check_attention(target, *one_head(queries, 400).arrays(FLOAT16), **hiding(name, np.arange(400) >= 300))


@pytest.mark.parametrize("name", ["mask", "bias", "causal", "window"])
def test_nan_in_a_hidden_key_does_not_reach_the_output(target, name):
    q, k, v, _ = one_head().arrays(FLOAT16)
    options, blind_rows = {
        "mask": (hiding("mask", np.arange(150) != 100), np.s_[:]),
        "bias": (hiding("bias", np.arange(150) != 100), np.s_[:]),
        "causal": ({"causal": True}, np.s_[:81]),
        "window": ({"window": (10, 100)}, np.s_[92:]),
    }[name]
    clean = run_attention(target, q, k, v, **options)
    k[..., 100, :] = np.nan
    dirty = run_attention(target, q, k, v, **options)
    assert_array_equal(dirty.out[0, 0, blind_rows], clean.out[0, 0, blind_rows])


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32], ids=str)
def test_the_most_negative_finite_bias(target, dtype):
    arrays, bias = SMALL.arrays(dtype), np.zeros((67, 131), dtype)
    bias[:, :129:2] = bias[3, :129] = ml_dtypes.finfo(dtype).min
    check_attention(target, *arrays, bias=bias)
    bias[5] = ml_dtypes.finfo(dtype).min
    result = run_attention(target, *arrays, bias=bias)
    assert all(np.isfinite(x.astype(FLOAT64)).all() for x in result if x is not None)
    assert result.out[..., 5, :].any(), "a finite bias hides nothing"


# Lengths


def nan_past(x, lengths):
    x = x.copy()
    for sequence, length in zip(x, lengths, strict=True):
        sequence[:, length:] = np.nan
    return x


@pytest.mark.parametrize(
    ("dtype", "shape", "names"),
    [
        (FLOAT16, LONG, ["q_lengths", "kv_lengths"]),
        (FLOAT16, LONG, OPTIONS),
        (FLOAT32, LONG, OPTIONS),
        (FLOAT16, FEW_QUERIES, OPTIONS),
        (FLOAT16, DECODING, OPTIONS),
        (FLOAT16, SHORT, OPTIONS),
    ],
    ids=["lengths-alone", "long", "float32", "few-queries", "decoding", "short"],
)
def test_nan_past_the_lengths_affects_nothing(target, dtype, shape, names):
    shape = shape._replace(batch=3)
    options = option_values(names, shape, dtype)
    q_lengths = options["q_lengths"] = int32([shape.queries // 2, shape.queries, 0])
    kv_lengths = options["kv_lengths"] = int32([shape.keys // 2 + 1, 0, shape.keys - 1])
    q, k, v, dout = map(nan_past, shape.arrays(dtype), (q_lengths, kv_lengths, kv_lengths, q_lengths))
    if "bias" in options:
        bias = nan_past(np.broadcast_to(options["bias"], shape.scores), q_lengths)
        options["bias"] = nan_past(bias.swapaxes(2, 3), kv_lengths).swapaxes(2, 3).copy()
        options["dlse"] = nan_past(options["dlse"], q_lengths)
    result = check_attention(target, q, k, v, dout, **options)
    assert not (result.out[np.isnan(dout)].any() or result.dq[np.isnan(q)].any())
    assert not (result.dk[np.isnan(k)].any() or result.dv[np.isnan(v)].any())


def test_lengths_set_each_sequences_default_offset(target):
    shape = LONG._replace(batch=4, heads=1)
    lengths = {"q_lengths": int32([131, 64, 1, 128]), "kv_lengths": int32([128, 150, 129, 1])}
    check_attention(target, *shape.arrays(FLOAT16), causal=True, **lengths)


@pytest.mark.every_library
@pytest.mark.parametrize("shape", [LONG, DECODING, SHORT], ids=["long", "decoding", "short"])
def test_lengths_out_of_range_on_a_device_are_clamped(target, shape):
    shape = shape._replace(batch=4)
    arrays, options = shape.arrays(FLOAT16), option_values(OPTIONS, shape, FLOAT16)
    options["q_lengths"] = int32([INT32.max, -1, shape.queries + 1, shape.queries])
    options["kv_lengths"] = int32([shape.keys + 1, shape.keys, INT32.max, INT32.min])
    if target.reads_values:
        with pytest.raises(ValueError, match="lengths"):
            run_attention(target, *arrays, **options)
    else:
        check_attention(target, *arrays, **options)


@pytest.mark.parametrize("queries", [1, 4])
def test_a_decoded_sequence_does_not_depend_on_its_batch_or_padding(target, queries):
    q, k, v, _ = Shape(5, 4, 1, queries, 2500, 128).arrays(BFLOAT16)
    lengths = int32([40, 2500, 777, 1, 1300])

    def decode(sequences, capacity):
        cache = [x[sequences, :, :capacity] for x in (k, v)]
        return run_attention(target, q[sequences], *cache, causal=True, kv_lengths=lengths[sequences])

    batch = decode(np.s_[:], 2500)
    for capacity in (777, 1024, 2500):
        assert_same_bits(decode(np.s_[2:3], capacity)[:2], (batch.out[2:3], batch.lse[2:3]))


# Sinks, dropout, lse and weights


@pytest.mark.parametrize("keys", [131, pytest.param(0, marks=pytest.mark.every_library)])
def test_a_row_with_only_its_sink(target, keys):
    shape = SMALL._replace(queries=140, keys=keys)
    options = option_values(["sinks", "dlse"], shape, FLOAT16)
    options["dlse"][1, :, 100:] = np.nan
    result = check_attention(target, *shape.arrays(FLOAT16), causal=True, q_lengths=int32([140, 100]), **options)
    assert_close(result.lse[0, :, 0], options["sinks"], FORWARD[FLOAT32])


def test_sinks_far_from_the_scores(target):
    q, k, v, dout = SMALL._replace(heads=4).arrays(FLOAT16)
    result = run_attention(target, q, k, v, dout, sinks=np.array([-np.inf, -200, 200, 0], FLOAT32))
    assert_close(result.out[:, :2], oracle.attention(q[:, :2], k, v), FORWARD[FLOAT16])
    assert_close(result.lse[:, 2], np.full((2, 67), 200), FORWARD[FLOAT32])
    assert not result.out[:, 2].any() and not result.dsinks[:3].any()


def test_a_loss_on_lse_alone(target):
    q, k, v, dout = SMALL.arrays(FLOAT16)
    result = check_attention(target, q, k, v, np.zeros_like(dout), **option_values(["dlse"], SMALL, FLOAT16))
    assert result.dq.any() and result.dk.any() and not result.dv.any()


@pytest.mark.parametrize("tokens", [65, 200])
def test_backward_drops_what_forward_dropped(target, tokens):
    check_attention(target, *one_head(tokens, tokens).arrays(FLOAT16), causal=True, dropout=0.1, seed=7)


@pytest.mark.parametrize(("dropout", "seed"), [(0.5, 0), (0.9, -1), (0.2, 2**63), (1e-9, 2**64 + 5)])
def test_dropout_rates_and_seeds(target, dropout, seed):
    check_attention(target, *SMALL.arrays(FLOAT16), dropout=dropout, seed=seed)


@pytest.mark.every_library
def test_dropout_without_a_seed_draws_one(target):
    q, k, v, _ = SMALL.arrays(FLOAT16)
    first, second = (target.call(ua.attention, q, k, np.ones_like(v), dropout=0.2).astype(FLOAT64) for _ in range(2))
    assert not np.array_equal(first, second)
    assert abs(first.mean() - 1) < 0.05 and first.std() > 0.01


@pytest.mark.every_library
@pytest.mark.parametrize("names", [[], OPTIONS[:-1]], ids=["plain", "every-option"])
def test_attention_weights(target, names):
    (q, k, _, _), options = SMALL.arrays(FLOAT16), option_values(names, SMALL, FLOAT16)
    weights, expected = target.call(ua.attention_weights, q, k, **options), oracle.attention_weights(q, k, **options)
    assert_close(weights, expected, FORWARD[FLOAT16])
    assert not weights[expected == 0].any()

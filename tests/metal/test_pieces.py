"""No launch may outlast macOS's watchdog: long calls are cut into pieces, which changes no bit."""

import mlx.core as mx
import numpy as np
import pytest

import unified_attn as ua
from tests.conformance.checks import assert_same_bits, run_attention
from tests.conformance.inputs import FLOAT16, FLOAT32, OPTIONS, Shape, normal, option_values
from tests.conformance.test_varlen import every_option, pack
from tests.metal_standin import dispatch
from unified_attn.backends import metal
from unified_attn.backends.metal import gpu
from unified_attn.plans import prepared

from .attention_counts import FLOPS_PER_MULTIPLY
from .helpers import piece_flops, standin_only


def run_in_pieces_too(target, arrays, limits, **options):
    whole = run_attention(target, *arrays, **options)
    for limit in limits:
        with piece_flops(limit):
            assert_same_bits(run_attention(target, *arrays, **options), whole)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (FLOAT16, Shape(2, 6, 2, 40, 70)),
        (FLOAT16, Shape(3, 8, 2, 2, 300, 128)),
        (FLOAT32, Shape(2, 2, 1, 11, 40, 261, 7)),
    ],
    ids=["matrix", "decoding", "plain"],
)
def test_pieces_have_the_bits_of_one_launch(metal_target, dtype, shape):
    run_in_pieces_too(metal_target, shape.arrays(dtype), (1, 2**23), **option_values(OPTIONS, shape, dtype))


def test_pieces_cut_through_packed_sequences(metal_target):
    arrays = pack([1, 0, 3, 35, 2, 50, 31], [5, 2, 0, 40, 33, 1, 70], FLOAT16, 64)
    run_in_pieces_too(metal_target, arrays, (1, 2**23), **every_option(arrays))


@pytest.mark.parametrize("shape", [(1, 1), (70,), (3, 1, 40, 70)], ids=str)
def test_pieces_of_a_broadcast_bias(metal_target, shape):
    problem = Shape(3, 2, 1, 40, 70)
    options = option_values(["sinks", "causal"], problem, FLOAT32)
    run_in_pieces_too(metal_target, problem.arrays(FLOAT32), (1,), bias=normal(FLOAT32, shape)[0], **options)


@standin_only
def test_each_piece_is_bounded_and_has_a_command_buffer_of_its_own(metal_target):
    arrays, limit = Shape(1, 2, 1, 128, 128).arrays(FLOAT16), 2**23
    with piece_flops(limit), dispatch.counted() as launches:
        run_attention(metal_target, *arrays)
    tiled = [work for work in launches if any(name in work.name for name in ("_forward", "_dq", "_dkv"))]
    assert sum(work.multiplies for work in tiled) * FLOPS_PER_MULTIPLY == 9 * 2 * 64 * 2 * 128 * 128
    assert max(work.multiplies for work in tiled) * FLOPS_PER_MULTIPLY <= limit
    assert len({work.command_buffer for work in tiled}) == len(tiled)


@standin_only
def test_short_launches_share_a_command_buffer(metal_target):
    with dispatch.counted() as launches:
        run_attention(metal_target, *Shape(1, 2, 1, 40, 70).arrays(FLOAT16))
    assert len({work.command_buffer for work in launches}) == 1


@standin_only
def test_pieces_stay_apart_under_mx_compile():
    q, k, v, _ = map(mx.array, Shape(1, 2, 1, 128, 128).arrays(FLOAT16))
    whole = np.array(ua.attention(q, k, v))
    with piece_flops(2**23), dispatch.counted() as launches:
        assert_same_bits(np.array(mx.compile(lambda *x: ua.attention(*x))(q, k, v)), whole)
    assert len({work.command_buffer for work in launches}) == len(launches) > 1


@pytest.mark.parametrize(
    ("heads", "tokens", "options", "forward_pieces"),
    [(32, 2048, {}, 1), (32, 32768, {}, 64), (32, 32768, {"window": (511, 0)}, 1), (1, 131072, {}, 21)],
)
def test_the_pieces_of_real_calls(heads, tokens, options, forward_pieces):
    x = np.broadcast_to(np.zeros((), FLOAT16), (1, heads, tokens, 128))
    (step,) = metal.choose(prepared(ua.attention, x, x, x, **options, backend="cpu").problem, gpu.Gpu()).steps
    assert len(step.pieces) == forward_pieces


def test_a_larger_gpu_gets_larger_pieces():
    sizes = [gpu.named(f"Apple M1{size}").piece_flops for size in ("", " Pro", " Max", " Ultra")]
    assert sizes == sorted(set(sizes))
    assert gpu.named("Apple Paravirtual device").piece_flops == sizes[0]

"""The kernels of attention's tangents: Metal's limits, pieces, the work that they skip, and what cancels."""

from dataclasses import replace

import numpy as np
import pytest

from tests.conformance import targets
from tests.conformance.checks import assert_same_bits
from tests.conformance.inputs import FLOAT16, FLOAT32, OPTIONS, VIEWS, Reading, Shape, normal, one_head, option_values
from tests.conformance.tangents import MOVING, check_tangents, random_tangents, run_tangents
from tests.conformance.test_varlen import pack
from tests.metal_standin import dispatch
from unified_attn import attention_backward, bindings
from unified_attn.backends import metal
from unified_attn.backends.metal.attention.tiling import MAX_SHARED_BYTES, MAX_THREADS, Footprint, tangent_tiling
from unified_attn.backends.metal.gpu import Gpu
from unified_attn.backends.metal.plan import MAX_BUFFERS
from unified_attn.ops.attention import describe_attention
from unified_attn.ops.attention_op import ATTENTION_TANGENT, BACKWARD_TANGENT, tangent_call
from unified_attn.plans import prepared
from unified_attn.problems import AttentionOperands

from .helpers import piece_flops, standin_only

KERNELS = ("tout", "statistics", "tdq", "tdkv", "tdbias")
ALL = frozenset({"tq", "tk", "tv"})
CROWDED = Shape(2, 4, 2, 35, 40, 16)


@pytest.fixture
def mlx():
    with targets.opened("metal-mlx") as target:
        yield target


def backward_problem(q, k, v, dout, dlse=None, **options):
    """Each array is its own tangent."""
    _, operands, settings, _, _ = describe_attention(q, k, v, **options)
    slots = [AttentionOperands._fields.index(name) for name in MOVING]
    moved = {slot: operands[slot] for slot in slots if operands[slot] is not None}
    operands, settings = tangent_call(operands, settings, moved, dout, dlse)
    return bindings.prepare(BACKWARD_TANGENT, operands, settings._replace(bias_grad="bias" in options), "cpu").problem


def long_problem(heads, tokens):
    x = np.broadcast_to(np.zeros((), FLOAT16), (1, heads, tokens, 128))
    return backward_problem(x, x, x, x)


def crowded_options(tables):
    def add_tables(score, b, h, i, j, *arrays):
        return score + sum(x[h, j] for x in arrays)

    score_mod = Reading(add_tables, *normal(FLOAT32, *[(CROWDED.heads, CROWDED.keys)] * tables))
    return option_values(OPTIONS, CROWDED, FLOAT16) | {"score_mod": score_mod}


def gathers_strides(problem):
    return any(step.shader.function == "gather_strides" for step in metal.choose(problem, Gpu()).steps)


def work_by_kernel(target, op, arrays, moving=MOVING):
    with dispatch.counted() as launches:
        run_tangents(target, op, *arrays, random_tangents(*arrays[:3], {}, moving))
    return {name: work for work in launches for name in KERNELS if f"attention_{name}_" in work.name}


@pytest.mark.parametrize(("dtype", "widest"), [("float16", 576), ("float32", 256)])
def test_every_head_dim_has_tiles_that_fit(dtype, widest):
    small = long_problem(1, 1).attention
    for head_dim in range(8, 1025, 8):
        for value_dim in (8, 64, head_dim, widest):
            problem = replace(small, dtype=dtype, head_dim=head_dim, value_dim=value_dim)
            for kernel in KERNELS:
                for given in (ALL, frozenset()):
                    tiling = tangent_tiling(kernel, problem, Gpu(), given)
                    footprint = Footprint.of_tangents(kernel, dtype, head_dim, value_dim, given)
                    assert tiling.matrix == (head_dim <= widest)
                    assert tiling.threads <= MAX_THREADS
                    assert not tiling.matrix or footprint.shared_bytes(tiling) <= MAX_SHARED_BYTES


@standin_only
def test_the_widest_matrices_are_right_and_the_host_knows_their_memory(mlx):
    arrays = one_head(9, 11, 576).arrays(FLOAT16)
    check_tangents(mlx, *arrays)
    work = work_by_kernel(mlx, BACKWARD_TANGENT, arrays)
    for kernel in KERNELS[:4]:
        tiling = tangent_tiling(kernel, backward_problem(*arrays).attention, Gpu(), ALL)
        counted = Footprint.of_tangents(kernel, "float16", 576, 576, ALL).shared_bytes(tiling)
        assert 0 <= counted - work[kernel].threadgroup_bytes <= 64


def test_a_gpu_without_matrices_gets_the_plain_path():
    plan = metal.choose(long_problem(1, 64), Gpu(has_matrices=False))
    assert plan.name == "attention_plain_tangent_backward"
    assert not any(dict(step.shader.constants)["kMatrix"] for step in plan.steps)


def test_a_call_that_has_gradients_has_buffers_for_their_tangents():
    """With five arrays for the score function, the backward pass has no buffer left."""
    (q, k, v, dout), options = CROWDED.arrays(FLOAT16), crowded_options(tables=5)
    backward = prepared(attention_backward, dout, q, k, v, dout, options["dlse"], **options, backend="cpu").problem
    assert max(step.shader.buffer_count for step in metal.choose(backward, Gpu()).steps) == MAX_BUFFERS
    assert gathers_strides(backward_problem(q, k, v, dout, **options))
    assert not gathers_strides(backward_problem(q, k, v, dout))


@pytest.mark.parametrize("tokens", [256, 65536])
def test_the_workspace_is_eight_floats_for_each_query(tokens):
    assert metal.choose(long_problem(4, tokens), Gpu()).workspace_bytes == 8 * 4 * 4 * tokens


def test_gathered_strides_and_pieces_with_every_option(metal_target):
    arrays, options = CROWDED.arrays(FLOAT16), crowded_options(tables=5)
    arrays = [VIEWS[view](x) for view, x in zip(list(VIEWS)[:4], arrays, strict=True)]
    tangents = random_tangents(*arrays[:3], options)
    tangents |= {name: VIEWS[view](tangents[name]) for name, view in (("k", "every-other"), ("bias", "transposed"))}
    assert gathers_strides(backward_problem(*arrays, **options))
    whole = check_tangents(metal_target, *arrays, tangents=tangents, **options)
    with piece_flops(1):
        in_pieces = run_tangents(metal_target, BACKWARD_TANGENT, *arrays, tangents, **options)
    assert_same_bits(tuple(in_pieces.values()), tuple(whole.values()))


def test_pieces_cut_through_packed_sequences(mlx):
    q, k, v, dout, *sums = pack([1, 0, 3, 35, 2, 50], [5, 2, 0, 40, 33, 1], FLOAT16, 16)
    call = mlx, BACKWARD_TANGENT, q, k, v, dout, random_tangents(q, k, v, {}), *sums
    whole = run_tangents(*call, causal=True)
    with piece_flops(1):
        assert_same_bits(tuple(run_tangents(*call, causal=True).values()), tuple(whole.values()))


@standin_only
def test_each_piece_is_bounded_and_has_a_command_buffer_of_its_own(mlx):
    arrays, limit = one_head(128, 64, 16).arrays(FLOAT16), 2**21
    with piece_flops(limit), dispatch.counted() as launches:
        run_tangents(mlx, BACKWARD_TANGENT, *arrays, random_tangents(*arrays[:3], {}))
    tiled = [work for work in launches if "attention_" in work.name]
    assert max(work.multiplies for work in tiled) * 2 * 8**3 <= limit
    assert len({work.command_buffer for work in tiled}) == len(tiled) >= 2 * 4


@standin_only
@pytest.mark.parametrize(
    ("op", "moving", "products"),
    [
        (BACKWARD_TANGENT, "qkv", {"tout": 6, "statistics": 5, "tdq": 7, "tdkv": 8}),
        (BACKWARD_TANGENT, "v", {"tout": 2, "statistics": 2, "tdq": 3, "tdkv": 3}),
        (ATTENTION_TANGENT, "q", {"tout": 4}),
    ],
    ids=["all", "v", "q"],
)
def test_the_products_of_missing_tangents_are_skipped(mlx, op, moving, products):
    work = work_by_kernel(mlx, op, one_head(32, 32, 16).arrays(FLOAT16), moving)
    assert {kernel: x.multiplies / (32 * 32 * 16 / 8**3) for kernel, x in work.items()} == products


@pytest.mark.parametrize("kind", ["one-heavy-key", "shared-tbias"])
def test_what_cancels_in_float32(mlx, kind):
    """No tv hides the error of the weights' tangents."""
    q, k, v, dout = one_head(20, 100, 16).arrays(FLOAT32)
    bias = np.zeros((20, 100), FLOAT32)
    tangents = random_tangents(q, k, v, {"bias": bias}, ["q", "bias"])
    if kind == "one-heavy-key":
        bias[np.arange(20), 5 * np.arange(20)] = 20
    else:
        tangents["bias"] += 10_000
    check_tangents(mlx, q, k, v, dout, tangents=tangents, bias=bias)


def test_a_sink_of_minus_infinity_moves_no_row(mlx):
    q, k, v, _ = arrays = one_head(20, 20, 16).arrays(FLOAT16)
    options = {"sinks": np.array([-np.inf], FLOAT32), "causal": True, "q_offset": -5}
    found = run_tangents(mlx, ATTENTION_TANGENT, *arrays, random_tangents(q, k, v, options, ["sinks"]), **options)
    assert not found["tlse"].any() and not found["tout"].any()

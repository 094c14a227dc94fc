"""Drawn shapes, strides, dtypes and options against the oracle. The draws are seeded; `--examples N` asks for more."""

import math

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from .checks import check_attention, check_mse, check_rope, check_softmax
from .inputs import DTYPES, OPTIONS, VARLEN_OPTIONS, VIEWS, Shape, int32, normal, option_values

pytestmark = pytest.mark.every_library

seeds = st.integers(0, 2**16)
lengths = st.sampled_from([65, 129, 1, 2, 8, 9, 32, 33, 63, 64, 127, 128]) | st.integers(1, 200)
head_dims = st.sampled_from([64, 16, 128, 32]) | st.integers(1, 136)


@pytest.fixture
def for_drawn_cases(target, request):
    """Runs `check(draw)` on many draws. On a GPU most draws compile a kernel, so there are few and none is shrunk."""
    on_cpu = target.backend == "cpu"

    def run(check, gpu_examples):
        @settings(
            max_examples=request.config.getoption("--examples") or (50 if on_cpu else gpu_examples),
            phases=[Phase.generate, Phase.shrink] if on_cpu else [Phase.generate],
            derandomize=True,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(st.data())
        def case(data):
            check(data.draw)

        case()

    return run


def dtypes(target):
    return st.sampled_from([dtype for dtype in DTYPES if target.serves(dtype)])


def subsets(names):
    return st.tuples(*[st.sampled_from([(), (name,)]) for name in names]).map(lambda parts: sum(parts, ()))


def strided(draw, x):
    view = draw(st.sampled_from([None, *VIEWS]), "view")
    return VIEWS[view](x) if view and x.ndim > 1 else x


def draw_shape(draw, batch, queries, keys):
    kv_heads, group, head_dim = draw(st.tuples(st.integers(1, 2), st.integers(1, 3), head_dims), "heads, group, dim")
    return Shape(batch, kv_heads * group, kv_heads, queries, keys, head_dim, draw(st.none() | head_dims, "value dim"))


def few_elements(shape):
    """The norm of one unit-normal row or column. A result that is smaller than this may be so by chance."""
    return math.sqrt(max(shape.head_dim, shape.value_dim or 0, shape.batch * shape.heads * shape.queries))


@pytest.mark.every_path
def test_attention(target, for_drawn_cases):
    def check(draw):
        dtype, seed, names = draw(st.tuples(dtypes(target), seeds, subsets(OPTIONS)))
        shape = draw_shape(draw, *draw(st.tuples(st.integers(1, 3), lengths, lengths), "batch, queries, keys"))
        arrays, options = shape.arrays(dtype, seed), option_values(names, shape, dtype, seed)
        layout = draw(st.sampled_from(["bhtd", "bthd", "packed"]))
        if layout == "bthd":
            arrays, options["layout"] = [x.swapaxes(1, 2).copy() for x in arrays], layout
        elif layout == "packed":
            arrays = [x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1) for x in arrays]
            options["num_heads"] = shape.heads
        options.update({name: strided(draw, options[name]) for name in ("mask", "bias", "dlse") if name in options})
        check_attention(target, *(strided(draw, x) for x in arrays), floor=few_elements(shape), **options)

    for_drawn_cases(check, gpu_examples=4)


@pytest.mark.every_path
def test_broadcast_mask_and_bias(target, for_drawn_cases):
    def check(draw):
        dtype, seed, names = draw(st.tuples(dtypes(target), seeds, subsets(["causal", "sinks", "kv_lengths"])))
        lead = draw(st.lists(st.sampled_from([2, 1, 3]), min_size=1, max_size=3), "batch axes")
        shape = draw_shape(draw, math.prod(lead), *draw(st.tuples(lengths, lengths), "queries, keys"))
        own_shapes = st.tuples(*[st.sampled_from([size, 1]) for size in (*lead, *shape.scores[1:])])
        bias, noise = normal(dtype, draw(own_shapes, "bias"), draw(own_shapes, "mask"), seed=seed + 1)
        arrays = [x.reshape(*lead, *x.shape[1:]) for x in shape.arrays(dtype, seed)]
        options = {"bias": strided(draw, bias), "mask": strided(draw, noise > -1)}
        check_attention(
            target, *arrays, floor=few_elements(shape), **options, **option_values(names, shape, dtype, seed)
        )

    for_drawn_cases(check, gpu_examples=2)


@pytest.mark.every_path
def test_varlen_attention(target, for_drawn_cases):
    def check(draw):
        dtype, seed, names = draw(st.tuples(dtypes(target), seeds, subsets(VARLEN_OPTIONS)))
        sizes = draw(st.lists(st.tuples(lengths | st.just(0), lengths | st.just(0)), min_size=1, max_size=4))
        q_starts, k_starts = map(int32, np.cumsum([(0, 0), *sizes], 0).T)
        shape = draw_shape(draw, 1, int(q_starts[-1]), int(k_starts[-1]))
        arrays = [strided(draw, x[0].swapaxes(0, 1).copy()) for x in shape.arrays(dtype, seed)]
        options = option_values(names, shape._replace(batch=len(sizes), keys=60), dtype, seed)
        if "dlse" in options:
            options["dlse"] = options["dlse"][0]
        check_attention(target, *arrays, q_starts, k_starts, floor=few_elements(shape), **options)

    for_drawn_cases(check, gpu_examples=3)


def test_softmax(target, for_drawn_cases):
    def check(draw):
        dtype, seed, shape = draw(st.tuples(dtypes(target), seeds, st.lists(st.integers(1, 6), max_size=3)))
        axis, length = draw(st.tuples(st.integers(0, len(shape)), lengths | st.integers(1, 2000)), "axis, length")
        shape.insert(axis, length)
        x, dy = (strided(draw, x) for x in normal(dtype, shape, shape, seed=seed))
        check_softmax(target, x, axis, dy, floor=1 / length)

    for_drawn_cases(check, gpu_examples=8)


def test_rope(target, for_drawn_cases):
    def check(draw):
        dtype, seed = draw(st.tuples(dtypes(target), seeds))
        batch, heads, tokens, pairs, rest = draw(st.tuples(*[st.integers(1, n) for n in (3, 5, 70, 66, 9)]))
        options = draw(
            st.fixed_dictionaries({"interleaved": st.booleans(), "layout": st.sampled_from(["bhtd", "bthd"])})
        )
        axes = (heads, tokens) if options["layout"] == "bhtd" else (tokens, heads)
        (x,) = normal(dtype, (batch, *axes, 2 * pairs + rest - 1), seed=seed)
        rng, rows = np.random.default_rng(seed), draw(st.sampled_from([(tokens,), (batch, tokens)]))
        cos, sin = normal(dtype, (*rows, pairs), (*rows, pairs), seed=seed + 1)
        angles = {
            "offset": {"offset": draw(st.integers(-(10**7), 10**7)), "base": draw(st.floats(0.5, 1e7))},
            "positions": {"positions": rng.integers(0, 10**7, rows), "offset": int32(rng.integers(-99, 99, batch))},
            "freqs": {"freqs": rng.random(pairs).astype(np.float32), "offset": 1000},
            "tables": {"cos": cos, "sin": sin},
        }
        options.update(angles[draw(st.sampled_from(list(angles)))])
        check_rope(target, strided(draw, x), rotary_dim=2 * pairs, **options)

    for_drawn_cases(check, gpu_examples=8)


def test_mse(target, for_drawn_cases):
    def check(draw):
        shape, seed = draw(st.tuples(st.lists(st.integers(1, 30), max_size=3), seeds))
        pred, goal = (strided(draw, *normal(draw(dtypes(target)), shape, seed=seed + n)) for n in range(2))
        check_mse(target, pred, goal, draw(st.sampled_from(["mean", "sum", "none"])))

    for_drawn_cases(check, gpu_examples=8)

"""Sizes beyond a grid's limits and beyond 32-bit indices.

Arrays are built on the device by repeating a small block whose length is prime. A wrapped index then lands on another
part of the block, and the oracle needs to see only the block.
"""

import numpy as np
import pytest

import unified_attn as ua
from unified_attn import oracle

from .checks import FORWARD, GRADIENT, assert_close, assert_same_bits, run_attention
from .inputs import BFLOAT16, FLOAT16, FLOAT32, OPTIONS, Shape, int32, normal, option_values

pytestmark = pytest.mark.large
every_path = pytest.mark.every_path


@pytest.fixture
def roomy(target):
    if target.backend == "cpu":
        pytest.skip("NumPy's indices are 64-bit, and 2^31 elements take minutes")
    if target.library.free_bytes() < 16 * 2**30:
        pytest.skip("needs 16 GB of free GPU memory")


def repeated(target, block, times, axis=0):
    xp, block = target.library.xp, target.put(block)
    before, length, after = block.shape[:axis], block.shape[axis], block.shape[axis + 1 :]
    copies = xp.broadcast_to(block.reshape(*before, 1, length, *after), (*before, times, length, *after))
    return copies.reshape(*before, times * length, *after)


def assert_ends_close(target, actual, block, tolerance, name, axis=0):
    length = block.shape[axis]
    for end in (slice(length), slice(-length, None)):
        assert_close(target.get(actual[(slice(None),) * axis + (end,)]), block, tolerance, name)


def check_repeated_attention(target, arrays, times, axis=0, **options):
    q, k, v, dout = (repeated(target, x, times, axis) for x in arrays)
    out, lse = ua.attention(q, k, v, return_lse=True, backend=target.backend, **options)
    gradients = ua.attention_backward(dout, q, k, v, out, lse, backend=target.backend, **options)
    expected = run_attention(None, *arrays, **options)
    for name, actual in {"out": out, "lse": lse, "dq": gradients.dq, "dk": gradients.dk, "dv": gradients.dv}.items():
        tolerance = (GRADIENT if name.startswith("d") else FORWARD)[arrays[0].dtype]
        assert_ends_close(target, actual, getattr(expected, name), tolerance, name, axis)


@every_path
@pytest.mark.parametrize(
    ("shape", "times", "axis"),
    [
        (Shape(7, 1, 1, 9, 9, 16), 10_000, 0),
        (Shape(1, 7, 7, 9, 9, 16), 9_363, 1),
        (Shape(7, 1, 1, 1, 9, 16), 10_000, 0),
    ],
    ids=["batch", "heads", "decoding-batch"],
)
def test_more_short_sequences_than_a_grid_axis_holds(target, shape, times, axis):
    check_repeated_attention(target, shape.arrays(BFLOAT16), times, axis)


@every_path
@pytest.mark.usefixtures("roomy")
@pytest.mark.parametrize(("shape", "axis"), [(Shape(7, 1, 1, 67, 131), 0), (Shape(1, 7, 7, 67, 131), 1)], ids=str)
def test_more_long_sequences_than_a_grid_axis_holds(target, shape, axis):
    check_repeated_attention(target, shape.arrays(FLOAT16), 10_000, axis)


@every_path
@pytest.mark.parametrize(
    ("dtype", "head_dim", "causal"),
    [(FLOAT16, 64, False), (FLOAT16, 64, True), (FLOAT16, 128, True), (FLOAT16, 256, True), (FLOAT32, 64, True)],
    ids=str,
)
def test_more_tiles_than_a_gpu_runs_at_once(target, dtype, head_dim, causal):
    arrays = Shape(3, 2, 1, 300, 333, head_dim).arrays(dtype)
    check_repeated_attention(target, arrays, 2 if target.backend == "cpu" else 40, causal=causal)


@every_path
def test_more_packed_sequences_than_a_grid_axis_holds(target):
    block_starts = int32([0, 3, 3, 8, 9, 11, 15, 17])
    arrays = normal(FLOAT16, *[(17, 1, 64)] * 4)
    starts = target.put(int32(np.cumsum([0, *np.tile(np.diff(block_starts), 10_000)])))
    q, k, v, dout = (repeated(target, x, 10_000) for x in arrays)
    out, lse = ua.varlen_attention(q, k, v, starts, starts, return_lse=True, backend=target.backend)
    gradients = ua.varlen_attention_backward(dout, q, k, v, out, lse, starts, starts, backend=target.backend)
    expected = run_attention(None, *arrays, block_starts, block_starts)
    assert_ends_close(target, out, expected.out, FORWARD[FLOAT16], "out")
    for name in ("dq", "dk", "dv"):
        assert_ends_close(target, getattr(gradients, name), getattr(expected, name), GRADIENT[FLOAT16], name)


@every_path
@pytest.mark.usefixtures("roomy")
@pytest.mark.parametrize(
    "shape", [Shape(3, 2, 1, 131, 150), Shape(3, 8, 2, 1, 300, 128), Shape(3, 2, 2, 32, 32, 16)], ids=str
)
def test_attention_on_views_that_span_more_than_2_31_elements(target, shape):
    arrays = shape.arrays(FLOAT16)
    rows = target.library.xp.zeros((3, 2**30 + 2**20), target.put(arrays[0]).dtype)
    views, start = [], 0
    for x in arrays:
        columns = slice(start, start + x[0].size)
        rows[:, columns] = target.put(x.reshape(3, -1))
        views.append(rows[:, columns].reshape(x.shape))
        start = columns.stop
    q, k, v, dout = views
    out, lse = ua.attention(q, k, v, return_lse=True, backend=target.backend)
    gradients = target.get(ua.attention_backward(dout, q, k, v, out, lse, backend=target.backend))
    expected = run_attention(None, *arrays)
    assert_close(target.get(out), expected.out, FORWARD[FLOAT16], "out")
    for name in ("dq", "dk", "dv"):
        assert_close(getattr(gradients, name), getattr(expected, name), GRADIENT[FLOAT16], name)


@every_path
@pytest.mark.usefixtures("roomy")
def test_attention_with_an_output_of_more_than_2_31_elements(target):
    q, k, v, _ = Shape(1, 1, 1, 131, 20).arrays(FLOAT16)
    out = ua.attention(repeated(target, q, 2**31 // q.size + 2, 2), *map(target.put, (k, v)), backend=target.backend)
    assert_ends_close(target, out, oracle.attention(q, k, v), FORWARD[FLOAT16], "out", axis=2)


@every_path
@pytest.mark.usefixtures("roomy")
def test_a_mask_of_more_than_2_31_elements(target):
    shape = Shape(1, 1, 1, 131, 4096)
    (q, k, v, dout), mask = shape.arrays(FLOAT16), option_values(["mask"], shape, FLOAT16)["mask"]
    expected = run_attention(None, q, k, v, dout, mask=mask)
    q, dout, mask = (repeated(target, x, 2**31 // mask.size + 2, 2) for x in (q, dout, mask))
    k, v = target.put(k), target.put(v)
    out, lse = ua.attention(q, k, v, mask=mask, return_lse=True, backend=target.backend)
    dq = ua.attention_backward(dout, q, k, v, out, lse, mask=mask, backend=target.backend).dq
    assert_ends_close(target, out, expected.out, FORWARD[FLOAT16], "out", axis=2)
    assert_ends_close(target, dq, expected.dq, GRADIENT[FLOAT16], "dq", axis=2)


@every_path
@pytest.mark.parametrize("names", [["causal"], OPTIONS], ids=["causal", "every-option"])
def test_many_repeats_give_the_same_bits(target, names):
    """There are more tiles than a GPU runs at once, so the order in which they finish varies."""
    shape = Shape(2, 4, 2, 300, 600) if target.backend == "cpu" else Shape(3, 8, 2, 900, 1000)
    q, k, v, dout = map(target.put, shape.arrays(FLOAT16))
    options = option_values(names, shape, FLOAT16)
    options = {name: target.put(x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
    backward_options = {"dlse": options.pop("dlse", None), "bias_grad": "bias" in options}

    def run():
        out, lse = ua.attention(q, k, v, return_lse=True, backend=target.backend, **options)
        gradients = ua.attention_backward(
            dout, q, k, v, out, lse, backend=target.backend, **options, **backward_options
        )
        return target.get((out, lse, *gradients))

    first = run()
    for _ in range(2 if target.backend == "cpu" else 100):
        assert_same_bits(run(), first)


@pytest.mark.usefixtures("roomy")
@pytest.mark.parametrize(("shape", "axis"), [((7, 128), -1), ((7, 50257), -1), ((7, 33, 64), 1)], ids=str)
def test_softmax_of_more_than_2_31_elements(target, shape, axis):
    (block,) = normal(BFLOAT16, shape)
    x = repeated(target, block, 2**31 // block.size + 2)
    y = ua.softmax(x, axis, backend=target.backend)
    assert_ends_close(target, y, oracle.softmax(block, axis), FORWARD[BFLOAT16], "y")
    dx, expected = ua.softmax_backward(x, y, axis, backend=target.backend), target.get(y[:7])
    assert_ends_close(target, dx, oracle.softmax_backward(block, expected, axis), GRADIENT[BFLOAT16], "dx")


@pytest.mark.usefixtures("roomy")
def test_rope_of_more_than_2_31_elements(target):
    (block,) = normal(BFLOAT16, (7, 3, 19, 64))
    y = ua.rope(repeated(target, block, 2**31 // block.size + 2), backend=target.backend)
    assert_ends_close(target, y, oracle.rope(block), FORWARD[BFLOAT16], "y")


@pytest.mark.parametrize("axis", [0, 1], ids=["batch", "heads"])
def test_rope_with_more_sequences_than_a_grid_axis_holds(target, axis):
    block = normal(FLOAT32, (7, 1, 3, 8))[0].swapaxes(0, axis)
    y = ua.rope(repeated(target, block, 10_000, axis), backend=target.backend)
    assert_ends_close(target, y, oracle.rope(block), FORWARD[FLOAT32], "y", axis)


@pytest.mark.usefixtures("roomy")
def test_mse_of_more_than_2_31_elements(target):
    if target.is_mlx_on_cuda:
        pytest.skip("an axis of an MLX array has fewer")
    blocks = normal(BFLOAT16, 10_007, 10_007)
    pred, goal = (repeated(target, block, 2**31 // block.size + 2) for block in blocks)
    loss = ua.mse_loss(pred, goal, backend=target.backend)
    assert_close(target.get(loss), oracle.mse_loss(*blocks), FORWARD[FLOAT32], "loss")
    dpred = ua.mse_loss_backward(1.0, pred, goal, reduction="sum", backend=target.backend)
    assert_ends_close(target, dpred, oracle.mse_loss_backward(1, *blocks, reduction="sum"), GRADIENT[BFLOAT16], "dpred")

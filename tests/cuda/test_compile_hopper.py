"""The Hopper kernels, planned and compiled without a GPU."""

import itertools
import random

import numpy as np
import pytest

pytest.importorskip("cuda.bindings", reason="compiling needs NVRTC")

import unified_attn as ua
from tests.conformance.inputs import Shape
from tests.cuda.attention_calls import attention_call, both_passes, plan
from tests.cuda.offline import DEVICES, build, planned, shaped, spilled_bytes

pytestmark = pytest.mark.one_in(3)


def hopper_modules(kernels):
    modules = [kernel.module for kernel in kernels if "sm90/" in kernel.module.source]
    assert modules
    return modules


@both_passes
@pytest.mark.parametrize(
    ("dtype", "head_dim", "options"),
    [
        ("bfloat16", 64, {}),
        ("float16", 64, {"causal": True}),
        ("float16", 128, {}),
        ("bfloat16", 128, {"causal": True}),
        ("bfloat16", 128, {"dropout": 0.1, "seed": 1}),
        ("bfloat16", 256, {"causal": True}),
    ],
    ids=str,
)
def test_tuned_kernels_neither_spill_nor_serialise_their_products(dtype, head_dim, options, backward):
    for module in hopper_modules(attention_call(90, backward, dtype, head_dim, tokens=16384, **options)[1]):
        log = build(90, module).log
        assert spilled_bytes(log) == 0
        assert "serialized" not in log


@both_passes
def test_every_option_compiles_together(backward):
    for module in hopper_modules(attention_call(90, backward, "float16", 40, 72, every_option=True)[1]):
        assert build(90, module).cubin


@both_passes
@pytest.mark.parametrize("every_option", [False, True])
def test_every_pair_of_head_dims_fits_the_shared_memory(every_option, backward):
    for head_dim, value_dim in itertools.product((8, 64, 72, 128, 136, 192, 256), repeat=2):
        launch, kernels = attention_call(90, backward, "bfloat16", head_dim, value_dim, 640, every_option)
        assert launch.kernel.startswith("hopper")
        assert max(kernel.shared_bytes for kernel in kernels) <= DEVICES[90].shared_bytes


def test_lengths_and_batches_share_a_few_kernels():
    modules = set()
    for batch, tokens in itertools.product((1, 3, 64), (257, 777, 1500, 4096, 100_000)):
        x = shaped(batch, 4, tokens, 128)
        modules.update(hopper_modules(planned(90, ua.attention, x, x, x, causal=True)[1]))
    assert len(modules) == 3  # with the keys whole, split in a pair, and with a third consumer for few of them


def test_keys_are_split_only_where_tiles_are_too_few():
    k = shaped(1, 8, 32768, 128)
    assert "split" in planned(90, ua.attention, shaped(1, 8, 256, 128), k, k)[0].kernel
    launch, _ = planned(90, ua.attention, k, k, k)
    assert "split" not in launch.kernel
    assert launch.workspace_bytes == 12  # the tile counters


@pytest.mark.parametrize(("keys", "step"), [(77, 80), (128, 128), (192, 96), (197, 112), (1500, 128)])
def test_steps_shorten_to_fit_few_keys(keys, step):
    q, k = shaped(64, 8, 256, 128), shaped(64, 8, keys, 128)
    assert planned(90, ua.attention, q, k, k)[0].kernel == f"hopper out 128x{step}"


@pytest.mark.parametrize("dim", [64, 128])
def test_a_pair_of_blocks_needs_neither_workspace_nor_a_second_kernel(dim):
    x = shaped(1, 6, 1200, dim)
    launch, (kernel,) = planned(90, ua.attention, x, x, x)
    assert launch.workspace_bytes == 0
    assert kernel.grid[0] <= DEVICES[90].sms  # a block can hand over only once
    assert spilled_bytes(build(90, kernel.module).log) == 0


def test_the_backward_pass_in_two_kernels_needs_one_number_for_each_query():
    launch, _ = attention_call(90, True, "bfloat16", 96, tokens=131072, causal=True)
    assert launch.workspace_bytes == 2 * 4 * 131072 * 4 + 256  # and the tile counters
    assert launch.deterministic


def test_requested_tiles_are_the_ones_built():
    launch, kernels = attention_call(90, False, "float16", 128, tiles=ua.TileConfig(64, 96))
    assert launch.kernel == "hopper out 64x96"
    assert build(90, *hopper_modules(kernels)).cubin  # the kernel asserts the size of its shared memory


@pytest.mark.parametrize(("batch", "heads", "dim", "longest"), [(32, 8, 64, 200), (16, 8, 64, 512), (8, 16, 128, 400)])
def test_training_a_seq2seq_model_on_changing_lengths_compiles_few_modules(batch, heads, dim, longest):
    draw, modules = random.Random(0), set()
    for _ in range(60):
        source, target = draw.randint(9, longest), draw.randint(9, longest)
        padding = {"mask": np.ones((batch, 1, 1, source), bool)}
        layers = [(source, source, padding), (target, target, {"causal": True}), (target, source, padding)]
        for (queries, keys, options), backward in itertools.product(layers, (False, True)):
            _, kernels = plan(90, Shape(batch, heads, heads, queries, keys, dim), backward, **options)
            modules.update(kernel.module for kernel in kernels)
    assert len(modules) <= 12

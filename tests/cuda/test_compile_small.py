"""The decode and short families, planned and compiled without a GPU."""

import itertools

import pytest

pytest.importorskip("cuda.bindings", reason="compiling needs NVRTC")

from tests.conformance.inputs import FLOAT16, OPTIONS, Shape, option_values
from tests.cuda.attention_calls import both_passes, plan
from tests.cuda.offline import DEVICES, build, spilled_bytes

DECODING = Shape(1, 32, 8, 1, 8192, 128)
CROSS = Shape(1, 8, 8, 50, 1500, 64)
TABULAR = Shape(4096, 8, 8, 32, 32, 16)


def main_kernel(kernels):
    return next(kernel for kernel in kernels if kernel.name.startswith("decode_"))


@both_passes
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("arch", [80, 86, 90])
def test_a_batch_of_short_sequences_is_one_kernel_without_workspace(arch, dtype, backward):
    launch, kernels = plan(arch, TABULAR, backward, dtype)
    assert (launch.kernel, launch.workspace_bytes, len(kernels)) == ("short", 0, 1)


@pytest.mark.parametrize(("shape", "backward"), [(DECODING, False), (CROSS, False), (CROSS, True)], ids=str)
def test_few_queries_of_one_sequence_fill_most_of_the_gpu(shape, backward):
    launch, kernels = plan(90, shape, backward)
    heads, splits = main_kernel(kernels).grid[:2]
    assert launch.kernel == "decode"
    assert heads == shape.kv_heads
    assert 0.7 * DEVICES[90].sms < heads * splits <= 2 * DEVICES[90].sms


@pytest.mark.parametrize(
    ("shape", "grid"),
    [
        (DECODING._replace(keys=1024), (8, 4)),
        (DECODING._replace(batch=12, keys=2048), (96, 1)),
        (DECODING._replace(batch=36, keys=2048), (288, 4)),  # whole sequences would leave a nearly empty wave
        (DECODING._replace(batch=32, keys=4096), (256, 1)),
        (Shape(2, 8, 1, 1, 343, 256), (2, 2)),
    ],
    ids=str,
)
def test_blocks_take_as_many_splits_as_keeps_their_waves_full(shape, grid):
    assert main_kernel(plan(90, shape)[1]).grid == grid


def test_neither_a_growing_cache_nor_the_batch_asks_for_another_module():
    shapes = [
        DECODING._replace(batch=batch, keys=keys) for batch in (1, 7, 256) for keys in [*range(9, 1100, 13), 10**6]
    ]
    assert len({kernel.module for shape in shapes for kernel in plan(90, shape, causal=True)[1]}) == 1


@pytest.mark.parametrize("dim", [64, 256])
def test_a_large_batch_has_one_more_module_for_all_lengths_of_its_cache(dim):
    def modules(batch):
        shapes = (Shape(batch, 8, 4, 1, keys, dim) for keys in [*range(9, 1100, 13), 10**5])
        return {kernel.module for shape in shapes for kernel in plan(90, shape)[1]}

    (lean,), (usual,) = modules(256), modules(1)
    assert lean != usual
    assert spilled_bytes(build(90, lean).log) == 0


def test_the_workspace_does_not_grow_with_the_cache():
    sizes = {plan(90, DECODING._replace(keys=keys))[0].workspace_bytes for keys in (2**15, 2**25)}
    assert len(sizes) == 1
    assert plan(90, DECODING._replace(keys=2**25), window=(200, 0))[0].workspace_bytes == 0


@both_passes
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("arch", [80, 86, 90])
def test_every_plan_is_within_the_gpus_limits(arch, dtype, backward):
    counts = [(70_000, 1, 1), (1, 65_536, 65_536), (1, 64, 1)]
    tokens = [(1, 1), (8, 8), (1, 10**7), (8, 600), (16, 16), (64, 64), (50, 1500), (128, 128), (256, 256)]
    dims = [(8, 8), (64, 64), (128, 128), (192, 128), (16, 256), (256, 256)]
    for sizes in itertools.product(counts, tokens, dims):
        launch, kernels = plan(arch, Shape(*itertools.chain(*sizes)), backward, dtype)
        for kernel in kernels if launch.kernel.startswith(("decode", "short")) else ():
            assert kernel.shared_bytes <= DEVICES[arch].shared_bytes
            assert kernel.threads <= 1024
            assert all(0 < size <= most for size, most in zip(kernel.grid, (2**31 - 1, 65535), strict=False))


@pytest.mark.parametrize(
    ("arch", "shape", "backward", "dtype"),
    [
        (90, DECODING, False, "bfloat16"),
        (90, DECODING._replace(head_dim=192), False, "bfloat16"),
        (86, DECODING._replace(queries=8), False, "float16"),
        (90, CROSS, False, "float16"),
        (90, CROSS, True, "float16"),
        (120, TABULAR, False, "bfloat16"),
        (90, TABULAR, False, "float32"),
        (90, TABULAR, True, "float32"),
        (80, Shape(512, 8, 8, 128, 128, 64), False, "bfloat16"),
        (90, Shape(512, 8, 8, 128, 128, 64), True, "bfloat16"),
        (90, Shape(512, 8, 8, 256, 256, 16), True, "bfloat16"),
    ],
    ids=str,
)
def test_tuned_kernels_do_not_spill(arch, shape, backward, dtype):
    _, kernels = plan(arch, shape, backward, dtype)
    assert spilled_bytes(build(arch, main_kernel(kernels).module).log) == 0


@pytest.mark.parametrize(
    ("shape", "backward"), [(Shape(2, 6, 2, 3, 700, 40, 72), False), (Shape(2, 4, 2, 30, 60, 24), True)], ids=str
)
def test_every_option_compiles_together(shape, backward):
    options = option_values([name for name in OPTIONS if backward or name != "dlse"], shape, FLOAT16)
    _, kernels = plan(80, shape, backward, "float16", **options)
    assert build(80, main_kernel(kernels).module).cubin  # the kernel asserts that its layout has the host's size

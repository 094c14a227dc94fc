"""RoPE's choice of accesses and launches, and that it compiles. The conformance suite checks the results."""

import pytest

pytest.importorskip("cuda.bindings")

import unified_attn as ua
from tests.cuda.offline import DEVICES, build, planned, shaped, spilled_bytes


@pytest.mark.parametrize(
    ("dim", "rotary_dim", "interleaved", "width"),
    [(128, 128, True, 8), (128, 128, False, 8), (80, 20, True, 4), (80, 20, False, 2), (7, 6, True, 1)],
)
def test_accesses_are_as_wide_as_the_sizes_allow(dim, rotary_dim, interleaved, width):
    launch, (kernel,) = planned(90, ua.rope, shaped(2, 4, 9, dim), rotary_dim=rotary_dim, interleaved=interleaved)
    assert dict(kernel.module.constants)["WIDTH"] == width
    assert launch.workspace_bytes == 0


def test_only_a_rotation_wider_than_one_launch_can_describe_takes_several():
    assert [len(planned(90, ua.rope, shaped(3, dim))[1]) for dim in (256, 258, 1024)] == [1, 2, 4]


def test_sizes_base_and_direction_share_one_kernel():
    calls = [(ua.rope, (1, 2, 3, 64), 1e4), (ua.rope, (8, 32, 4096, 128), 5e5), (ua.rope_backward, (7, 256), 1e4)]
    assert len({planned(90, op, shaped(*shape), base=base)[1][0].module for op, shape, base in calls}) == 1


@pytest.mark.parametrize("arch", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("bfloat16", {"interleaved": False}),
        ("float64", {"freqs": [1.0] * 32}),
        ("float16", {"cos": shaped(9, 32), "sin": shaped(9, 32)}),
    ],
    ids=["base", "freqs", "tables"],
)
def test_every_architecture_compiles_without_spills(arch, dtype, options):
    _, (kernel,) = planned(arch, ua.rope, shaped(2, 4, 9, 64, dtype=dtype), **options)
    assert spilled_bytes(build(arch, kernel.module).log) == 0


@pytest.mark.parametrize(("arch", "dtype"), [(75, "float16"), (90, "bfloat16"), (90, "float32")])
@pytest.mark.parametrize("backward", [False, True])
def test_with_a_norm_four_full_packets_are_in_flight_and_nothing_spills(arch, dtype, backward):
    x, table, weight = (shaped(*shape, dtype=dtype) for shape in ((2, 4, 9, 128), (9, 128), (128,)))
    options = {"cos": table, "sin": table, "interleaved": False, "norm_eps": 1e-6, "norm_weight": weight}
    _, kernels = (
        planned(arch, ua.rope_backward, x, x=x, **options) if backward else planned(arch, ua.rope, x, **options)
    )
    constants = dict(kernels[0].module.constants)
    assert constants["WIDTH"] * x.itemsize == constants["TABLE_WIDTH"] * x.itemsize == 16
    assert 2 * constants["HEADS"] * constants["ITEMS"] * (1 + backward) == 4
    assert spilled_bytes(build(arch, kernels[0].module).log) == 0

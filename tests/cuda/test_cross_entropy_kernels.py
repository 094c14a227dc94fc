"""Cross-entropy's kernels, planned and compiled without a GPU."""

from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("cuda.bindings", reason="compiling needs NVRTC")

import unified_attn as ua
from tests.conformance import targets
from tests.conformance.checks import GRADIENT, assert_close
from tests.conformance.inputs import FLOAT16, normal
from tests.cuda.offline import DEVICES, build, planned, problem_of, shaped, spilled_bytes
from unified_attn.backends.cuda.planning import plan_for


@pytest.mark.parametrize(
    ("arch", "classes", "kernels"),
    [
        (75, 256, ["cross_entropy"]),
        (86, 50_257, ["cross_entropy"]),
        (86, 151_936, ["summarise_pieces", "merge_pieces", "finish_pieces"]),
        (90, 151_936, ["gradient_in_clusters"]),
        (90, 262_144, ["gradient_in_clusters"]),
    ],
)
def test_the_gradient_reads_a_row_once_where_it_fits_and_nothing_spills(arch, classes, kernels):
    arrays = shaped(8, classes), [0] * 8
    _, backward = planned(arch, ua.cross_entropy_backward, 1.0, *arrays, reduction="sum")
    _, forward = planned(arch, ua.cross_entropy, *arrays)
    assert [kernel.name for kernel in backward] == kernels
    assert [spilled_bytes(build(arch, x[0].module).log) for x in (forward, backward)] == [0, 0]


@pytest.mark.parametrize(("classes", "blocks"), [(50_257, 5), (100_352, 7), (262_144, 16)])
def test_clusters_of_any_size_with_targets_at_the_ends_of_their_blocks(classes, blocks):
    (logits,) = normal(FLOAT16, (5, classes))
    chosen = np.array([0, classes - 1, 3, classes // blocks, -100])
    (kernel,) = planned(90, ua.cross_entropy_backward, 1.0, logits, chosen, reduction="sum")[1]
    assert dict(kernel.module.constants)["CLUSTER"] == blocks
    with targets.opened("cuda-cupy", may_stand_in=True) as target:
        found = target.call(ua.cross_entropy_backward, 1000.0, logits, chosen, reduction="sum")
    expected = ua.oracle.cross_entropy_backward(1000.0, logits, chosen, reduction="sum")
    assert_close(found, expected, GRADIENT[FLOAT16])
    assert_close(np.maximum(found, 0), np.maximum(expected, 0), GRADIENT[FLOAT16], "the other classes")


@pytest.mark.parametrize(("classes", "spilled"), [(50_257, 32), (151_936, 0), (262_144, 0)])
def test_a_gradient_in_place_allocates_only_the_losses_and_keeps_to_its_registers(classes, spilled):
    problem = problem_of(ua.cross_entropy_backward, 1.0, shaped(8, classes), [0] * 8, reduction="none")
    plan = plan_for(replace(problem, in_place=True), DEVICES[90])
    assert [x.shape for x in plan.results] == [(8,)]
    assert spilled_bytes(build(90, plan.kernels[0].module).log) <= spilled

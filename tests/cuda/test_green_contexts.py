"""Shares of a real GPU."""

import pytest

import unified_attn as ua
from tests.conformance import targets
from tests.cuda.processes import start, words_of


@pytest.mark.parametrize(("sms", "scattered"), [(16, False), (4, True)])
@pytest.mark.parametrize("how", ["current", "stream"])
def test_ops_run_in_a_green_context_and_plan_for_its_sms(how, sms, scattered):
    with targets.opened("cuda-torch"):
        script = f"from tests.cuda.green_context import main; main({how!r}, {sms}, {scattered})"
        assert words_of(start(script), timeout=150) == ["done"]


def test_the_driver_grants_a_whole_h100_clusters_of_8():
    with targets.opened("cuda-cupy") as target:
        from unified_attn.backends.cuda import driver

        if driver.describe(0).arch != 90 or driver.describe(0).sms < 100:
            pytest.skip("needs a whole Hopper GPU")
        assert ua.plan(ua.softmax, target.library.xp.empty((5, 2**17), "float32")).kernel == "softmax_cluster"

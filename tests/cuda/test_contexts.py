"""Which context a call runs in, and which share of the GPU it plans for. The driver is a mock."""

import pytest

pytest.importorskip("cuda.bindings")

from tests.cuda import mock_driver
from tests.cuda.mock_driver import PRIMARY, Context, Launched

GREEN, STREAM = 7, 55
SHORT, LONG = 96, 2**17  # the longer row takes a cluster of 8 blocks


@pytest.fixture
def machine(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("UNIFIED_ATTN_CACHE", str(tmp_path_factory.getbasetemp() / "kernels"))
    with mock_driver.installed() as machine:
        yield machine


@pytest.mark.parametrize("version", [12020, 13000])
def test_a_current_context_of_the_gpu_is_kept(machine, version):
    machine.contexts[GREEN], machine.context, machine.version = Context(sms=16), GREEN, version
    assert machine.softmax(SHORT)() == Launched("softmax", GREEN, 0)
    assert machine.context == GREEN


@pytest.mark.parametrize(
    ("gpu", "before", "after"), [(1, GREEN, GREEN), (0, PRIMARY + 1, PRIMARY + 1), (1, 0, 0), (0, 0, PRIMARY)]
)
def test_without_one_the_primary_context_serves_for_the_call(machine, gpu, before, after):
    machine.contexts[GREEN], machine.context = Context(sms=16), before
    assert machine.softmax(SHORT, gpu)().context == PRIMARY + gpu
    assert machine.context == after


def test_clusters_are_no_larger_than_the_driver_grants_on_a_slice_of_a_gpu(machine):
    machine.contexts[PRIMARY] = Context(cluster=2)
    assert machine.softmax(LONG)().kernel == "summarise_pieces"
    assert machine.softmax(LONG // 4)().kernel == "softmax_in_clusters"


def test_a_green_context_gets_no_clusters_whatever_the_driver_says(machine):
    machine.contexts[GREEN], machine.context = Context(sms=4), GREEN
    assert machine.softmax(LONG // 16)().kernel != "softmax_in_clusters"
    machine.context = PRIMARY
    assert machine.softmax(LONG // 16)().kernel == "softmax_in_clusters"


def test_one_plan_follows_the_current_context_and_loads_each_module_once(machine):
    machine.contexts[GREEN] = Context(sms=8, cluster=2)
    call = machine.softmax(LONG)
    for machine.context, kernel in [(PRIMARY, "softmax_in_clusters"), (GREEN, "summarise_pieces")] * 2:
        assert call() == Launched(kernel, machine.context, 0)
    assert len(machine.loaded) == len(set(machine.loaded))


def test_a_stream_of_a_green_context_brings_its_share_with_it(machine):
    machine.contexts[GREEN], machine.stream = Context(sms=8, cluster=2), STREAM
    machine.stream_contexts = {STREAM: PRIMARY, STREAM + 1: GREEN}
    call = machine.softmax(LONG)
    assert call() == Launched("softmax_in_clusters", PRIMARY, STREAM)
    machine.stream = STREAM + 1
    assert call() == Launched("summarise_pieces", PRIMARY, STREAM + 1)


def test_a_new_context_with_the_handle_of_a_destroyed_one_gets_its_own_plan(machine):
    machine.contexts[GREEN], machine.context = Context(id=1), GREEN
    call = machine.softmax(LONG)
    assert call().kernel == "softmax_in_clusters"
    machine.contexts[GREEN] = Context(sms=8, cluster=2, id=2)
    assert call().kernel == "summarise_pieces"


def test_kernels_are_chosen_for_the_sms_of_the_context(machine, monkeypatch):
    from unified_attn.backends.cuda import softmax

    seen, choose = [], softmax.choose
    monkeypatch.setattr(softmax, "choose", lambda problem, device: seen.append(device.sms) or choose(problem, device))
    machine.contexts[GREEN] = Context(sms=16)
    call = machine.softmax(SHORT)
    for machine.context in (PRIMARY, GREEN, PRIMARY, GREEN):
        call()
    assert seen == [132, 16]

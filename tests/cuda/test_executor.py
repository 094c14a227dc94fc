"""What the driver is given, in a first call, a repeated one and one at a new length. The driver is a mock."""

import gc
import itertools
import random
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("cuda.bindings")

from tests.cuda import mock_driver
from tests.cuda.mock_driver import PRIMARY, ClearCall, Context, MapCall
from tests.cuda.offline import DEVICES
from tests.cuda.random_problems import attention_problem, operands_for
from unified_attn import UnsupportedError
from unified_attn.backends import cuda as backend
from unified_attn.backends.cuda.planning import plan_for

PLAIN = {"options": False, "dtype": "bfloat16", "head_dim": 64, "value_dim": 64, "memory": "dense", "window": (None, 0)}
TRAINING = PLAIN | {"batch": 8, "kv_heads": 8, "group": 1, "backward": False, "wants_lse": True}
DECODING = TRAINING | {"batch": 1, "group": 4, "head_dim": 128, "value_dim": 128, "wants_lse": False}
GREEN, STREAM = 7, 2**40 + 55


@pytest.fixture
def machine(monkeypatch):
    with mock_driver.installed(compiles=False) as machine:
        machine.stream_contexts[STREAM] = PRIMARY
        yield machine


@pytest.fixture
def planned_afresh(monkeypatch, machine):
    """The problems for which `resize` has run the planner."""
    from unified_attn.backends.cuda import resizing

    seen = []
    monkeypatch.setattr(resizing, "plan_for", lambda problem, device: seen.append(0) or plan_for(problem, device))
    return seen


def allocators_for(machine, problem):
    return [x and machine.library().allocator(*x) for x in plan_for(problem, DEVICES[90]).results]


def resized(machine, launch, problem):
    return launch.resize(problem, allocators_for(machine, problem))


def assert_as_planned_afresh(machine, run, problem, salt=0):
    operands = operands_for(problem, salt)
    fresh = backend.prepare(problem, machine.library()).run
    assert machine.calls_of(run, operands) == machine.calls_of(fresh, operands)


def test_a_forward_pass_on_hopper_as_the_driver_sees_it(machine):
    problem, machine.stream = attention_problem(0, 1000, 1000, **TRAINING), STREAM
    q, k, v, *_ = operands = operands_for(problem)
    clear, kernel = machine.calls_of(backend.prepare(problem, machine.library()).run, operands)
    assert clear == ClearCall(machine.library().allocator((12,), "uint8")(), 0, 12, STREAM)
    assert (kernel.grid, kernel.block, kernel.stream) == ((132, 1, 1), (512, 1, 1), STREAM)
    assert kernel.shared_bytes == plan_for(problem, DEVICES[90]).kernels[0].shared_bytes
    assert kernel.attributes == [("CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION", 1)]
    assert memoryview(kernel.arguments[0]).cast("q")[:6].tolist() == [q, 512_000, 64_000, 64, 1, k]
    modes = "DATA_TYPE_UINT16", "INTERLEAVE_NONE", "SWIZZLE_128B", "L2_PROMOTION_L2_128B", "FLOAT_OOB_FILL_NONE"
    sizes, strides, names = (64, 1000, 8, 8), (128, 128_000, 1_024_000), tuple(f"CU_TENSOR_MAP_{x}" for x in modes)
    for given, address, rows in zip(kernel.arguments[2:5], (q, k, v), (64, 128, 128), strict=True):
        assert given == MapCall(address, sizes, strides, (64, rows, 1, 1), (1, 1, 1, 1), names)


@pytest.mark.parametrize("seed", range(60))
def test_any_length_gets_what_planning_afresh_gives(machine, monkeypatch, seed):
    """Lengths come in clusters, so that most are replayed, some from a recording of other branches."""
    from unified_attn.backends.cuda import driver

    monkeypatch.setattr(driver, "describe", lambda index: DEVICES[(90, 86, 90, 75, 90)[seed % 5]])
    rng, launch = random.Random(seed), backend.prepare(attention_problem(seed, 70, 90), machine.library())
    for _ in range(8):
        centre = [rng.choice((1, 8, 64, 128, 512, int(2 ** rng.uniform(0, 14)))) for _ in "qk"]
        for _ in range(6):
            problem = attention_problem(seed, *(max(x + rng.randint(-2, 2), 1) for x in centre))
            assert_as_planned_afresh(machine, resized(machine, launch, problem), problem)


@pytest.mark.parametrize(
    ("fixed", "queries", "most"),
    [
        (DECODING | {"memory": "cache"}, 1, 8),
        (DECODING, 1, 8),
        (TRAINING, None, 24),
        (TRAINING | {"backward": True}, None, 32),
    ],
    ids=["views of a cache", "a concatenated cache", "training forward", "training backward"],
)
def test_few_of_many_lengths_run_the_planner(machine, planned_afresh, fixed, queries, most):
    launch = backend.prepare(attention_problem(0, 1, 1, **fixed), machine.library())
    for length in random.Random(0).sample(range(100, 8200), 300):
        problem = attention_problem(0, queries or length, length, **fixed)
        assert_as_planned_afresh(machine, resized(machine, launch, problem), problem)
    assert len(planned_afresh) <= most


def test_runs_of_several_lengths_take_turns_with_new_addresses_and_streams(machine, planned_afresh):
    problems = [attention_problem(0, n, n, **TRAINING | {"backward": True}) for n in (1000, 1001, 1002)]
    launch = backend.prepare(problems[0], machine.library())
    runs = [resized(machine, launch, problem) for problem in problems]
    for turn, salt, machine.stream in [(0, 0, 0), (1, 0, 0), (1, 1, STREAM), (1, 1, 0), (2, 1, 0), (0, 2, STREAM)]:
        assert_as_planned_afresh(machine, runs[turn], problems[turn], salt)
    assert len(planned_afresh) == 1


def test_a_new_length_is_planned_for_the_share_of_the_gpu_that_runs_it(machine):
    machine.contexts[GREEN] = Context(sms=16)
    launch = backend.prepare(attention_problem(0, 900, 900, **TRAINING), machine.library())
    run = resized(machine, launch, problem := attention_problem(0, 1000, 1000, **TRAINING))
    for machine.context, sms in [(GREEN, 16), (PRIMARY, 132)] * 2:
        assert machine.calls_of(run, operands_for(problem))[-1].grid == (sms, 1, 1)


def test_a_pair_of_blocks_is_chosen_only_where_clusters_are(machine):
    problem = attention_problem(0, 128, 1024, **TRAINING | {"batch": 1, "kv_heads": 2, "window": (None, None)})
    for cluster in (1, 2):
        machine.contexts[GREEN], machine.context = Context(cluster=cluster, id=cluster), GREEN
        assert ("pair" in backend.prepare(problem, machine.library()).kernel) == (cluster == 2)


def test_threads_at_different_lengths_do_not_mix_their_arguments(machine):
    problems = [attention_problem(0, n, n, **TRAINING) for n in range(1000, 1004)]
    launch, interval = backend.prepare(problems[0], machine.library()), sys.getswitchinterval()
    runs = [(resized(machine, launch, problem), operands_for(problem, problem.q_len)) for problem in problems]
    alone = [machine.calls_of(*run)[-1] for run in runs]
    machine.calls = []
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda run: [run[0](run[1]) for _ in range(200)], runs))
    finally:
        sys.setswitchinterval(interval)
    assert [machine.calls.count(call) for call in alone] == [200] * 4


@pytest.mark.parametrize("function", ["cuTensorMapEncodeTiled", "cuMemsetD8Async", "cuLaunchKernelEx"])
def test_a_call_that_the_driver_refuses_raises_and_leaves_nothing_stale(machine, function):
    problems = [attention_problem(0, n, n, **TRAINING) for n in (1000, 1001)]
    launch = backend.prepare(problems[0], machine.library())
    runs = [resized(machine, launch, problem) for problem in problems]
    for turn in (0, 1):
        runs[0](operands_for(problems[0]))
        machine.status[function] = 1
        with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_VALUE"):
            runs[1](operands_for(problems[1]))
        machine.status.clear()
        assert_as_planned_afresh(machine, runs[turn], problems[turn])


def test_a_size_beyond_its_argument_is_refused(machine):
    problem = attention_problem(0, 1000, 1000, **TRAINING | {"batch": 2**31})
    with pytest.raises(UnsupportedError, match="too large"):
        backend.prepare(problem, machine.library()).run(operands_for(problem))


def test_memory_is_bounded_even_if_each_length_needs_a_recording(machine, monkeypatch):
    from unified_attn.backends.cuda import resizing

    monkeypatch.setattr(resizing, "_MOST_RECORDINGS", 4)
    monkeypatch.setattr(resizing, "plan_for", lambda problem, device: int(problem.kv_len) and plan_for(problem, device))
    launch, lengths = backend.prepare(attention_problem(0, 1, 1, **DECODING), machine.library()), itertools.count(600)

    def bytes_after(count):
        for length in itertools.islice(lengths, count):
            problem = attention_problem(0, 1, length, **DECODING)
            machine.calls_of(resized(machine, launch, problem), operands_for(problem))
        machine.launches.clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = bytes_after(10)
        assert bytes_after(60) - before < 100_000  # a recording takes more than 10,000
    finally:
        tracemalloc.stop()

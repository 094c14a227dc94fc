"""`python -m unified_attn`. Nothing here asserts a speed."""

import functools
import json
import subprocess
import sys

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance import targets
from unified_attn.cli import main
from unified_attn.cli.bench import caches, derivatives, flex, peers, runner, suites
from unified_attn.cli.bench.attention import Attention
from unified_attn.cli.bench.contest import BACKWARD, BOTH, FORWARD
from unified_attn.cli.bench.host import NewLength, TrainingStep
from unified_attn.cli.bench.losses import CrossEntropy, LinearLoss
from unified_attn.cli.bench.machines import AtMost, Machine, times_by_events
from unified_attn.cli.bench.model_rope import ModelRope
from unified_attn.cli.bench.report import Report, Results
from unified_attn.cli.bench.streaming import Mse, Rope, Softmax
from unified_attn.cli.bench.training import QWEN3_06B, Qwen3Step

QUICK = ["--backend", "cpu", "--seconds", "0.001"]
TINY = "cross_attention:9,33,2,16"
CASES = [
    Attention(4, 2, 40, 16, padded=True, directions=(FORWARD, BACKWARD, BOTH)),
    Attention(2, 2, 40, 16, bias=True),
    Attention(2, 2, 40, 16, dropout=0.1),
    Attention(1, 2, 40, 16, True, window=8, variants=(("deterministic", False),)),
    Attention(1, 2, 40, 16, True, lengths=(7, 30, 3), with_peers=False),
    Attention(20, 1, 1, 16),
    Attention(2, 4, 4, 16, True, "float32", kv_heads=2, kv_len=50, layout="bhtd"),
    Softmax(3, 33, "bfloat16"),
    Rope((2, 2, 5, 16), "bfloat16", False, "bthd"),
    Rope((2, 2, 5, 16), "float32"),
    Mse(3, 100, "float16"),
    CrossEntropy(3, 100, "float16"),
    LinearLoss(5, 8, 100, "float32", False),
    LinearLoss(5, 8, 100, "bfloat16", True),
]


def rows_of(case, machine, budget=0):
    return runner.rows_of(suites.Suite("", [case]), case, machine, budget)


def spoil(monkeypatch, name, change):
    """Make our op `name` return `change(result)`."""
    op = getattr(ua, name)
    monkeypatch.setattr(ua, name, functools.wraps(op)(lambda *args, **options: change(op(*args, **options))))


def test_commands_need_only_the_base_install(tmp_path):
    code = f"""
import runpy, sys
sys.modules.update(dict.fromkeys(["torch", "cupy", "cuda", "mlx", "matplotlib"]))
from unified_attn.cli import main
assert main(["bench", {TINY!r}, *{QUICK}]) == 0
sys.argv[1:] = ["check", "--backend", "cpu"]
runpy.run_module("unified_attn", run_name="__main__")
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "| NumPy" in output
    assert output.endswith("All 80 checks passed\n")


def test_check_passes_on_each_backend(target, capsys):
    assert main(["check", "--backend", target.backend, "--dtype", "float16"]) == 0
    assert capsys.readouterr().out.count(f"| {target.backend} ") == 20


@pytest.mark.parametrize(
    "change", [lambda y: y * 1.001, lambda y: y * np.nan, lambda y: 1 / 0], ids=["off", "nan", "raises"]
)
def test_check_fails_on_a_broken_op(monkeypatch, capsys, change):
    spoil(monkeypatch, "softmax", change)
    assert main(["check", "--backend", "cpu", "--dtype", "float32"]) == 1
    failed = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert "softmax " in failed[0]
    assert failed[1:] == ["1 of 20 checks FAILED"]


def test_info_says_how_to_get_what_is_missing(capsys):
    assert main(["info"]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert np.__version__ in lines["numpy"]
    for backend in ("cuda", "metal", "cpu"):
        assert (" available: " if backend in ua.available_backends() else "pip install") in lines[backend]


@pytest.mark.parametrize("name", ["cpu-numpy", "cpu-torch", "cuda-cupy", "cuda-torch", "metal-mlx"])
def test_every_kind_of_case_is_verified_for_ours_and_the_peers(name):
    with targets.opened(name) as target:
        machine = Machine(target.backend, name.endswith("torch"))
        for case in CASES[6:] if target.is_stand_in else CASES:  # the stand-in compiles slowly
            for row in rows_of(case, machine):
                assert row.errors["ours"] < 1e-2, row
                assert not row.failed, row
                assert not any("wrong result" in reason for reason in row.absent.values()), row
                assert len(row.errors) + len(row.absent) > 1 or not case.with_peers


@pytest.mark.parametrize("name", ["cpu-torch", "cuda-torch"])
@pytest.mark.parametrize("case", [TrainingStep(8, compiled=False), NewLength(decodes=True)], ids=["step", "length"])
def test_the_cases_of_host_time_are_verified_for_ours_and_pytorch(case, name):
    with targets.opened(name) as target:
        (row,) = rows_of(case, Machine(target.backend))
    assert (len(row.errors), row.absent) == (2, {})


def test_each_timed_call_has_a_new_length(monkeypatch):
    pytest.importorskip("torch")
    lengths = []
    monkeypatch.setattr(ua, "attention", lambda q, k, v, backend: lengths.append(k.shape[2]))
    machine = Machine("cpu")
    machine.host_times({"ours": next(NewLength(decodes=True).contests(machine)).entries["ours"]()})
    assert len(set(lengths)) == len(lengths) > 700


@pytest.mark.parametrize("wrong", ["dq", "dk", "dv"])
def test_a_wrong_gradient_is_not_timed(monkeypatch, capsys, wrong):
    spoil(monkeypatch, "attention_backward", lambda grads: grads._replace(**{wrong: getattr(grads, wrong) * 1.001}))
    assert main(["bench", TINY, "--no-torch", *QUICK]) == 1
    forward, backward = capsys.readouterr().out.split("backward, time")
    assert "FAILED" not in forward
    assert "FAILED" in backward
    assert "ours: wrong result, error 1.0e-03" in backward


def test_a_wrong_peer_is_not_timed_and_fails_nothing(monkeypatch):
    monkeypatch.setattr(peers, "plain_softmax", lambda xp, x: x)
    forward, _ = rows_of(CASES[1], Machine("cpu", with_torch=False), 0.001)
    assert (list(forward.values), forward.failed) == (["ours"], False)
    assert forward.absent["NumPy"].startswith("wrong result")


def test_an_unsupported_case_is_shown_as_such(monkeypatch, capsys):
    def refuse(result):
        raise ua.UnsupportedError("not on this GPU")

    spoil(monkeypatch, "attention", refuse)
    assert main(["bench", TINY, "--no-torch", *QUICK]) == 0
    output = capsys.readouterr().out
    assert "| unsupported" in output
    assert "not on this GPU" in output


def test_contenders_take_turns_in_changing_order():
    order = []
    Machine("cpu", with_torch=False).times({name: functools.partial(order.append, name) for name in "abcde"}, 0.001)
    rounds = ["".join(order[start : start + 5]) for start in range(10, len(order), 5)]
    assert {"".join(sorted(names)) for names in rounds} == {"abcde"}
    assert len(set(rounds)) > 1


class PretendGpu:
    """Stands for `cupy.cuda`, on clocks that count microseconds. The host goes on while the GPU works off its queue."""

    def __init__(self):
        self.host = self.idle_at = 0

    def launch(self, host, gpu, waits=False):
        self.host = max(self.host, self.idle_at if waits else 0) + host
        self.idle_at = max(self.idle_at, self.host) + gpu

    def Event(self):
        gpu = self

        class Event:
            done = property(lambda self: self.time <= gpu.host)

            def record(self):
                gpu.launch(1, 0)
                self.time = gpu.idle_at

            def synchronize(self):
                gpu.host = max(gpu.host, self.time)

        return Event()

    def get_elapsed_time(self, start, end):
        assert end.done
        return (end.time - start.time) / 1e3


def test_the_hosts_time_is_left_out_or_else_marked():
    gpu = PretendGpu()
    flush = functools.partial(gpu.launch, 10, 70)
    calls = {name: functools.partial(gpu.launch, host, 36) for name, host in (("quick", 20), ("slow", 3000))}
    calls["waiting"] = functools.partial(gpu.launch, 100, 36, waits=True)
    times = times_by_events(gpu, flush, dict.fromkeys(calls, 1), calls, list(calls) * 7)
    assert times == pytest.approx({"quick": 36e-6, "slow": 36e-6, "waiting": 136e-6})
    assert [name for name, seconds in times.items() if isinstance(seconds, AtMost)] == ["waiting"]


def test_a_marked_time_is_shown_as_such(monkeypatch, tmp_path):
    machine = Machine("cpu", with_torch=False)
    monkeypatch.setattr(machine, "times", lambda calls, budget: dict.fromkeys(calls, 2e-6) | {"ours": AtMost(1e-6)})
    rows = rows_of(CASES[1], machine, 1)[:1]
    Report("", {}, 1, {"s": Results("", suites.TIME, rows, 0)}).save(tmp_path / "run.json")
    section = Report.load(tmp_path / "run.json").section("s")
    assert "<1.0" in section
    assert "<2.0" not in section
    assert "waiting for the host" in section


def test_saved_results_give_the_same_tables_and_a_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    saved, picture = str(tmp_path / "run.json"), tmp_path / "run.svg"
    assert main(["bench", TINY, "first-call", "--no-torch", "--warm", "1", "--json", saved, *QUICK]) == 0
    measured, _, left_out = capsys.readouterr().out.partition("\n## first-call")
    assert "left out" in left_out
    assert set(json.loads((tmp_path / "run.json").read_text())["suites"][TINY]["rows"][0]["values"]) == {
        "ours",
        "NumPy",
    }
    assert main(["bench", "--load", saved, "--plot", str(picture)]) == 0
    assert capsys.readouterr().out.split() == measured.split()
    assert "TFLOP/s" in picture.read_text("utf-8")


def test_summaries():
    rows = [
        runner.Row("a", FORWARD, bytes=8, values={"ours": 1, "x": 4, "y": 8}),
        runner.Row("b", FORWARD, bytes=8, values={"ours": 4, "x": 4, "y": 1}),
    ]
    text = Report("", {}, 8, {"s": Results("", suites.TIME, rows, 0)}).section("s")
    assert "ours against x: geometric mean 2.000 over 2, worst 1.000 (b)" in text
    assert "ours against the best peer: geometric mean 1.000 over 2, worst 0.250 (b)" in text
    assert "ours as a share of copy: geometric mean 0.500 over 2, worst 0.250 (b)" in text


def test_every_suite_can_be_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    report = Report("GPU", {}, 1)
    for name in ("sweep", "memory", "small"):
        suite = suites.SUITES[name]
        rows = [runner.Row(str(case), FORWARD, flops=1, values={"ours": 1, "peer": 2}) for case in suite.cases]
        report.suites[name] = Results(suite.title, suite.measure, rows, 0)
    report.save(tmp_path / "run.json")
    assert main(["bench", "--load", str(tmp_path / "run.json"), "--plot", str(tmp_path / "run.svg")]) == 0
    assert "head dim 128" in (tmp_path / "run.svg").read_text("utf-8")


@pytest.mark.parametrize("with_torch", [False, True])
def test_masks_and_score_functions_are_checked_against_the_oracle(with_torch, monkeypatch):
    monkeypatch.setattr(flex._Inputs, "theirs", lambda *_: 1 / 0)  # it takes seconds to trace
    machine = Machine("cpu", with_torch)
    cases = [flex.Flex(name, 2, 300, 8, "float32") for name in (*flex.MASKS, flex.TABLE, flex.LEARNED_TABLE)]
    for case in [*cases, flex.MaskBuilding(flex.MASKS[0], 300)]:
        for row in runner.rows_of(suites.Suite("", [case]), case, machine, 0):
            assert not row.failed and row.errors["ours"] < 5e-6, row


@pytest.mark.parametrize("with_torch", [False, True])
def test_caches_and_derivatives_are_checked_against_the_oracle(with_torch):
    machine, sizes = Machine("cpu", with_torch), {"heads": 4, "kv_heads": 2, "dim": 64, "dtype": "float32"}
    cases = [caches.Cached(2, 3, 64, *kind, **sizes) for kind in [(16,), (None, "int4"), (8, "fp8", True)]]
    for case in [*cases, derivatives.Derivatives(2, 2, 40, 8, "float32")]:
        for row in runner.rows_of(suites.Suite("", [case]), case, machine, 0):
            assert not row.failed and all(error < 5e-6 for error in row.errors.values()), row
            assert not row.absent or machine.library.name != "torch"


@pytest.mark.parametrize("name", ["cpu-numpy", "cpu-torch", "cuda-torch"])
@pytest.mark.parametrize(("dtype", "has_norm"), [("bfloat16", True), ("float32", True), ("float32", False)])
def test_a_models_rope_is_checked_against_the_oracle(name, dtype, has_norm):
    with targets.opened(name) as target:
        rows = rows_of(ModelRope((2, 3, 5, 16), dtype, has_norm), Machine(target.backend, name.endswith("torch")))
    assert [(row.absent, len(row.errors)) for row in rows] == [({}, 1 + name.endswith("torch"))] * (1 + has_norm)


def test_a_training_step_is_checked_against_the_stock_model(monkeypatch):
    pytest.importorskip("transformers")
    from unified_attn.transformers import loss

    sizes = tuple((name, 32 if size > 100 else 2) for name, size in QWEN3_06B)
    case, machine = Qwen3Step("tiny", sizes, 2, 8), Machine("cpu")
    (row,) = rows_of(case, machine, 0.001)
    assert not row.failed and {"ours", "stock"} <= set(row.values)
    monkeypatch.setattr(loss, "linear_cross_entropy", lambda *x, **y: 1.1 * ua.linear_cross_entropy(*x, **y))
    assert rows_of(case, machine)[0].failed
    (row,) = rows_of(case, Machine("cpu", with_torch=False))
    assert not row.failed and "needs PyTorch" in row.absent["ours"]


def test_cases_of_a_suite_have_different_names():
    assert all(len(set(map(str, suite.cases))) == len(suite.cases) for suite in suites.SUITES.values())


def test_tune_prints_an_option_that_works(capsys):
    assert main(["tune", TINY, "--kv-heads", "1", *QUICK]) == 0
    output, x = capsys.readouterr().out, np.ones((4, 8), np.float32)
    assert output.count("| tiles=") == 7
    option = output.splitlines()[-1].removeprefix("Pass ")
    np.testing.assert_array_equal(eval(f"ua.attention(x, x, x, {option})"), x)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["bench", "mian"], "no suite or preset 'mian': choose from main"),
        (["bench", "cross_attention:1,2"], "expected cross_attention:seq_len_q,seq_len_kv,num_heads,head_dim"),
        (["bench", "whisper_tiny", "--batch", "0"], "batch must be at least 1"),
        (["tune", "whisper_tiny", "--batch", "10000000000", "--backend", "cpu"], "allocate"),
        (["bench", "--load", __file__], "was not written by bench --json"),
        (["bench", "--load", "nowhere.json"], "nowhere.json"),
        (["bench", "--json", "nowhere/run.json"], "no folder nowhere"),
        (["tune", "whisper_tiny", "--kv-heads", "4"], "--kv-heads must divide the heads, 6"),
        (["tune", "main"], "no preset 'main'"),
        (["check", "--backend", "cuda" if sys.platform == "darwin" else "metal"], "backend is unavailable"),
    ],
    ids=lambda x: x[0] if isinstance(x, list) else "",
)
def test_bad_input_gets_one_line_that_names_it(capsys, argv, message):
    assert main(argv) == 2
    assert message in capsys.readouterr().err

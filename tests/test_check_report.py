"""`check --report`."""

import warnings
from pathlib import Path

import numpy as np
import pytest

from unified_attn.cli import check, check_report, main
from unified_attn.cli.bench import runner, suites
from unified_attn.cli.bench.streaming import Softmax


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Runs the command with one small case to time, and gives its exit code and its file."""
    monkeypatch.setitem(suites.SUITES, "small", suites.Suite("One case", [Softmax(3, 33, "float32")]))
    monkeypatch.setattr(check_report, "_SECONDS", 0.001)
    monkeypatch.setattr(runner, "copy_bandwidth", lambda *args: 1e10)

    def run():
        code = main(["check", "--backend", "cpu", "--dtype", "float32", "--report", str(tmp_path / "report.md")])
        return code, (tmp_path / "report.md").read_text(encoding="utf-8")

    return run


def test_it_has_hardware_errors_and_timings(report):
    code, text = report()
    assert code == 0
    headings = [line for line in text.splitlines() if line.startswith("## ")]
    assert headings == ["## Machine", "## Errors against the float64 oracle", "## Timings"]
    for part in (np.__version__, " cores", "| attention_backward ", "checks passed", "time in microseconds"):
        assert part in text


def test_it_has_warnings_without_the_home_folder(report, monkeypatch, capsys):
    def outcome(each):
        warnings.warn(f"look at {Path.home() / 'file'}", RuntimeWarning, stacklevel=1)
        return ["", "", "", "ok"]

    monkeypatch.setattr(check, "_outcome", outcome)
    assert "## Warnings\n\n- look at ~/file\n\n" in report()[1]
    assert capsys.readouterr().err.count("warning: look at") == 1


def test_the_checks_are_kept_if_timing_breaks(report, monkeypatch):
    monkeypatch.setattr(runner, "rows_of", lambda *args: 1 / 0)
    code, text = report()
    assert code == 1
    assert "checks passed" in text
    assert "FAILED: ZeroDivisionError" in text


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["nowhere/report.md"], "a folder that exists"),
        (["."], "name of a file"),
        (["x", "--compile", "sm_90"], "not go"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(argv, message, capsys):
    assert main(["check", "--report", *argv]) == 2
    out, err = capsys.readouterr()
    assert message in err
    assert not out

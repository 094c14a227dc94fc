"""Each example learns something at a small size."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import unified_attn as ua
from tests.conformance import targets

pytest.importorskip("tqdm")

SMALL_GPT = ["--steps=40", "--batch=4", "--context=32", "--layers=1", "--width=64", "--heads=2"]


def fall(output):
    """The last loss as a share of the first."""
    first, last = re.fullmatch(r"loss (\S+) -> (\S+)\n", output).groups()
    return float(last) / float(first)


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        importlib.import_module(f"examples.{name}").main()
        return fall(capsys.readouterr().out)

    return run


def test_gpt_in_pytorch(run):
    pytest.importorskip("torch")
    assert run("gpt_torch", *SMALL_GPT) < 0.7


def test_force_field(run):
    pytest.importorskip("torch")
    assert run("forces", "--steps=150", "--batch=8", "--particles=8") < 0.25


def test_gpt_under_torchrun():
    pytest.importorskip("torch")
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = [*torchrun, "-m", "examples.gpt_torch", *SMALL_GPT, "--device=cpu"]
    output = subprocess.run(
        command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    assert fall(output[output.index("loss") :]) < 0.7


@pytest.mark.parametrize("name", ["cpu-mlx", "metal-mlx", "cuda-mlx"])
def test_gpt_in_mlx(name, run):
    with targets.opened(name):
        assert run("gpt_mlx", *SMALL_GPT) < 0.7


@pytest.mark.parametrize("arrays", ["numpy", "cupy"])
def test_tabular_regressor(arrays, run):
    if arrays == "cupy" and "cuda" not in ua.available_backends():
        pytest.skip("no CUDA device")
    assert run("tabular", "--steps=200", "--batch=32", *["--cupy"] * (arrays == "cupy")) < 0.4


def test_tabular_gradients_match_finite_differences(monkeypatch):
    from examples import tabular

    monkeypatch.setenv("UNIFIED_ATTN_BACKEND", "cpu")
    rng = np.random.default_rng(0)
    weights = {name: x.astype(np.float64) for name, x in tabular.initial_weights(rng).items()}
    batch = tabular.tables(rng, 2)
    for name, gradient in tabular.loss_and_gradients(weights, *batch)[1].items():
        step = 1e-6 * rng.standard_normal(gradient.shape)
        up, down = (tabular.loss_and_gradients({**weights, name: weights[name] + x}, *batch)[0] for x in (step, -step))
        assert (up - down) / 2 == pytest.approx((gradient * step).sum(), rel=1e-5), name

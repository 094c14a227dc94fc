"""The parts of `ua.patch()` that need no framework: the rule of speed, the import hook, and the `run` command."""

import importlib
import os
import signal
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest

import unified_attn as ua
from unified_attn.cli import main
from unified_attn.dtypes import itemsize
from unified_attn.switching.changes import Patch
from unified_attn.switching.report import Report
from unified_attn.switching.speed import Call, slower_on_a_mac, slower_on_cuda

from .cuda.offline import DEVICES, planned, shaped


def call(batch, heads, kv_heads, q_len, kv_len, head_dim, is_training=False, **others):
    return Call(batch, heads, kv_heads, q_len, kv_len, head_dim, head_dim, is_training, **others)


@pytest.mark.parametrize(
    ("slow", "reason"),
    [
        (call(1, 1, 1, 4096, 4096, 640), "such a head dim"),
        (call(8, 8, 1, 64, 64, 256), "above head dim 128"),
        (call(8, 8, 8, 185, 50176, 32, True), "few queries"),
        (call(4, 16, 16, 1024, 1024, 36), "multiple of 8"),
    ],
)
def test_the_kinds_that_were_measured_slower_are_left(slow, reason):
    assert reason in slower_on_cuda(slow, 90)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (call(1, 8, 8, 720, 720, 256, True, itemsize=4), "training in float32"),
        (call(1, 71, 1, 91, 91, 64, True), "to a KV head"),
    ],
)
def test_some_kinds_are_taken_only_on_hopper(kind, reason):
    assert slower_on_cuda(kind, 90) is None
    assert reason in slower_on_cuda(kind, 86)


@pytest.mark.parametrize(
    "fast",
    [
        call(16, 12, 12, 1024, 1024, 64, True),
        call(4, 32, 8, 4096, 4096, 128, True),
        call(4, 28, 4, 4096, 4096, 128),
        call(16, 8, 8, 1024, 1024, 256, True),
        call(1, 32, 8, 1, 8192, 128),
        call(1, 8, 8, 50, 1500, 64, True),
        call(2, 8, 8, 16, 50176, 32, True),
        call(4096, 8, 8, 32, 32, 16, True),
        call(4, 28, 4, 4096, 4096, 128, True),
    ],
)
def test_the_kinds_that_were_measured_faster_are_taken(fast):
    assert slower_on_cuda(fast, 90) is None
    assert "Blackwell" in slower_on_cuda(fast, 100)


@pytest.mark.parametrize("arch", DEVICES)
def test_the_rule_leaves_the_plain_kernels_and_those_that_were_not_timed(arch):
    for dtype in ("bfloat16", "float32", "float64"):
        for q_len, dim in [(1024, 64), (1024, 256), (1024, 264), (1024, 512), (1024, 640)]:
            q, k = shaped(2, 4, q_len, dim, dtype=dtype), shaped(2, 4, 1024, dim, dtype=dtype)
            is_plain = planned(arch, ua.attention, q, k, k)[0].kernel.startswith("plain")
            reason = slower_on_cuda(call(2, 4, 4, q_len, 1024, dim, itemsize=itemsize(dtype)), arch)
            assert reason or not is_plain
            is_too_wide = dim > (512 if arch == 90 else 256)
            assert ("not measured" in (reason or "")) == (arch == 75 or dtype == "float64" or is_too_wide)


def test_on_a_mac_only_fused_inference_is_left():
    assert slower_on_a_mac(call(1, 8, 2, 1, 99, 128), "mlx") and slower_on_a_mac(call(1, 8, 8, 99, 99, 32), "torch")
    for taken in (call(1, 8, 2, 99, 99, 128, True), call(1, 8, 8, 99, 99, 40), call(1, 8, 8, 1, 99, 80)):
        assert slower_on_a_mac(taken, "mlx") is slower_on_a_mac(taken, "torch") is None


@pytest.fixture
def framework(tmp_path, monkeypatch):
    """The name of a module that has not been imported."""
    (tmp_path / "a_framework.py").write_text("def attend(x):\n    return ['theirs', x]\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield "a_framework"
    sys.modules.pop("a_framework", None)


def patched(name, install):
    return Report(Patch(lambda changes: changes.when_imported(name, install)).hold)


def test_a_module_is_patched_when_it_is_imported(framework):
    def install(changes, module):
        changes.replace(module, "attend", lambda x: ["ours", x] if x else "zero")

    with patched(framework, install) as report:
        assert find_spec(framework) and framework not in sys.modules
        module = importlib.import_module(framework)
        assert (module.attend(1), module.attend(0)) == (["ours", 1], ["theirs", 0])
    assert module.attend(1) == ["theirs", 1] and type(module.__loader__).__name__ == "SourceFileLoader"
    assert str(report) == "unified_attn served 0 of 1 calls.\nLeft to the original:\n  1  zero"


def test_a_release_that_we_do_not_fit_still_imports(framework):
    with patched(framework, lambda changes, module: changes.replace(module, "renamed", print)) as report:
        assert importlib.import_module(framework).attend(1) == ["theirs", 1]
    assert "a_framework could not be patched: AttributeError" in str(report)


# python -m unified_attn run


@pytest.fixture
def python(tmp_path):
    def run(*words, backend="", **files):
        for name, text in files.items():
            (tmp_path / "folder").mkdir(exist_ok=True)
            (tmp_path / f"folder/{name}.py").write_text(textwrap.dedent(text))
        variables = {**os.environ, "PYTHONPATH": str(Path(ua.__file__).parents[1]), "UNIFIED_ATTN_BACKEND": backend}
        return subprocess.run([sys.executable, *words], cwd=tmp_path, env=variables, capture_output=True, text=True)

    return run


RUN = ("-m", "unified_attn", "run")
SHOW = """
    import sys
    print(__name__, __file__, sys.argv, sys.path[0], sys.modules["__main__"].__dict__ is globals())
    print({"torch", "mlx"} & set(sys.modules))
    sys.exit(7)
"""


@pytest.mark.parametrize("program", [["folder/show.py"], ["-m", "folder.show"]], ids=["script", "module"])
def test_a_program_gets_what_python_gives_it(program, python):
    words = (*program, "-m", "--", "--help", "two words")
    expected, actual = python(*words, show=SHOW), python(*RUN, *words)
    assert (actual.returncode, actual.stdout) == (7, expected.stdout)
    assert actual.stderr.startswith("unified_attn: no call reached us")


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
@pytest.mark.parametrize(
    ("line", "status", "shown"),
    [
        ("raise ValueError('its own')", 1, "ValueError: its own\nunified_attn:"),
        ("raise KeyboardInterrupt", -signal.SIGINT, "KeyboardInterrupt\nunified_attn:"),
        ("import signal; signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM, ""),
    ],
    ids=["error", "interrupt", "signal"],
)
def test_a_program_ends_as_it_would_alone(line, status, shown, python):
    result = python(*RUN, "folder", __main__=line)
    assert result.returncode == status and shown in result.stderr


@pytest.mark.parametrize("words", [[], ["-m"], ["missing.py"], ["-m", "missing"], ["-m", "missing.too"], ["--fast"]])
def test_a_program_that_is_not_there(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(["run", *words]))
    assert "error: " in capsys.readouterr().err


FOR_FLASH_ATTN = """
    import multiprocessing
    import threading

    from flash_attn import flash_attn_varlen_qkvpacked_func
    from flash_attn.bert_padding import pad_input, unpad_input
    from flash_attn.layers.rotary import RotaryEmbedding
    import torch
    from torch.nn.functional import scaled_dot_product_attention

    def main():
        mask = torch.arange(6) < torch.tensor([[6], [4]])
        qkv = RotaryEmbedding(8)(torch.randn(2, 6, 3, 2, 8))
        tokens, indices, sums, longest, _ = unpad_input(qkv, mask)
        out = pad_input(flash_attn_varlen_qkvpacked_func(tokens, sums, longest), indices, 2, 6)
        expected = scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), mask[:, None, None]).transpose(1, 2)
        listed = torch.overrides.get_overridable_functions()[torch.nn.functional]
        assert scaled_dot_product_attention.__wrapped__ in listed  # or Dynamo ignores subclasses' __torch_function__
        print(torch.allclose(out[mask], expected[mask], atol=1e-5), flush=True)

    if __name__ == "__main__":
        worker = multiprocessing.get_context("spawn").Process(target=main)
        worker.start()
        worker.join()
        threading.Timer(0.1, main).start()
"""


@pytest.mark.skipif(not find_spec("torch") or bool(find_spec("flash_attn")), reason="needs PyTorch without flash-attn")
def test_a_script_for_flash_attn_with_a_spawned_worker_and_a_late_thread(python):
    result = python(*RUN, "folder/train.py", train=FOR_FLASH_ATTN)
    assert (result.returncode, result.stdout) == (0, "True\nTrue\n"), result.stderr
    assert "served 1 of 2 calls" in result.stderr and "on the CPU" in result.stderr


@pytest.mark.parametrize("first", ["mlx.nn", "unified_attn.mlx"])
def test_mlx_is_patched_whoever_imports_it(first, python):
    pytest.importorskip("mlx.core")
    script = f"""
        import {first}, mlx.nn, mlx.core as mx
        x = mx.ones((1, 3, 16))
        mx.eval(mlx.nn.MultiHeadAttention(16, 2)(x, x, x))
    """
    assert "served 1 of 1 calls" in python(*RUN, "folder/use.py", use=script, backend="cpu").stderr

"""A GPU that is newer than the installed NVRTC gets the nearest code that it can run."""

import pytest

pytest.importorskip("cuda.bindings")

from cuda.bindings import nvrtc

import unified_attn as ua
from tests.conformance import targets
from tests.cuda.offline import planned, shaped
from tests.cuda.processes import start, words_of
from unified_attn.backends.cuda import compiler

OF_12_6 = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90]
OF_12_8 = [*OF_12_6, 100, 101, 120]


def knowing(monkeypatch, archs):
    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", lambda: (0, archs))


@pytest.mark.parametrize(
    ("known", "gpu", "code"),
    [
        (OF_12_6, 86, "sm_86"),
        (OF_12_6, 90, "sm_90a"),
        (OF_12_6, 88, "sm_80"),
        (OF_12_6, 100, "compute_90"),
        (OF_12_6, 121, "compute_90"),
        (OF_12_8, 103, "sm_100"),
        (OF_12_8, 121, "sm_120"),
        (OF_12_8, 110, "compute_100"),
        (OF_12_8, 130, "compute_120"),
    ],
)
def test_the_nearest_architecture(monkeypatch, known, gpu, code):
    knowing(monkeypatch, known)
    assert compiler.architecture_for(gpu) == code


def test_a_later_generation_gets_ptx_as_the_driver_takes_it_and_a_cache_entry_of_its_own(monkeypatch):
    text = planned(120, ua.softmax, shaped(8, 50257))[1][0].module.text(120)
    knowing(monkeypatch, OF_12_8)
    of_the_cubin = compiler.fingerprint(text, 120)
    knowing(monkeypatch, OF_12_6)
    ptx = compiler.compile_text(text, 120).cubin
    assert b".target sm_90\n" in ptx
    assert b".entry softmax_in_clusters" in ptx
    assert ptx.endswith(b"\0")
    assert compiler.fingerprint(text, 120) != of_the_cubin


def test_a_gpu_runs_ptx(tmp_path):
    script = """
        from unified_attn.backends.cuda import compiler
        from unified_attn.cli import main

        compiler.architecture_for = lambda target: "compute_90"
        raise SystemExit(main(["check", "--backend", "cuda", "--dtype", "float16"]))
    """
    with targets.opened("cuda-numpy"):
        from unified_attn.backends.cuda import driver

        if driver.describe(0).arch < 90:
            pytest.skip("needs a GPU from Hopper on")
        words_of(start(script, UNIFIED_ATTN_CUDA_PATH="mma", UNIFIED_ATTN_CACHE=str(tmp_path / "cache")))
    assert {b".target sm_90\n" in entry.read_bytes() for entry in tmp_path.glob("cache/*")} == {True}

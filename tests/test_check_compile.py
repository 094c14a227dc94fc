"""`check --compile`. CI runs it in full; these compile only the small kernels."""

import shutil
import sys

import pytest

from unified_attn.backends.cuda import compiler, detection
from unified_attn.cli import check_compile, main
from unified_attn.cli.sample_calls import samples


def modules(arch):
    return {job.module for sample in samples() for job in check_compile.planned_row(arch, sample).jobs}


def test_the_samples_reach_every_kernel_file():
    files = {path.relative_to(compiler.SOURCES).as_posix() for path in compiler.SOURCES.rglob("*.cu")}
    files.remove("move_arrays.cu")  # it is in no plan: MLX's launcher adds it, and test_mlx_executor.py runs it
    assert {module.source for arch in (86, 90) for module in modules(arch)} == files


@pytest.mark.parametrize("arch", [75, 86, 90, 121])
def test_the_samples_reach_each_attention_kernel_with_options_off_and_on(arch):
    constants = [(module.source, dict(module.constants)) for module in modules(arch)]
    constants = [(source, given) for source, given in constants if "fused" not in source]  # which takes only some
    for option in ("MASK", "BIAS", "SOFTCAP", "ALIBI", "SINKS", "DROPOUT", "LENGTHS", "BOUND_LEFT"):
        seen = {(source, given[option]) for source, given in constants if source.endswith("ward.cu")}
        seen = {x for x in seen if (x[0], option) != ("attention/sm90/wide_backward.cu", "BIAS")}  # which takes none
        assert seen == {(source, on) for source, _ in seen for on in (False, True)}
        assert len(seen) >= 4


@pytest.mark.parametrize("archs", ["", "86", "sm_86,", "sm_86 sm_90", "sm_70", "sm_90a", "hopper"])
def test_bad_architectures_get_one_line_with_the_good_ones(capsys, archs):
    assert main(["check", "--compile", archs]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "sm_75, sm_80" in line


def test_a_missing_nvrtc_gets_one_line_with_the_pip_command(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    assert main(["check", "--compile", "sm_90"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: NVRTC does not load")
    assert 'pip install "unified_attn[' in line


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A copy of the kernels, with the samples of MSE and RoPE, and neither a GPU nor CuPy."""
    pytest.importorskip("cuda.bindings")
    few = [sample for sample in samples() if sample.op in ("mse_loss", "rope") and "norm" not in sample.case]
    monkeypatch.setattr(check_compile, "samples", lambda: few)
    monkeypatch.setattr(detection, "_driver_version", lambda: None)
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(compiler, "SOURCES", shutil.copytree(compiler.SOURCES, tmp_path / "cuda"))
    return compiler.SOURCES


def report(capsys):
    """The GPU, op and result of each row, and the lines below the table."""
    table, _, rest = capsys.readouterr().out.partition("\n\n")
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()[2:]]
    return [(row[0], row[2], row[-1]) for row in rows], rest.splitlines()


@pytest.mark.usefixtures("sources")
def test_it_needs_no_gpu_and_a_dtype_narrows_it(capsys):
    assert main(["check", "--compile", "sm_75, sm_90,sm_75", "--dtype", "float32"]) == 0
    rows, (summary,) = report(capsys)
    assert rows == [("sm_75", "mse_loss", "ok"), ("sm_90", "mse_loss", "ok")]
    assert summary.startswith("All 2 modules compiled with NVRTC 1")


def test_a_kernel_that_does_not_compile_fails_its_rows_alone_and_is_named(sources, capsys):
    (sources / "mse.cu").write_text("#if ARCH == 90\nint broken = missing;\n#endif\n")
    assert main(["check", "--compile", "sm_86,sm_90"]) == 1
    rows, (error, summary) = report(capsys)
    assert [row for row in rows if row[-1] != "ok"] == [("sm_90", "mse_loss", "FAILED")]
    assert error == 'sm_90 mse.cu: mse.cu(2): error: identifier "missing" is undefined'
    assert summary.startswith("1 of 4 modules FAILED")


@pytest.mark.usefixtures("sources")
def test_a_kernel_whose_products_the_compiler_serialises_is_marked_and_passes(capsys, monkeypatch):
    log = "ptxas info : (C7513) Potential Performance Loss: wgmma.mma_async instructions are serialized due to ..."
    monkeypatch.setattr(compiler, "compile_text", lambda text, arch: compiler.Binary(b"", log * ("rope.cu" in text)))
    assert main(["check", "--compile", "sm_90"]) == 0
    assert report(capsys)[0] == [("sm_90", "rope", "slow"), ("sm_90", "mse_loss", "ok")]

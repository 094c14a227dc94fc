"""What a user installs. Builds and installs use the packages of this environment, so nothing is downloaded."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP_INSTALL = ("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile")


def python(*arguments, cwd=ROOT, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env={**os.environ, **variables}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files(folder, pattern):
    return {path.relative_to(ROOT).as_posix() for path in (ROOT / folder).rglob(pattern) if path.is_file()}


KERNELS = files("cuda", "[!.]*") | files("metal", "[!.]*")
PACKAGE = files("unified_attn", "*.py") | {"unified_attn/py.typed"}


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The wheel is built from the sdist."""
    for module in ("build", "hatchling"):
        pytest.importorskip(module)
    folder = tmp_path_factory.mktemp("dist")
    python("-m", "build", "--no-isolation", "--outdir", folder)
    return folder


def test_the_sdist_has_the_package_its_kernels_and_its_licence(dist):
    with tarfile.open(next(dist.glob("*.tar.gz"))) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert {"cuda/softmax.cu", "metal/softmax.metal"} <= KERNELS
    assert KERNELS | PACKAGE | {"LICENSE", "README.md"} <= names


def test_the_wheel_has_the_package_its_kernels_and_nothing_else(dist):
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert names == PACKAGE | {f"unified_attn/kernels/{name}" for name in KERNELS}


def test_both_pass_twine_check(dist):
    pytest.importorskip("twine")
    assert python("-m", "twine", "check", "--strict", *dist.iterdir()).count("PASSED") == 2


def assert_installs_and_works(requirement, tmp_path):
    site = tmp_path / "site"
    python(*PIP_INSTALL, "--target", site, requirement, cwd=tmp_path)
    outside = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    kernels = python("-c", "from unified_attn.sources import KERNELS; print(KERNELS)", **outside)
    assert Path(kernels.strip()).samefile(site / "unified_attn/kernels")
    assert re.search(r"All \d+ checks passed", python("-m", "unified_attn", "check", "--dtype", "float16", **outside))


def test_the_wheel_runs_check_outside_the_checkout(dist, tmp_path):
    assert_installs_and_works(next(dist.glob("*.whl")), tmp_path)


@pytest.mark.skipif(not (shutil.which("git") and (ROOT / ".git").exists()), reason="needs git and a clone")
def test_an_install_from_git_runs_check_outside_the_checkout(tmp_path):
    pytest.importorskip("hatchling")
    assert_installs_and_works(f"git+{ROOT.as_uri()}", tmp_path)


def test_the_import_brings_in_no_array_library_but_numpy():
    modules = python("-c", "import sys, unified_attn; print(*sys.modules)").split()
    assert "unified_attn.dispatch" in modules
    assert not {name.partition(".")[0] for name in modules} & {"cupy", "cuda", "mlx", "torch", "transformers"}

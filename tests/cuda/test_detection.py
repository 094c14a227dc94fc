"""What a user is told about a GPU and its packages. The driver and the packages are mocks, so no GPU is needed."""

import ctypes
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import unified_attn as ua
from unified_attn import dispatch
from unified_attn.backends import cuda as backend
from unified_attn.backends.cuda import detection


class Driver:
    def __init__(self, version=13000, archs=(90,), status=0):
        def answering(value_of):
            return lambda answer, *arguments: setattr(answer.contents, "value", value_of(*arguments))

        self.cuInit = lambda flags: status
        self.cuDriverGetVersion = answering(lambda: version)
        self.cuDeviceGetCount = answering(lambda: len(archs))
        self.cuDeviceGet = answering(lambda index: index)
        self.cuDeviceGetAttribute = answering(lambda name, device: divmod(archs[device], 10)[(75, 76).index(name)])


def forget():
    detection._absence.cache_clear()
    detection.has_only_mlx.cache_clear()
    dispatch.clear_plans()


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """`nvrtc` is a version, the error that loading the library raises, or None where there are no bindings.

    `torch` is the line about CUDA in PyTorch's `version.py`, or None where there is no PyTorch.
    `mlx` is the package of MLX's backend.
    """

    def set_up(driver, cupy=True, nvrtc=(13, 0), torch=None, mlx=None):
        monkeypatch.setattr("importlib.metadata.distributions", lambda name: [name] * (name == mlx))
        monkeypatch.setitem(sys.modules, "torch", None)
        if torch:
            (tmp_path / "torch").mkdir()
            (tmp_path / "torch/__init__.py").write_text("raise AssertionError('PyTorch was imported')")
            (tmp_path / "torch/version.py").write_text(f"__version__ = '2.10.0'\n{torch}\nhip = None\n")
            monkeypatch.syspath_prepend(tmp_path)
            del sys.modules["torch"]
        load = mock.Mock(side_effect=[driver] * 99)
        monkeypatch.setattr(detection, "ctypes", SimpleNamespace(**{**vars(ctypes), "CDLL": load}))
        version = mock.Mock(side_effect=nvrtc if isinstance(nvrtc, Exception) else lambda: (0, *nvrtc))
        monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace() if cupy else None)
        monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", nvrtc and SimpleNamespace(nvrtcVersion=version))
        forget()

    monkeypatch.delenv("UNIFIED_ATTN_BACKEND", raising=False)
    yield set_up
    forget()


@pytest.mark.parametrize(
    ("driver", "nvrtc", "extra"),
    [
        (Driver(13020), (13, 0), "cuda13"),
        (Driver(13000), (12, 8), "cuda13"),
        (Driver(12000, archs=(75,)), (12, 9), "cuda12"),
        (Driver(12040), (12, 4), "cuda12"),
        (Driver(12080, archs=(61, 120)), (12, 8), "cuda12"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_gpu_with_its_packages_is_used_without_a_word(machine, driver, nvrtc, extra):
    machine(driver, nvrtc=nvrtc)
    assert (detection.extra(), ua.available_backends()[0]) == (extra, "cuda")


@pytest.mark.filterwarnings("error")
def test_the_cuda_build_of_mlx_needs_no_cupy_but_other_arrays_do(machine):
    pytest.importorskip("mlx.core")
    machine(Driver(13000), cupy=False, mlx="mlx-cuda-13")
    assert (ua.available_backends()[0], backend.home().name) == ("cuda", "mlx")
    with pytest.raises(ua.BackendUnavailableError, match=r"needs CuPy.*cuda13"):
        backend.prepare(None, SimpleNamespace(name="torch"))


@pytest.mark.parametrize(
    "driver",
    [OSError("no such library"), Driver(status=100), Driver(archs=()), Driver(11080), Driver(archs=(70,))],
    ids=["no-driver", "driver-refuses", "no-gpu", "old-driver", "volta"],
)
@pytest.mark.filterwarnings("error")
def test_without_a_usable_gpu_nothing_warns_and_asking_for_it_raises(machine, driver):
    machine(driver, cupy=False)
    assert detection.extra() is None
    assert "cuda" not in ua.available_backends()
    with pytest.raises(ua.BackendUnavailableError, match=r"no NVIDIA GPU.*pip install"):
        ua.softmax(np.zeros(4), backend="cuda")


@pytest.mark.parametrize(
    ("version", "packages", "cause", "extra"),
    [
        (13000, {"cupy": False}, "cupy", "cuda13"),
        (12040, {"cupy": False}, "cupy", "cuda12"),
        (13000, {"nvrtc": None}, "cuda.bindings", "cuda13"),
        (13000, {"nvrtc": RuntimeError("Failure finding\nlibnvrtc.so")}, "libnvrtc.so", "cuda13"),
        (12040, {"nvrtc": (12, 1)}, "NVRTC 12.1 is too old (the kernels need 12.4", "cuda12"),
        (13000, {"cupy": False, "torch": "cuda = '12.8'"}, "cupy", "cuda12"),
        (
            12080,
            {"cupy": False, "torch": "cuda = '13.0'"},
            "PyTorch is built for CUDA 13, so update the driver",
            "cuda12",
        ),
        (12040, {"nvrtc": (13, 0)}, "NVRTC 13.0 is too new", "cuda12"),
    ],
)
def test_a_gpu_without_its_packages_gets_one_warning_with_the_pip_line(machine, version, packages, cause, extra):
    machine(Driver(version), **packages)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in (1, 2, 4):
            np.testing.assert_allclose(ua.softmax(np.zeros(length)), 1 / length)
        assert "cuda" not in ua.available_backends()
        with pytest.raises(ua.BackendUnavailableError) as refusal:
            ua.softmax(np.zeros(4), backend="cuda")
    (warning,) = caught
    for message in (str(warning.message), str(refusal.value)):
        assert cause in message
        assert message.endswith(f': pip install "unified_attn[{extra}]"')


@pytest.mark.parametrize(
    ("torch", "extra"),
    [
        ("cuda: Optional[str] = '12.8'", "cuda12"),
        ("cuda: str | None = '13.0'", "cuda13"),
        ('cuda = "12.4"', "cuda12"),
        ("cuda: Optional[str] = None", None),
        ("cuda = '11.8'", None),
        (None, None),
    ],
)
@pytest.mark.parametrize("has_gpu", [True, False])
def test_advice_follows_the_cuda_that_pytorch_was_built_with(machine, torch, extra, has_gpu):
    machine(Driver(13000) if has_gpu else OSError(), nvrtc=None, torch=torch)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert f'pip install "unified_attn[{extra or "cuda13"}]"' in detection.absence()
    assert detection.compiler_absence().endswith(f'[{extra or ("cuda13" if has_gpu else "nvrtc")}]"')


@pytest.mark.filterwarnings("error")
def test_nvrtc_13_works_beside_a_pytorch_for_cuda_12_if_the_driver_has_13(machine):
    machine(Driver(13000), nvrtc=(13, 0), torch="cuda = '12.8'")
    assert detection.absence() is None


def test_a_forked_process_looks_for_the_gpu_again(machine, monkeypatch):
    machine(Driver())
    assert "cuda" in ua.available_backends()
    detection.ctypes.CDLL = lambda name: Driver(status=3)
    assert "cuda" in ua.available_backends()
    monkeypatch.setattr("os.getpid", lambda: -1)
    assert "cuda" not in ua.available_backends()

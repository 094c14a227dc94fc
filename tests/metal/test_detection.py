"""What happens on a Mac that lacks MLX."""

import subprocess
import sys

import pytest

import unified_attn as ua
from unified_attn.backends.metal import device, mlx_launcher
from unified_attn.dispatch import clear_plans

from .helpers import assert_close, normal


def test_numpy_arrays_go_through_pytorch(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(device, "mlx_has_gpu", lambda: False)
    monkeypatch.delattr(mlx_launcher, "prepare")
    x = normal((3, 5, 8))
    clear_plans()
    try:
        assert_close(ua.rope(x, backend="metal"), ua.oracle.rope(x))
    finally:
        clear_plans()


def test_without_pytorch_too_one_warning_says_what_to_install():
    program = """
import warnings
import unified_attn as ua
from unified_attn.backends.metal import device
device._APPLE_SILICON, device.find_spec = True, lambda name: None
warnings.simplefilter("always")
print(ua.softmax([0, 0]), ua.softmax([0]))
ua.softmax([0], backend="metal")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert result.stdout == "[0.5 0.5] [1.]\n"
    assert result.stderr.count("UserWarning: unified_attn runs on the CPU") == 1
    assert result.stderr.endswith(
        "BackendUnavailableError: the metal backend is unavailable: "
        "this Mac has a GPU, but MLX is not installed: pip install mlx\n"
    )

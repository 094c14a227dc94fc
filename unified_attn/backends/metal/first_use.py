"""Checks, once, what attention's kernels assume of the GPU and Apple does not promise."""

import functools
import warnings

from ...errors import UnsupportedError
from . import device
from .attention.tiling import TENSOR_TILING, Tiling
from .executor import Launcher
from .plan import LANES, Array, Kernel

_LANES, _MATRICES = Kernel("first_use.metal", "check_lanes"), Kernel("first_use.metal", "check_matrices")
_TENSORS = Kernel("attention/tensor/first_use.metal", "check_tensors", shared="Shared")

_THREADS = 4 * LANES
_MATRIX_TILING = Tiling(matrix=True, rows=32, columns=8, dim_slices=1)
_REPORT = "Please send us the file that `python -m unified_attn check --report FILE` writes"


@functools.cache
def has_matrices(launcher: Launcher) -> bool:
    """Warns if not. Raises if the kernels without matrices would be wrong too."""
    if _holds(_MATRICES, launcher):
        return True
    if not _holds(_LANES, launcher):
        raise UnsupportedError(
            f"the SIMD groups of {device.name()} are not as attention's kernels need: use backend='cpu'. {_REPORT}"
        )
    warnings.warn(
        f"simdgroup_matrix does not work on {device.name()} as unified_attn assumes, so attention runs without it, "
        f"several times slower. {_REPORT}",
        RuntimeWarning,
        stacklevel=1,
    )
    return False


@functools.cache
def has_tensors(launcher: Launcher, dtype: str) -> bool:
    """Warns if they give wrong results. That an older macOS or PyTorch cannot compile them is to be expected."""
    holds = _holds(_TENSORS, launcher, TENSOR_TILING, dtype)
    if holds is False:
        warnings.warn(
            f"Metal's tensor operations on {dtype} do not work on {device.name()} as unified_attn assumes, so "
            f"attention runs without its neural accelerators. {_REPORT}",
            RuntimeWarning,
            stacklevel=1,
        )
    return bool(holds)


def _holds(kernel: Kernel, launcher: Launcher, tiling: Tiling = _MATRIX_TILING, dtype: str = "float16") -> bool | None:
    """None if it does not compile."""
    step = kernel.step(
        constants={"T": dtype, "kUnitStrides": False, "TokenOffset": "int64", **tiling.constants},
        views={},
        outputs={"holds": Array("holds", (_THREADS,), "int32")},
        scalars={"one": 1},
        groups=(1, 1, 1),
        threads=_THREADS,
    )
    try:
        (holds,) = launcher.prepare(step)([], ())
        return holds.tolist() == [1] * _THREADS
    except (RuntimeError, SyntaxError):  # MLX's and PyTorch's
        if kernel is _LANES:
            raise
        return None

"""Checks, once, what attention's kernels assume of the GPU and Apple does not promise: `metal/first_use.metal`."""

import functools
import warnings

from ...errors import UnsupportedError
from . import device
from .executor import Launcher
from .plan import LANES, Array, Kernel

_THREADS = 4 * LANES
_REPORT = "Please send us the file that `python -m unified_attn check --report FILE` writes"


@functools.cache
def has_matrices(launcher: Launcher) -> bool:
    """Warns if not. Raises if the kernels without matrices would be wrong too."""
    if _holds("check_matrices", launcher):
        return True
    if not _holds("check_lanes", launcher):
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


def _holds(function: str, launcher: Launcher) -> bool:
    step = Kernel("first_use.metal", function).step(
        constants={
            "T": "float16",
            "kUnitStrides": False,
            "TokenOffset": "int64",
            "kMatrix": True,
            "kTileRows": 32,
            "kTileColumns": 8,
            "kDimSlices": 1,
        },
        views={},
        outputs={"holds": Array("holds", (_THREADS,), "int32")},
        scalars={"one": 1},
        groups=(1, 1, 1),
        threads=_THREADS,
    )
    try:
        (holds,) = launcher.prepare(step)([], ())
        return holds.tolist() == [1] * _THREADS
    except (RuntimeError, SyntaxError):  # MLX's and PyTorch's, for a shader that this GPU cannot compile
        if function == "check_lanes":
            raise
        return False

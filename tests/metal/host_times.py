"""The Python time of Metal's launchers, off a Mac. `python -m tests.metal.host_times` prints the docs' rows.

No kernel runs. MLX lets a graph hold Metal kernels while it is being exported, so the calls are made there.
"""

import functools
import itertools
import time
from unittest import mock

import mlx.core as mx
import torch

import unified_attn as ua
from unified_attn.backends.metal import device, first_use

ROUNDS, CALLS = 45, 128
ROWS = "decoding, 2,048 keys", "decoding, a new length", "RoPE", "RoPE, a new offset"


class NoShaders:
    def __init__(self, source):
        pass

    def __getattr__(self, name):
        return lambda *arguments, **grid: None


def calls_of(attend, turn, zeros):
    """One for each of `ROWS`."""
    q, cache = zeros((1, 32, 1, 128)), zeros((1, 8, 8192, 128))
    prefixes = iter([cache[:, :, :length] for length in range(1025, 1025 + ROUNDS * CALLS)])
    k, offsets = cache[:, :, :2048], itertools.count()
    return (
        lambda: attend(q, k, k, scale=0.1),
        lambda: attend(q, prefix := next(prefixes), prefix, scale=0.1),
        lambda: turn(q, offset=5),
        lambda: turn(q, offset=next(offsets)),
    )


def microseconds(call):
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def print_rows(x):
    arrays, tensors = functools.partial(mx.zeros, dtype=mx.float16), functools.partial(torch.zeros, dtype=torch.half)
    fast_rope = functools.partial(mx.fast.rope, dims=128, traditional=True, base=10000.0, scale=1.0)
    columns = (
        calls_of(mx.fast.scaled_dot_product_attention, fast_rope, arrays),
        calls_of(ua.attention, ua.rope, arrays),
        calls_of(*(functools.partial(op, backend="metal") for op in (ua.attention, ua.rope)), tensors),
    )
    for name, *calls in zip(ROWS, *columns, strict=True):
        rounds = [[*map(microseconds, calls)] for _ in range(ROUNDS)]
        print("|", " | ".join([name, *(f"{min(times):.1f}" for times in zip(*rounds, strict=True))]), "|")
    return x


if __name__ == "__main__":
    with (
        mock.patch.multiple(
            device, mlx_has_gpu=lambda: True, name=lambda: "Apple M2", torch_device=lambda: torch.device("cpu")
        ),
        mock.patch.object(first_use, "has_matrices", lambda launcher: True),
        mock.patch.object(torch.mps, "compile_shader", NoShaders),
    ):
        mx.export_function(lambda event: None, print_rows, mx.zeros(1))

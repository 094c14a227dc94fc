"""Where a benchmark runs: the backend, the library that holds the arrays, and the clock."""

import functools
import gc
import importlib
import math
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any

from ...arrays import Library, library_of
from ...backends import available_backends, backend_named
from ...errors import BackendUnavailableError
from ...problems import Shape

Call = Callable[[], Any]

_MIN_ROUNDS, _MAX_ROUNDS = 7, 200
_BURST = 100
_LONGEST_BURST = 0.05  # seconds. Slow calls are made fewer times
HOST_CALLS = _MIN_ROUNDS * _BURST  # that `host_times` makes of each contender, at most
_MAX_FLUSHES = 256  # some 20 ms of work, and few enough launches for the driver's queue


class AtMost(float):
    """Seconds on a GPU that may include its waiting for the host."""


class Machine:
    """`home` is the backend's own array library. The arrays are PyTorch's where that can reach the device."""

    def __init__(self, backend: str | None = None, with_torch: bool = True, on_mlx: bool = False) -> None:
        self.backend = backend or available_backends()[0]
        if absence := backend_named(self.backend).absence():
            raise BackendUnavailableError(f"the {self.backend} backend is unavailable: {absence}")
        self.home: Library = backend_named(self.backend).home()
        if on_mlx:
            self.home = _mlx_on(self.backend)
        self.library = self.home
        if with_torch and self.home.name != "mlx" and self.backend != "metal" and find_spec("torch"):
            import torch

            if getattr(torch, self.backend).is_available():
                self.library = library_of(torch.empty(0, device=self.backend))
        self.xp = namespace(self.library)

    def normal(self, shape: Shape, dtype: str) -> Any:
        if self.library.name == "torch":
            values = self.xp.randn(shape, device=self.library.device)
        else:
            values = self.xp.random.normal(shape) if self.library.name == "mlx" else self.xp.random.randn(*shape)
        return self.wait(self.library.astype(self.library.astype(values, "float32"), dtype))

    def at_home(self, x: Any) -> Any:
        """The same memory as an array of the home library."""
        if self.library is self.home:
            return x
        return namespace(self.home).from_dlpack(x) if self.backend == "cuda" else self.library.to_numpy(x)

    def wait(self, result: Any) -> Any:
        if self.library.name == "mlx":
            self.xp.eval(result)
        elif self.library.device == "mps":
            self.xp.mps.synchronize()
        elif self.backend == "cuda":
            namespace(self.home).cuda.Device().synchronize()
        return result

    def gradients(
        self, forward: Callable[..., Any], inputs: Sequence[Any], afresh: bool
    ) -> Callable[[Any], Any] | None:
        """From the output's gradient to the inputs', by autograd if there is one. `afresh` repeats the forward pass."""
        if self.library.name == "mlx":
            return lambda dout: self.xp.vjp(forward, list(inputs), [dout])[1]
        if self.library.name != "torch":
            return None
        leaves = [x.detach().requires_grad_() for x in inputs]
        if afresh:
            return lambda dout: self.xp.autograd.grad(forward(*leaves), leaves, dout)
        return functools.partial(self.xp.autograd.grad, forward(*leaves), leaves, retain_graph=True)

    def release_memory(self) -> None:
        if self.backend == "cuda" and self.home.name == "mlx":
            self.xp.clear_cache()
        elif self.backend == "cuda":
            namespace(self.home).get_default_memory_pool().free_all_blocks()

    @functools.cached_property
    def _flush(self) -> Call:
        """Reading a large buffer empties the cache, and unlike writing one leaves no lines to be written back."""
        cache_bytes = 2**23
        if self.backend == "cuda":
            from ...backends.cuda import driver

            cache_bytes = driver.describe(self.home.index).l2_bytes
        return self.wait(self.library.full((cache_bytes,), 1, "float32")).sum

    def _by_wall_clock(self, call: Call) -> tuple[float, float]:
        """Seconds until the call returns, and until its result is there."""
        start = time.perf_counter()
        result = call()
        returned = time.perf_counter()
        self.wait(result)
        return returned - start, time.perf_counter() - start

    def times(self, calls: dict[str, Call], budget: float) -> dict[str, float]:
        """Median seconds of each call, taken in turns in shuffled order, each from a cold cache."""
        self.wait(self._flush())
        trials = {name: min(self._by_wall_clock(call) for _ in range(2)) for name, call in calls.items()}
        _, flush_seconds = self._by_wall_clock(self._flush)
        round_seconds = sum(seconds + host + flush_seconds for host, seconds in trials.values())
        rounds = min(max(int(budget / round_seconds), _MIN_ROUNDS), _MAX_ROUNDS)
        order = [name for _ in range(rounds) for name in random.sample(list(calls), len(calls))]
        if self.home.name == "cupy":  # MLX has no events
            # Half of a flush's wall time is a first guess at its time on the GPU.
            flushes = {name: 1 + math.ceil(3 * host / flush_seconds) for name, (host, _) in trials.items()}
            return times_by_events(namespace(self.home).cuda, self._flush, flushes, calls, order)
        return _medians(calls, [(name, self._from_cold(calls[name])) for name in order])

    def _from_cold(self, call: Call) -> float:
        self.wait(self._flush())
        return self._by_wall_clock(call)[1]

    def host_times(self, calls: dict[str, Call], ops: int = 1) -> dict[str, float]:
        """Median seconds that the caller's thread spends on each of a call's `ops`, when calls follow each other."""

        def bursts_of(call: Call) -> Iterator[float]:
            count = _BURST // ops
            while True:
                seconds = self._by_wall_clock(functools.partial(_repeat, call, count))[0]
                yield seconds / (count * ops)
                count = min(count, math.ceil(count * _LONGEST_BURST / seconds))

        bursts = {name: bursts_of(call) for name, call in calls.items()}
        rounds = [{name: next(each) for name, each in bursts.items()} for _ in range(_MIN_ROUNDS)]
        return {name: statistics.median(times[name] for times in rounds) for name in calls}

    def peak_bytes(self, call: Call) -> int:
        """The most memory in use during the call, its inputs included. For PyTorch on CUDA."""
        vars(self).pop("_flush", None)  # and its buffer with it
        gc.collect()  # an earlier case's patched model refers to itself
        self.xp.cuda.reset_peak_memory_stats()
        self.wait(call())
        return self.xp.cuda.max_memory_allocated()


def _mlx_on(backend: str) -> Library:
    if find_spec("mlx"):
        from ...arrays.mlx import MLX

        if backend_named(backend).works_on(MLX):
            return MLX
    raise BackendUnavailableError(f"--mlx needs a build of MLX whose arrays the {backend} backend reads in place")


def on_mps() -> Machine | None:
    """The metal backend with PyTorch's tensors, if PyTorch reaches the GPU."""
    from ...backends.metal import device

    if device.torch_device() is None:
        return None
    from ...arrays.torch import on_device

    machine = Machine("metal")
    machine.library = on_device(device.torch_device())
    machine.xp = namespace(machine.library)
    return machine


def times_by_events(
    cuda: Any, flush: Call, flushes: dict[str, int], calls: dict[str, Call], order: list[str]
) -> dict[str, float]:
    """The GPU must still be flushing when the host has queued the whole call, so that none of the host's time counts.

    If it is not, the turn is taken again after twice the flushes. A call that waits for the GPU never gets there.
    """
    flushes, behind, turns = dict(flushes), set(), []
    for name in order:
        while True:
            start, end = cuda.Event(), cuda.Event()
            for _ in range(flushes[name]):
                flush()
            start.record()
            calls[name]()
            end.record()
            if name in behind or not start.done:
                break
            flushes[name] *= 2
            if flushes[name] > _MAX_FLUSHES:
                behind.add(name)
                flushes[name] = 1
        turns.append((name, start, end))
    end.synchronize()
    medians = _medians(calls, [(name, cuda.get_elapsed_time(start, end) / 1e3) for name, start, end in turns])
    return medians | {name: AtMost(medians[name]) for name in behind}


def _repeat(call: Call, count: int) -> None:
    for _ in range(count):
        call()


def _medians(names: Iterable[str], samples: list[tuple[str, float]]) -> dict[str, float]:
    return {name: statistics.median(s for n, s in samples if n == name) for name in names}


def namespace(library: Library) -> Any:
    return importlib.import_module("mlx.core" if library.name == "mlx" else library.name)

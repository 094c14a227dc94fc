"""Attention while another kernel holds some SMs, as a collective does, beside the same call on the whole GPU."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .attention import Attention
from .contest import OURS, Contest, Entry
from .machines import Machine, namespace

HELD_SMS = 16

# `state` is the number of blocks that have arrived, and whether they may go. No loop outlasts about 0.1 s.
_SOURCE = """
__device__ void wait_for(volatile int* word, int value) {
  for (const long long start = clock64(); *word < value && clock64() - start < 200000000;) __nanosleep(500);
}
extern "C" __global__ void hold(int* state) { atomicAdd(state, 1), wait_for(state + 1, 1); }
extern "C" __global__ void wait_until_held(int* state, int blocks) { wait_for(state, blocks); }
"""


class _Holder:
    """Its blocks take all of an SM's shared memory, on a stream of their own."""

    def __init__(self, cupy: Any) -> None:
        module = cupy.RawModule(code=_SOURCE)
        self._hold, self._wait = module.get_function("hold"), module.get_function("wait_until_held")
        self._bytes = cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"]
        self._hold.max_dynamic_shared_size_bytes = self._bytes
        self._state, self._cuda = cupy.zeros(2, "int32"), cupy.cuda
        self._stream = cupy.cuda.Stream(non_blocking=True)

    def around(self, call: Callable[..., Any], *arguments: Any) -> Any:
        main = self._cuda.get_current_stream()
        self._state.fill(0)
        self._stream.wait_event(main.record())
        self._hold((HELD_SMS,), (1,), (self._state,), shared_mem=self._bytes, stream=self._stream)
        self._wait((1,), (1,), (self._state, HELD_SMS))
        result = call(*arguments)
        self._state[1:].fill(1)
        main.wait_event(self._stream.record())
        return result


@dataclass(frozen=True)
class Sharing:
    case: Attention

    @property
    def dtype(self) -> str:
        return self.case.dtype

    def __str__(self) -> str:
        return f"{HELD_SMS} SMs held, {self.case}"

    def contests(self, machine: Machine) -> Iterator[Contest]:
        if machine.home.name == "mlx":  # holding SMs takes CuPy's streams
            return
        holder = _Holder(namespace(machine.home))

        def held(entry: Entry) -> Callable[..., Any]:
            call = entry()
            machine.wait(call(*contest.arguments))  # loading a kernel may wait for all that are running
            return functools.partial(holder.around, call)

        for contest in self.case.contests(machine):
            entries: dict[str, Entry] = {name: functools.partial(held, x) for name, x in contest.entries.items()}
            yield contest._replace(entries=entries | {f"{OURS}, alone": contest.entries[OURS]})

"""From a suite to its rows: verify each contender, then measure those that are right."""

import contextlib
import functools
import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from ...dispatch import clear_plans
from ...errors import UnsupportedError
from ..accuracy import tolerance
from .contest import FORWARD, OURS, Case, Contest
from .machines import AtMost, Call, Machine
from .suites import FIRST_CALL, HOST_TIME, PEAK_MEMORY, Suite

_PEER_TOLERANCE = 5e-2  # a peer may be less accurate than we promise, but it must compute the same function


@dataclass
class Row:
    case: str
    direction: str
    kernel: str = ""
    flops: float = 0
    bytes: float = 0
    values: dict[str, float] = field(default_factory=dict)  # by contender: seconds, or bytes of peak memory
    errors: dict[str, float | None] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)  # why a contender has no value
    failed: bool = False  # one of ours was wrong, or broke
    behind: list[str] = field(default_factory=list)  # contenders whose time may include the GPU's waiting for the host


def _verified(contest: Contest, dtype: str, row: Row) -> dict[str, Call]:
    calls: dict[str, Call] = {}
    for name, entry in contest.entries.items():
        ours = name.startswith(OURS)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("default" if ours else "ignore")  # PyTorch warns of each kernel that it rules out
                call = entry()
                error = row.errors[name] = contest.error(name, call)
        except Exception as failure:  # peers refuse a case with any kind of error
            declined = isinstance(failure, UnsupportedError) or "OutOfMemory" in type(failure).__name__
            row.absent[name] = f"{type(failure).__name__}: {str(failure).strip().partition(chr(10))[0]}"
            row.failed |= ours and not declined
            continue
        promised = contest.tolerances * tolerance(dtype, contest.direction != FORWARD)
        if error is None or error <= (promised if ours else _PEER_TOLERANCE):
            calls[name] = functools.partial(call, *contest.arguments)
        else:
            row.absent[name] = f"wrong result, error {error:.1e}"
            row.failed |= ours
    return calls


def _again(contest: Contest, row: Row) -> dict[str, Call]:
    entries = {name: entry for name, entry in contest.entries.items() if name not in row.absent}
    return {name: functools.partial(entry(), *contest.arguments) for name, entry in entries.items()}


@contextlib.contextmanager
def _forced(path: str | None) -> Iterator[None]:
    with mock.patch.dict(os.environ, {"UNIFIED_ATTN_CUDA_PATH": path} if path else {}):
        clear_plans()
        yield
    clear_plans()


def rows_of(suite: Suite, case: Case, machine: Machine, budget: float, verified: list[Row] | None = None) -> list[Row]:
    """`verified` are the rows that this process has made before, without a budget."""
    if suite.measure == FIRST_CALL:
        return _first_calls(case, machine)
    rows = []
    with _forced(suite.cuda_path):
        for number, contest in enumerate(case.contests(machine)):
            if verified:
                row = verified[number]
                calls = _again(contest, row)
            else:
                row = Row(str(case), contest.direction, flops=contest.flops, bytes=contest.bytes)
                calls = _verified(contest, case.dtype, row)
                row.kernel = contest.kernel() if OURS in calls else ""
            if suite.measure == PEAK_MEMORY:
                row.values = {name: machine.peak_bytes(call) for name, call in calls.items()}
            elif calls and budget and suite.measure == HOST_TIME:
                row.values = machine.host_times(calls, contest.calls)
            elif calls and budget:
                row.values = machine.times(calls, budget)
                row.behind = [name for name, value in row.values.items() if isinstance(value, AtMost)]
            rows.append(row)
    machine.release_memory()
    return rows


def why_not(suite: Suite, machine: Machine) -> str | None:
    if machine.backend != "cuda" and (suite.cuda_path is not None or suite.measure in (FIRST_CALL, PEAK_MEMORY)):
        return "it is for the cuda backend"
    if suite.measure == FIRST_CALL and machine.library.name == "mlx":
        return "it needs CuPy's arrays"
    return "it needs PyTorch" if suite.measure == PEAK_MEMORY and machine.library.name != "torch" else None


def copy_bandwidth(machine: Machine, budget: float) -> float:
    """Bytes read and written a second. The copy is far larger than any cache."""
    source = machine.normal((2**27 if machine.backend == "cuda" else 2**23,), "float32")
    copy = {"torch": lambda: source.clone(), "mlx": lambda: -source}.get(machine.library.name, lambda: source.copy())
    return 8 * source.shape[0] / machine.times({"copy": copy}, budget)["copy"]


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _time_first_calls(case: Case, cache: str) -> list[tuple[str, float, str]]:
    os.environ.update(UNIFIED_ATTN_CACHE=cache, CUDA_CACHE_DISABLE="1")  # NVRTC has a cache of its own
    machine, found = Machine("cuda", with_torch=False), []
    for contest in case.contests(machine):
        call = machine.wait(contest.entries[OURS]())
        start = time.perf_counter()
        machine.wait(call(*contest.arguments))
        found.append((contest.direction, time.perf_counter() - start, contest.kernel()))
    return found


def _first_calls(case: Case, machine: Machine) -> list[Row]:
    rows: dict[str, Row] = {}
    with tempfile.TemporaryDirectory() as cache:
        for name in (f"{OURS}, compiling", f"{OURS}, from the disk cache"):
            with new_process() as pool:
                found: Any = pool.submit(_time_first_calls, case, cache).result()
            for direction, seconds, kernel in found:
                rows.setdefault(direction, Row(str(case), direction, kernel)).values[name] = seconds
    return list(rows.values())

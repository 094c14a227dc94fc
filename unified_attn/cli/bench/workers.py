"""Processes that compile and verify cases side by side, and then time them one at a time."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

from .contest import Case
from .machines import Machine
from .runner import Row, new_process, rows_of
from .suites import HOST_TIME, TIME, Suite


@functools.cache
def _machine(backend: str, with_torch: bool, on_mlx: bool) -> Machine:
    return Machine(backend, with_torch, on_mlx)


def _rows_in_worker(
    suite: Suite, case: Case, settings: tuple[str, bool, bool], budget: float, verified: list[Row] | None = None
) -> list[Row]:
    machine = _machine(*settings)
    try:
        return rows_of(suite, case, machine, budget, verified)
    finally:
        if settings[:2] == ("cuda", True):
            machine.xp.cuda.empty_cache()


class Workers:
    def __init__(self, machine: Machine) -> None:
        library = machine.library.name
        self._machine, self._settings = machine, (machine.backend, library == "torch", library == "mlx")
        self._verified: dict[tuple[int, int], tuple[Executor, list[Row]]] = {}  # by the ids of a suite and a case

    def verify(self, process: Executor, jobs: Iterator[tuple[Suite, Case]]) -> None:
        """What goes wrong here, for want of memory say, is left to the main process."""
        for suite, case in jobs:
            with contextlib.suppress(Exception):
                rows = process.submit(_rows_in_worker, suite._replace(cases=()), case, self._settings, 0).result()
                is_short_of_memory = any("OutOfMemory" in reason for row in rows for reason in row.absent.values())
                if suite.measure == TIME and not is_short_of_memory and not any(row.failed for row in rows):
                    self._verified[id(suite), id(case)] = process, rows

    def rows_of(self, suite: Suite, case: Case, budget: float) -> list[Row]:
        if (id(suite), id(case)) not in self._verified:
            return rows_of(suite, case, self._machine, budget)
        process, rows = self._verified[id(suite), id(case)]
        return process.submit(_rows_in_worker, suite._replace(cases=()), case, self._settings, budget, rows).result()


@contextlib.contextmanager
def started(suites: Iterable[Suite], machine: Machine, count: int) -> Iterator[Workers]:
    """With none, each case is verified when its turn comes."""
    workers = Workers(machine)
    with contextlib.ExitStack() as stack:
        if count:
            os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each process would start a pool
            jobs = [(suite, case) for suite in suites if suite.measure in (TIME, HOST_TIME) for case in suite.cases]
            jobs.sort(key=lambda job: not job[0].compiles_slowly)
            processes = [stack.enter_context(new_process()) for _ in range(count)]
            with ThreadPoolExecutor(count) as threads:
                list(threads.map(functools.partial(workers.verify, jobs=iter(jobs)), processes))
        yield workers

"""`check --compile`: compile the kernels that sample calls would get on given GPUs. It needs NVRTC, and no GPU."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ..backends.cuda import compiler, detection
from ..backends.cuda.device import Device
from ..backends.cuda.planning import plan_for
from ..errors import BackendUnavailableError
from .output import table, with_progress
from .sample_calls import Sample, samples

_SHARED_KB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
_SMS, _L2_BYTES = 132, 50 * 2**20  # an H100's
_MOST_THREADS = 16  # a compilation takes a few hundred MB


class Job(NamedTuple):
    arch: int
    module: compiler.Module

    def __str__(self) -> str:
        return f"sm_{self.arch} {self.module.source}"


class Outcome(NamedTuple):
    verdict: str
    reason: str


class Row(NamedTuple):
    arch: int
    sample: Sample
    kernel: str
    jobs: list[Job]


def _architectures(names: str) -> list[int]:
    known = {f"sm_{arch}": arch for arch in _SHARED_KB}
    asked = dict.fromkeys(name.strip() for name in names.split(","))
    if unknown := [name for name in asked if name not in known]:
        raise ValueError(f"--compile takes any of {', '.join(known)}, with commas between them, got {unknown[0]!r}")
    return [known[name] for name in asked]


def planned_row(arch: int, sample: Sample) -> Row:
    plan = plan_for(sample.problem, Device(f"sm_{arch}", arch, _SMS, _SHARED_KB[arch] * 1024, _L2_BYTES))
    return Row(arch, sample, plan.kernel, [Job(arch, kernel.module) for kernel in plan.kernels])


def _outcome(job: Job) -> Outcome:
    try:
        log = compiler.compile_text(job.module.text(job.arch), job.arch).log
    except compiler.CompileError as error:
        lines = error.log.replace(f"{compiler.SOURCES}{os.sep}", "").splitlines() or ["NVRTC gave no reason"]
        return Outcome("FAILED", next((line for line in lines if "error" in line or "fatal" in line), lines[0]))
    if "instructions are serialized" in log:
        return Outcome("slow", "right, but slow: this compiler makes each matrix product wait for the one before it")
    return Outcome("ok", "")


def _outcomes(jobs: list[Job]) -> dict[Job, Outcome]:
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        return dict(zip(with_progress(jobs, "compile"), pool.map(_outcome, jobs), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)


def run(names: str, dtype: str | None) -> int:
    archs = _architectures(names)
    if absence := detection.compiler_absence():
        raise BackendUnavailableError(absence)
    chosen = [sample for sample in samples() if dtype in (None, sample.dtype)]
    rows = [planned_row(arch, sample) for arch in archs for sample in chosen]
    jobs = list(dict.fromkeys(job for row in rows for job in row.jobs))
    outcomes = _outcomes(jobs)

    def cells(row: Row) -> list[str]:
        worst = max((outcomes[job].verdict for job in row.jobs), key=["ok", "slow", "FAILED"].index)
        return [f"sm_{row.arch}", compiler.architecture_for(row.arch), *row.sample[:3], row.kernel, worst]

    print(table(["GPU", "code", "op", "dtype", "case", "kernel", "result"], [cells(row) for row in rows]), end="\n\n")
    for line in dict.fromkeys(f"{job}: {outcome.reason}" for job, outcome in outcomes.items() if outcome.reason):
        print(line)
    failures = sum(outcome.verdict == "FAILED" for outcome in outcomes.values())
    summary = f"{failures} of {len(jobs)} modules FAILED" if failures else f"All {len(jobs)} modules compiled"
    print(f"{summary} with NVRTC {'.'.join(map(str, compiler.version()))}")
    return int(failures > 0)

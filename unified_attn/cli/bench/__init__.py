"""Time our ops beside every peer that runs on this machine."""

import argparse
import os
import time
from importlib.util import find_spec
from pathlib import Path

from ...backends import NAMES
from ...configs import PRESETS
from ...dtypes import FLOATS
from .. import info
from ..output import with_progress
from . import plot, runner, suites, workers
from .machines import Machine
from .report import Report, Results

_CENSUS_PROCESSES = 8  # that compile its kernels unasked. Each takes a few GB of the GPU


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise ValueError(text)
    return float(text)


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=NAMES, help="default: the best that is available")
    parser.add_argument("--batch", type=int, default=1, help="of a preset (default: 1)")
    parser.add_argument("--dtype", choices=FLOATS, help="of a preset (default: float16; float32 on a CPU)")
    parser.add_argument("--seconds", type=positive, default=0.15, help="of timing for each row (default: 0.15)")


def dtype_for(arguments: argparse.Namespace, machine: Machine) -> str:
    return arguments.dtype or ("float32" if machine.backend == "cpu" else "float16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    known = ", ".join([*suites.SUITES, suites.CENSUS, "all", *map(suites.preset_usage, PRESETS)])
    parser.add_argument("names", nargs="*", metavar="suite", help=f"{known} (default: one that suits the backend)")
    add_shared_arguments(parser)
    parser.add_argument("--seed", type=int, default=0, help="from which the census draws its cases (default: 0)")
    parser.add_argument("--no-torch", action="store_true", help="use CuPy or NumPy arrays, and leave PyTorch out")
    parser.add_argument("--mlx", action="store_true", help="use MLX's arrays on an NVIDIA GPU too, beside mx.fast")
    parser.add_argument("--warm", type=int, metavar="N", help="first compile and verify in N processes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw them, as .png, .svg or .pdf")
    parser.add_argument("--load", type=Path, metavar="FILE", help="show saved results instead of measuring")


def _measured(arguments: argparse.Namespace) -> Report:
    machine = Machine(arguments.backend, not arguments.no_torch, arguments.mlx)
    names = arguments.names or [suites.DEFAULTS[machine.backend]]
    chosen = suites.select(names, arguments.batch, dtype_for(arguments, machine), arguments.seed)
    processes = arguments.warm
    if processes is None and suites.CENSUS in chosen and machine.backend == "cuda":
        processes = min(os.cpu_count() or 1, _CENSUS_PROCESSES)
    runnable = [suite for suite in chosen.values() if not runner.why_not(suite, machine)]
    with workers.started(runnable, machine, processes or 0) as started:
        return _report(arguments, chosen, machine, started)


def _report(
    arguments: argparse.Namespace, chosen: dict[str, suites.Suite], machine: Machine, started: workers.Workers
) -> Report:
    versions = info.versions()
    if machine.library.name == "torch" and machine.backend == "cuda":
        versions["cuDNN"] = str(machine.xp.backends.cudnn.version())
    report = Report(info.hardware(machine.backend), versions, runner.copy_bandwidth(machine, arguments.seconds))
    print(report.heading(), flush=True)
    for name, suite in chosen.items():
        if reason := runner.why_not(suite, machine):
            print(f"\n## {name}: left out, as {reason}")
            continue
        start, cases = time.perf_counter(), with_progress(suite.cases, name)
        rows = [row for case in cases for row in started.rows_of(suite, case, arguments.seconds)]
        report.suites[name] = Results(suite.title, suite.measure, rows, time.perf_counter() - start)
        print(f"\n{report.section(name)}", flush=True)
        if arguments.json:  # after each suite, so that an interrupted run keeps what it has
            report.save(arguments.json)
    return report


def _loaded(path: Path, names: list[str]) -> Report:
    report = Report.load(path)
    if missing := [name for name in names if name not in report.suites]:
        raise ValueError(f"{path} has no suite {missing[0]!r}: it has {', '.join(report.suites)}")
    report.suites = {name: report.suites[name] for name in names or report.suites}
    print(report.heading(), *map(report.section, report.suites), sep="\n\n")
    return report


def run(arguments: argparse.Namespace) -> int:
    if arguments.plot and not find_spec("matplotlib"):
        raise ValueError('--plot needs matplotlib: pip install "unified_attn[plot]"')
    for path in filter(None, (arguments.json, arguments.plot)):
        if not path.parent.is_dir():
            raise ValueError(f"there is no folder {path.parent} to write {path.name} in")
    report = _loaded(arguments.load, arguments.names) if arguments.load else _measured(arguments)
    if arguments.plot:
        plot.draw(report, arguments.plot)
    return int(any(row.failed for results in report.suites.values() for row in results.rows))

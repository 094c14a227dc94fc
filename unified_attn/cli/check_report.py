"""`check --report`: one Markdown file of hardware, errors and timings, to attach to an issue."""

import platform
from collections.abc import Sequence
from pathlib import Path

from . import info
from .bench import runner, suites
from .bench.machines import Machine
from .bench.report import Report, Results
from .output import table, with_progress

_SECONDS = 0.15  # of timing for each row


def write(path: Path, backends: Sequence[str], checks: str, warned: Sequence[str]) -> bool:
    """Times the first backend, and says whether all went well. The checks are written first, in case timing hangs."""
    facts = {"system": platform.platform(), **{f"{x} backend": info.hardware(x) for x in backends}, **info.versions()}
    sections = ["# unified_attn report", "## Machine", table(["what", "which"], list(facts.items()))]
    if warned:
        sections += ["## Warnings", "\n".join(f"- {message}" for message in warned)]
    sections += ["## Errors against the float64 oracle", checks]

    def save(timings: str) -> None:
        text = "\n\n".join([*sections, timings, ""]).replace(f"{Path.home()}/", "~/")
        path.write_text(text, encoding="utf-8")

    save("## Timings\n\nThey did not finish.")
    try:
        timings, passed = _timings(backends[0])
    except Exception as failure:  # a machine on which they break is one that we want to hear of
        timings, passed = f"## Timings\n\nFAILED: {failure!r}", False
    save(timings)
    return passed


def _timings(backend: str) -> tuple[str, bool]:
    name, machine = "small" if backend == "cpu" else "laptop", Machine(backend)
    suite, bandwidth = suites.SUITES[name], runner.copy_bandwidth(machine, _SECONDS)
    rows = [row for case in with_progress(suite.cases, name) for row in runner.rows_of(suite, case, machine, _SECONDS)]
    report = Report("", {}, bandwidth, {name: Results(suite.title, suite.measure, rows, 0)})
    note = f"On the {backend} backend. A copy moves {bandwidth / 1e9:.0f} GB/s, read plus written."
    return f"## Timings\n\n{note}\n\n#{report.section(name)}", not any(row.failed for row in rows)

"""A report as a picture: a panel for each suite and direction."""

import re
from pathlib import Path
from typing import Any

from ...integers import ceil_div
from .contest import OURS
from .report import Report, contenders
from .runner import Row
from .suites import PEAK_MEMORY, TIME

_OUR_COLOURS = ("#0b5cad", "#6db1f2")
_PEER_COLOURS = ("#e08214", "#7f7f7f", "#5aae61", "#9970ab", "#d6604d", "#8c6d31")


def _heights(rows: list[Row], measure: str) -> tuple[str, dict[str, list[float]]]:
    """The axis's label, and for each contender a number for each row."""
    if measure != TIME:
        label, unit = ("MiB", 2**20) if measure == PEAK_MEMORY else ("µs", 1e-6)
        label, height = f"{label}, lower is better", lambda row, value: value / unit
    elif all(row.bytes for row in rows):
        label, height = "GB/s", lambda row, value: row.bytes / value / 1e9
    elif all(row.flops for row in rows):
        label, height = "TFLOP/s", lambda row, value: row.flops / value / 1e12
    else:
        label, height = "speed, with the fastest at 1", lambda row, value: min(row.values.values()) / value
    return label, {
        name: [height(row, row.values[name]) if name in row.values else float("nan") for row in rows]
        for name in contenders(rows)
    }


def _bars(axes: Any, rows: list[Row], heights: dict[str, list[float]], colours: dict[str, str]) -> None:
    width = 0.84 / max(len(heights), 1)
    for index, (name, values) in enumerate(heights.items()):
        places = [place + (index + 0.5) * width - 0.42 for place in range(len(rows))]
        axes.bar(places, values, width, label=name, color=colours[name])
    axes.set_xticks(range(len(rows)), [row.case for row in rows], rotation=35, ha="right", fontsize=7)


def _lines(axes: Any, rows: list[Row], heights: dict[str, list[float]], colours: dict[str, str]) -> None:
    for name, values in heights.items():
        axes.plot([_size("T", row) for row in rows], values, ".-", label=name, color=colours[name])
    axes.set_xscale("log", base=2)
    axes.set(yscale="log", xlabel="sequence length")


def _size(letter: str, row: Row) -> int:
    return int(re.findall(rf"\b{letter}(\d+)", row.case)[0])


def draw(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = []
    for name, results in report.suites.items():
        for direction, rows in results.by_direction().items():
            if name != "sweep":
                panels.append((f"{name}, {direction}", results.measure, rows, _bars))
                continue
            for dim in dict.fromkeys(_size("D", row) for row in rows):
                of_dim = [row for row in rows if _size("D", row) == dim]
                panels.append((f"{name}, {direction}, head dim {dim}", results.measure, of_dim, _lines))

    columns = 3 if list(report.suites) == ["sweep"] else 1 if len(panels) <= 3 else 2
    lines = ceil_div(len(panels), columns)
    figure = Figure((11 if columns == 1 else 16, 3.8 * max(lines, 1)), layout="constrained")
    figure.suptitle(report.hardware)
    names = contenders([row for _, _, rows, _ in panels for row in rows])
    palettes = {name: _OUR_COLOURS if name.startswith(OURS) else _PEER_COLOURS for name in names}
    colours = {name: palette[index % len(palette)] for index, (name, palette) in enumerate(palettes.items())}
    for index, (title, measure, rows, style) in enumerate(panels):
        axes, (label, heights) = figure.add_subplot(lines, columns, index + 1), _heights(rows, measure)
        style(axes, rows, heights, colours)
        if label == "GB/s":
            axes.axhline(report.copy_bandwidth / 1e9, color="black", linestyle=":", label="copy")
        axes.set(ylabel=label, axisbelow=True)
        axes.set_title(title, loc="left")
        axes.grid(axis="y", alpha=0.3)
        axes.margins(y=0.15)
        axes.legend(fontsize=7, ncols=1 if style is _lines else 6, loc="upper left")
    figure.savefig(path, dpi=110)

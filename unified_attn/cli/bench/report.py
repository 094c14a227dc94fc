"""A run's results, as JSON and as tables."""

import json
import statistics
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..output import table
from .contest import OURS
from .runner import Row
from .suites import CENSUS, PEAK_MEMORY, TIME

_NEGLIGIBLE = 2e-6  # seconds. The census does not count a smaller loss


@dataclass
class Results:
    """Of one suite."""

    title: str
    measure: str
    rows: list[Row]
    seconds: float  # that it took

    def by_direction(self) -> dict[str, list[Row]]:
        directions = dict.fromkeys(row.direction for row in self.rows)
        return {direction: [row for row in self.rows if row.direction == direction] for direction in directions}


@dataclass
class Report:
    hardware: str
    versions: dict[str, str]
    copy_bandwidth: float
    suites: dict[str, Results] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1), encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> "Report":
        try:
            saved = json.loads(path.read_bytes())
            suites = saved["suites"].items()
            saved["suites"] = {n: Results(**s | {"rows": [Row(**row) for row in s["rows"]]}) for n, s in suites}
            return cls(**saved)
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise ValueError(f"{path} was not written by bench --json") from error

    def heading(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return f"{self.hardware}\n{versions}\nA copy moves {self.copy_bandwidth / 1e9:.0f} GB/s, read plus written."

    def section(self, name: str) -> str:
        results = self.suites[name]
        parts = [f"## {name}: {results.title}"]
        for direction, rows in results.by_direction().items():
            if name == CENSUS:
                rows.sort(key=lambda row: _census_ratio(row) or 0)
                parts.append(_census_summary(direction, rows))
            shares = {row.case: self._share(row, rows) for row in rows} if results.measure == TIME else {}
            unit = "MiB" if results.measure == PEAK_MEMORY else "microseconds"
            parts += [f"{direction}, {results.measure} in {unit}", _table(rows, results.measure, shares)]
            parts.append("\n".join([*_summary(rows, shares), *_remarks(rows)]))
        return "\n\n".join(filter(None, parts))

    def _share(self, row: Row, rows: list[Row]) -> tuple[float, str] | None:
        """Our rate as a share of what limits it: a copy, or for packed sequences the equal ones in the row above."""
        if OURS not in row.values:
            return None
        if row.bytes:
            return row.bytes / row.values[OURS] / self.copy_bandwidth, "copy"
        above = rows[rows.index(row) - 1]
        if row.case.startswith("mixed") and OURS in above.values:
            return row.flops / row.values[OURS] / (above.flops / above.values[OURS]), "equal"
        return None


def contenders(rows: list[Row]) -> list[str]:
    """Ours first, and no peer that ran nothing."""
    names = [name for row in rows for name in (*row.values, *(name for name in row.absent if name.startswith(OURS)))]
    return sorted(dict.fromkeys(names), key=lambda name: not name.startswith(OURS))


def _best_peer(row: Row) -> str | None:
    return min((name for name in row.values if not name.startswith(OURS)), key=row.values.__getitem__, default=None)


def _census_ratio(row: Row) -> float | None:
    """The best peer's time over ours. None if one of the two was not measured."""
    if OURS not in row.values or not (best := _best_peer(row)):
        return None
    ours, theirs = row.values[OURS], row.values[best]
    return 1.0 if 0 < ours - theirs < _NEGLIGIBLE else theirs / ours


def _census_summary(direction: str, rows: list[Row]) -> str:
    if not (ratios := [ratio for row in rows if (ratio := _census_ratio(row))]):
        return ""
    return (
        f"{direction}: geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}, "
        f"{sum(ratio < 0.9 for ratio in ratios)} of {len(ratios)} below 0.9, {len(rows) - len(ratios)} not compared. "
        f"A loss of under {_NEGLIGIBLE * 1e6:.0f} microseconds counts as 1. The worst cases come first."
    )


def _table(rows: list[Row], measure: str, shares: dict[str, tuple[float, str] | None]) -> str:
    def value(row: Row, name: str) -> str:
        if name in row.values:
            figure = row.values[name] / (2**20 if measure == PEAK_MEMORY else 1e-6)
            return f"{'<' if name in row.behind else ''}{figure:.1f}"
        return "-" if name not in row.absent or not name.startswith(OURS) else "FAILED" if row.failed else "unsupported"

    def cells(row: Row) -> dict[str, str]:
        ours, best, share = row.values.get(OURS), _best_peer(row), shares.get(row.case)
        timed = ours and measure == TIME
        errors = [row.errors.get(name or "") for name in (OURS, best)]
        return {
            "case": row.case,
            **{name: value(row, name) for name in contenders(rows)},
            "best peer / ours": f"{row.values[best] / ours:.2f}" if ours and best else "",
            "TFLOP/s": f"{row.flops / ours / 1e12:.3g}" if ours and timed and row.flops and not row.bytes else "",
            "GB/s": f"{row.bytes / ours / 1e9:.4g}" if ours and timed and row.bytes else "",
            "share": "{:.2f} of {}".format(*share) if share else "",
            "error": "" if errors[0] is None else f"{errors[0]:.1e}",
            "best peer's": "" if errors[1] is None else f"{errors[1]:.1e}",
            "kernel": row.kernel,
        }

    lines = [cells(row) for row in rows]
    header = [column for column in lines[0] if any(line[column] for line in lines)]
    return table(header, [[line[column] for column in header] for line in lines])


def _summary(rows: list[Row], shares: dict[str, tuple[float, str] | None]) -> list[str]:
    """Geometric means and worst cells. Above 1, ours is ahead."""
    ratios: dict[str, dict[str, float]] = defaultdict(dict)
    several_peers = sum(not name.startswith(OURS) for name in contenders(rows)) > 1
    for row in rows:
        peers = {name: value for name, value in row.values.items() if not name.startswith(OURS)}
        for ours in (name for name in row.values if name not in peers):
            best = {"the best peer": min(peers.values())} if peers and several_peers else {}
            for peer, value in (peers | best).items():
                ratios[f"{ours} against {peer}"][row.case] = value / row.values[ours]
        if share := shares.get(row.case):
            ratios[f"{OURS} as a share of {share[1]}"][row.case] = share[0]
    return [
        f"- {title}: geometric mean {statistics.geometric_mean(cells.values()):.3f} over {len(cells)}, "
        f"worst {min(cells.values()):.3f} ({min(cells, key=cells.__getitem__)})"
        for title, cells in ratios.items()
        if len(cells) > 1
    ]


def _remarks(rows: list[Row]) -> list[str]:
    reasons = dict.fromkeys(item for row in rows for item in row.absent.items())
    remarks = [f"- not measured, {name}: {reason[:160]}" for name, reason in reasons]
    if any(row.behind for row in rows):
        remarks.append("- after a <, the time may include the GPU's waiting for the host, and so may its ratios")
    return remarks

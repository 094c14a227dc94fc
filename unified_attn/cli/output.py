"""Tables and the progress bar."""

import shutil
import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")
_BAR = 24


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Aligned, and valid Markdown."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def with_progress(items: Sequence[_Item], title: str) -> Iterator[_Item]:
    """The items, with a bar on a terminal's standard error meanwhile."""
    if not sys.stderr.isatty():
        yield from items
        return
    width = shutil.get_terminal_size().columns - 1
    for done, item in enumerate(items):
        line = f"{title} [{'#' * (_BAR * done // len(items)):{_BAR}}] {done}/{len(items)} {item}"
        print(f"\r{line:{width}.{width}}", end="", file=sys.stderr, flush=True)
        yield item
    print(f"\r{'':{width}}\r", end="", file=sys.stderr, flush=True)

"""Run a Python program with its attention on unified_attn, and report what was served."""

import argparse
import atexit
import builtins
import contextlib
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from multiprocessing import spawn
from types import ModuleType
from typing import Any

from ..patches import patch
from ..switching.report import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """For `--help` and for mistakes: a program and its arguments never reach the parser."""
    parser.usage = "%(prog)s (script.py | -m module) [args]"
    program = parser.add_mutually_exclusive_group(required=True)
    program.add_argument("script", nargs="?", help="a file, or a folder or zip file with a __main__.py")
    program.add_argument("-m", metavar="module", help="run a module, as python -m does")


def run(arguments: argparse.Namespace) -> int:
    raise ValueError("run takes a script, or -m and a module, and then the program's own arguments")


def names_a_program(words: Sequence[str]) -> bool:
    return len(words) > 1 if words[:1] == ["-m"] else bool(words) and not words[0].startswith("-")


def start(words: Sequence[str]) -> int:
    """The patch is never undone: the program's threads and exit handlers outlive this call."""
    is_module = words[0] == "-m"
    if not (_is_module(words[1]) if is_module else os.path.exists(words[0])):
        print(f"error: there is no {'module' if is_module else 'file'} {words[is_module]!r}", file=sys.stderr)
        return 2
    atexit.register(_print, patch(), os.getpid())
    _patch_spawned_processes()
    sys.argv = list(words[is_module:])
    if is_module:
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        _run_script(words[0])
    return 0


def _is_module(name: str) -> bool:
    """Only its first part is looked up, because looking further runs the program's packages."""
    first = name.partition(".")[0]
    return bool(first) and (first in sys.modules or find_spec(first) is not None)


def _run_script(path: str) -> None:
    """As Python does. `runpy` would leave `__file__` relative, and take `__main__` away before other threads end."""
    is_archive = pkgutil.get_importer(path) is not None
    if not getattr(sys.flags, "safe_path", False) and not sys.flags.isolated:  # then `python -m` put the cwd first
        sys.path[:1] = [] if is_archive else [os.path.dirname(os.path.realpath(path))]
    if is_archive:
        runpy.run_path(path, run_name="__main__")
        return
    loader = SourceFileLoader("__main__", os.path.abspath(path))
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=loader.path, __loader__=loader, __builtins__=builtins)
    exec(loader.source_to_code(loader.get_data(loader.path), loader.path), vars(main))


def _print(report: Report, process: int) -> None:
    if os.getpid() == process and sys.__stderr__:
        with contextlib.suppress(OSError, ValueError):  # the program closed a stream
            sys.stdout.flush()
        with contextlib.suppress(OSError, ValueError):
            print(report, file=sys.__stderr__)


class _PatchWhenUnpickled:
    def __reduce__(self) -> Any:
        return _patch_worker, ()


def _patch_worker() -> None:
    patch()
    _patch_spawned_processes()


def _patch_spawned_processes() -> None:
    """A spawned worker imports the program again, and with it `flash_attn`. It first unpickles this data."""
    original = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {**original(name), "unified_attn": _PatchWhenUnpickled()}

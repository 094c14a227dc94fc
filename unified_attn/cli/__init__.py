"""`python -m unified_attn`. Each command is a module with `add_arguments(parser)` and `run(arguments) -> exit code`."""

import argparse
import sys
from collections.abc import Sequence

from ..errors import BackendUnavailableError, UnsupportedError
from . import bench, check, info, run, tune


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    if argv[:1] == ["run"] and run.names_a_program(argv[1:]):  # its arguments and its errors are not ours to read
        return run.start(argv[1:])
    parser = argparse.ArgumentParser(prog="python -m unified_attn")
    commands = parser.add_subparsers(required=True, metavar="command")
    for command in (run, check, info, bench, tune):
        subparser = commands.add_parser(
            command.__name__.rpartition(".")[2], help=command.__doc__, description=command.__doc__
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except (BackendUnavailableError, UnsupportedError, ValueError, OSError, MemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2

"""Time the candidate tiles for one attention shape, and print the `tiles=` to pass."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None: ...


def run(arguments: argparse.Namespace) -> int:
    return 0

"""Time the candidate tiles for one attention shape, and print the `tiles=` to pass."""

import argparse
import itertools
from dataclasses import replace

from ..tiles import TileConfig
from .bench import add_shared_arguments, dtype_for, runner, suites
from .bench.contest import FORWARD, OURS
from .bench.machines import Machine
from .output import table

# Rows of queries and of keys. The backend refuses the pairs that do not fit the GPU.
_SIDES = {
    "cuda": ((64, 128, 192), (32, 64, 96, 128, 160)),
    "metal": ((16, 32, 64), (8, 16, 32)),
    "cpu": ((64, 128, 256), (128, 256)),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("preset", help="the shape, such as whisper_small or decoder_self_attention:4096,32,128")
    parser.add_argument("--kv-heads", type=int, default=0, help="default: as many as the preset has heads")
    add_shared_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    machine = Machine(arguments.backend, with_torch=False)
    case = suites.preset_case(arguments.preset, arguments.batch, dtype_for(arguments, machine))
    if arguments.kv_heads < 0 or case.heads % (arguments.kv_heads or 1):
        raise ValueError(f"--kv-heads must divide the heads, {case.heads}, got {arguments.kv_heads}")
    variants = tuple(("tiles", TileConfig(*sides)) for sides in itertools.product(*_SIDES[machine.backend]))
    case = replace(case, kv_heads=arguments.kv_heads, directions=(FORWARD,), variants=variants, with_peers=False)
    (row,) = runner.rows_of(suites.Suite("", [case]), case, machine, arguments.seconds * len(variants))

    def spelt(name: str) -> str:
        return "tiles=None" if name == OURS else name.removeprefix(f"{OURS}, ").replace("Tile", "ua.Tile")

    ranked = sorted(row.values, key=row.values.__getitem__)
    lines = [[spelt(name), f"{'<' if name in row.behind else ''}{row.values[name] * 1e6:.1f}"] for name in ranked]
    lines += [[spelt(name), reason] for name, reason in row.absent.items()]
    print(f"{case}, forward\n\n{table(['option', 'microseconds'], lines)}")
    if ranked:
        print(f"\nPass {spelt(ranked[0])}")
    return int(row.failed or not ranked)

"""Time the candidate tiles for one attention shape, and print the `tiles=` to pass. On a Mac, --save keeps them."""

import argparse
import itertools
from dataclasses import replace

from ..tiles import TileConfig
from . import tune_metal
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
    parser.add_argument(
        "preset", nargs="?", help="the shape, such as whisper_small or decoder_self_attention:4096,32,128"
    )
    parser.add_argument(
        "--save",
        action="store_true",
        help="on Metal: also time the backward pass, MLX and PyTorch, and have later calls use the results. "
        "Without a preset, it takes a language model's usual shapes",
    )
    parser.add_argument("--kv-heads", type=int, default=0, help="default: as many as the preset has heads")
    add_shared_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    machine = Machine(arguments.backend, with_torch=False)
    if arguments.save and machine.backend != "metal":
        raise ValueError(f"--save is for the metal backend: on {machine.backend}, leave it out and pass the tiles=")
    if arguments.preset is None:
        if not arguments.save:
            raise ValueError("name a preset, such as whisper_small, or pass --save on a Mac")
        if arguments.kv_heads or arguments.batch != 1:
            raise ValueError("--batch and --kv-heads need a preset")
        dtypes = [arguments.dtype] if arguments.dtype else ["float16", "bfloat16"]
        return tune_metal.run(tune_metal.usual_cases(dtypes), machine, arguments.seconds)
    case = suites.preset_case(arguments.preset, arguments.batch, dtype_for(arguments, machine))
    if arguments.kv_heads < 0 or case.heads % (arguments.kv_heads or 1):
        raise ValueError(f"--kv-heads must divide the heads, {case.heads}, got {arguments.kv_heads}")
    case = replace(case, kv_heads=arguments.kv_heads)
    if arguments.save:
        return tune_metal.run([case], machine, arguments.seconds)
    variants = tuple(("tiles", TileConfig(*sides)) for sides in itertools.product(*_SIDES[machine.backend]))
    case = replace(case, directions=(FORWARD,), variants=variants, with_peers=False)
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

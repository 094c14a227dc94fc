"""Other people's models with and without `ua.patch()`: step times, calls served, and how far the results differ.

    python -m scripts.compare_patched [vit unet vae flux encoder flash] [--json results.json]

It needs a CUDA GPU with 80 GB (less for fewer programs), torch, timm and diffusers, and no download: weights are
random. Each program has a process of its own. All warm up at once, and are then timed one after another, in eager mode.
Patched and unpatched steps take turns, and the median counts. The difference is the norm of the gap between the two
results over that of the unpatched one; in training, the larger of those for the output and the weights' gradients.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

TURNS = 4
TURN_SECONDS = 0.1  # at least


@functools.cache
def prepare(program: str, device: str, is_tiny: bool) -> list[tuple[dict[str, Any], Callable[[bool], Any]]]:
    """The program's steps, each with what one run of it on either side shows."""
    import torch

    import unified_attn as ua
    from scripts import patched_programs

    def gap(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> float:
        found, expected = (torch.cat([x.float().flatten() for x in side]) for side in (ours, theirs))
        return ((found - expected).norm() / expected.norm()).item()

    # diffusers imports these if they are installed, which takes longer than the comparison.
    sys.modules.update(dict.fromkeys(("peft", "transformers", "accelerate")))
    torch.manual_seed(0)
    steps = getattr(patched_programs, program)(torch.device(device), is_tiny)
    rows = []
    for name, step in steps.items():
        expected = step(False)
        with ua.patch() as report:
            found = step(True)
        difference = torch.tensor([gap(*pair) for pair in zip(found, expected, strict=True)]).max().item()
        row = {
            "program": name,
            "hardware": torch.cuda.get_device_name() if device == "cuda" else "the CPU",
            "torch": torch.__version__,
            "served": dict(report.kernels),
            "left": dict(report.reasons),
            "difference": None if "dropout" in name else difference,  # the two sides drop other weights
        }
        rows.append((row, step))
    return rows


def warm_up(program: str, device: str, is_tiny: bool) -> None:
    prepare(program, device, is_tiny)


def measure(program: str, device: str, is_tiny: bool) -> list[dict[str, Any]]:
    import torch

    import unified_attn as ua

    def turn(step: Callable[[bool], Any], is_patched: bool) -> list[float]:
        seconds: list[float] = []
        with ua.patch() if is_patched else contextlib.nullcontext():
            while sum(seconds) < TURN_SECONDS:
                start = time.perf_counter()
                step(is_patched)
                getattr(torch, device).synchronize()
                seconds.append(time.perf_counter() - start)
        return seconds

    rows = []
    for row, step in prepare(program, device, is_tiny):
        seconds: dict[bool, list[float]] = {False: [], True: []}
        for is_patched in (False, True, True, False) * (TURNS // 2):
            seconds[is_patched] += turn(step, is_patched)
        unpatched, patched = (1e3 * statistics.median(side) for side in seconds.values())
        rows.append({**row, "unpatched_ms": unpatched, "patched_ms": patched})
    return rows


def describe(row: dict[str, Any]) -> str:
    served, left = sum(row["served"].values()), sum(row["left"].values())
    difference = "" if row["difference"] is None else f", difference {row['difference']:.1e}"
    summary = (
        f"{row['program']}: {row['unpatched_ms']:.2f} ms unpatched, {row['patched_ms']:.2f} patched "
        f"({row['unpatched_ms'] / row['patched_ms']:.3f}x), served {served} of {served + left}{difference}"
    )
    return "\n".join([summary, *(f"{count:8}  {name}" for name, count in (row["served"] | row["left"]).items())])


def main() -> int:
    programs = ["vit", "unet", "vae", "flux", "encoder", "flash"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", nargs="*", help=f"of {', '.join(programs)}; all by default")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--tiny", action="store_true", help="sizes for trying the script, whose times mean nothing")
    arguments = parser.parse_args()
    if unknown := set(arguments.programs) - set(programs):
        parser.error(f"no such program: {', '.join(sorted(unknown))}")

    spawn, settings = multiprocessing.get_context("spawn"), (arguments.device, arguments.tiny)
    workers = {name: ProcessPoolExecutor(1, spawn) for name in arguments.programs or programs}
    warming = {name: worker.submit(warm_up, name, *settings) for name, worker in workers.items()}
    failures = {name: error for name, future in warming.items() if (error := future.exception())}
    rows = []
    for name, worker in workers.items():
        if name in failures:
            print(f"{name} failed:", *traceback.format_exception(failures[name]), file=sys.stderr)
            continue
        for row in worker.submit(measure, name, *settings).result():
            print(describe(row), flush=True)
            rows.append(row)
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

"""`tune --save`: times Metal's tiles and the frameworks' own attention, and keeps what it finds for later calls."""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import unified_attn as ua

from ..backends import metal
from ..backends.metal import device, tuning
from ..backends.metal.attention.decode import MAX_DECODING_QUERIES
from ..backends.metal.attention.tiling import candidates
from ..backends.metal.gpu import TunedTile, named
from ..backends.metal.tuning import Comparison, Tuning
from ..dispatch import Prepared, clear_plans
from ..plans import prepared
from ..problems import AttentionOperands
from .accuracy import on_host, relative_error, tolerance
from .bench import peers, runner, suites
from .bench.attention import Attention
from .bench.contest import BOTH, FORWARD, OURS
from .bench.machines import Call, Machine, on_mps
from .output import table, with_progress

_MARGIN = 0.97  # of the default tile's time. A smaller gain may be noise
_PEERS = {"mlx": "mx.fast", "torch": peers.PYTORCH}

_Pass = tuple[Prepared, AttentionOperands]


def usual_cases(dtypes: Sequence[str]) -> list[Attention]:
    """A language model's: a short prompt, a long one, and decoding."""
    lengths = (256, 256), (2048, 2048), (1, 2048)
    return [
        Attention(1, 16, q_len, dim, q_len > 1, dtype, kv_heads=4, kv_len=kv_len)
        for dtype in dtypes
        for dim in (64, 128)
        for q_len, kv_len in lengths
    ]


def run(cases: Sequence[Attention], machine: Machine, seconds: float) -> int:
    """Of the cases with one dtype and head dim, the last that is not decoding decides the tiles."""
    longest = {(case.dtype, case.dim): case for case in cases if case.q_len > MAX_DECODING_QUERIES}
    tiles, lines, failures = [], [], []
    for case in with_progress(list(longest.values()), "tiles"):
        passes, found, rows = _passes(case, machine), [], []
        for kernel in tuning.KERNELS:
            times, wrong = _time_tiles(kernel, passes[kernel != "forward"], case, machine, seconds)
            failures += [f"{case}: the {kernel} tile {_sides(tile)} gave a wrong result" for tile in wrong]
            if times:
                default = next(iter(times))
                best = min(times, key=lambda tile: times[tile] * (_MARGIN if tile == default else 1))
                found.append(best)
                rows.append([str(case), kernel, _sides(default), _sides(best), f"{times[default] / times[best]:.2f}"])
        speedup = _speedup_over_tensors(tuple(found), passes, machine, seconds)
        if speedup is not None and speedup * _MARGIN < 1:
            found, rows = [], [[str(case), "all", "tensors", "tensors", "1.00"]]
        elif speedup is not None:
            rows.append([str(case), "all", "tensors", "those above", f"{speedup:.2f}"])
        tiles += found
        lines += rows
    _keep(Tuning(tiles=tuple(tiles)), forget=longest)
    if lines:
        print(table(["case", "kernel", "default tile", "kept", "speedup of the pass"], lines), end="\n\n")

    comparisons, lines = [], []
    for other in _machines():
        peer = _PEERS[other.library.name]
        for case in with_progress(cases, peer):
            timed = replace(case, directions=(FORWARD,) if case.q_len <= MAX_DECODING_QUERIES else (FORWARD, BOTH))
            for row in runner.rows_of(suites.Suite("", [timed]), timed, other, seconds):
                failures += [f"{case}, {row.direction}: {row.absent[OURS]}"] if row.failed else []
                if OURS in row.values and peer in row.values:
                    speedup = row.values[peer] / row.values[OURS]
                    sizes = case.dtype, case.dim, row.direction == BOTH, case.q_len, case.kv_len
                    comparisons.append(Comparison(other.library.name, *sizes, float(f"{speedup:.3g}")))
                    lines.append([str(case), row.direction, peer, f"{speedup:.3g}"])
    _keep(Tuning(comparisons=tuple(comparisons)))
    print(table(["case", "pass", "beside", "its time / ours"], lines))
    print(*(f"\nFAILED: {failure}" for failure in failures), f"\nSaved in {tuning.path()}", sep="")
    return int(bool(failures))


def _sides(tile: TunedTile) -> str:
    return f"{tile.rows} x {tile.columns}"


def _keep(found: Tuning, forget: Collection[tuple[str, int]] = ()) -> None:
    tuning.save(tuning.saved().without_tiles(forget).updated(found))
    clear_plans()


def _passes(case: Attention, machine: Machine) -> tuple[_Pass, _Pass]:
    """Forward and backward."""
    q, dout = (machine.normal((case.batch, case.heads, case.q_len, case.dim), case.dtype) for _ in range(2))
    k, v = (machine.normal((case.batch, case.kv_heads, case.kv_len, case.dim), case.dtype) for _ in range(2))
    out, lse = machine.wait(ua.attention(q, k, v, causal=case.causal, return_lse=True, backend="metal"))
    forward = prepared(ua.attention, q, k, v, causal=case.causal, backend="metal")
    backward = prepared(ua.attention_backward, dout, q, k, v, out, lse, causal=case.causal, backend="metal")
    return (forward, AttentionOperands(q, k, v)), (backward, AttentionOperands(q, k, v, dout=dout, out=out, lse=lse))


def _speedup_over_tensors(
    tiles: tuple[TunedTile, ...], passes: Sequence[_Pass], machine: Machine, seconds: float
) -> float | None:
    """Of both passes, which must take one path. None where the tensor path would not run without these tiles."""
    if not tiles or "tensor" not in metal.prepare(passes[0][0].problem, machine.library, ()).kernel:
        return None

    def both(tiles: tuple[TunedTile, ...]) -> Call:
        runs = [(metal.prepare(found.problem, machine.library, tiles).run, operands) for found, operands in passes]
        return lambda: [x for run, operands in runs for x in run(operands) if x is not None]

    times = machine.times({"tensors": both(()), "matrices": both(tiles)}, 2 * seconds)
    return times["tensors"] / times["matrices"]


def _time_tiles(
    kernel: str, its_pass: _Pass, case: Attention, machine: Machine, seconds: float
) -> tuple[dict[TunedTile, float], list[TunedTile]]:
    """Seconds of the kernel's whole pass with each tile, the default first, and the tiles that disagree with that."""
    found, operands = its_pass
    tiles = [] if "plain" in found.launch.kernel else candidates(kernel, case.dtype, case.dim, named(device.name()))
    calls: dict[str, Call] = {}
    expected, wrong = None, []
    for tile in tiles:
        call = functools.partial(metal.prepare(found.problem, machine.library, (tile,)).run, operands)
        results = [x for x in call() if x is not None]
        expected = expected or [on_host(x) for x in results]
        if relative_error(results, expected) <= 2 * tolerance(case.dtype, kernel != "forward"):  # each may be that far
            calls[_sides(tile)] = call
        else:
            wrong.append(tile)
    times = machine.times(calls, seconds * len(calls)) if calls else {}
    return {tile: times[_sides(tile)] for tile in tiles if tile not in wrong}, wrong


def _machines() -> Iterator[Machine]:
    """One for each library that reaches the GPU."""
    if device.mlx_has_gpu():
        yield Machine("metal")
    if machine := on_mps():
        yield machine

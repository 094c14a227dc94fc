"""`tune --save`, and the file that it leaves for later calls. The clock is a fake one."""

import json

import mlx.core as mx
import pytest

import unified_attn as ua
from tests.conformance.checks import check_attention
from tests.conformance.inputs import FLOAT16, Shape
from tests.metal_standin import dispatch
from unified_attn.backends.metal import device, tuning
from unified_attn.backends.metal.attention import tiling
from unified_attn.backends.metal.gpu import TunedTile
from unified_attn.backends.metal.tuning import Comparison, Tuning, is_faster
from unified_attn.cli import main, tune_metal
from unified_attn.cli.bench.machines import Machine
from unified_attn.dispatch import clear_plans

from .helpers import gpu_named, standin_only

SMALL = Shape(1, 2, 1, 40, 70)
SAVE = ["tune", "cross_attention:12,20,1,64", "--backend", "metal", "--save"]
TUNING = Tuning(
    (TunedTile("forward", "float16", 64, 64, 8),),
    tuple(
        Comparison("mlx", "float16", 64, False, q_len, kv_len, speedup)
        for q_len, kv_len, speedup in [(256, 256, 0.8), (4096, 4096, 1.2), (1, 2048, 1.5)]
    ),
)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    def forget():
        tuning.saved.cache_clear()
        clear_plans()

    monkeypatch.setenv("UNIFIED_ATTN_CACHE", str(tmp_path / "cache"))
    forget()
    yield
    forget()


@pytest.fixture
def quick(monkeypatch):
    """One tile beside the default, which wins by a little in dq and by much elsewhere. Only mx.fast beats us."""

    def candidates(kernel, dtype, head_dim, gpu):
        timed.append(kernel)
        return [tiling.candidates(kernel, dtype, head_dim, gpu)[0], TunedTile(kernel, dtype, head_dim, 64, 8)]

    def times(machine, calls, budget):
        seconds = {"64 x 8": 0.99 if timed[-1] == "dq" else 0.5, "mx.fast": 0.5, "PyTorch": 2.0}
        return {name: seconds.get(name, 1.0) for name in calls}

    timed = []
    monkeypatch.setattr(tune_metal, "candidates", candidates)
    monkeypatch.setattr(Machine, "times", times)


@standin_only
def test_later_calls_use_what_was_saved(quick, metal_target, capsys):
    assert main(SAVE) == 0
    assert str(tuning.path()) in capsys.readouterr().out
    with dispatch.counted() as launches:
        check_attention(metal_target, *SMALL.arrays(FLOAT16), causal=True)
    threads = {name: {x.threads for x in launches if f"attention_{name}" in x.name} for name in tuning.KERNELS}
    assert threads == {"forward": {256}, "dq": {128}, "dkv": {256}}
    for backward in (False, True):
        assert is_faster("mlx", "float16", 64, 100, 100, backward) is False
        assert is_faster("torch", "float16", 64, 100, 100, backward) is (True if device.torch_device() else None)


@standin_only
@pytest.mark.parametrize(("matrices", "kernel"), [(0.99, "attention_tensor"), (0.5, "attention_matrix")])
def test_an_m5_keeps_tiles_only_if_they_beat_its_tensor_path(quick, monkeypatch, matrices, kernel):
    times = Machine.times
    monkeypatch.setattr(Machine, "times", lambda *x: times(*x) | ({"matrices": matrices} if "matrices" in x[1] else {}))
    monkeypatch.setattr(tune_metal, "_machines", tuple)
    with gpu_named("Apple M5"):
        tuning.save(TUNING)
        assert main(SAVE) == 0
        assert ua.plan(ua.attention, *map(mx.array, SMALL.arrays(FLOAT16)[:3])).kernel == kernel


def test_a_tile_that_is_wrong_is_not_kept(quick, monkeypatch, capsys):
    def prepare(problem, library, tiles=None, real=tune_metal.metal.prepare):
        launch = real(problem, library, tiles)
        if tiles and tiles[0].rows == 64:
            return type(launch)(lambda x: [y if y is None else y * 1.01 for y in launch.run(x)], "", "")
        return launch

    monkeypatch.setattr(tune_metal.metal, "prepare", prepare)
    assert main(SAVE) == 1
    assert "the dkv tile 64 x 8 gave a wrong result" in capsys.readouterr().out
    assert {tile.rows for tile in tuning.saved().tiles} == {32}


def test_saving_keeps_other_shapes(quick):
    other = Tuning((TunedTile("dq", "bfloat16", 128, 16, 16),), TUNING.comparisons)
    tuning.save(TUNING.updated(other))
    assert main(SAVE) == 0
    assert len(tuning.saved().tiles) == 4
    assert {*other.tiles, *other.comparisons} <= {*tuning.saved().tiles, *tuning.saved().comparisons}


@pytest.mark.parametrize(
    ("call", "answer"),
    [
        (("mlx", "float16", 64, 9, 700), False),
        (("mlx", "float16", 64, 2000, 2000), True),
        (("mlx", "float16", 64, 8, 256), True),
        (("mlx", "float16", 64, 4096, 4096, True), None),
        (("mlx", "float16", 128, 4096, 4096), None),
        (("mlx", "float32", 64, 4096, 4096), None),
        (("torch", "float16", 64, 4096, 4096), None),
        (("mlx", "float16", 64, 0, 0), None),
    ],
    ids=str,
)
def test_the_nearest_measurement_says_who_is_faster(call, answer):
    assert is_faster(*call) is None
    tuning.save(TUNING)
    assert is_faster(*call) is answer


def edited(old, new):
    return lambda text: text.replace(old, new).encode()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda text: text[:100].encode(), "damaged"),
        (lambda text: b"", "damaged"),
        (lambda text: bytes(range(128, 256)), "damaged"),
        (lambda text: b"[1]", "damaged"),
        (edited('"rows": 64', '"rows": 128'), "damaged"),
        (edited('"rows": 64', '"rows": 64.0'), "damaged"),
        (edited('"forward"', '"sideways"'), "damaged"),
        (edited("0.8", "NaN"), "damaged"),
        (edited('"q_len": 1,', '"q_len": 0,'), "damaged"),
        (edited('"version": 2', '"version": 1'), "another version"),
        (lambda text: json.dumps(json.loads(text) | {"gpu": "Apple M0"}).encode(), "measured on 'Apple M0'"),
    ],
)
def test_a_bad_file_gets_one_warning_and_is_ignored(change, reason):
    tuning.save(TUNING)
    tuning.path().write_bytes(change(tuning.path().read_text()))
    with pytest.warns(RuntimeWarning, match=f"ignores .*metal-tuning.json: .*{reason}") as caught:
        for queries in (40, 41):
            ua.plan(ua.attention, *map(mx.array, SMALL._replace(queries=queries).arrays(FLOAT16)[:3]))
        assert is_faster("mlx", "float16", 64, 4096, 4096) is None
    assert len(caught) == 1
    assert tuning.saved() == Tuning()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_is_read(encoding):
    tuning.save(TUNING)
    tuning.path().write_text(tuning.path().read_text(), encoding=encoding, newline="\r\n")
    assert tuning.saved() == TUNING


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--backend", "cpu", "--save"], "--save is for the metal backend"),
        (["--backend", "metal"], "name a preset"),
        (["--backend", "metal", "--save", "--kv-heads", "2"], "need a preset"),
        (["--backend", "metal", "--save", "--dtype", "float64"], "float64"),
    ],
)
def test_bad_input_saves_nothing(argv, message, capsys):
    assert main(["tune", *argv]) == 2
    assert message in capsys.readouterr().err
    assert not tuning.path().exists()

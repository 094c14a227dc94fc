"""What `tune --save` measured on this Mac: the quickest tiles, and our speed beside the frameworks' own attention."""

import functools
import json
import math
import tempfile
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import UnsupportedError
from ..cuda import cache
from . import device
from .attention.decode import MAX_DECODING_QUERIES
from .attention.tiling import candidates
from .gpu import TunedTile, named

VERSION = 2  # raise it when the format changes, or the kernels so much that old timings mislead
KERNELS = ("forward", "dq", "dkv")
DTYPES = ("float16", "bfloat16", "float32")


class Comparison(NamedTuple):
    library: str  # "mlx" or "torch"
    dtype: str
    head_dim: int
    backward: bool  # both passes together
    q_len: int
    kv_len: int
    speedup: float  # the library's time over ours


class Tuning(NamedTuple):
    tiles: tuple[TunedTile, ...] = ()
    comparisons: tuple[Comparison, ...] = ()

    def without_tiles(self, kinds: Collection[tuple[str, int]]) -> "Tuning":
        """A kind is a dtype and a head dim."""
        return self._replace(tiles=tuple(x for x in self.tiles if (x.dtype, x.head_dim) not in kinds))

    def updated(self, newer: "Tuning") -> "Tuning":
        tiles = {(x.kernel, x.dtype, x.head_dim): x for x in (*self.tiles, *newer.tiles)}
        comparisons = {x._replace(speedup=0): x for x in (*self.comparisons, *newer.comparisons)}
        return Tuning(tuple(tiles.values()), tuple(comparisons.values()))


def is_faster(library: str, dtype: str, head_dim: int, q_len: int, kv_len: int, backward: bool = False) -> bool | None:
    """Whether ours beat the attention of "mlx" or "torch" at the nearest lengths measured. None if there are none."""
    if min(q_len, kv_len) < 1:
        return None
    alike = [
        x
        for x in saved().comparisons
        if (x.library, x.dtype, x.head_dim, x.backward) == (library, dtype, head_dim, backward)
        and (x.q_len <= MAX_DECODING_QUERIES) == (q_len <= MAX_DECODING_QUERIES)
    ]
    nearest = min(alike, key=lambda x: abs(math.log(x.q_len / q_len)) + abs(math.log(x.kv_len / kv_len)), default=None)
    return None if nearest is None else nearest.speedup > 1


def path() -> Path:
    return cache.folder() / "metal-tuning.json"


@functools.cache
def saved() -> Tuning:
    """Read once in a process. A file that cannot be used is as good as none, after a warning."""
    try:
        return _parsed(json.loads(path().read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return Tuning()
    except UnsupportedError as error:
        reason = str(error)
    except OSError as error:
        reason = f"it cannot be read ({error.strerror})"
    except (ValueError, TypeError, KeyError, RecursionError):
        reason = "it is damaged"
    advice = "Delete it, or run `python -m unified_attn tune --save`"
    warnings.warn(f"unified_attn ignores {path()}: {reason}. {advice}", RuntimeWarning, stacklevel=1)
    return Tuning()


def save(tuning: Tuning) -> None:
    """Other processes see the whole file or the old one."""
    lists = {name: [x._asdict() for x in records] for name, records in tuning._asdict().items()}
    path().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path().parent) as scratch:
        draft = Path(scratch, path().name)
        draft.write_text(json.dumps({"version": VERSION, "gpu": device.name(), **lists}, indent=1), encoding="utf-8")
        draft.replace(path())
    saved.cache_clear()


def _parsed(contents: Any) -> Tuning:
    if contents["version"] != VERSION:
        raise UnsupportedError("another version of unified_attn wrote it")
    if contents["gpu"] != device.name():
        raise UnsupportedError(f"it was measured on {contents['gpu']!r}, and this is {device.name()!r}")
    tuning = Tuning(_records(TunedTile, contents["tiles"]), _records(Comparison, contents["comparisons"]))
    gpu = named(device.name())
    for tile in tuning.tiles:
        if tile.kernel not in KERNELS or tile not in candidates(tile.kernel, tile.dtype, tile.head_dim, gpu):
            raise ValueError(tile)
    for x in tuning.comparisons:
        if x.library not in ("mlx", "torch") or min(x.q_len, x.kv_len) < 1 or not 0 < x.speedup < math.inf:
            raise ValueError(x)
    return tuning


def _records(kind: Any, entries: Any) -> tuple[Any, ...]:
    records = tuple(kind(**entry) for entry in entries)
    for record in records:
        for name, wanted in kind.__annotations__.items():
            if type(getattr(record, name)) not in ((float, int) if wanted is float else (wanted,)):
                raise TypeError(name)
        if record.dtype not in DTYPES or record.head_dim < 1:
            raise ValueError(record)
    return records

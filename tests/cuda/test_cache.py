"""Whatever goes wrong with the cache of compiled kernels costs a compilation, and nothing else."""

import errno
import multiprocessing
import os
import shutil
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from unified_attn.backends.cuda import cache, compiler
from unified_attn.backends.cuda.attention.passes import repack

CUBIN = bytes(range(256)) * 1024
PROBE = repack.module_for("float16").text(80)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("UNIFIED_ATTN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def is_built():
    """Whether asking for the entry compiles it."""
    build = mock.Mock(return_value=CUBIN)
    assert cache.cached("entry", build) == CUBIN
    return build.called


def test_an_entry_is_built_once(folder):
    assert [is_built(), is_built()] == [True, False]
    assert [path.name for path in folder.iterdir()] == ["entry.cubin"]


def test_the_folder_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.delenv("UNIFIED_ATTN_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.folder() == tmp_path / "unified_attn"
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache.folder() == Path.home() / ".cache/unified_attn"


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[:32], lambda x: x[:-1], lambda x: x + b"\0", lambda x: x[:999] + b"?" + x[1000:]],
    ids=["empty", "digest-alone", "truncated", "extended", "one-byte"],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    is_built()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [is_built(), is_built()] == [True, False]


def test_a_failed_compilation_raises_and_leaves_no_entry(folder):
    with pytest.raises(RuntimeError, match="no such type"):
        cache.cached("entry", mock.Mock(side_effect=RuntimeError("no such type")))
    assert is_built()


def test_a_read_only_folder_costs_only_time(folder):
    folder.mkdir(mode=0o500)
    with mock.patch("os.mkdir", side_effect=OSError(errno.EROFS, "read-only")):  # the mode does not stop root
        assert [is_built(), is_built()] == [True, True]


def test_a_read_only_folder_still_serves_its_entries(folder):
    is_built()
    folder.chmod(0o500)
    assert not is_built()


def test_a_full_disk_costs_only_time_and_leaves_nothing_behind(folder):
    write = Path.write_bytes

    def write_half(path, contents):
        write(path, contents[: len(contents) // 2])
        raise OSError(errno.ENOSPC, "no space left")

    with mock.patch.object(Path, "write_bytes", write_half):
        assert [is_built(), is_built()] == [True, True]
    assert list(folder.iterdir()) == []


def test_a_file_in_the_folders_place_costs_only_time(folder):
    folder.write_text("mine")
    assert [is_built(), is_built()] == [True, True]
    assert folder.read_text() == "mine"


@pytest.mark.parametrize(("name", "mode"), [(".", 0o770), (".", 0o1707), ("entry.cubin", 0o666)])
def test_nothing_is_loaded_that_others_could_have_written(folder, name, mode):
    cache.cached("entry", lambda: b"planted")
    (folder / name).chmod(mode)
    assert is_built()


def test_another_users_folder_is_neither_read_nor_written(folder):
    cache.cached("entry", lambda: b"planted")
    with mock.patch("os.getuid", return_value=os.getuid() + 1):
        assert is_built()
    assert cache.cached("entry", bytes) == b"planted"


def test_the_cache_works_under_a_generous_umask(folder):
    previous = os.umask(0)
    try:
        assert [is_built(), is_built()] == [True, False]
    finally:
        os.umask(previous)


def ask_in_threads(_):
    together = threading.Barrier(8, timeout=60)

    def ask(_):
        together.wait()
        return all(cache.cached(f"entry{n}", lambda: CUBIN) == CUBIN for n in range(20))

    with ThreadPoolExecutor(8) as threads:
        return all(threads.map(ask, range(8)))


def test_processes_and_threads_fill_an_empty_cache_together(folder):
    with ProcessPoolExecutor(8, multiprocessing.get_context("spawn")) as processes:
        assert all(processes.map(ask_in_threads, range(8)))
    assert {path.name for path in folder.iterdir()} == {f"entry{n}.cubin" for n in range(20)}
    assert all(cache.cached(f"entry{n}", bytes) == CUBIN for n in range(20))


@pytest.fixture
def nvrtc():
    return pytest.importorskip("cuda.bindings.nvrtc", reason="fingerprints and cubins come from NVRTC")


@pytest.mark.usefixtures("nvrtc", "folder")
def test_a_changed_header_never_gets_the_old_binary(tmp_path, monkeypatch):
    def binary():
        return cache.cached(compiler.fingerprint(PROBE, 80), lambda: compiler.compile_text(PROBE, 80).cubin)

    monkeypatch.setattr(compiler, "SOURCES", shutil.copytree(compiler.SOURCES, tmp_path / "cuda"))
    header = compiler.SOURCES / "core/types.cuh"
    original, old = header.read_text(), binary()
    header.write_text(original + 'extern "C" __global__ void added_later() {}\n')
    assert b"added_later" in binary()
    header.write_text(original)
    assert binary() == old


def test_the_fingerprint_changes_with_the_constants_the_gpu_and_the_compiler(nvrtc, monkeypatch):
    seen = [compiler.fingerprint(*call) for call in [(PROBE, 80), (PROBE, 86), (PROBE.replace("f16", "bf16"), 80)]]
    status, major, minor = nvrtc.nvrtcVersion()
    monkeypatch.setattr(nvrtc, "nvrtcVersion", lambda: (status, major, minor + 1))
    seen.append(compiler.fingerprint(PROBE, 80))
    monkeypatch.setattr("os.path.getsize", lambda library: 1)  # a patch release
    assert len({*seen, compiler.fingerprint(PROBE, 80)}) == 5

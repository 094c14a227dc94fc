"""The `target` fixture: a test that asks for it runs once on each backend, and is skipped where one is absent."""

import os
import zlib

import pytest

os.environ.setdefault("MLX_ENABLE_TF32", "0")  # or MLX's own float32 products on NVIDIA have 10 bits
pytest.register_assert_rewrite("tests.conformance")

from tests.conformance import targets  # noqa: E402

MARKERS = [
    "every_library: also runs from each backend's other array libraries",
    "every_path: also runs on each CUDA attention path that can be forced",
    "autograd: runs from the array libraries that differentiate, and no others",
    "cuda_stand_in: without a GPU, the CUDA targets run it on their stand-in",
    "one_in(n): without --all or a path, only about one in n of its cases runs, always the same",
]


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every case of the longest tests, as CI does")
    parser.addoption("--examples", type=int, help="how many cases each property test draws on each target")
    parser.addoption("--cuda-stand-in", action="store_true", help="without a GPU, run all CUDA targets on the stand-in")


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", targets.SPECS, indirect=True)


def is_in_the_sample(item):
    marker = item.get_closest_marker("one_in")
    return not marker or not hasattr(item, "callspec") or zlib.crc32(item.name.encode()) % marker.args[0] == 0


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Done here, and not while parametrising, so that a marker on a single case counts too."""
    items[:] = [
        item
        for item in items
        if "target" not in getattr(item, "fixturenames", ()) or targets.runs(item.callspec.params["target"], item)
    ]
    if not config.getoption("all") and config.args_source != config.ArgsSource.ARGS:
        config.hook.pytest_deselected(items=[item for item in items if not is_in_the_sample(item)])
        items[:] = filter(is_in_the_sample, items)


@pytest.fixture
def target(request):
    is_large = request.node.get_closest_marker("large")
    may_stand_in = request.config.getoption("cuda_stand_in") or request.node.get_closest_marker("cuda_stand_in")
    with targets.opened(request.param, bool(may_stand_in)) as target:
        if is_large and target.is_stand_in:
            pytest.skip("too big for a stand-in")
        yield target
        if is_large:
            target.library.release_memory()

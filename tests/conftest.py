"""The `target` fixture: a test that asks for it runs once on each backend, and is skipped where one is absent."""

import pytest

pytest.register_assert_rewrite("tests.conformance")

from tests.conformance import targets  # noqa: E402

MARKERS = [
    "every_library: also runs from each backend's other array libraries",
    "every_path: also runs on each CUDA attention path that can be forced",
    "autograd: runs from the array libraries that differentiate, and no others",
]


def pytest_addoption(parser):
    parser.addoption("--examples", type=int, help="how many cases each property test draws on each target")


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", targets.SPECS, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Done here, and not while parametrising, so that a marker on a single case counts too."""
    items[:] = [
        item
        for item in items
        if "target" not in getattr(item, "fixturenames", ()) or targets.runs(item.callspec.params["target"], item)
    ]


@pytest.fixture
def target(request):
    is_large = request.node.get_closest_marker("large")
    with targets.opened(request.param) as target:
        if is_large and target.is_stand_in:
            pytest.skip("too big for the Metal stand-in")
        yield target
        if is_large:
            target.library.release_memory()

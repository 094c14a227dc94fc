from importlib.util import find_spec

import pytest

from tests import metal_standin
from tests.conformance import targets

collect_ignore_glob = [] if find_spec("mlx") else ["test_*.py"]


@pytest.fixture(autouse=True, scope="module")
def metal():
    """The real GPU on a Mac, and the stand-in elsewhere."""
    if not metal_standin.ON_A_MAC:
        pytest.importorskip("ziglang")
    with metal_standin.installed():
        yield


@pytest.fixture(params=["metal-mlx", "metal-torch"])
def metal_target(request):
    """A target of the conformance suite for each launcher."""
    with targets.opened(request.param) as target:
        yield target

import pytest

from tests import metal_standin
from tests.conformance import targets


@pytest.fixture(autouse=True, scope="module")
def metal():
    """The real GPU on a Mac, and the stand-in elsewhere."""
    for module in ["mlx.core"] if metal_standin.ON_A_MAC else ["mlx.core", "ziglang"]:
        pytest.importorskip(module)
    with metal_standin.installed():
        yield


@pytest.fixture(params=["metal-mlx", "metal-torch"])
def metal_target(request):
    """A target of the conformance suite for each launcher."""
    with targets.opened(request.param) as target:
        yield target

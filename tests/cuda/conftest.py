import pytest


@pytest.fixture
def cuda(target):
    """`target`, for tests of what only the CUDA kernels do."""
    if target.backend != "cuda":
        pytest.skip("this is a test of the CUDA kernels")
    return target

"""Kernels compile and load without a temporary folder, and after the main script has ended."""

import pytest

from tests.conformance import targets
from tests.cuda.processes import start, words_of

# Each defines `work`, which imports the backend's own modules only when it is called.
WORK = {
    "mock": """
def work():
    from tests.cuda import mock_driver

    with mock_driver.installed() as machine:
        print(machine.softmax(96)().kernel == "softmax")
""",
    "gpu": """
def work():
    import numpy as np
    import unified_attn as ua

    x = np.random.default_rng(0).standard_normal((1, 2, 300, 30), np.float32)  # it takes several modules
    print(np.allclose(ua.attention(x, x, x, backend="cuda"), ua.oracle.attention(x, x, x), atol=1e-4))
""",
    "threads": """
def work():
    from unified_attn.backends.cuda.threads import map_in_threads

    print(map_in_threads(abs, [-1, -2, -3]) == [1, 2, 3])
""",
}

WITHOUT_A_TEMPORARY_FOLDER = """
import tempfile

def refuse():
    raise FileNotFoundError("No usable temporary directory")

tempfile.tempdir, tempfile._get_default_tempdir = None, refuse
work()
"""

LATE = {
    "thread": "import threading; threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()",
    "atexit": "import atexit; atexit.register(work)",
}


@pytest.fixture(params=WORK)
def work(request):
    if request.param == "mock":
        pytest.importorskip("cuda.bindings")
    if request.param == "gpu":
        with targets.opened("cuda-numpy"):
            pass
    return WORK[request.param]


@pytest.mark.parametrize("work", ["mock", "gpu"], indirect=True)
def test_no_temporary_folder_is_needed_to_compile_or_to_load_from_the_cache(work, tmp_path):
    for _ in range(2):
        process = start(work + WITHOUT_A_TEMPORARY_FOLDER, UNIFIED_ATTN_CACHE=str(tmp_path / "cache"))
        assert words_of(process, timeout=120) == ["True"]
        assert list(tmp_path.glob("cache/*.cubin"))


@pytest.mark.parametrize("when", LATE)
def test_a_first_call_works_after_the_main_script_has_ended(work, when, tmp_path):
    process = start(work + LATE[when], UNIFIED_ATTN_CACHE=str(tmp_path / "cache"))
    assert words_of(process, timeout=120) == ["True"]

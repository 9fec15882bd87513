"""The tests here run on a GPU if there is one, and on the stand-in driver if not.

Tests marked `gpu` need a real one, and tests that use the `driver` fixture need the stand-in. The others are
the same for both. Set CUDA_VISIBLE_DEVICES to nothing to use the stand-in on a machine with a GPU.
"""

import functools
import importlib.util
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

# A real driver that has no device must not be loaded here, or it would take the stand-in's place.
_LIBRARY = "nvcuda" if sys.platform == "win32" else "libcuda.so.1"
_PROBE = f"import ctypes; raise SystemExit(ctypes.CDLL({_LIBRARY!r}).cuInit(0))"


@functools.cache
def has_gpu():
    return subprocess.run([sys.executable, "-c", _PROBE], capture_output=True).returncode == 0


@functools.cache
def standin_driver():
    """Installed by the first test that runs, and not during collection, which other folders share."""
    from tests.cuda import standin

    return standin.install()


def pytest_pycollect_makemodule():
    if importlib.util.find_spec("numba_cuda") is None:
        pytest.skip("the CUDA tests need the 'cuda' extra", allow_module_level=True)
    if sys.platform != "linux" and not has_gpu():
        pytest.skip("the CUDA tests need a GPU, or Linux for the stand-in driver", allow_module_level=True)


def pytest_collection_modifyitems(config, items):
    def cannot_run(item):
        if not item.path.is_relative_to(Path(__file__).parent):
            return False
        return "driver" in item.fixturenames if has_gpu() else item.get_closest_marker("gpu") is not None

    config.hook.pytest_deselected(items=[item for item in items if cannot_run(item)])
    items[:] = [item for item in items if not cannot_run(item)]


@pytest.fixture(autouse=True)
def checked_device():
    """Fail the test that caused a fault, even if it never waited for the result."""
    from numba import cuda

    warnings.filterwarnings("ignore", "Grid size")
    if has_gpu():
        yield
        cuda.synchronize()
    else:
        standin_driver().random.seed(0)
        yield
        standin_driver().finish()


@pytest.fixture
def driver():
    return standin_driver()

import os

import numpy as np
import pytest

import packedarray as pk


@pytest.fixture
def rng():
    return np.random.default_rng(20261225)


@pytest.fixture
def small_blocks(monkeypatch):
    """Lower the thresholds for blocks, threads and streaming stores, so that small arrays cross them."""
    for name, value in {
        "packedarray._ops.blocks.BLOCK_BYTES": 9000,
        "packedarray._ops.blocks.AWKWARD_SIZE": 8,
        "packedarray._ops.buffers._BLOCK_BITS": 200,
        "packedarray._ops.folding.RESULT_BLOCK": 7,
        "packedarray._ops.selection.INDEX_BLOCK": 5,
        "packedarray._ops.matmul._TILE": 1 << 10,
        "packedarray_kernels.cpu.maps.THREAD_BYTES": 1024,
        "packedarray_kernels.cpu.maps.STREAMING_BYTES": 1024,
    }.items():
        monkeypatch.setattr(name, value)
    before = pk.get_num_threads()
    pk.set_num_threads(3)
    yield
    pk.set_num_threads(before)


@pytest.fixture(params=["default", "small_blocks"])
def any_blocks(request):
    if request.param == "small_blocks":
        request.getfixturevalue("small_blocks")


def _fail_skip(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"a skip is a failure in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_skip((yield))

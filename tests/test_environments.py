"""Other processes: guard pages, no cache folder, other processors, and start-up."""

import signal
import subprocess
import sys

import pytest

from tests.support import ROOT, run_python

SOME_KERNELS = [
    "planning/test_transfer.py::test_storage_is_one_little_endian_stream[int3]",
    "operations/linalg/test_matrix_products.py::test_fused_products[int4]",
    "operations/reductions/test_by_ufunc.py::test_long_rows_of_extreme_values[int4]",
]
ALL_KERNELS = [
    "planning/test_transfer.py::test_storage_is_one_little_endian_stream",
    "operations/test_buffers.py::test_big_bit_order_at_every_width",
    "operations/linalg/test_matrix_products.py::test_fused_products",
    "operations/reductions/test_by_ufunc.py::test_rows_of_many_lengths",
    "operations/elementwise/test_ufunc_calls.py::test_every_ufunc_on_every_pair_of_values[int4]",
]


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.slow
def test_nothing_is_touched_past_a_guard_page():
    def run(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "tests.guarded", *arguments], cwd=ROOT, capture_output=True, text=True
        )

    done = run()
    assert (done.returncode, done.stdout) == (0, "safe\n"), done.stderr
    assert -run("control").returncode in (signal.SIGSEGV, signal.SIGBUS)


def test_with_no_writable_cache_folder(tmp_path):
    (tmp_path / "file").touch()  # Not even root can make a folder under a file.
    program = """
        import numba, packedarray as pk
        try:
            numba.njit(cache=True)(pk.zeros)
        except RuntimeError:
            print("no cache", pk.asarray([7, 7, 7], pk.int4).sum())
    """
    locators = {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": str(tmp_path / "file/cache"),
    }
    assert run_python(program, **locators) == "no cache 21\n"


def test_a_second_process_compiles_nothing(tmp_path):
    program = """
        import packedarray as pk
        from numba.core import event
        with event.install_recorder("numba:compile") as compilations:
            assert pk.asarray([7, 7, 7], pk.int4).sum() == 21
        print(len(compilations.buffer) > 0)
    """
    assert [run_python(program, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)] == ["True\n", "False\n"]


@pytest.mark.parametrize(
    "tests", [SOME_KERNELS, pytest.param(ALL_KERNELS, marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_on_a_processor_with_no_extensions(tests):
    program = f"""
        import pytest
        from packedarray_kernels import cpu
        assert "+avx2" not in cpu.target()[1]
        raise SystemExit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", *{[f"tests/{test}" for test in tests]}]))
    """
    assert " passed" in run_python(program, cwd=ROOT, NUMBA_CPU_NAME="generic")


def test_with_jit_disabled_for_debugging():
    assert run_python("import packedarray as pk; print(pk.ones(9).sum())", NUMBA_DISABLE_JIT="1") == "9\n"


def test_importing_and_reading_one_element_need_no_numba():
    program = """
        import sys, packedarray as pk
        print(pk.frombuffer(b"\\xf1", pk.int4)[1], sorted({"numba", "llvmlite", "dask"} & sys.modules.keys()))
    """
    assert run_python(program) == "-1 []\n"

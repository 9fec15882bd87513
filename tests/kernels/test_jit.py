"""The files in which machine code is kept between processes."""

from tests.support import run_python

PROGRAM = """
    import packedarray as pk
    from numba.core import event
    with event.install_recorder("numba:compile") as compilations:
        a = pk.asarray([7, 7, -3], pk.int4)
        assert ((a + a).tolist(), a.sum()) == ([-2, -2, -6], 11)
    print(sum(record.is_start for _, record in compilations.buffer))
"""


def test_damaged_files_are_compiled_again_and_replaced(tmp_path):
    def compilations():
        return int(run_python(PROGRAM, NUMBA_CACHE_DIR=str(tmp_path)))

    count = compilations()
    paths = sorted(tmp_path.rglob("*.kernel"), key=lambda path: path.stat().st_size)
    damages = [
        lambda code: b"",
        lambda code: code[: len(code) // 2],
        lambda code: bytes(len(code)),
        lambda code: code[:-100] + bytes([code[-100] ^ 1]) + code[-99:],
        lambda code: paths[-1].read_bytes(),  # Sound, but another function's.
    ]
    assert count == len(paths) > len(damages)
    for path, damage in zip(paths, damages, strict=False):
        path.write_bytes(damage(path.read_bytes()))
    assert compilations() == len(damages)
    assert compilations() == 0


def test_without_numbas_private_cache_methods(tmp_path):
    program = """
        import numba.core.caching, numba.core.codegen, packedarray as pk
        del numba.core.caching.FunctionCache, numba.core.codegen.CPUCodegen.magic_tuple
        a = pk.frombuffer(bytearray(1), pk.int4)
        a[1] = 5
        print(a[1])
    """
    assert run_python(program, NUMBA_CACHE_DIR=str(tmp_path)) == "5\n"
    assert not list(tmp_path.rglob("*.kernel"))

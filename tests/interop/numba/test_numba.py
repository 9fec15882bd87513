"""A PackedArray in the user's own @njit functions."""

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

import packedarray as pk
from tests.support import Embedded, assert_packed, random_values, run_python, wrapped


@numba.njit
def swap_all(a, new, old):
    for i in range(len(a)):
        row = a[i]
        for j in range(a.shape[1]):
            old[i, j] = a[i - len(a), np.uint8(j)]
            row[j - row.size] = new[i, j]


@pytest.mark.parametrize("bitorder", ["little", pytest.param("big", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("dtype", "layout"),
    [(pk.bool_, "mid_byte"), (pk.bool8, "dense"), (pk.int4, "reversed"), (pk.int4, "odd_bit"), (pk.uint3, "transposed"),
     (pk.int16, "stepped"), (pk.int16, "padded"), (pk.uint32, "dense"), (pk.int32, "odd_bit")],
    ids=str,
)  # fmt: skip
def test_loads_and_stores(dtype, layout, bitorder, rng):
    held = Embedded(random_values(rng, dtype, (5, 19)), dtype, layout, rng, bitorder)
    new, old = rng.integers(-(2**40), 2**40, (5, 19)) * rng.integers(0, 2, (5, 19)), np.zeros((5, 19), np.int64)
    swap_all(held.array, new, old)
    np.testing.assert_array_equal(old, held.values)
    held.check(wrapped(new, dtype))


@pytest.mark.parametrize("dtype", [pk.bool_, pk.int4, pk.uint12, pk.uint32], ids=str)
def test_a_load_has_the_unpacked_type(dtype):
    load = numba.njit(lambda a: a[0])
    load(pk.zeros(1, dtype))
    assert load.nopython_signatures[0].return_type == numba.from_dtype(dtype.dtype)


def test_attributes_rank_zero_and_returned_views():
    @numba.njit
    def inspect(a, one):
        one[()] = -2.9
        return a.shape, a.ndim, a.size, one.size, one[()], a[1, 2]

    a = pk.asarray(np.arange(24).reshape(2, 3, 4), pk.int6)
    *facts, row = inspect(a, a[0, 0, 1, ...])
    assert facts == [(2, 3, 4), 3, 24, 1, -2]
    assert_packed(row, [20, 21, 22, 23], pk.int6)
    assert np.shares_memory(row, a)
    assert a[0, 0].tolist() == [0, -2, 2, 3]


def test_a_saturating_sum_takes_any_amount():
    add = numba.njit(lambda a, amount: pk.atomic.add_saturate(a, 0, amount))
    for amount, expected in [(np.uint64(2**63), 7), (np.uint64(2), 3), (1e30, 7), (-np.inf, -8), (-2.5, -1)]:
        add(a := pk.ones(1, pk.int4), amount)
        assert a[0] == expected


def test_boundscheck_is_honoured():
    @numba.njit(boundscheck=True)
    def poke(a, i, j):
        a[i, j] = a[i][j] + 1

    a = pk.zeros((2, 3))
    poke(a, -2, 2)
    for index in [(2, 0), (0, 3), (-3, 0)]:
        with pytest.raises(IndexError):
            poke(a, *index)
    assert a.tolist() == [[0, 0, 1], [0, 0, 0]]


def test_what_cannot_work_does_not_compile():
    def store(a):
        a[0] = 1

    for function, array, message in [
        (store, pk.frombuffer(b"\0", pk.int4), "read-only"),
        (lambda a: pk.store(a, 0, 1), pk.zeros((2, 2)), "an integer for each"),
        (lambda a: a[0, 0], pk.zeros(2), "too many indices"),
        (lambda a: a[np.arange(1)], pk.zeros(2), "only integers"),
        (lambda a: pk.atomic.add(a, 0, 1), pk.zeros(20, pk.uint3), "straddle"),
    ]:
        with pytest.raises(TypingError, match=message):
            numba.njit(function)(array)


@pytest.mark.slow
def test_prange_and_cache(tmp_path):
    (tmp_path / "program.py").write_text(
        """
import numba, numpy as np, packedarray as pk

@numba.njit(parallel=True, cache=True)
def fill(a, counts):
    for j in numba.prange(a.shape[1]):
        for i in range(len(a)):
            row = a[i]
            row[j] = i + j
            pk.atomic.add(counts, i % 4, 1)

a, counts = pk.zeros((4000, 7), pk.uint3), pk.zeros(4, pk.uint16)
fill(a, counts)
assert np.array_equal(a, np.add.outer(range(4000), range(7)) % 8) and counts.tolist() == [7000] * 4
print(len(fill.stats.cache_hits))
"""
    )
    assert [run_python("import program", cwd=tmp_path).strip() for _ in range(2)] == ["0", "1"]


def test_numpys_functions_take_a_packed_dtype_for_its_unpacked_one():
    assert numba.njit(lambda a: np.zeros(3, a.dtype))(pk.zeros(3, pk.uint4)).dtype == np.uint8


def test_unpack_takes_a_packed_dtype_for_its_unpacked_one():
    assert numba.njit(lambda a: a.unpack(pk.uint12))(pk.ones(3, pk.uint4)).dtype == np.uint16


@pytest.mark.parametrize("name", ["numba.core.typing.npydecl.parse_dtype", "numba.core.typeconv.Conversion"])
@pytest.mark.slow
def test_only_kernels_with_packed_arrays_fail_if_numba_moves_a_private_name(name, tmp_path):
    program = f"""
        import numba
        numba.njit(lambda: 0)()  # Numba's own modules import the name while it is there.
        del {name}
        import packedarray as pk
        a = pk.ones(2, pk.int4)
        print(numba.njit(lambda x: x + 1)(1), (a + 1).tolist())
        for function, *arguments in [(lambda a: a[0], a), (lambda: pk.zeros(2, pk.int4),), (lambda: pk.ones(2),)]:
            try:
                numba.njit(function)(*arguments)
            except ImportError as error:
                print(error)
        print(numba.njit(lambda x: x * 2)(2))
    """
    first, *errors, last = run_python(program, NUMBA_CACHE_DIR=str(tmp_path)).splitlines()
    assert (first, len(errors), last) == ("2 [2, 2]", 3, "4")
    for error in errors:
        assert f"packedarray {pk.__version__} " in error
        assert f"Numba {numba.__version__} " in error
        assert name.rpartition(".")[2] in error

"""Dask arrays of packed chunks. The oracle is the same expression on a PackedArray in memory."""

import inspect
import itertools
import pickle

import numpy as np
import pytest

import packedarray as pk
from tests.support import assert_packed, random_values, run_python

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
pkd = pytest.importorskip("packedarray.dask")


def assert_agrees(lazy, expected):
    """The result is the expected one, and both the dtype and every chunk tell the truth about it."""
    actual, *chunks = dask.compute(lazy, *lazy.to_delayed().ravel())
    if isinstance(expected, pk.PackedArray):
        assert_packed(actual, expected, expected.dtype)
        assert all(x.dtype is expected.dtype for x in (lazy, *chunks))
    else:
        assert all(isinstance(x.dtype, np.dtype) for x in (lazy, actual, *chunks))
        np.testing.assert_allclose(actual, expected, atol=1e-12, strict=True)


EXPRESSIONS = """
a[1:, ::-2]
a[[5, 0, 0, 3]]
a[:, np.arange(8) % 3 == 0]
a.T.reshape(8, 2, 3)
a + a
a * b - 1
-a
np.add(a, a)
np.add(a, a, dtype="int16") * 100
np.multiply(a, packed, dtype=float)
np.less(a, b, dtype=bool)
np.add(a, a, out=a.astype("int16")) * 100
np.add(a, b, out=a.copy()) * 3
np.add(a, a, out=a.copy(), where=b > 7) * 3
a.sum(0, dtype=pk.int3)
np.nansum(a, dtype=pk.int3)
(a | 1).prod(1, pk.int3)
a.cumsum(0, dtype=pk.int3)
np.maximum(a, b)
a > b
(a > 0) & (b > 1)
(a > 0) + a
a + packed
packed - a
a + plain
a / 2
a + a.max()
np.where(b > 2, a, a + a)
a.clip(0, 1)
(a + a).astype("int8") * 10
np.multiply(a, a).astype(np.int8) * 10
(a + a).astype(a.dtype.dtype) * (b > 0)
(a > 0).astype(bool) + b + b
a.astype(pk.int2) + 1
a.astype(pk.uint2, overflow="saturate")
a.astype("int12") * 100
np.concatenate([a, a + a]) * 3
np.concatenate([a, b], axis=1) * 3
np.concatenate([a + a, plain]) * 3
np.stack([a, b]) * 3
np.roll(a, 2, 0) * 3
np.pad(a, 2, constant_values=1) * 3
np.pad(a, 1, "reflect") * 3
np.zeros_like(a) + a + a
np.empty_like(a) * 0 + a
np.zeros_like(a, "int8") + a + a
a.sum()
(a * a).sum(axis=0)
a.max(axis=0) * 10
a.mean(axis=1)
a.var()
a.cumsum(axis=1)
a.argmax(axis=0)
np.count_nonzero(a)
a @ b.T
a.dot(plain.T)
packed @ a.T
np.dot(a[0], b[0])
np.dot(a[None], a.T)
np.dot(a, np.stack([a.T, b.T]))
np.dot(a[0], np.stack([a.T, a.T]))
(a > 0) @ (b > 5).T
(a > 0).dot(plain.T > 0)
a[b[0] & 3]
np.digitize(a, [0, 3])
np.diff(a)
np.gradient(a, axis=0)
np.outer(a[0], b[0])
np.average(a, weights=b | 1)
np.linalg.norm(a)
np.linalg.norm(a, 1, axis=0)
np.ediff1d(a)
np.median(a, axis=0)
np.diff(a, 2, 0, prepend=a[:1])
np.outer(a[0], a[1])
np.tensordot(a, a, (1, 1))
np.einsum("ij,kj->ik", a, b)
np.vdot(a, a)
np.pad(a, 1, "maximum") * 3
np.full_like(a, 3) * 3
np.nanprod(a | 1, 0, pk.int3)
np.cov(a)
""".strip().splitlines()


@pytest.mark.parametrize("dtype", [pk.int4, pk.int8], ids=str)  # The second equals the dtype that it unpacks to.
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_lazy_equals_eager(rng, expression, dtype):
    a, b = (pk.asarray(random_values(rng, kind, (6, 8)), kind) for kind in (dtype, pk.uint4))
    names = {"np": np, "pk": pk, "packed": a[::-1], "plain": a.unpack()}
    lazy = eval(expression, names | {"a": da.from_array(a, (4, 3)), "b": da.from_array(b, (3, 5))})
    assert_agrees(lazy, eval(expression, names | {"a": a, "b": b}))


@pytest.fixture
def a(rng):
    return pk.asarray(random_values(rng, pk.int4, (10, 9)), pk.int4)


@pytest.fixture
def d(a):
    return da.from_array(a, (4, 3))


def test_rechunking_persisting_and_pickling(a, d):
    doubled = d + d
    for same in (doubled.rechunk((3, 5)), doubled.rechunk(-1), doubled.persist(), pickle.loads(pickle.dumps(doubled))):
        assert_agrees(same, a + a)
        assert_agrees(same.astype("int8") * 10, (a + a).unpack() * 10)
    assert d[1:].copy().name == d[1:].name != da.from_array(a.view(pk.uint4), (4, 3))[1:].name


def test_functions_that_only_dask_has(a, d):
    values = a.unpack()
    assert_agrees(d[d > 0].compute_chunk_sizes().topk(3), np.sort(a, axis=None)[:-4:-1])
    assert_agrees(d.vindex[[1, 9], [8, 0]], a[[1, 9], [8, 0]])
    assert_agrees(d.argtopk(2), da.from_array(values, (4, 3)).argtopk(2).compute())
    assert_agrees(da.percentile(d[0].rechunk(-1), [50]), np.percentile(values[0], [50]))
    assert_agrees(da.tensordot(d, d, (0, 0)).astype("int8"), np.tensordot(values, values, (0, 0)))
    assert_agrees(da.block([[d, d], [d, d]]), np.tile(a, (2, 2)))


@pytest.mark.parametrize(("boundary", "mode"), [("periodic", "wrap"), ("nearest", "edge"), (0, "constant")])
def test_map_overlap(a, d, boundary, mode):
    padded = np.pad(a, ((1, 0), (0, 0)), mode)
    assert_agrees(d.map_overlap(lambda x: x + np.roll(x, 1, 0), 1, boundary=boundary), padded[1:] + padded[:-1])


def test_map_blocks_gives_what_it_declares(a, d):
    assert_agrees(d.map_blocks(lambda x: x + x), a + a)
    assert_agrees(d.map_blocks(lambda x, block_info=None: x + x, dtype="int8") * 10, (a + a).unpack() * 10)
    assert_agrees(d.map_blocks(np.asarray, meta=d._meta) * 3, a * 3)
    with pytest.raises(OverflowError, match="int4"):
        d.map_blocks(lambda x: x.unpack() * 10, meta=d._meta).compute()
    with pytest.raises(TypeError, match="float64"):
        d.map_blocks(lambda x: x / 2, meta=d._meta).compute()


def test_assignment_keeps_the_dtype_or_raises(a, d):
    for array in (a, d):
        array[2:7, 1] = -8
        array[array > 5] = 1
    assert_agrees(d, a)
    # As int8, 260 would be 4.
    for key, value in itertools.product((0, d < 0), (100, 260, np.array(260), da.full((), 260))):
        changed = d.copy()
        changed[key] = value
        with pytest.raises(OverflowError, match=f"{int(value)} is out of range for int4"):
            changed.compute()
    d[1], d[2], d[3] = a[0], d[4] + d[5], [2.5] * 9
    a[1], a[2], a[3] = a[0], a[4] + a[5], [2.5] * 9
    assert_agrees(d, a)


def test_what_would_be_wrong_raises(d):
    with pytest.raises(TypeError, match="map_blocks"):
        (d + d).view("uint8")
    with pytest.raises(OverflowError, match="100"):
        (d + 100).compute()
    with pytest.raises(TypeError, match="float64 results in an out of int4"):
        np.divide(d, 2, out=d.copy())
    with pytest.raises(TypeError, match="safe"):
        d.astype(pk.int2, casting="safe")


def test_store(a, d):
    first, second, floats = pk.zeros(a.shape), pk.zeros(a.shape), np.zeros(a.shape)
    da.store([d + d] * 3, [first, second, floats], lock=False)
    for target in (first, second, floats):
        np.testing.assert_array_equal(target, a + a)
    assert_agrees(d.store(first, return_stored=True), a)
    with pytest.raises(OverflowError):
        d.store(pk.zeros(a.shape, pk.int2))


def test_pack_and_unpack(a, d):
    assert_agrees(pkd.unpack(d + d) * 10, (a + a).unpack() * 10)
    assert_agrees(pkd.unpack(pkd.unpack(d), np.float32), a.unpack(np.float32))
    assert_agrees(pkd.pack(pkd.unpack(d), "int4") * 3, a * 3)
    assert_agrees(pkd.pack(d / 2, pk.uint2, overflow="saturate"), pk.asarray(a / 2, pk.uint2, overflow="saturate"))
    assert_agrees(pkd.pack(d.max(), pk.int4), a.max())
    with pytest.raises(OverflowError):
        pkd.pack(d, pk.uint4).compute()
    with pytest.raises(ValueError, match="overflow"):
        pkd.pack(d, pk.uint4, overflow="clip")


def test_ordinary_arrays_are_left_alone():
    x = da.arange(6, chunks=3, dtype="int8")
    assert x.astype("int8") is x
    assert len((x + x)[1:].dask.layers) == 3
    assert not hasattr(x, "__array_namespace__")
    assert pickle.loads(pickle.dumps(da.diff)) is da.diff
    assert_agrees(da.diff(x.view("uint8")), np.ones(5, np.uint8))


@pytest.mark.parametrize(
    "source", ["da.from_array(a, 1, name=False)", "da.from_delayed(dask.delayed(lambda: a)(), (2,), pk.int4)"]
)
def test_the_patches_load_without_being_imported(source):
    printed = run_python(
        f"""
        import packedarray as pk
        import dask, dask.array as da
        from dask.array import diff
        a = pk.asarray([7, -3], pk.int4)
        d = {source}
        print(((d + d).astype("i1") * 10).compute().tolist(), diff(d).compute().tolist())
        """
    )
    assert printed == "[-20, -60] [-10]\n"


def test_the_patches_do_not_reach_ordinary_arrays():
    xarray = pytest.importorskip("xarray")
    assert xarray.NamedArray(("a", "b"), da.ones((2, 3))).T.shape == (3, 2)
    assert inspect.getattr_static(da.ones(2), "__array_namespace__", None) is None
    assert da.zeros(2, dtype=pk.int4).dtype == np.int8
    with dask.config.set(array_plugins=[lambda x: x.shape]):
        assert da.ones(2) == (2,)


SNAPSHOT = """
    import sys, dask, dask.array as da, packedarray as pk
    def state():
        owners = [da.Array, *(module for name, module in sys.modules.items() if name.startswith("dask.array"))]
        found = {(id(o), k): (x, getattr(x, "__code__", 0)) for o in owners for k, x in vars(o).items() if callable(x)}
        return found, da.chunk_types.is_valid_chunk_type(pk.PackedArray)
"""


def test_only_dask_array_sets_off_the_patches():
    program = """
    before, a = state(), pk.zeros(4)
    assert not hasattr(a, "_meta") and dask.base.tokenize(a.dtype) and dask.delayed(len)(a).compute() == 4
    assert state() == before
    da.from_array(a)
    assert state() != before
    assert all(getattr(x, "__code__", 0) is code for x, code in before[0].values())
    """
    run_python(SNAPSHOT + program)


def test_a_dask_that_does_not_fit_is_left_alone():
    program = """
    da.routines.diff = da.diff = lambda x: x.map_blocks(lambda chunk: chunk[1:] - chunk[:-1])  # As if it had changed.
    before = state()
    for attempt in [lambda: da.from_array(pk.zeros(4))] * 2 + [lambda: __import__("packedarray.dask")]:
        try:
            attempt()
        except RuntimeError as error:
            print(error)
    assert state() == before and da.ones(4).sum().compute() == 4
    """
    assert run_python(SNAPSHOT + program).count("self-check (ValueError: diff gave") == 3


def test_query_planning_is_refused():
    source = "import dask.array as da, packedarray as pk; da.from_array(pk.ones(2))"
    with pytest.raises(AssertionError, match=r"RuntimeError: .*query-planning"):
        run_python(source, DASK_ARRAY__QUERY_PLANNING="True")


def test_files_open_lazily(tmp_path, a):
    path = tmp_path / "my file"
    pk.save(path, {"a": a, "scales": np.arange(4.0)})
    assert_agrees(pkd.load(path, "a", chunks=4)[1:] * 3, a[1:] * 3)
    assert_agrees(pkd.load(path, "scales", chunks=3), np.arange(4.0))
    with pytest.raises(KeyError, match="'a', 'scales'"):
        pkd.load(path)

    old = pkd.load(path, "a")
    pk.save(path, {"a": -a})
    assert pkd.load(path, "a").name != old.name
    with pytest.raises(ValueError, match="has changed"):
        old.compute()
    pk.save(path, a)
    with pytest.raises(KeyError, match="one array"):
        pkd.load(path, "a")

    path.write_bytes(b"abc" + a.tobytes(row_align=8))
    assert_agrees(pkd.memmap(path, pk.int4, (-1, 9), chunks=(3, 5), offset=3, row_align=8), a)


def test_a_file_larger_than_memory(tmp_path):
    path, side = tmp_path / "sparse", 1 << 20
    pk.memmap(path, pk.uint2, (side, side), mode="w+")[-1, -3:] = [1, 2, 3]
    lazy = pkd.memmap(path, pk.uint2, (side, side), chunks=(256, -1))
    assert path.stat().st_size == 1 << 38
    assert len(pickle.dumps(lazy)) < 100_000
    assert lazy[-2:].sum().compute() == 6


def test_a_cluster_of_two_processes(tmp_path, rng):
    distributed = pytest.importorskip("distributed")
    a = pk.asarray(random_values(rng, pk.int4, (400, 301)), pk.int4)
    pk.save(tmp_path / "a.npz", a)
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(**options, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}) as cluster,
        distributed.Client(cluster) as client,
    ):
        first, second = client.scheduler_info()["workers"]
        d = client.persist(pkd.load(tmp_path / "a.npz", chunks=(100, 151)), workers=[first])
        moved = client.persist(da.concatenate([d + d, d]).rechunk((333, 77)), workers=[second])
        distributed.wait(moved)
        received = client.run(lambda dask_worker: sum(log["total"] for log in dask_worker.transfer_incoming_log))
        assert a.nbytes <= received[second] < 1.1 * a.nbytes
        assert_agrees(moved, np.concatenate([a + a, a]))
        assert_agrees((d + d).astype("int8") * 10, (a + a).unpack() * 10)
        assert_agrees((d * da.from_array(a, 150)).sum(axis=0), (a * a).sum(axis=0))
        with pytest.raises(TypeError, match=r"serialize|threads"):
            d.store(pk.zeros(a.shape))

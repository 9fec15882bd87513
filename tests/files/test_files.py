"""pk.save and pk.load."""

import errno
import functools
import gzip
import io
import json
import os
import pickle
import stat
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import packedarray as pk
from packedarray._files import archive, describe, saving
from tests.support import ALL_DTYPES, LAYOUTS, ROOT, SOME_DTYPES, Embedded, assert_packed, random_values, run_python

VERSION_1 = ROOT / "tests" / "data" / "version1.npz"
MODES = [None, "r", "c"]
MIB = 1 << 20


def version_1_contents():
    return {
        "levels": pk.asarray(np.arange(-7, 8).reshape(3, 5), pk.int4),
        "layer 0/größe": pk.asarray(np.arange(11) * 401, pk.uint12),
        "flags": pk.asarray(np.arange(35) % 3 == 0),
        "scales": np.array([[0.5, -2]], ">f4"),
        "records": np.array([(1, "ab")], [("n", "<i2"), ("text", "<U2")]),
    }


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my données"


def assert_equal(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        for key in expected:
            assert_equal(actual[key], expected[key])
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_array_equal(actual, expected)


def with_peak(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("mode", MODES)
def test_the_version_1_file_still_loads(mode):
    assert_equal(pk.load(VERSION_1, mmap_mode=mode), version_1_contents())


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_dtype_comes_back(path, rng, dtype):
    values = random_values(rng, dtype, (3, 23))
    pk.save(path, pk.asarray(values, dtype))
    assert os.listdir(path.parent) == [path.name]
    for mode in MODES:
        assert_packed(pk.load(path, mmap_mode=mode), values, dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", SOME_DTYPES, ids=str)
def test_a_view_saves_the_same_bytes_as_its_values(path, rng, monkeypatch, dtype, layout):
    for shape in [(), (0, 3), (131,), (3, 5, 7)]:
        source = Embedded(random_values(rng, dtype, shape), dtype, layout, rng)
        pk.save(path, pk.asarray(source.values, dtype))
        clean = path.read_bytes()
        with monkeypatch.context() as patch:
            patch.setattr(saving, "BLOCK_BYTES", 12)
            pk.save(path, source.array)
        assert path.read_bytes() == clean
        assert_packed(pk.load(path), source.values, dtype)


@pytest.mark.parametrize("mode", MODES)
def test_ordinary_arrays_keep_dtype_and_shape(path, monkeypatch, mode):
    monkeypatch.setattr(saving, "BLOCK_BYTES", 24)
    grid = np.arange(60.0).reshape(3, 4, 5)
    gaps = np.dtype([("größe", "u1"), ("λ", [("x", ">f8", (2,))])], align=True)
    arrays = {
        "fortran": np.asfortranarray(grid),
        "strided": grid[::-1, ::2, 1],
        "swapped": grid.astype(">i2"),
        "broadcast": np.broadcast_to(np.complex64(1j), (4, 2)),
        "no axes": np.array(2.5, np.float16),
        "empty": np.empty((0, 3), np.uint16),
        "no bytes": np.empty(3, []),
        "text": np.array(["a", "żółw"]),
        "dates": np.array(["2020-02-29", "NaT"], "M8[D]"),
        "records": np.ones(5, gaps)[::2],
        "bools": grid > 7,
    }
    pk.save(path, arrays)
    assert_equal(pk.load(path, mmap_mode=mode), arrays)
    with np.load(path) as opened:
        assert_equal({key: opened[key] for key in arrays}, arrays)


def test_scalars_lists_and_no_arrays_at_all(path):
    pk.save(path, {"group": 32, "name": "q4", "axes": [0, 1]})
    assert_equal(pk.load(path), {"group": np.array(32), "name": np.array("q4"), "axes": np.array([0, 1])})
    for saved in ({}, np.arange(3), {"array": pk.ones(1)}):
        pk.save(path, saved)
        assert_equal(pk.load(path), saved)


def test_ml_dtypes_arrays_keep_their_dtype(path):
    ml = pytest.importorskip("ml_dtypes")
    arrays = {kind.__name__: np.arange(6).astype(kind)[::2] for kind in (ml.bfloat16, ml.float8_e5m2, ml.int4)}
    pk.save(path, arrays)
    assert_equal(pk.load(path), arrays)
    with np.load(path) as opened:
        assert_equal(opened["bfloat16"].view(ml.bfloat16), arrays["bfloat16"])


def test_keys_are_any_text(path):
    keys = [
        "",
        " ",
        "a/b",
        "a%2Fb",
        "../up",
        "/root",
        "c:\\d",
        "日本語",
        "nul\0",
        "line\n",
        "\udc80",
        "x",
        "X",
        "x.npy",
    ]
    keys += ["packedarray.json", "packedarray", "version", "null", "k" * 5000]
    arrays = {key: pk.full(2, n, pk.uint5) for n, key in enumerate(keys)}
    pk.save(os.fsencode(path), arrays)
    assert_equal(pk.load(str(path)), arrays)
    with np.load(path) as opened:
        assert not any({"/", "\\"} & set(name) for name in opened)
        assert [opened[name][0] & 31 for name in opened.files[1:]] == list(range(len(keys)))


def test_numpy_and_zipfile_read_the_documented_format(path):
    pk.save(path, {"odd": np.arange(3, dtype="u1"), "w": pk.asarray([[1, 2, -8]], pk.int4)})
    with np.load(path, allow_pickle=False) as opened:
        assert_equal(opened["w"], np.array([0x821], "<u4"))
        listing = json.loads(opened["packedarray.json"])
    assert listing["version"] == 1
    assert listing["arrays"][1] == {"key": "w", "member": "w.npy", "kind": "packed", "dtype": "int4", "shape": [1, 3]}
    with zipfile.ZipFile(path) as opened:
        assert opened.testzip() is None
        assert {info.compress_type for info in opened.infolist()} == {zipfile.ZIP_STORED}
    mapped = pk.load(path, mmap_mode="r")
    assert mapped["odd"].ctypes.data % 64 == mapped["w"].words.ctypes.data % 64 == mapped["w"].bit_offset == 0


def test_mapped_arrays_never_change_the_file(path):
    pk.save(path, {"a": pk.ones(9), "b": np.ones(9)})
    before = path.read_bytes()
    for key in "ab":
        with pytest.raises(ValueError, match="read-only"):
            pk.load(path, mmap_mode="r")[key][0] = 5
        for mode in (None, "c"):
            array = pk.load(path, mmap_mode=mode)[key]
            array[0] = 5
            assert array.sum() == 13
    for mode, complaint in [("r+", "checksums"), ("w+", "checksums"), ("x", "'r', 'c'")]:
        with pytest.raises(ValueError, match=complaint):
            pk.load(path, mmap_mode=mode)
    assert path.read_bytes() == before


def test_saving_over_the_file_that_is_mapped(path, rng):
    values = random_values(rng, pk.int3, 100_000)
    pk.save(path, pk.asarray(values, pk.int3))
    mapped = pk.load(path, mmap_mode="r")
    pk.save(path, mapped[::-7])
    assert_packed(pk.load(path), values[::-7], pk.int3)
    assert_packed(mapped, values, pk.int3)


def test_saving_keeps_links_and_permissions(path):
    pk.save(path, pk.zeros(1))
    (path.parent / "plain").touch()
    assert path.stat().st_mode == (path.parent / "plain").stat().st_mode
    path.chmod(0o640)
    (link := path.parent / "link").symlink_to(path.name)
    pk.save(link, pk.ones(1))
    assert link.is_symlink()
    assert pk.load(path).tolist() == [1]
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_paths_that_cannot_be_saved_to(path):
    for missing in (str(path / "a"), f"{path}{os.sep}"):
        with pytest.raises(FileNotFoundError) as raised:
            pk.save(missing, pk.ones(1))
        assert raised.value.filename == missing
    with pytest.raises(IsADirectoryError):
        pk.save(path.parent, pk.ones(1))
    with pytest.raises(TypeError, match="PathLike"):
        pk.save(3.5, pk.ones(1))
    with pytest.raises(FileNotFoundError):
        pk.load(path)
    os.mkfifo(path)
    with pytest.raises(ValueError, match="pipe"):
        pk.save(path, pk.ones(1))
    assert path.is_fifo()


@pytest.mark.parametrize(
    ("arrays", "error", "complaint"),
    [
        ({"a": pk.ones(1), "b": np.array([None])}, TypeError, "'b'.*no pickles"),
        ({"a": {"nested": 1}}, TypeError, "'a', of type dict"),
        ({"a": np.array(["x"], np.dtypes.StringDType())}, TypeError, "fixed-width text"),
        ({"a": np.ma.masked_less([1, 2], 2)}, TypeError, "masked"),
        ([pk.ones(2), pk.ones(2)], TypeError, "dict"),
        ({"a": [[pk.ones(2)]]}, TypeError, "'a', a sequence of packed arrays"),
        ({3: pk.ones(1)}, TypeError, "keys must be str"),
        ({"k" * 70_000: pk.ones(1)}, ValueError, "65535"),
    ],
)
def test_what_cannot_be_saved_leaves_the_old_file(path, arrays, error, complaint):
    path.write_bytes(b"old")
    with pytest.raises(error, match=complaint):
        pk.save(path, arrays)
    assert path.read_bytes() == b"old"


def test_a_full_disk_or_a_crash_leaves_the_old_file(path):
    pk.save(path, pk.ones(5))
    printed = run_python(
        f"""
        import os, resource
        import numpy as np, packedarray as pk

        path = {str(path)!r}
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        try:
            pk.save(path, np.zeros(100_000))
        except OSError as error:
            print(error.errno, len(os.listdir(os.path.dirname(path))), flush=True)
        os.fsync = lambda descriptor: os._exit(0)
        pk.save(path, np.zeros(10))
        print("survived")
        """
    )
    assert printed.split() == [str(errno.EFBIG), "1"]
    assert pk.load(path).tolist() == [1] * 5


def test_memory_is_the_output_and_little_more(path):
    packed, ordinary = pk.ones((8001, 8003), pk.uint3), np.ones((2000, 3000), np.float32)
    arrays = {"dense": packed, "transposed": packed.T, "cropped": packed[1:, 1:], "ordinary": ordinary.T}
    pk.save(path, {key: array[:100] for key, array in arrays.items()})  # Compiling takes memory of its own.
    assert with_peak(lambda: pk.save(path, arrays))[1] < 16 * MIB
    loaded, peak = with_peak(lambda: pk.load(path))
    assert peak < path.stat().st_size + MIB
    assert all(loaded[key].sum() == array.size for key, array in arrays.items() if key != "ordinary")
    assert with_peak(lambda: pk.load(path, mmap_mode="c"))[1] < 5 * MIB
    assert with_peak(lambda: (pk.load(path, mmap_mode="c", verify=False), describe(path)))[1] < MIB


def test_describe(path):
    pk.save(path, {"weights": pk.zeros((100, 30)), "a\nb": np.zeros(2, "f4")})
    assert describe(path) == [
        "packedarray file, format version 1",
        "name       dtype        shape      bytes",
        "'weights'  packed int4  (100, 30)  1,500",
        "'a\\nb'     float32      (2,)           8",
    ]
    pk.save(path, pk.zeros(1))
    assert describe(path)[2].startswith("(unnamed)")


def test_foreign_files_are_named_as_such(path):
    writers = [
        lambda file: np.savez(file, a=np.arange(3)),
        lambda file: np.save(file, np.arange(3)),
        lambda file: pickle.dump(pk.ones(3), file),
        lambda file: file.write(b"text"),
    ]
    for write in writers:
        with path.open("wb") as file:
            write(file)
        for read in (pk.load, describe):
            with pytest.raises(ValueError, match=r"my données' is not a packedarray file"):
                read(path)


def rewrite(path, change):
    """The version 1 file with another manifest, and good checksums."""
    with zipfile.ZipFile(VERSION_1) as old:
        members = {name: old.read(name) for name in old.namelist()}
    listing = json.loads(members["packedarray.json"])
    members["packedarray.json"] = change(listing) or json.dumps(listing).encode()
    with path.open("wb") as file:
        archive.write(file, [(name, [data]) for name, data in members.items()])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda m: m.update(version=3, arrays="anything"), "version 3.*newer.*upgrade"),
        (lambda m: m.update(version="1"), "not a version"),
        (lambda m: b"[" * 100_000, "manifest"),
        (lambda m: m["arrays"].append(m["arrays"][0] | {"key": "again"}), "twice"),
        (lambda m: m["arrays"][0].update(key=None), "not text"),
        (lambda m: m["arrays"][0].update(member="gone.npy"), "'gone.npy' is missing"),
        (lambda m: m["arrays"][0].update(shape=[1 << 40]), "549755813888 bytes"),
        (lambda m: m["arrays"][0].update(shape=[1 << 40, 1 << 40]), "too big"),
        (lambda m: m["arrays"][0].update(shape=[-1]), "negative"),
        (lambda m: m["arrays"][0].update(dtype="int33"), "not a packed dtype"),
        (lambda m: m["arrays"][0].update(kind="pickle"), "unknown kind"),
        (lambda m: m["arrays"][3].update(dtype="|O", shape=[1]), "plain values"),
    ],
)
@pytest.mark.parametrize("mode", MODES)
def test_a_manifest_that_is_wrong(path, change, complaint, mode):
    rewrite(path, change)
    with pytest.raises(ValueError, match=complaint):
        pk.load(path, mmap_mode=mode)


def test_unknown_fields_are_ignored(path):
    rewrite(path, lambda m: m.update(note="later") or m["arrays"][0].update(unit="dB"))
    assert_equal(pk.load(path), version_1_contents())


@pytest.mark.parametrize("mode", [None, "r", "c"])
def test_the_checksum_of_data_is_checked_unless_that_is_declined(path, mode):
    pk.save(path, pk.frombytes(b"abcd" * 4, pk.uint8))
    path.write_bytes(path.read_bytes().replace(b"abcd", b"Abcd", 1))
    with pytest.raises(ValueError, match=r"checksum of 'array\.npy'"):
        pk.load(path, mmap_mode=mode)
    assert pk.load(path, mmap_mode=mode, verify=False)[0] == ord("A")


def test_every_cut_is_refused(path):
    # One array is itself a saved file, so some cuts end in a good zip directory.
    pk.save(path, pk.ones(3))
    pk.save(path, {"inner": np.fromfile(path, np.uint8), "more": pk.ones(9)})
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        for mode in (None, "r"):
            with pytest.raises(ValueError, match="truncated"):
                pk.load(path, mmap_mode=mode)


def check_right_or_refused(path, expected):
    for mode in (None, "r"):
        try:
            loaded = pk.load(path, mmap_mode=mode)
        except ValueError as error:
            assert str(error).startswith((f"{str(path)!r} is ", f"{str(path)!r} has ")), error
        else:
            assert_equal(loaded, expected)


@pytest.mark.slow
def test_each_altered_byte_is_harmless_or_refused(path, rng):
    original, expected = VERSION_1.read_bytes(), version_1_contents()
    path.write_bytes(original)
    with path.open("r+b", buffering=0) as file:
        for position, byte in enumerate(original):
            os.pwrite(file.fileno(), bytes([byte ^ rng.integers(1, 256)]), position)
            check_right_or_refused(path, expected)
            os.pwrite(file.fileno(), bytes([byte]), position)


PATCHES = st.one_of(st.binary(max_size=12), st.sampled_from([b"\xff" * 4, b"\xff" * 8, bytes(8), b"PK\5\6", b"PK\6\7"]))


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 2500), st.none() | st.integers(0, 200), PATCHES), min_size=1, max_size=4))
def test_spliced_files_are_right_or_refused_in_bounded_memory(tmp_path_factory, edits):
    path, data = tmp_path_factory.getbasetemp() / "spliced", bytearray(VERSION_1.read_bytes())
    expected = version_1_contents()
    for from_end, removed, patch in edits:  # Small numbers are favoured, and the zip directory is at the end.
        start = max(len(data) - from_end, 0)
        data[start : start + (len(patch) if removed is None else removed)] = patch
    path.write_bytes(data)
    assert with_peak(lambda: check_right_or_refused(path, expected))[1] < 4 * MIB


def test_file_objects(tmp_path):
    arrays, path = {"codes": pk.asarray([1, -2, 3], pk.int3), "scales": np.arange(3.0)}, tmp_path / "a.npz"
    pk.save(path, arrays)
    saved = path.read_bytes()
    pk.save(memory := io.BytesIO(), arrays)
    assert memory.getvalue() == saved
    for opener, mode in [(open, "wb"), (open, "ab"), (gzip.open, "wb"), (functools.partial(open, buffering=0), "wb")]:
        (other := tmp_path / "other").unlink(missing_ok=True)
        with opener(other, mode) as file:
            file.write(b"head")
            pk.save(file, arrays)
        with opener(other, "rb") as file:
            assert file.read(4) == b"head"
            with pytest.raises(ValueError, match="mmap_mode needs a path"):
                pk.load(file, mmap_mode="r")
            assert pk.load(file)["codes"].tolist() == [1, -2, 3]
            assert not file.closed
    with open(path, "rb") as file:
        mapped = pk.load(file, mmap_mode="r")
    assert mapped["codes"].tolist() == pk.load(io.BytesIO(saved))["codes"].tolist() == [1, -2, 3]
    with pytest.raises(ValueError, match="'BytesIO' is truncated"):
        pk.load(io.BytesIO(saved[:-9]))
    with pytest.raises(ValueError, match="seek"):
        pk.load(memory)
    with open(path) as text, pytest.raises(TypeError, match="'rb'"):
        pk.load(text)

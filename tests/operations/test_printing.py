"""repr and str."""

import numpy as np

import packedarray as pk


def test_printing():
    assert repr(pk.asarray([1, -8], pk.int4)) == "PackedArray([ 1, -8], dtype=int4)"
    assert repr(pk.zeros((0, 3))) == "PackedArray([], shape=(0, 3), dtype=int4)"
    assert repr(pk.zeros(())) == "PackedArray(0, dtype=int4)"
    for shape in [(1001,), (7, 6, 50), (2, 600)]:
        values = np.arange(np.prod(shape)).reshape(shape) % 100
        assert str(pk.asarray(values, pk.uint7)) == str(values)


def test_repr_reads_only_what_it_shows():
    endless = np.broadcast_to(pk.ones(1, pk.uint3), (2**50,))
    assert repr(endless).split() == [
        "PackedArray([1,",
        "1,",
        "1,",
        "...,",
        "1,",
        "1,",
        "1],",
        "shape=(1125899906842624,),",
        "dtype=uint3)",
    ]

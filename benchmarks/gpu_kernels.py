"""Plain Numba kernels on unpacked arrays, with a thread for each element: the rivals and the checks of `gpu.py`."""

import numpy as np
from numba import cuda

import packedarray as pk

BLOCK = 256


@cuda.jit
def fill_randomly(out, seed, low, count):
    i = cuda.grid(1)
    if i < out.size:
        mixed = (np.uint64(i) + np.uint64(seed << 40)) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
        out[i] = low + np.int64((mixed >> np.uint64(20)) % np.uint64(count))


@cuda.jit
def find_difference(a, b, mask, found):
    i = cuda.grid(1)
    if i < a.size and (np.int64(a[i]) - np.int64(b[i])) & mask:
        found[0] = 1


@cuda.jit
def copy(out, a):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = a[i]


@cuda.jit
def add(out, a, b):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = a[i] + b[i]


@cuda.jit
def bitwise_and(out, a, b):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = a[i] & b[i]


@cuda.jit
def less(out, a, b):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = a[i] < b[i]


@cuda.jit
def fill_where(a, mask, value):
    i = cuda.grid(1)
    if i < a.size and mask[i]:
        a[i] = value


@cuda.jit
def gather(out, a, indices):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = a[indices[i]]


@cuda.jit
def scatter(indices, values, a):
    i = cuda.grid(1)
    if i < indices.size:
        a[indices[i]] = values[i]


@cuda.jit
def scatter_add(indices, values, a):
    i = cuda.grid(1)
    if i < indices.size:
        cuda.atomic.add(a, indices[i], values[i])


@cuda.jit
def life(out, g, side):
    """Both grids are flat, and ``out`` lacks the border."""
    i = cuda.grid(1)
    if i < out.size:
        at = (i // (side - 2) + 1) * side + i % (side - 2) + 1
        above, below = at - side, at + side
        n = g[above - 1] + g[above] + g[above + 1] + g[at - 1] + g[at + 1] + g[below - 1] + g[below] + g[below + 1]
        out[i] = (n == 3) | ((n == 2) & (g[at] != 0))


def launcher(kernel, first, *others):
    """A call of a kernel with a thread for each element of its first argument."""
    configured = kernel[-(-first.size // BLOCK), BLOCK]
    return lambda: configured(first, *others)


def random_array(size, dtype, low, count, seed):
    out = cuda.device_array(size, dtype)
    launcher(fill_randomly, out, seed, low, count)()
    return out


def on_host(array):
    values = (array.unpack() if isinstance(array, pk.PackedArray) else array).copy_to_host()
    cuda.synchronize()
    return values


def agree(result, expected):
    """Whether a result has the values of a flat device array, once those are wrapped to its width."""
    is_packed, found = isinstance(result, pk.PackedArray), cuda.to_device(np.zeros(1, np.int32))
    values, mask = (result.reshape(-1).unpack(), (1 << result.dtype.bits) - 1) if is_packed else (result, -1)
    if values.size == expected.size:
        launcher(find_difference, values, expected, mask, found)()
    return values.size == expected.size and not on_host(found)[0]

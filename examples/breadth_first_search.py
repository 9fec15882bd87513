"""Breadth-first search with one bit a node for the visited set and four for the depth.

The same function expands a node on the CPU and on a GPU:

    python examples/breadth_first_search.py cpu
    python examples/breadth_first_search.py cuda
"""

import argparse
import warnings

import numba
import numpy as np
from numba.extending import register_jitable

import packedarray as pk

THREADS_PER_BLOCK = 128


@register_jitable
def expand(node, depth, edges, visited, depths, queue, queue_length):
    """Give a depth to each new neighbour of a node, and queue it."""
    for k in range(edges.shape[1]):
        neighbour = edges[node, k]
        # Of all the threads that reach a node, exactly one finds its bit clear.
        if not pk.atomic.or_(visited, neighbour, True):
            depths[neighbour] = depth
            queue[pk.atomic.add(queue_length, 0, 1)] = neighbour


@numba.njit(parallel=True)
def expand_on_cpu(start, stop, depth, edges, visited, depths, queue, queue_length):
    for place in numba.prange(start, stop):
        expand(queue[place], depth, edges, visited, depths, queue, queue_length)


def compile_for_cuda():
    from numba import cuda

    warnings.filterwarnings("ignore", "Grid size")  # The first and last levels are small.

    @cuda.jit
    def kernel(start, stop, depth, edges, visited, depths, queue, queue_length):
        place = start + cuda.grid(1)
        if place < stop:
            expand(queue[place], depth, edges, visited, depths, queue, queue_length)

    def expand_on_cuda(start, stop, *arguments):
        kernel[-(-(stop - start) // THREADS_PER_BLOCK), THREADS_PER_BLOCK](start, stop, *arguments)

    return expand_on_cuda


def search(edges, source, device, depth_dtype=pk.uint4):
    """The visited set and the depths. ``edges[node]`` lists the nodes that ``node`` points to."""
    node_count = len(edges)
    node_dtype = pk.min_dtype(node_count - 1)
    edges = pk.asarray(edges, node_dtype, device=device)
    visited = pk.zeros(node_count, pk.bool_, device=device)
    depths = pk.zeros(node_count, depth_dtype, device=device)
    queue = pk.zeros(node_count, node_dtype, device=device)
    queue_length = pk.ones(1, pk.uint32, device=device)
    visited[source], queue[0] = True, source

    expand_level = expand_on_cpu if device == "cpu" else compile_for_cuda()
    start, stop, depth = 0, 1, 0
    while start < stop:
        if depth > depth_dtype.max:
            raise OverflowError(f"depth {depth} is more than {depth_dtype} holds: use a wider depth_dtype")
        depth += 1
        expand_level(start, stop, depth, edges, visited, depths, queue, queue_length)
        start, stop = stop, int(queue_length[0])
    return visited, depths


def random_graph(node_count, degree=8):
    return np.random.default_rng(0).integers(0, node_count, (node_count, degree))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device", nargs="?", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--nodes", type=int, default=1_000_000)
    options = parser.parse_args(arguments)
    visited, depths = search(random_graph(options.nodes), 0, options.device)
    print(f"reached {visited.sum():,} of {options.nodes:,} nodes, at most {depths.max()} steps away")
    print(f"the visited set and the depths take {visited.nbytes + depths.nbytes:,} bytes")


if __name__ == "__main__":
    main()

"""Everything that relies on the internals of numba-cuda 0.30."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings.driver import CUdeviceptr
from cuda.core import LEGACY_DEFAULT_STREAM, LaunchConfig, launch
from numba import cuda
from numba.cuda import types
from numba.cuda.cudadrv.devicearray import DeviceNDArray
from numba.cuda.cudadrv.driver import MemoryPointer
from numba.cuda.cudadrv.driver import driver as driver
from numba.cuda.dispatcher import _Kernel
from numba.cuda.extending import intrinsic

from ..core.layout import Shape

# The handle of the legacy default stream, on which all of this back end's work runs.
STREAM = 1
# As many as the largest multiprocessors hold at once.
_THREADS_PER_MULTIPROCESSOR = 2048


def _import_array_support() -> None:
    """numba-cuda overloads `np.row_stack` in its first compilation, and NumPy 2.5 has removed that name."""
    if "row_stack" in vars(np):
        return
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        importlib.import_module("numba.cuda.np.arrayobj")
    finally:
        del vars(np)["row_stack"]


# Without this package, the `numba.cuda` above is the retired target that comes with Numba.
importlib.import_module("numba_cuda")
_import_array_support()


@functools.cache
def require() -> None:
    """Raise RuntimeError unless there is a GPU, and a compiler for it."""
    if cuda.is_available():
        return
    if (reason := cuda.cuda_error()) is None:
        raise RuntimeError(
            "device 'cuda' needs NVIDIA's compiler library NVVM, which was not found: "
            "install packedarray's 'cuda' extra, which includes it"
        )
    raise RuntimeError(
        "device 'cuda' needs an NVIDIA GPU and its driver, and none was found: use device 'cpu'. "
        f"The 'cuda' extra is installed, and reports: {' '.join(reason.split())}"
    )


def synchronize() -> None:
    cuda.synchronize()


def device_name() -> str:
    device = cuda.get_current_device()
    return "{}, compute capability {}.{}".format(device.name, *device.compute_capability)


class Gpu(NamedTuple):
    number: int
    resident_threads: int


def current_gpu() -> Gpu:
    """This thread's device, made ready for driver calls."""
    device = cuda.current_context().device
    return Gpu(device.id, device.MULTIPROCESSOR_COUNT * _THREADS_PER_MULTIPROCESSOR)


class DeviceArray(DeviceNDArray):  # type: ignore[misc]
    """A Numba device array that tells other libraries which stream to wait for."""

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        interface: dict[str, Any] = super().__cuda_array_interface__
        return interface | {"stream": interface["stream"] or STREAM}


def allocate(shape: Shape, strides: Shape, dtype: np.dtype[Any], byte_count: int) -> Any:
    """An array from the device's pool. Numba's own allocator would stall the device to release one."""
    context = cuda.current_context()
    buffer = context.device._dev.allocate(byte_count, stream=LEGACY_DEFAULT_STREAM)
    memory = MemoryPointer(context, CUdeviceptr(int(buffer.handle)), byte_count, owner=buffer)
    return DeviceArray(shape, strides, dtype, gpu_data=memory)


def compile_kernel(emit: Callable[[Any, list[Any]], None], argument_count: int) -> Any:
    """A kernel of 64-bit integers, whose body ``emit`` writes, given an llvmlite builder and their values."""
    arguments_type = types.UniTuple(types.int64, argument_count)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emit(builder, [builder.extract_value(arguments[0], k) for k in range(argument_count)])
        return context.get_dummy_value()

    body = intrinsic(lambda context, arguments: (types.none(arguments_type), lower))

    def kernel(arguments: Any) -> None:
        body(arguments)

    # Profilers show this name. There is nothing to link, so link-time optimisation would only cost time.
    kernel.__qualname__ = emit.__name__
    dispatcher = cuda.jit((arguments_type,), lto=False)(kernel)
    return dispatcher.overloads[arguments_type,].library.get_cufunc()


@functools.cache
def accept_argument(type_class: type, flatten: Callable[[Any, Any], tuple[Any, Any]]) -> None:
    """Let every kernel be launched with a new type of argument, with no ``extensions=``.

    ``flatten(type, value)`` gives the type and value of a tuple that has the argument's layout.
    """
    prepare = _Kernel._prepare_args

    def prepare_flattened(kernel: Any, numba_type: Any, value: Any, *rest: Any) -> None:
        if isinstance(numba_type, type_class):
            numba_type, value = flatten(numba_type, value)
        prepare(kernel, numba_type, value, *rest)

    _Kernel._prepare_args = prepare_flattened


def start(kernel: Any, blocks: int, block_size: int, *arguments: int) -> None:
    """Queue a kernel as its dispatcher would, without the time that it spends on each argument."""
    # Each goes as a signed 64-bit number. NumPy's integers may be narrower, and a scalar may be a uint64.
    numbers = [(int(number) + 2**63) % 2**64 - 2**63 for number in arguments]
    launch(LEGACY_DEFAULT_STREAM, LaunchConfig(grid=blocks, block=block_size), kernel.kernel, *numbers)

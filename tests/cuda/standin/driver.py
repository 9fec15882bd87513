"""The part of the driver API that numba-cuda and cuda.core use, for one device with one multiprocessor."""

import ctypes
import functools
import inspect
import itertools
import math
import random
import threading
from collections import Counter
from dataclasses import dataclass, field

from cuda.bindings.driver import CUdevice_attribute, CUpointer_attribute, CUresult

from . import library, ptx, scheduler
from .memory import Memory
from .streams import LEGACY, Streams

_CONTEXT = 0x10
# Nothing waits for this stream but a synchronisation of the whole context.
_IDLE_STREAM = 0x20
_ATTRIBUTES = {
    CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: 9,
    CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: 1,
    CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: 1024,
    CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: 1,
    CUdevice_attribute.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: 4096,
}


def install():
    """Make a new `Driver` this process's `libcuda`."""
    from numba.cuda.codegen import CUDACodeLibrary
    from numba.cuda.cudadrv.driver import driver as numba_driver

    driver = Driver()
    library.load({name: driver.entry_point(name) for name in dir(driver) if name.startswith("cu")})
    numba_driver.__init__()  # It looked for the library when it was imported.
    get_cubin = CUDACodeLibrary.get_cubin

    def get_cubin_and_keep_ptx(code, cc=None):
        driver.sources[code._entry_name] = code.get_lto_ptx(cc) if code._lto else code.get_asm_str(cc)
        return get_cubin(code, cc)

    CUDACodeLibrary.get_cubin = get_cubin_and_keep_ptx
    return driver


def _put32(address, value):
    ctypes.c_uint32.from_address(address).value = value


def _put64(address, value):
    ctypes.c_uint64.from_address(address).value = value


def _int(argument):
    """A 32-bit argument, without the junk in the upper half of its register."""
    return argument & 0xFFFFFFFF


@dataclass
class Activity:
    """Driver functions called, and memory instructions executed, each counted by name."""

    calls: Counter = field(default_factory=Counter)
    executed: Counter = field(default_factory=Counter)


class Driver:
    """Methods with the API's names take its arguments, and return None or an error code."""

    def __init__(self):
        self.memory = Memory()
        self.streams = Streams()
        self.streams.create(_IDLE_STREAM, blocking=False)
        self.random = random.Random(0)
        self.activity = Activity()
        self.device_count, self.device_of_memory = 1, 0
        self.errors = []
        self.sources = {}
        self._handles = itertools.count(0x1000, 16)
        self._kernels = {}
        self._events = {}
        self._thread = threading.local()
        self._lock = threading.RLock()

    def entry_point(self, name):
        method = getattr(self, name)
        argument_count = len(inspect.signature(method).parameters)

        def call(*arguments):
            with self._lock:
                self.activity.calls[name] += 1
                try:
                    return int(method(*arguments[:argument_count]) or 0)
                except BaseException as error:  # Nothing can be raised through C.
                    self.errors.append(error)
                    return int(CUresult.CUDA_ERROR_LAUNCH_FAILED)

        return call

    def finish(self):
        """Run all queued work, and raise the first error since the last call."""
        self.entry_point("cuCtxSynchronize")()
        errors, self.errors = self.errors, []
        if errors:
            raise errors[0]

    def _succeed(self):
        pass

    def _new_handle(self, result):
        handle = next(self._handles)
        _put64(result, handle)
        return handle

    def _create(self, result):
        self._new_handle(result)

    def _answer_zero(self, result):
        _put32(result, 0)

    cuInit = cuDevicePrimaryCtxRelease = cuLibraryUnload = cuStreamDestroy = cuEventDestroy = _succeed
    cuMemPoolSetAttribute = cuThreadExchangeStreamCaptureMode = _succeed
    cuLibraryLoadData = cuDeviceGetMemPool = cuEventCreate = _create
    cuDeviceGet = cuKernelGetAttribute = _answer_zero

    # The device and its one context

    def cuDriverGetVersion(self, result):
        _put32(result, 13000)

    def cuGetErrorName(self, error, result):
        _put64(result, ctypes.cast(b"an error in the stand-in driver", ctypes.c_void_p).value)

    cuGetErrorString = cuGetErrorName

    def cuDeviceGetCount(self, result):
        _put32(result, self.device_count)

    def cuDeviceGetName(self, result):
        ctypes.memmove(result, b"stand-in\0", 9)

    def cuDeviceGetUuid(self, result):
        ctypes.memset(result, 0, 16)

    def cuDeviceGetAttribute(self, result, attribute):
        _put32(result, _ATTRIBUTES.get(_int(attribute), 0))

    @property
    def _contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    def cuDevicePrimaryCtxRetain(self, result):
        _put64(result, _CONTEXT)

    def cuCtxGetCurrent(self, result):
        _put64(result, self._contexts[-1] if self._contexts else 0)

    def cuCtxSetCurrent(self, context):
        self._contexts[-1:] = [context] if context else []

    def cuCtxPushCurrent(self, context):
        self._contexts.append(context)

    def cuCtxPopCurrent(self, result):
        _put64(result, self._contexts.pop())

    def cuCtxGetDevice(self, result):
        return self._answer_zero(result) if self._contexts else CUresult.CUDA_ERROR_INVALID_CONTEXT

    def cuCtxSynchronize(self):
        self.streams.finish()

    # Streams and events

    def cuStreamCreate(self, result, non_blocking):
        self.streams.create(self._new_handle(result), blocking=not _int(non_blocking))

    def cuStreamGetCtx(self, stream, result):
        _put64(result, _CONTEXT)

    def cuStreamIsCapturing(self, stream, result):
        _put32(result, 0)

    def cuStreamSynchronize(self, stream):
        self.streams.finish(self.streams.clock(stream))

    def cuEventRecord(self, event, stream):
        self._events[event] = self.streams.clock(stream)

    def cuEventSynchronize(self, event):
        self.streams.finish(self._events[event])

    def cuEventElapsedTime(self, result):
        ctypes.c_float.from_address(result).value = math.nan  # Emulation has no timings to give.

    def cuStreamWaitEvent(self, stream, event):
        self.streams.wait(stream, self._events[event])

    def _submit(self, stream, job):
        if not self._contexts:
            return CUresult.CUDA_ERROR_INVALID_CONTEXT
        return self.streams.submit(stream, job)

    # Memory

    def cuMemGetInfo(self, free, total):
        _put64(free, 1 << 34)
        _put64(total, 1 << 34)

    def cuMemPoolGetAttribute(self, pool, attribute, result):
        _put64(result, 0)

    def cuMemAlloc(self, result, byte_count):
        _put64(result, self.memory.allocate(byte_count))

    cuMemAllocFromPoolAsync = cuMemAlloc

    def cuMemFree(self, address):
        # The garbage collector calls this at any time, even in the middle of a kernel, so it cannot run jobs.
        self.cuMemFreeAsync(address, _IDLE_STREAM)

    def cuMemFreeAsync(self, address, stream):
        self.streams.submit(stream, lambda: self.memory.free(address))

    def cuPointerGetAttribute(self, result, attribute, address):
        if _int(attribute) != CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
            return CUresult.CUDA_ERROR_NOT_SUPPORTED
        return _put32(result, self.device_of_memory)

    def _write(self, address, content, stream):
        def write():
            self.memory.span(address, len(content))[:] = content

        return self._submit(stream, write)

    def cuMemsetD8Async(self, address, byte, count, stream):
        return self._write(address, bytes([byte & 255]) * count, stream)

    def cuMemcpyHtoDAsync(self, address, host, byte_count, stream):
        # The driver stages pageable memory before it returns.
        return self._write(address, ctypes.string_at(host, byte_count), stream)

    def cuMemcpyHtoD(self, address, host, byte_count):
        return self.cuMemcpyHtoDAsync(address, host, byte_count, LEGACY) or self.cuStreamSynchronize(LEGACY)

    def cuMemcpyDtoDAsync(self, target, source, byte_count, stream):
        def copy():
            self.memory.span(target, byte_count)[:] = self.memory.span(source, byte_count)

        return self._submit(stream, copy)

    def cuMemcpyDtoHAsync(self, host, address, byte_count, stream):
        return self._submit(
            stream, lambda: ctypes.memmove(host, bytes(self.memory.span(address, byte_count)), byte_count)
        )

    def cuMemcpyDtoH(self, host, address, byte_count):
        return self.cuMemcpyDtoHAsync(host, address, byte_count, LEGACY) or self.cuStreamSynchronize(LEGACY)

    # Kernels

    def cuLibraryGetKernel(self, result, library_handle, name):
        name = ctypes.string_at(name).decode()
        source = self.sources[name]
        self._kernels[self._new_handle(result)] = functools.cache(lambda: ptx.translate(source, name))

    def cuLaunchKernelEx(self, config, handle, arguments):
        dimensions = (ctypes.c_uint32 * 6).from_address(config)
        grid, block = dimensions[:3], dimensions[3:]
        if 0 in dimensions or block[0] * block[1] * block[2] > 1024 or max(grid[1:]) >= 1 << 16:
            return CUresult.CUDA_ERROR_INVALID_VALUE
        kernel = self._kernels[handle]()
        pointers = (ctypes.c_uint64 * len(kernel.parameter_sizes)).from_address(arguments)
        parameters = [
            int.from_bytes(ctypes.string_at(pointer, size), "little")
            for pointer, size in zip(pointers, kernel.parameter_sizes, strict=True)
        ]
        thread = functools.partial(
            kernel.thread, parameters, self.memory.read, self.memory.write, self.activity.executed
        )

        def start_thread(lane, thread_index, block_index):
            return thread(lane, *thread_index, *block_index, *block, *grid)

        stream = ctypes.c_uint64.from_address(config + 32).value
        return self._submit(stream, lambda: scheduler.run(start_thread, grid, block, self.random))

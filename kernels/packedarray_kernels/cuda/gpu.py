"""One GPU: its context, its pool of memory, and the arrays that its queued work still needs."""

from __future__ import annotations

import collections
import functools
from typing import Any

from .runtime import current_number, driver, require

# isort: split
from cuda.bindings import driver as api
from numba import cuda

# The handle of the legacy default stream, on which all of this back end's work runs.
STREAM = 1
# As many as the largest multiprocessors hold at once.
_THREADS_PER_MULTIPROCESSOR = 2048
_STREAM_OBJECT = api.CUstream(STREAM)  # The bindings would make this anew for each call.


class Gpu:
    """A call runs on its arrays' GPU, and leaves the thread's current one as it was.

    The calls that every operation makes go straight to the bindings, as Numba's wrappers double their cost.
    """

    def __init__(self, number: int) -> None:
        device = cuda.gpus[number]
        self.number, self.context = number, device.get_primary_context()
        self.description = "{}, compute capability {}.{}".format(device.name, *device.compute_capability)
        self.resident_threads: int = device.MULTIPROCESSOR_COUNT * _THREADS_PER_MULTIPROCESSOR
        self._handle = int(self.context.handle)
        self._pool = driver.cuDeviceGetMemPool(number) if device.MEMORY_POOLS_SUPPORTED else None
        if self._pool is not None:  # Otherwise it would give what is free back to the system at every wait.
            threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            driver.cuMemPoolSetAttribute(self._pool, threshold, api.cuuint64_t(2**64 - 1))
        self.held: collections.deque[tuple[Any, object]] = collections.deque()
        self._spare_events: list[Any] = []

    def enter(self) -> bool:
        """Make this GPU current. If that changed anything, `leave` must follow."""
        if int(api.cuCtxGetCurrent()[1] or 0) == self._handle:
            return False
        driver.cuCtxPushCurrent(self._handle)
        return True

    def leave(self) -> None:
        driver.cuCtxPopCurrent()

    def require_current(self) -> None:
        if (current := current_number()) != self.number:
            raise ValueError(
                f"an array on GPU {self.number} cannot be given to a kernel while GPU {current} is current: "
                f"launch it inside `with numba.cuda.gpus[{self.number}]:`, or move the array with to_device"
            )

    def allocate(self, byte_count: int) -> Any:
        """An address from the stream-ordered pool. Numba's own allocator would stall the device to release it."""
        switched = self.enter()
        try:
            if self._pool is None:
                return driver.cuMemAlloc(byte_count)
            status, pointer = api.cuMemAllocFromPoolAsync(byte_count, self._pool, _STREAM_OBJECT)
        finally:
            if switched:
                self.leave()
        if status == api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError(f"GPU {self.number} has no room for {byte_count:,} more bytes: free some arrays first")
        return driver._check_cuda_python_error("cuMemAllocFromPoolAsync", (status, pointer)) if status else pointer

    def free(self, pointer: Any) -> None:
        switched = self.enter()
        if self._pool is None:
            api.cuMemFree(pointer)
        else:
            api.cuMemFreeAsync(pointer, _STREAM_OBJECT)
        if switched:
            self.leave()

    def mark(self, stream: int) -> Any:
        """An event at the end of what a stream holds now. This and the next three need the GPU to be current."""
        try:
            event = self._spare_events.pop()
        except IndexError:
            event = driver.cuEventCreate(api.CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
        driver.cuEventRecord(event, stream)
        return event

    def follow(self, follower: int, leader: int) -> None:
        """Make one stream wait for what another holds now."""
        event = self.mark(leader)
        driver.cuStreamWaitEvent(follower, event, 0)
        self._spare_events.append(event)

    def hold(self, arrays: object) -> None:
        """Keep other libraries' arrays until the queued work is done, or their owners could reuse the memory."""
        self.held.append((self.mark(STREAM), arrays))

    def release_finished(self) -> None:
        while self.held:
            try:  # Taking the entry out first keeps other threads from it.
                entry = self.held.popleft()
            except IndexError:
                return
            if api.cuEventQuery(entry[0])[0] == api.CUresult.CUDA_ERROR_NOT_READY:
                self.held.appendleft(entry)
                return
            self._spare_events.append(entry[0])

    def wait(self, *, for_all_streams: bool = False) -> None:
        switched = self.enter()
        try:
            if for_all_streams:
                driver.cuCtxSynchronize()
            else:
                driver.cuStreamSynchronize(STREAM)
            self.release_finished()
        finally:
            if switched:
                self.leave()


@functools.cache
def gpu_count() -> int:
    require()
    return int(driver.get_device_count())


_GPUS: dict[int, Gpu] = {}


def numbered_gpu(number: int) -> Gpu:
    if not 0 <= number < gpu_count():
        raise ValueError(f"there is no GPU {number}: the last is 'cuda:{gpu_count() - 1}'")
    return _GPUS.get(number) or _GPUS.setdefault(number, Gpu(number))


def gpu_at(pointer: int) -> Gpu:
    """The GPU that has the memory at an address. An empty array may have none, and counts as the current one's."""
    if gpu_count() == 1 or not pointer:
        return numbered_gpu(0 if pointer else current_number())
    ordinal = api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return numbered_gpu(int(driver.cuPointerGetAttribute(ordinal, pointer)))

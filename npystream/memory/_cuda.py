"""Device memory, pinned memory and fences, on CuPy's runtime bindings. No kernel is used."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from npystream.errors import DeviceError
from npystream.memory._devices import load_cupy
from npystream.memory._host import HostAllocator
from npystream.memory._numa import cpus_near, running_on
from npystream.memory._pool import Block, Fence, Lease, Streams

LEGACY_STREAM = 1
PER_THREAD_STREAM = 2
ANY_STREAM = -1
"""In a lease's streams: a consumer whose streams are unknown has used the block."""

_OUT_OF_MEMORY = 2
_NOT_READY = 600


class Gpu:
    """One GPU, as its allocators and its copy stream call it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.index = int(name.removeprefix("cuda:"))
        self.cupy = load_cupy()
        self.runtime = self.cupy.cuda.runtime
        self._events: list[int] = []
        self._closed = False

    @contextmanager
    def calls(self, purpose: str) -> Iterator[Any]:
        """Make this GPU current, and turn CUDA's errors into ours.

        The previous GPU is not restored, because on a new thread that would create a context
        on GPU 0. Code on a caller's thread goes inside ``cupy.cuda.Device`` as well.
        """
        try:
            self.runtime.setDevice(self.index)
            yield self.runtime
        except self.runtime.CUDARuntimeError as error:
            remedy = (
                "lower batch_size, prefetch or the engine's memory caps, or keep fewer batches"
                if error.status == _OUT_OF_MEMORY
                else "an earlier kernel may have faulted; if this recurs, restart the process"
            )
            raise DeviceError(f"{self.name} could not {purpose} ({error}); {remedy}") from error

    def record(self, stream: int) -> int:
        """Record an event on ``stream``. Call inside :meth:`calls`, and recycle the event."""
        try:
            event = self._events.pop()
        except IndexError:
            event = self._new_event()
        try:
            self.runtime.eventRecord(event, stream)
        except BaseException:
            self.recycle(event)
            raise
        return event

    def stock_events(self, count: int) -> None:
        """Make ``count`` spare events now, so that none is made in mid-stream."""
        with self.calls("create events"):
            while len(self._events) < count:
                self._events.append(self._new_event())

    def _new_event(self) -> int:
        # Without the blocking flag, waiting for an event spins a core.
        flags = self.runtime.eventBlockingSync | self.runtime.eventDisableTiming
        return int(self.runtime.eventCreateWithFlags(flags))

    def recycle(self, event: int) -> None:
        """Keep an event that nobody waits for for the next :meth:`record`."""
        if self._closed:
            self.runtime.eventDestroy(event)
        else:
            self._events.append(event)

    def close(self) -> None:
        """Destroy the spare events, as many as CUDA allows."""
        self._closed = True
        events, self._events = self._events, []
        for event in events:
            with suppress(DeviceError), self.calls("destroy its events") as runtime:
                runtime.eventDestroy(event)


def note_stream(lease: Lease, handle: int, owner: object) -> None:
    """Keep the block from reuse until the work on a stream ends. ``owner`` keeps it valid."""
    # The legacy stream is always fenced, and it waits for every per-thread default stream.
    if handle not in (0, LEGACY_STREAM, PER_THREAD_STREAM):
        lease.streams.setdefault(handle, owner)


class _StreamFence:
    def __init__(self, gpu: Gpu, streams: Streams) -> None:
        self._gpu = gpu
        self._events: list[int] = []
        with gpu.calls("fence a released batch"), self._giving_up():
            for handle in (LEGACY_STREAM, *streams):
                self._events.append(gpu.record(handle))
        self._lock = threading.Lock()  # an event must not be recycled under a waiter

    def passed(self) -> bool:
        if not self._lock.acquire(blocking=False):
            return False
        try:
            with self._gpu.calls("check on a released batch") as runtime, self._giving_up():
                while self._events:
                    # CuPy's Event.done would take a failure for "not yet".
                    status = runtime.eventQuery(self._events[-1])
                    if status == _NOT_READY:
                        return False
                    if status:
                        raise runtime.CUDARuntimeError(status)
                    self._gpu.recycle(self._events.pop())
            return True
        finally:
            self._lock.release()

    def wait(self) -> None:
        with self._lock, self._gpu.calls("wait for work on a released batch") as runtime:
            for event in self._events:
                runtime.eventSynchronize(event)

    @contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            while self._events:
                self._gpu.recycle(self._events.pop())
            raise


class _DeviceFence:
    """Passes once everything queued on the GPU so far has run, on whatever stream."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._failure: DeviceError | None = None
        self._done = threading.Event()

    def run(self) -> None:
        try:
            with self._gpu.calls("wait for work on a released batch") as runtime:
                runtime.deviceSynchronize()
        except DeviceError as error:
            self._failure = error
        finally:
            self._done.set()

    def passed(self) -> bool:
        done = self._done.is_set()
        if self._failure is not None:
            raise self._failure
        return done

    def wait(self) -> None:
        self._done.wait()


class DeviceAllocator:
    """Blocks on one GPU. They bypass CuPy's pool, which reuses memory without any fence."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.device = gpu.name

    def allocate(self, size: int) -> Block:
        with self.gpu.calls(f"allocate {size:,} bytes") as runtime:
            try:
                return Block(runtime.malloc(size), size)
            except runtime.CUDARuntimeError as error:
                cache = self.gpu.cupy.get_default_memory_pool()
                if error.status != _OUT_OF_MEMORY or not cache.free_bytes():
                    raise
            cache.free_all_blocks()
            return Block(runtime.malloc(size), size)

    def free(self, block: Block) -> None:
        with self.gpu.calls("free memory") as runtime:
            runtime.free(block.address)

    def fence(self, streams: Streams) -> Fence:
        if ANY_STREAM not in streams:
            with suppress(DeviceError):  # such as a stream of another GPU
                return _StreamFence(self.gpu, streams)
        fence = _DeviceFence(self.gpu)
        try:
            threading.Thread(target=fence.run, name="npystream-fence", daemon=True).start()
        except RuntimeError:  # no thread to be had
            fence.run()
        return fence

    def wrap(self, lease: Lease, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        cupy, block = self.gpu.cupy, lease.block
        memory = cupy.cuda.UnownedMemory(block.address, block.size, lease, self.gpu.index)
        # Unlike CuPy's allocating calls, this takes every dtype.
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, offset))

    def note_current_stream(self, lease: Lease) -> None:
        """Fence the block on the calling thread's CuPy stream as well."""
        stream = self.gpu.cupy.cuda.get_current_stream(self.gpu.index)
        note_stream(lease, stream.ptr, stream)


class PinnedAllocator(HostAllocator):
    """Page-locked host blocks. CuPy's pinned pool has no cap and rounds up to powers of two."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._near: frozenset[int] = frozenset()
        with suppress(DeviceError), gpu.calls("tell its PCI address") as runtime:
            self._near = cpus_near(runtime.deviceGetPCIBusId(gpu.index))

    def allocate(self, size: int) -> Block:
        purpose = f"pin {size:,} bytes of host memory"
        with self._gpu.calls(purpose) as runtime, running_on(self._near):
            address = runtime.hostAlloc(size, runtime.hostAllocPortable)
        memory = (ctypes.c_uint8 * size).from_address(address)
        return Block(address, size, np.ctypeslib.as_array(memory))

    def free(self, block: Block) -> None:
        block.host = None
        with self._gpu.calls("free pinned memory") as runtime:
            runtime.freeHost(block.address)

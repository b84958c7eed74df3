"""How bytes that the host writes reach a batch's block."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import NamedTuple, Protocol

from npystream._trace import traced
from npystream.errors import DeviceError
from npystream.memory._cuda import DeviceAllocator, Gpu, PinnedAllocator
from npystream.memory._host import HostAllocator
from npystream.memory._pool import ALIGNMENT, Bytes, Lease, Pool

Write = Callable[[list[Bytes]], None]
Done = Callable[[BaseException | None], None]
Room = Callable[[], int]

_EVENTS_PER_WORKER = 4
"""One for its copy, and the rest for the fences of the blocks that it keeps in circulation."""


class Span(NamedTuple):
    """A range of bytes in a leased block."""

    lease: Lease
    start: int
    stop: int


class Transport(Protocol):
    """A device's memory, and the way into it."""

    name: str
    blocks: Pool
    """Where batches live."""
    scratch: Pool
    """Host memory for bytes that have to be rearranged."""

    def fill(self, spans: Sequence[Span], write: Write, done: Done, *, stock: int) -> None:
        """Have ``write`` fill one host window per span, and move the bytes to the spans.

        Either this raises, or ``done`` is called once, on any thread, when the bytes are in place
        or have failed to get there. ``stock`` is how many such calls will overlap.
        """

    def unused(self) -> tuple[int, int]:
        """Return the bytes kept for reuse, on the host and on the device."""

    def close(self, patience: float) -> bool:
        """Free all memory that is not leased, once the bytes under way have arrived.

        Return ``False`` if they have not after ``patience`` seconds; the freeing then comes later.
        """


class HostTransport:
    """On the CPU the window is the batch itself."""

    name = "host"

    def __init__(self, room: Room) -> None:
        self.blocks = self.scratch = Pool(HostAllocator(), room)

    def fill(self, spans: Sequence[Span], write: Write, done: Done, *, stock: int) -> None:
        write([_host(lease)[start:stop] for lease, start, stop in spans])
        done(None)

    def unused(self) -> tuple[int, int]:
        return self.blocks.unused, 0

    def close(self, patience: float) -> bool:
        self.blocks.close()
        return True


class _Copy(NamedTuple):
    event: int
    leases: list[Lease]
    done: Done


_abandoned: list[list[Lease]] = []
"""Memory that a copy may still touch, since CUDA failed before saying that it had ended."""


class PinnedTransport:
    """Reads land in a pinned slot, and one non-blocking stream copies them to the GPU.

    The writer queues its copy and goes on reading. A thread of this class waits for each copy's
    event, and holds the slot and the blocks until then.
    """

    name = "pinned"

    def __init__(
        self, device: str, *, host_room: Room, device_room: Room, depth: int, on_failure: Done
    ) -> None:
        self._on_failure = on_failure
        self._gpu = gpu = Gpu(device)
        self.blocks = Pool(DeviceAllocator(gpu), device_room)
        self._slots = Pool(PinnedAllocator(gpu), lambda: host_room() - self.scratch.unused)
        self.scratch: Pool = Pool(HostAllocator(), lambda: host_room() - self._slots.unused)
        self._depth = depth
        self._turns = threading.Semaphore(depth)
        self._copies: SimpleQueue[_Copy | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False
        self._drained = threading.Event()
        with gpu.calls("create the copy stream") as runtime:
            self._stream = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
        self._thread = threading.Thread(target=self._watch, name="npystream-copies", daemon=True)
        try:
            gpu.stock_events(_EVENTS_PER_WORKER * (depth + 4))
            self._thread.start()
        except BaseException:
            self._destroy_stream()
            raise

    def fill(self, spans: Sequence[Span], write: Write, done: Done, *, stock: int) -> None:
        starts, size = [], 0
        for span in spans:
            starts.append(size)
            size += -(-(span.stop - span.start) // ALIGNMENT) * ALIGNMENT
        slot = self._slots.acquire(size, stock=min(stock, 2 * self._depth + 1))
        host = _host(slot)
        write([host[at : at + s.stop - s.start] for at, s in zip(starts, spans, strict=True)])
        leases = [slot, *(span.lease for span in spans)]
        self._turns.acquire()  # a slow link holds the readers back, instead of pinning more
        try:
            with self._lock:
                if self._closed:
                    raise DeviceError("the engine was closed during a read")
                event = self._queue(slot, starts, spans, leases)
                self._copies.put(_Copy(event, leases, done))
        except BaseException:
            self._turns.release()
            raise

    def unused(self) -> tuple[int, int]:
        return self._slots.unused + self.scratch.unused, self.blocks.unused

    def close(self, patience: float) -> bool:
        with self._lock:
            self._closed = True
            self._copies.put(None)
        if drained := self._drained.wait(patience):
            self._thread.join()
        return drained

    def _queue(
        self, slot: Lease, starts: list[int], spans: Sequence[Span], leases: list[Lease]
    ) -> int:
        try:
            with self._gpu.calls("copy a batch") as runtime:
                for at, (lease, start, stop) in zip(starts, spans, strict=True):
                    target, source = lease.block.address + start, slot.block.address + at
                    kind = runtime.memcpyHostToDevice
                    runtime.memcpyAsync(target, source, stop - start, kind, self._stream)
                return self._gpu.record(self._stream)
        except DeviceError:
            self._settle(leases)
            raise

    def _watch(self) -> None:
        while True:
            try:
                if not self._finish(self._copies.get()):
                    break
            except BaseException as error:  # no waiter may be left behind
                self._on_failure(error)
        self._drained.set()
        for pool in (self.blocks, self._slots, self.scratch):
            pool.close()
        self._destroy_stream()

    def _finish(self, copy: _Copy | None) -> bool:
        if copy is None:
            return False
        failure = None
        try:
            self._await_copy(copy.event)
        except Exception as error:
            self._settle(copy.leases[:])
            failure = error
        copy.leases.clear()
        self._turns.release()
        copy.done(failure)
        return True

    @traced("copy")
    def _await_copy(self, event: int) -> None:
        with self._gpu.calls("finish copying a batch") as runtime:
            try:
                runtime.eventSynchronize(event)
            finally:
                self._gpu.recycle(event)

    def _settle(self, leases: list[Lease]) -> None:
        """After a failure, let go of ``leases`` only if their copy is known to have ended."""
        try:
            with self._gpu.calls("finish copying a batch") as runtime:
                runtime.streamSynchronize(self._stream)
        except DeviceError:
            _abandoned.append(leases)

    def _destroy_stream(self) -> None:
        with suppress(DeviceError), self._gpu.calls("destroy the copy stream") as runtime:
            runtime.streamDestroy(self._stream)
        self._gpu.close()


def _host(lease: Lease) -> Bytes:
    host = lease.block.host
    assert host is not None
    return host

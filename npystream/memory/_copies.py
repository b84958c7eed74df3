"""A stream that copies to or from a GPU, and the thread that waits for those copies.

There is no lock: CUDA orders the calls of several threads, and each copy's event is recorded after
it by the same thread. The stream has a fixed number of events, and taking one is the permission to
queue a copy. So a slow link holds the readers back, and a thread that holds them all knows that
nobody uses the stream.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

from npystream._threads import OwnThread
from npystream._trace import traced
from npystream.errors import DeviceError
from npystream.memory._gpu import Gpu, mark_private_thread
from npystream.memory._pool import Lease

Done = Callable[[BaseException | None], None]
Move = tuple[int, int, int]
"""A target address, a source address and a size."""
_Copy = tuple[int, list[Lease], Done, BaseException | None]
"""The event, what holds both ends, whom to tell, and why queueing failed, if it did."""

_abandoned: list[list[Lease]] = []
"""Memory that a copy may still touch, since CUDA failed before saying that it had ended."""


class CopyStream:
    """One non-blocking stream, with at most ``depth`` copies queued.

    Args:
        on_failure: Is told of an error that belongs to no copy.
        on_end: Runs on the stream's thread, once it is closed and its last copy has ended.
    """

    def __init__(self, gpu: Gpu, depth: int, *, on_failure: Done, on_end: Callable[[], None]):
        self._gpu, self._depth = gpu, depth
        self._on_failure, self._on_end = on_failure, on_end
        self._events: SimpleQueue[int | None] = SimpleQueue()
        self._copies: SimpleQueue[_Copy | None] = SimpleQueue()
        self._drained = False
        self._thread = OwnThread("copies", self._watch)
        with gpu.calls("create the copy stream") as runtime:
            self.handle: int = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
            for _ in range(depth):
                self._events.put(gpu.event())
        try:
            self._thread.start()
        except BaseException:
            self._drain()
            raise

    def queue(
        self,
        moves: Sequence[Move],
        kind: int,
        leases: list[Lease],
        done: Done,
        after: Sequence[int] = (),
    ) -> None:
        """Queue copies behind the events ``after``, and hold ``leases`` until they end.

        Then ``done`` is called, once.

        Raises:
            DeviceError: The stream is closed. Any other failure goes to ``done``.
        """
        event, failure = self._events.get(), None
        if event is None:
            self._events.put(None)
            raise DeviceError("the engine was closed during a copy")
        try:
            with self._gpu.calls("copy a batch") as runtime:
                for earlier in after:
                    runtime.streamWaitEvent(self.handle, earlier)
                for target, source, size in moves:
                    runtime.memcpyAsync(target, source, size, kind, self.handle)
                runtime.eventRecord(event, self.handle)
        except Exception as error:
            failure = error
        self._copies.put((event, leases, done, failure))
        del failure  # whose traceback holds this frame

    def close(self, patience: float) -> bool:
        """End the thread, and say whether the copies have ended within ``patience`` seconds."""
        self._copies.put(None)
        self._thread.join(patience)  # freeing waits for every kernel, which may never end
        return self._drained

    def _watch(self) -> None:
        mark_private_thread()
        while self._finish_next():
            pass
        self._drain()
        self._on_end()

    def _finish_next(self) -> bool:
        """Wait for the oldest copy and publish it. Return false on the order to close."""
        backlog = not self._copies.empty()
        if (copy := self._copies.get()) is None:
            return False
        event, leases, done, failure = copy
        try:
            if failure is None:
                self._await_copy(event, backlog)
        except Exception as error:
            failure = error
        if failure is not None:
            self._settle(leases[:])
        leases.clear()
        self._events.put(event)
        try:
            done(failure)
        except BaseException as error:  # no waiter may be left behind
            self._on_failure(error)
        del copy, failure
        return True

    @traced("copy")
    def _await_copy(self, event: int, backlog: bool) -> None:
        with self._gpu.calls("finish copying a batch") as runtime:
            # A copy that waited its turn has often ended, and asking keeps the GIL.
            if not (backlog and self._gpu.has_passed(event)):
                runtime.eventSynchronize(event)

    def _settle(self, leases: list[Lease]) -> None:
        """After a failure, let go of ``leases`` only if their copy is known to have ended."""
        try:
            with self._gpu.calls("finish copying a batch") as runtime:
                runtime.streamSynchronize(self.handle)
        except DeviceError:
            _abandoned.append(leases)

    def _drain(self) -> None:
        """Take every event, finishing the copies that hold them, and destroy the stream."""
        events: list[int] = []
        while len(events) < self._depth:
            try:
                event = self._events.get_nowait()
            except Empty:
                self._finish_next()
            else:
                assert event is not None
                events.append(event)
        self._events.put(None)
        self._drained = True
        with suppress(DeviceError), self._gpu.calls("destroy the copy stream") as runtime:
            for event in events:
                self._gpu.recycle(event)
            runtime.streamDestroy(self.handle)

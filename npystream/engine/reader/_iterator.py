"""The caller's side of a pass, which only waits and takes."""

import os
from collections.abc import Callable
from time import perf_counter
from typing import Any, Generic, Self, TypeVar

from npystream._kept_errors import copy_of
from npystream._trace import note
from npystream.engine.reader._pass import Exhausted, Pass
from npystream.engine.scheduling._promise import (
    TURN,
    Promise,
    Wake,
    checkpoint,
    task_alarm,
    thread_alarm,
)
from npystream.engine.scheduling._stats import batches_of
from npystream.errors import ClosedError
from npystream.memory._cuda import DeviceAllocator

T = TypeVar("T")


class BatchIterator(Generic[T]):
    """One pass over a reader, for ``async for`` and ``for``.

    A cancelled ``anext`` loses nothing: the next call gives that batch. After an error, every
    call raises it again. Dropping the iterator stops the pass.
    """

    _pass: Pass | None = None

    def __init__(
        self,
        opening: Promise[Any],
        begin: Callable[[], Pass],
        check: Callable[[], None],
        count: Callable[[Pass], None],
    ) -> None:
        """``begin`` makes the pass once ``opening`` is done; ``count`` makes the pass count."""
        self._begin, self._check, self._count = begin, check, count
        self._opening: Promise[Any] = Promise()  # other passes share `opening`
        self._opening.follow(opening)
        self._process = os.getpid()
        self._closed = self._busy = self._delivered = False
        self._turn_due = 0.0
        self._note_stream: Callable[[Any], None] | None = None
        if self._opening.done and self._opening.error is None:
            self._start()

    def __aiter__(self) -> Self:
        return self

    def __iter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if self._busy:
            raise _overlap()
        self._busy = True
        try:
            # Yield before taking, never after: a batch once taken must reach the caller.
            if perf_counter() > self._turn_due:
                await checkpoint()
                self._turn_due = perf_counter() + TURN
            if self._pass is None:
                self._check_process()
                await self._opening.wait()
            while (batch := self._take(None)) is None:
                wake, sleep = task_alarm()
                if (batch := self._take(wake)) is not None:
                    break
                began = perf_counter()
                try:
                    await sleep()
                finally:
                    self._turn_due = self._waited(began) + TURN
        except Exhausted:
            self._finish()
            raise StopAsyncIteration from None
        finally:
            self._busy = False
        return batch

    def __next__(self) -> T:
        if self._busy:
            raise _overlap()
        self._busy = True
        try:
            while (batch := self._take(None)) is None:
                wake, sleep = thread_alarm()
                if (batch := self._take(wake)) is not None:
                    break
                began = perf_counter()
                sleep(-1)
                self._waited(began)
        except Exhausted:
            self._finish()
            raise StopIteration from None
        finally:
            self._busy = False
        return batch

    def close(self) -> None:
        """Stop the pass now, instead of when the iterator is dropped."""
        self._closed = True
        self._opening.fail(_closed())
        if self._pass is not None:
            self._pass.close(_closed())

    async def aclose(self) -> None:
        """The same as :meth:`close`, which never blocks."""
        self.close()

    def __del__(self) -> None:
        current = self._pass
        if current is not None and not current.drained.done:
            current.abandon(_closed())

    def _check_process(self) -> None:
        if self._process != os.getpid():
            raise ClosedError(
                "this pass was begun before the process was forked, and its threads did not come "
                "along; iterate over the reader again"
            )

    def _start(self) -> Pass:
        self._check_process()
        self._opening.result()
        if self._closed:
            raise _closed()
        self._check()
        self._pass = current = self._begin()
        try:
            allocator = current.transport.blocks.allocator
            if isinstance(allocator, DeviceAllocator):
                self._note_stream = allocator.note_current_stream
            self._check()  # another thread may have closed it before it had this pass
            current.start()
        except BaseException as error:
            current.stop(copy_of(error) if isinstance(error, ClosedError) else _closed())
            raise
        return current

    def _take(self, wake: Wake | None) -> T | None:
        current = self._pass or self._start()
        if current.core.forked:
            current.core.check()
        queue = current.queue
        batch: Any = queue.popleft() if len(queue) > 1 else current.take(wake)
        if batch is not None:
            if self._note_stream is not None:
                for one in batches_of(batch):
                    self._note_stream(one._lease)
            if not self._delivered:
                self._delivered = True
                self._count(current)
        return batch  # type: ignore[no-any-return]

    def _finish(self) -> None:
        """Count a pass that had no batch for this rank, or it would fall an epoch behind."""
        if not self._delivered and self._pass is not None:
            self._delivered = True
            self._count(self._pass)

    def _waited(self, began: float) -> float:
        assert self._pass is not None
        now = perf_counter()
        self._pass.tally.consumer_wait += now - began
        note("wait", began, now)
        return now


def _closed() -> ClosedError:
    return ClosedError("this pass over the reader was closed; iterate over the reader again")


def _overlap() -> RuntimeError:
    return RuntimeError(
        "another task or thread is already waiting on this iterator; take batches in one place "
        "and hand them on, or give each consumer a reader of its own"
    )

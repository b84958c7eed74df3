"""A feed's items, and the callers that wait for a place among them.

An item keeps its place until its batch has been taken. The lock is taken inside the scheduler's,
never around it.

A place has a size: 1 if all items have one shape, and otherwise the item's bytes, but at most the
whole feed's, so that any item fits in an empty feed. Places are given in order of arrival, so no
kind or size of item is starved. Only a stream that has had its turn to begin, and has since been
received, goes first. Nobody waits while holding a place.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import Iterable
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from npystream._typing import Bytes, Shape
from npystream.engine.reader._feed_schema import FeedSchema
from npystream.engine.scheduling._engine import Engine
from npystream.engine.scheduling._promise import Promise
from npystream.errors import ClosedError

if TYPE_CHECKING:
    from npystream.engine.reader._feed_pass import FeedPass


class Entry(NamedTuple):
    """An item that has been read, checked and cast."""

    sample: Bytes
    shape: Shape
    tag: Any
    number: int
    arrival: float
    size: int
    """That of its place."""


class FeedQueue:
    """The entries in order, and the free room. Safe on any thread."""

    def __init__(self, schema: FeedSchema, capacity: int, max_wait: float) -> None:
        self.schema, self.capacity, self.max_wait = schema, capacity, max_wait
        unit = 1 if schema.varies else max(schema.nbytes(schema.least), 1)
        self.room = max(capacity // unit, 1)
        """The size of all places together."""
        self.typical = 1
        """The size of recent places, which a stream takes until its own is known."""
        self.closed = False
        self.engine: Engine | None = None
        self.consumer: FeedPass | None = None
        self._lock = threading.RLock()
        self._entries: deque[Entry] = deque()
        self._free, self._count = self.room, 0
        self._waiting: tuple[OrderedDict[Promise[None], int], ...] = OrderedDict(), OrderedDict()
        """Streams that have been received, which go first; and all other items. With sizes."""

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, position: int) -> Entry:
        """Return an entry, counting from the oldest. Only the consumer can remove it."""
        return self._entries[position]

    @property
    def full(self) -> bool:
        """Whether the next item has to wait."""
        return not self._free or any(self._waiting)

    def size_for(self, nbytes: int) -> int:
        """Return the size of an item's place, if items differ in shape."""
        return min(max(nbytes, 1), self.room)

    def pop(self, count: int) -> list[Entry]:
        """Remove the oldest entries. They keep their places until :meth:`release`."""
        with self._lock:
            return [self._entries.popleft() for _ in range(count)]

    def restore(self, entries: Iterable[Entry]) -> None:
        """Put back, in order, what :meth:`pop` returned."""
        with self._lock:
            self._entries.extendleft(reversed([*entries]))

    def release(self, entries: Iterable[Entry]) -> None:
        """Free the places of what :meth:`pop` returned."""
        self._give(sum([entry.size for entry in entries]))

    def _give(self, size: int) -> None:
        """Add free room, and give places to those who wait, in order."""
        with self._lock:
            self._free += size
            for waiting in self._waiting:
                while waiting:
                    if next(iter(waiting.values())) > self._free:
                        return
                    turn, size = waiting.popitem(last=False)
                    self._free -= size
                    turn.keep(None)

    def check_open(self) -> None:
        """Raise :class:`ClosedError` if no more items are taken."""
        if self.closed:
            raise _closed()

    def close(self) -> None:
        """Refuse further items, and those that wait."""
        with self._lock:
            self.closed = True
            turns = [turn for waiting in self._waiting for turn in waiting]
        for turn in turns:
            turn.fail(_closed())
        if consumer := self.consumer:
            consumer.look_again()


class Place:
    """One caller's claim on a queue, which holds no place at first."""

    def __init__(self, queue: FeedQueue) -> None:
        self._queue = queue
        self._held = 0
        self._expires = self._left = False
        self._line = queue._waiting[1]

    def go_first(self) -> None:
        """Note that the item is a stream that has been received, and so holds memory."""
        self._line = self._queue._waiting[0]

    def leave(self) -> None:
        """Give the place up for good, unless an item occupies it."""
        with self._queue._lock:
            self._left = True
            self._drop()

    def take_nowait(self, size: int, *, stream: bool = False) -> bool:
        """Hold a place of ``size`` instead of any other, if that means no waiting. Say if so."""
        queue = self._queue
        with queue._lock:
            behind = not self._held and (queue._waiting[0] or self._line)
            if self._left or behind or size > queue._free + self._held:
                return False
            spare, self._held, self._expires = self._held - size, size, stream
            if spare:
                queue._give(spare)
        return True

    async def take(self, size: int, closing: Promise[None], *, stream: bool = False) -> bool:
        """Hold a place of ``size``, unless ``closing`` fails first. Say if that meant waiting."""
        queue, turn = self._queue, Promise[None]()
        with queue._lock:
            queue.check_open()
            if self.take_nowait(size, stream=stream):
                return False
            self._expires = stream
            self._line[turn] = size
            self._drop()
        try:
            if queue.schema.varies and (consumer := queue.consumer):
                consumer.look_again()  # its next batch cannot grow any more
            turn.follow(closing)
            await turn.wait()
            turn.result()
        finally:
            turn.keep(None)  # so that `closing` forgets it
            with queue._lock:  # a place may have come just as the caller left
                self._held = size - self._line.pop(turn, 0)
                if not self._held:
                    queue._give(0)  # those behind it may fit
        return True

    def expire(self) -> None:
        """Give the place up, if it was taken for a stream that has still not all come."""
        with self._queue._lock:
            if self._expires:
                self._drop()

    def _drop(self) -> None:
        if self._held:
            size, self._held = self._held, 0
            self._queue._give(size)

    def occupy(self, sample: Bytes, shape: Shape, tag: Any) -> None:
        """Queue an item in the place."""
        queue = self._queue
        with queue._lock:
            queue.check_open()
            queue._entries.append(Entry(sample, shape, tag, queue._count, monotonic(), self._held))
            queue._count += 1
            queue.typical += (self._held - queue.typical) // min(queue._count, 8)
            self._held = 0
        if consumer := queue.consumer:
            consumer.look_again()


def _closed() -> ClosedError:
    return ClosedError("the feed is closed, and takes no more items")

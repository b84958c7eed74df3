"""The engine's own asyncio loop, and the workers that it keeps.

Invariants:

* ``lock`` guards every lane, the budgets and the worker counts. Nothing blocks while holding it,
  so a caller's event loop may take it. Finalizers may not: they :meth:`~Scheduler.post` instead.
* Whoever makes a lane ready calls :meth:`~Scheduler.notify` for it before letting go of the lock.
  No lane's caller depends on another lane; prefetch that does is asked again in its turn.
* A free worker asks the lanes in turn for work, so that a job costs no trip through the loop.
  The loop does all that cannot wait for a free worker: messages, deadlines, threads, shutdown.
  It also runs the workers' remote requests, and wakes those workers when it ends.
* Work, once taken, runs to its end on a private thread. No caller's cancellation reaches it.
* Every lane is stopped when the scheduler ends, for whatever reason, so no waiter is left behind.
"""

import asyncio
import functools
import logging
import math
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import closing, suppress
from queue import SimpleQueue
from typing import Protocol

import anyio

from npystream._threads import OwnThread, on_own_thread
from npystream.engine.scheduling._promise import Promise
from npystream.errors import ClosedError
from npystream.io.storage._stores import Bridge, storage_seconds
from npystream.memory._gpu import mark_private_thread

Work = Callable[[], object]

GRACE = 1.0
"""Seconds for which closing waits for reads under way, before it sets their buffers aside."""

_TICK = 0.1
_QUIET_TICKS = 20
_STUCK = 0.3
_RESTING_ASKED = 2
_LANES_PER_TICK = 32
_MAX_REPLACEMENTS = 32
_MAX_EXTRA = 14
_BLOCKING_LASTS = 1.0
"""Seconds for which extra workers stay after the last work that mostly waited for storage."""

_log = logging.getLogger("npystream")


class Lane(Protocol):
    """A source of work, such as a reader's pass, a thread's loads or the writes."""

    def ready(self) -> bool:
        """Say whether there is work that may start now. The lock is held."""

    def take_work(self) -> Work:
        """Hand over that work. The lock is held."""

    def backlog(self) -> int:
        """Count the work that waits for a worker or for memory. The lock is held."""

    def shed(self) -> None:
        """Give up memory that is beyond this lane's share. The lock is held."""

    def drop_prefetch(self) -> bool:
        """Give up all that nobody waits for. Say if memory may come back. The lock is held."""

    def stop(self, error: BaseException) -> None:
        """End the lane, and give ``error`` to its waiters. The lock is not held."""


class Scheduler:
    """Runs the work of many lanes, fairly, on ``threads`` workers.

    An ``elastic`` one has more of them while reads spend most of their time asleep.
    """

    def __init__(self, threads: int, *, elastic: bool = False) -> None:
        self._elastic = elastic
        self._blocked_at = -math.inf
        self.lock = threading.RLock()  # never re-entered; it is an RLock to know its owner
        self.threads = threads
        self._process = os.getpid()
        self._lanes: OrderedDict[Lane, None] = OrderedDict()
        """All of them, in the order in which the ticks come to them."""
        self._active: OrderedDict[Lane, None] = OrderedDict()
        self._resting: OrderedDict[Lane, None] = OrderedDict()
        """The lanes that had no work when they were last asked."""
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._idle = 0
        self._idle_since = time.monotonic()
        self._workers: dict[threading.Thread, float] = {}
        """When each worker began its present work; infinity while it has none."""
        self._timers: dict[object, Work] = {}
        self._surplus = 0
        self._watching = True
        self._ending: BaseException | None = None
        self._send: Callable[[Work], object] | None = None

    def serve(self, started: Promise[None]) -> float:
        """Run on this thread until :meth:`end`, then stop the lanes and join the workers.

        Return the time by which closing is to have ended.
        """
        try:
            anyio.run(self._serve, started)
        except BaseException as error:
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            self.end(error)
            started.fail(error)
        self._send = lambda _: None  # lets go of unread messages, which may hold files
        with self.lock:
            lanes, workers = self.lanes, list(self._workers)
        for lane in lanes:
            lane.stop(self._ended())
        for call in list(self._timers.values()):
            call()
        for _ in workers:
            self._wakeups.put(None)
        deadline = time.monotonic() + GRACE
        for worker in workers:
            worker.join(max(deadline - time.monotonic(), 0))
        if stuck := sum(worker.is_alive() for worker in workers):
            _log.warning("closed with %d reads still under way; their buffers are set aside", stuck)
        return deadline

    def end(self, cause: BaseException | None = None) -> None:
        """Start no more work, and make :meth:`serve` return. Safe in a finalizer."""
        if self._ending is None:
            self._ending = cause or ClosedError("the engine is closed; make a new Engine")
        self.post(lambda: None)

    def post(self, message: Work) -> None:
        """Call ``message`` on the loop, unless that has ended. Safe in a finalizer."""
        if self._send is not None and self._process == os.getpid():
            with suppress(RuntimeError):
                self._send(message)

    def call_later(self, seconds: float, message: Work) -> None:
        """Call ``message`` once, after ``seconds`` or as soon as the scheduler has ended."""
        key = object()

        def call() -> None:
            if self._timers.pop(key, None):
                message()

        def arm() -> None:
            asyncio.get_running_loop().call_later(seconds, call)

        self._timers[key] = call
        self.post(arm)
        if self.ended:
            call()

    @property
    def interrupted(self) -> bool:
        """Whether the caller has broken into the engine's own code, and must not lock or wait.

        A collected generator can call ``close`` on any thread at any point, as can a signal.
        """
        owned: bool = self.lock._is_owned()  # type: ignore[attr-defined]
        return owned or on_own_thread()

    @property
    def ended(self) -> bool:
        """Whether the scheduler was closed or has failed."""
        return self._ending is not None

    @property
    def lanes(self) -> list[Lane]:
        """All the lanes. The lock is held."""
        return [*self._lanes]

    @property
    def lane_count(self) -> int:
        """How many lanes share the engine just now."""
        return len(self._lanes)

    def idle_seconds(self) -> float:
        """Return how long the engine has had no lane."""
        return 0.0 if self.lane_count else time.monotonic() - self._idle_since

    def drop_prefetch(self) -> bool:
        """Have every lane give up what nobody waits for. Say whether memory may come back."""
        with self.lock:
            return any([lane.drop_prefetch() for lane in self.lanes])  # noqa: C419 - all of them

    def backlog(self) -> int:
        """Count the work that waits, over all lanes. The lock is held."""
        return sum(lane.backlog() for lane in self.lanes)

    def check(self) -> None:
        """Raise :class:`ClosedError` if the scheduler has ended."""
        if self.ended:
            raise self._ended()

    def locked(self, action: Work) -> None:
        """Call ``action`` under the lock: now, or on the loop if this thread has broken into it."""
        if self.lock._is_owned():  # type: ignore[attr-defined]
            self.post(lambda: self.locked(action))
        elif self._process == os.getpid():
            with self.lock:
                action()

    def add(self, lane: Lane) -> None:
        """Start serving ``lane``, first in line. The lock is held."""
        self.check()
        self._lanes[lane] = self._active[lane] = None
        self._active.move_to_end(lane, last=False)
        self.notify()

    def remove(self, lane: Lane) -> None:
        """Stop serving ``lane``. The lock is held."""
        for lanes in (self._active, self._resting, self._lanes):
            if lane in lanes:
                self._idle_since = time.monotonic()
                del lanes[lane]

    def notify(self, lane: Lane | None = None) -> None:
        """Wake a worker if one is idle and there is work, as in ``lane``. The lock is held."""
        if lane is not None and lane in self._resting:
            del self._resting[lane]
            self._active[lane] = None
        if self._idle and self._ready_lane() is not None:
            self._idle -= 1
            self._wakeups.put(None)

    def discard(self, garbage: object) -> None:
        """Drop a reference on the loop, since ``garbage`` may have files to close.

        The loop waits for the lock first, so a caller that holds it never drops the last one.
        """
        self.post(functools.partial(self.locked, functools.partial(id, garbage)))

    def _ready_lane(self) -> Lane | None:
        """Return the next lane with work. The time taken does not grow with the resting lanes."""
        active, resting = self._active, self._resting
        for _ in range(min(len(resting), _RESTING_ASKED)):  # memory may have come back
            active[resting.popitem(last=False)[0]] = None
        while active:
            if (lane := next(iter(active))).ready():
                return lane
            del active[lane]
            resting[lane] = None
        return None

    def _ended(self) -> ClosedError:
        if isinstance(self._ending, ClosedError):
            return ClosedError(*self._ending.args)
        error = ClosedError(f"the engine has failed ({self._ending!r}); make a new Engine")
        error.__cause__ = self._ending
        return error

    async def _serve(self, started: Promise[None]) -> None:
        loop = asyncio.get_running_loop()
        outbox, mailbox = anyio.create_memory_object_stream[Work](math.inf)
        self._activity = anyio.Event()

        def deliver(message: Work) -> None:
            with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                outbox.send_nowait(message)

        self._bridge = Bridge()
        with outbox, mailbox, closing(self._bridge):
            self._send = lambda message: loop.call_soon_threadsafe(deliver, message)
            for _ in range(self.threads):
                self._add_worker()
            started.keep(None)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._supervise)
                while self._ending is None:
                    (await mailbox.receive())()
                tasks.cancel_scope.cancel()

    async def _supervise(self) -> None:
        """Even out the lanes' memory, and replace workers that are stuck in a read.

        A tick sees to a few lanes, in turn. Ticks pause only after a whole round with no work.
        """
        quiet = 0
        while True:
            await anyio.sleep(_TICK)
            with self.lock:
                for _ in range(min(self.lane_count, _LANES_PER_TICK)):
                    self._lanes.move_to_end(lane := next(iter(self._lanes)))
                    lane.shed()
                    self.notify(lane)
                now, working = time.monotonic(), len(self._workers) - self._idle
                stuck = sum(now - since > _STUCK for since in self._workers.values())
                extra = _MAX_EXTRA if now - self._blocked_at < _BLOCKING_LASTS else 0
                wanted = self.threads + max(min(stuck, _MAX_REPLACEMENTS), extra)
                self._surplus = max(len(self._workers) - wanted, 0)
                missing = wanted - len(self._workers) if self._ready_lane() else 0
                if self._surplus and self._idle:
                    self._idle -= 1
                    self._wakeups.put(None)
                quiet = 0 if working or self._surplus or extra else quiet + 1
                asleep = quiet >= _QUIET_TICKS + self.lane_count // _LANES_PER_TICK
                self._watching = not asleep
                if asleep:
                    self._activity = anyio.Event()
            if missing > 0:
                _log.info("workers are held up by reads; adding %d", missing)
            with suppress(RuntimeError):  # no thread to be had; the next tick tries again
                for _ in range(missing):
                    self._add_worker()
            if asleep:
                await self._activity.wait()
                quiet = 0

    def _add_worker(self) -> None:
        worker = OwnThread("worker", self._work)
        with self.lock:
            self._workers[worker] = math.inf
        try:
            worker.start()
        except BaseException:
            with self.lock:
                del self._workers[worker]
            raise

    def _work(self) -> None:
        me = threading.current_thread()
        self._bridge.attach()
        mark_private_thread()
        try:
            while self._work_once(me):
                pass
        except BaseException as error:
            _log.exception("a worker failed, so the engine is closing")
            self.end(error)

    def _work_once(self, me: threading.Thread) -> bool:
        """Do one piece of work or sleep. A frame per piece lets go of its memory at once."""
        with self.lock:
            if self._ending is not None:
                return False
            if self._surplus:
                self._surplus -= 1
                del self._workers[me]
                self.notify()
                return False
            work = None
            if (lane := self._ready_lane()) is None:
                self._workers[me] = math.inf
                self._idle += 1
            else:
                self._active.move_to_end(lane)
                work = lane.take_work()
                self._workers[me] = time.monotonic()
                self.notify()
                if not self._watching:
                    self._watching = True
                    self.post(self._activity.set)
        if work is None or not self._elastic:
            (work or self._wakeups.get)()
            return True
        began, blocked = time.monotonic(), storage_seconds()
        work()
        if 2 * (storage_seconds() - blocked) > (ended := time.monotonic()) - began:
            self._blocked_at = ended
        return True

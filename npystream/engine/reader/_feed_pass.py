"""A pass over a feed.

An item keeps its place in the feed until its batch has been taken, so a pass that is stopped
hands its items back, in order, for the next one. A batch whose transform has raised to the caller
counts as taken.
"""

import functools
import math
from time import monotonic

import numpy as np

from npystream.engine.reader._feed_planner import Delivery, FeedPlanner
from npystream.engine.reader._feed_queue import Entry, FeedQueue
from npystream.engine.reader._job import Job
from npystream.engine.reader._pass import Pass
from npystream.engine.reader._prefetch import IN_HAND
from npystream.engine.reader._transform import Transform
from npystream.engine.scheduling._budget import Cost
from npystream.engine.scheduling._core import Core
from npystream.engine.scheduling._scheduler import Work
from npystream.errors import ClosedError
from npystream.io.reading._indices import Indices
from npystream.io.reading._request import Request
from npystream.memory._slabs import block_size

_AHEAD = 2


class FeedPass(Pass):
    """Makes a job of the waiting items when they fill a batch or the first is overdue."""

    planner: FeedPlanner

    def __init__(
        self,
        core: Core,
        feed: FeedQueue,
        batch_size: int,
        *,
        epoch: int,
        prefetch: int | None,
        transform: Transform | None,
    ) -> None:
        budget = min(core.ledger.host.limit, core.ledger.output.limit)
        planner = FeedPlanner(feed, batch_size, budget)
        super().__init__(core, planner, epoch, None, transform)
        self._feed = feed
        self._ahead = _AHEAD if prefetch is None else prefetch
        self._stock = max(self._ahead, 1) + IN_HAND if core.ledger.on_gpu else 1
        self._typical = planner.nbytes
        """The size of the batches for which the pools keep blocks."""
        self._entries: dict[Job, list[Entry]] = {}
        self._timed = -1

    def _cost(self, nbytes: int) -> Cost:
        on_gpu = self._ledger.on_gpu
        if self._transform is None:
            return Cost(block_size(nbytes), nbytes * on_gpu)
        return self._transform.cost(Cost(block_size(nbytes), 0), 1, on_gpu=on_gpu)

    def start(self) -> None:
        """Take the feed over from any earlier pass."""
        if earlier := self._feed.consumer:
            earlier.stop(ClosedError("a later pass has taken this feed over; use that one"))
        self._feed.consumer = self
        self._register(self._cost(self._typical))

    def backlog(self) -> int:
        """Count the items and pieces that wait."""
        return super().backlog() + len(self._feed)

    def _next_steps(self) -> int:
        feed, idle = self._feed, not self._jobs
        if not feed:
            return 0
        batch, ahead = self.planner.next_batch(), min(self._ahead, self._ceiling.batches)
        room = len(self._jobs) < ahead and self._ledger.fits(self._cost(batch.nbytes))
        if not (room or (idle and self._wanted)):
            return 0
        if feed.closed or batch.full or (idle and feed.schema.varies and feed.full):
            return 1
        first = feed[0]
        remaining = first.arrival + feed.max_wait - monotonic()
        if remaining > 0 and self._timed != first.number and math.isfinite(remaining):
            self._timed = first.number
            self._scheduler.call_later(remaining, self._expire)
        return int(idle and remaining <= 0)

    def _issue(self) -> Work:
        batch = self.planner.next_batch()
        entries, cost = self._feed.pop(batch.count), self._cost(batch.nbytes)
        usual = batch.nbytes <= self.planner.usual
        if usual and batch.nbytes > self._typical:
            self._typical = batch.nbytes
            self._keep_blocks_for(cost)
        job = self._new_job(1, cost, self._stock if usual else 1)
        self._entries[job] = entries
        return functools.partial(job.begin, functools.partial(self._choose, entries))

    def _choose(self, entries: list[Entry]) -> Request:
        indices = np.array([entry.number for entry in entries])
        return Delivery(Indices.of(indices), None, self.epoch, entries=entries)

    def _exhausted(self) -> bool:
        return self._feed.closed and not self._feed

    def _taken(self, job: Job) -> None:
        self._feed.release(self._entries.pop(job))

    def _dropped(self, job: Job) -> None:
        self._feed.restore(self._entries.pop(job))

    def _stopped(self) -> None:
        feed, undelivered, self._entries = self._feed, self._entries, {}
        for job in [job for job in undelivered if job.rejected and job.error is self.ending]:
            feed.release(undelivered.pop(job))  # or they would end every later pass too
        feed.restore(entry for entries in undelivered.values() for entry in entries)
        if feed.consumer is self:
            feed.consumer = None
            if self._scheduler.ended:  # nothing will ever make room again
                feed.close()

    def _expire(self) -> None:
        self._timed = -1  # a timer may fire a little early
        self.look_again()

    def look_again(self) -> None:
        """Note that the feed has a new item, is full, or has closed."""
        self._scheduler.locked(self._look_again)

    def _look_again(self) -> None:
        self._scheduler.notify(self)
        if self._wake is not None and not self._jobs and self._exhausted():
            wake, self._wake = self._wake, None
            wake()

"""One pass of a reader: its jobs in order, and the batches that are ready.

Invariants:

* Jobs are issued and opened in order. ``queue`` holds what is left of the oldest one.
* A job is charged from its issue until its last batch is taken. Only a pass whose caller waits,
  and which has no job, may go over the budget, and then by one batch.
* A job may be dropped, latest first, until it is opened. Its batches are then issued again.
* Taking a batch is one step with no wait in it, so a cancelled caller loses nothing.
* A pass never refers to its iterator, whose death is what stops an abandoned pass.
"""

import functools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from npystream._kept_errors import copy_of
from npystream.datasets.order._order import END
from npystream.engine.reader._job import Job
from npystream.engine.reader._masking import Masked, Masking
from npystream.engine.reader._prefetch import IN_HAND
from npystream.engine.reader._transform import Transform
from npystream.engine.reader._transform_job import TransformJob
from npystream.engine.scheduling._budget import Account, Cost
from npystream.engine.scheduling._core import Core
from npystream.engine.scheduling._promise import Promise, Wake
from npystream.engine.scheduling._scheduler import Work
from npystream.engine.scheduling._shortage import Ceiling
from npystream.engine.scheduling._stats import Tally
from npystream.errors import ClosedError, LimitError
from npystream.io.reading._batch_layout import Piece

if TYPE_CHECKING:
    from npystream.engine.reader._feed_planner import FeedPlanner
    from npystream.engine.reader._planner import Planner


class Exhausted(Exception):
    """The pass has delivered all its batches."""


class Pass(ABC):
    """Carries jobs to the caller; subclasses say which.

    Private methods, and those that say so, need the scheduler's lock. The rest take it.
    """

    def __init__(
        self,
        core: Core,
        planner: "Planner | FeedPlanner",
        epoch: int,
        masking: Masking | None,
        transform: Transform | None,
    ) -> None:
        self.core = core
        self.planner = planner
        self.transport = core.transport
        self.epoch = epoch
        self.queue: deque[Any] = deque()
        """The caller pops from this without the lock while more than one batch is left."""
        self.tally = Tally()
        self.ending: BaseException | None = None
        self.abandoned = False
        self.drained: Promise[None] = Promise()
        """Kept once the pass has ended and none of its reads is under way."""
        self._scheduler, self._ledger = core.scheduler, core.ledger
        self._masking, self._transform = masking, transform
        self._masked: Masked = []
        self._jobs: deque[Job] = deque()
        self._shared: list[Job] = []
        self._deferred: list[Job] = []
        self._opened = False
        self._unfinished: set[Job] = set()
        self._issued = self._retired = 0
        self._wanted = False
        self._wake: Wake | None = None
        self._allowance = Account()
        self._ceiling = Ceiling()

    @abstractmethod
    def start(self) -> None:
        """Begin to work. Call this once the pass has an owner that will stop it."""

    def position(self) -> int:
        """Return where a checkpoint would resume this pass."""
        return END

    def place(self, step: int) -> int:
        """Return what sets a batch apart from the others of its epoch, on all ranks."""
        return step

    def backlog(self) -> int:
        """Count the work that waits for a worker or for memory. Needs the lock."""
        return sum(len(job.todo) for job in self._shared) + len(self._deferred)

    def shed(self) -> None:  # noqa: B027
        """Give up memory that other lanes have a better claim to. Needs the lock."""

    def drop_prefetch(self) -> bool:
        """Drop every job that the caller neither waits for nor has begun. Needs the lock."""
        self._ceiling.lower(0)
        kept = int(self._opened or self._wanted)
        dropping = len(self._jobs) > kept or any(job.dropped for job in self._unfinished)
        while len(self._jobs) > kept:
            self._drop_last()
        self._scheduler.notify(self)
        return dropping

    def postpone(self, job: Job) -> bool:
        """Drop a job for which there is no memory, and read less far ahead from now on.

        Return false instead if it is the one batch that the caller waits for.
        """
        with self._scheduler.lock:
            if self.ending is None and not job.dropped:
                if self._wanted and job is self._jobs[0] and job.steps == 1:
                    return False
                self._ceiling.lower((self._issued - self._retired) // 2)
                while not job.dropped:
                    self._drop_last()
                self._scheduler.notify(self)
        return True

    def ready(self) -> bool:
        """Say whether a worker can do something for this pass. Needs the lock."""
        if self._deferred and not self._shared:
            return self._has_room(self._deferred[0])
        if self._transform is not None and not self._transform.block and self._jobs:
            return bool(self._shared)  # the first outputs show what a job costs
        return bool(self._shared) or self._next_steps() > 0

    def take_work(self) -> Work:
        """Hand over a piece of the earliest job, or else a new job. Needs the lock."""
        if self._shared:
            job = self._shared[0]
            piece = job.todo.popleft()
            job.running += 1
            if not job.todo:
                del self._shared[0]
            return functools.partial(job.run, piece)
        if self._deferred:
            if self._overdraws(job := self._deferred[0]):
                return functools.partial(self.postpone, self._deferred.pop(0))
            del self._deferred[0]
            job.running = 1
            self._ledger.charge(job.account, *job.needs())
            return job.launch
        return self._issue()

    def admit(self, job: Job) -> bool:
        """Charge a job whose size turned out to differ; or put it aside until there is room."""
        with self._scheduler.lock:
            if self.ending is not None or job.dropped:
                self._unfinished.discard(job)
                self._ledger.charge(job.account, 0, 0)
            elif self._has_room(job) and not self._overdraws(job):
                self._ledger.charge(job.account, *job.needs())
                return True
            else:
                job.running = 0
                self._deferred = sorted([*self._deferred, job], key=lambda job: job.first)
                self._scheduler.notify(self)
                return False
        self._report_drained()
        return False

    def enlarge(self, job: Job, kept: int) -> bool:
        """Charge a running job more for its batches; or else postpone it, and return false."""
        with self._scheduler.lock:
            if self._ledger.fits(Cost(kept - job.account.kept, 0)):
                self._ledger.charge(job.account, kept, job.account.passing)
                return True
        return not self.postpone(job)

    def offer(self, job: Job, pieces: list[Piece]) -> None:
        """Let other workers take ``pieces`` of ``job``."""
        with self._scheduler.lock:
            if self.ending is None and not job.dropped:
                job.todo.extend(pieces)
                self._share()

    def add_task(self, job: Job) -> None:
        """Note one more task of a running ``job``, such as a copy, which will retire by itself."""
        with self._scheduler.lock:
            job.running += 1

    def retire(self, job: Job, bytes_read: int) -> None:
        """Note that a task of ``job`` has ended, and publish the job if that was its last."""
        after: Callable[[], None] | None = None
        with self._scheduler.lock:
            self.tally.bytes_read += bytes_read
            job.running -= 1
            if job.running or job.todo:
                return
            wanted = self.ending is None and not job.dropped
            if wanted and job.queue_more():
                self._share()
                return
            files = job.conclude()
            self._unfinished.discard(job)
            kept = job.kept
            if not wanted:
                job.batches, kept = [], 0
                after = self._report_drained
            elif job is self._jobs[0]:
                after, self._wake = self._wake, None
            refund = job.account.passing + job.account.kept - kept
            self._ledger.charge(job.account, kept, 0)
            if refund:
                self._scheduler.notify(self)
        del files  # they are closed only now, without the lock
        if after is not None:
            after()

    def take(self, wake: Wake | None) -> Any | None:
        """Return the next batch; or ``None``, and then call ``wake`` when there may be one.

        Raises:
            Exhausted: There are no more.
            BaseException: Whatever ended the pass, as often as this is called.
        """
        masking, warn = self._masking, None
        try:
            with self._scheduler.lock:
                job = self._jobs[0] if self._jobs else None
                if self.ending is not None:
                    error = self.ending
                elif job is None and self._exhausted():
                    error = Exhausted()
                elif job is None or not job.done:
                    self._wake, self._wanted = wake, True
                    self._scheduler.notify(self)
                    return None
                elif job.masked and masking is not None and not masking.warned:
                    error = job.masked[0][1]
                    warn = masking.warn
                elif (batch := self._pop(job)) is not None:
                    return batch
                else:
                    assert job.error is not None
                    error = job.error
        except BaseException:  # Ctrl-C, part of the way through
            self.stop(ClosedError("this pass was interrupted; iterate over the reader again"))
            raise
        if warn is not None:  # before taking the batch, since a warning may be set to raise
            warn(error)
            return self.take(wake)
        self.stop(error)
        raise Exhausted if isinstance(error, Exhausted) else copy_of(error)

    def stop(self, error: BaseException) -> None:
        """End the pass, or finish ending it. Reads under way keep their memory until they end."""
        with self._scheduler.lock:
            if self.ending is None:
                self.ending = error
            self._scheduler.remove(self)
            self._ledger.allow(self._allowance, 0, 0)
            unread, self.queue = self.queue, deque()
            self.tally.count(list(unread), -1)
            for job in self._jobs:
                job.todo.clear()
                if not job.running:
                    self._unfinished.discard(job)
                    self._ledger.charge(job.account, 0, 0)
            jobs, self._jobs, self._shared, self._deferred = self._jobs, deque(), [], []
            files = self._stopped()
            wake, self._wake = self._wake, None
            self._scheduler.notify()
        del jobs, files  # files are closed only now, without the lock
        if wake is not None:
            wake()
        self._report_drained()

    def abandon(self, error: BaseException) -> None:
        """Have the scheduler stop the pass. Safe in a finalizer."""
        self.abandoned = True
        self._scheduler.post(functools.partial(self.stop, error))

    def close(self, error: BaseException) -> bool:
        """Stop the pass for the caller. Return whether it is safe to wait for :attr:`drained`."""
        if self.core.forked:
            return False
        if self._scheduler.interrupted:
            self.abandon(error)
            return False
        self.stop(error)
        return True

    def give_up_after(self, seconds: float) -> None:
        """Count a stopped pass as drained by then, even if a read is stuck."""
        if not self.drained.done:
            self._scheduler.call_later(seconds, lambda: self.drained.keep(None))

    def delivered(self) -> Tally:
        """Return what the caller has taken so far."""
        with self._scheduler.lock:
            tally = Tally().plus(self.tally)
            tally.count(list(self.queue), -1)
        return tally

    def errors(self) -> list[BaseException]:
        """Return the errors behind the masked samples that the caller has taken."""
        taken = self.delivered().batches
        # Those of the batch that went past max_errors are what the caller is told to look at.
        taken += isinstance(self.ending, LimitError)
        return [error for step, error in list(self._masked) if step < taken]

    def _pop(self, job: Job) -> Any | None:
        if not self._opened:
            self._opened = True
            if self._masking is not None:
                self._masking.review(job, self._masked)
            self.queue.extend(job.batches)
            self.tally.count(job.batches, 1)
            job.batches = []
        self._wanted = False
        if len(self.queue) == 1 and job.error is None:
            self._ledger.charge(job.account, 0, 0)
            self._jobs.popleft()
            self._opened = False
            self._retired += job.steps
            self._ceiling.recover()
            self._taken(job)
            self._scheduler.notify(self)
        return self.queue.popleft() if self.queue else None

    def _drop_last(self) -> None:
        job = self._jobs.pop()
        job.dropped = True
        job.todo.clear()
        self._issued = job.first
        self._shared = [other for other in self._shared if other is not job]
        self._deferred = [other for other in self._deferred if other is not job]
        if not job.running:
            self._unfinished.discard(job)
            self._ledger.charge(job.account, 0, 0)
        self._dropped(job)
        if files := job.release_files():
            self._scheduler.discard(files)

    def _report_drained(self) -> None:
        if self.ending is not None and not self._unfinished:
            self.drained.keep(None)

    def _share(self) -> None:
        self._shared = [job for job in self._jobs if job.todo]
        self._scheduler.notify(self)

    def _has_room(self, job: Job) -> bool:
        return self._fits(job) or (self._wanted and job is self._jobs[0])

    def _overdraws(self, job: Job) -> bool:
        """Say whether a job would go over the budget, which only a single batch may."""
        return job.steps > 1 and not self._fits(job)

    def _fits(self, job: Job) -> bool:
        kept, passing = job.needs()
        more = Cost(kept - job.account.kept, passing - job.account.passing)
        return max(more) <= 0 or self._ledger.fits(more)

    def _register(self, typical: Cost) -> None:
        with self._scheduler.lock:
            if self.ending is None:
                self._scheduler.add(self)
                self._keep_blocks_for(typical)

    def _keep_blocks_for(self, typical: Cost) -> None:
        self._ledger.allow(self._allowance, IN_HAND * typical.kept, IN_HAND * typical.passing)

    def _new_job(self, steps: int, cost: Cost, stock: int) -> Job:
        make = functools.partial(TransformJob, self._transform) if self._transform else Job
        job: Job = make(self, self._issued, steps, stock=stock, masks=self._masking is not None)
        self._ledger.waits += not self._ledger.fits(cost)
        self._ledger.charge(job.account, *cost)
        self._jobs.append(job)
        self._unfinished.add(job)
        self._issued += steps
        return job

    @abstractmethod
    def _next_steps(self) -> int:
        """Return the batches in the job that may be issued now, or 0."""

    @abstractmethod
    def _issue(self) -> Work:
        """Make that job, and return its beginning."""

    @abstractmethod
    def _exhausted(self) -> bool:
        """Say, when there is no job, whether none will come."""

    def _taken(self, job: Job) -> None:  # noqa: B027
        """Note that the caller has the last batch of ``job``."""

    def _dropped(self, job: Job) -> None:  # noqa: B027
        """Note that ``job``, which was the latest, will be issued again."""

    @abstractmethod
    def _stopped(self) -> object:
        """Let go of what the pass held, and return its open files. This may be called again."""

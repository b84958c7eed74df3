"""The lane on which arrays leave: for files, for streams of bytes, and for the host.

Invariants:

* An output's steps are admitted and done in order, by one worker at a time. Only their copies from
  a GPU run ahead, and no worker waits for one, unless the streams of its array are unknown.
* A step is charged from its admission to its end. One that does not fit waits only for this lane's
  other steps, so no reader and no caller can stall it.
* An output's file is touched only by whoever has set its ``busy``. It is committed only after its
  last step, and once the output has an error it is discarded before anybody hears of that.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from npystream._kept_errors import without_frames
from npystream._typing import Bytes
from npystream.engine.scheduling._budget import Account, Cost
from npystream.engine.scheduling._core import Core
from npystream.engine.scheduling._promise import Promise
from npystream.engine.scheduling._scheduler import Work
from npystream.engine.scheduling._shortage import acquire_needed
from npystream.io.storage._descriptors import spare_descriptors
from npystream.io.storage._new_file import NewFile, commit
from npystream.memory._downloads import MOST_QUEUED
from npystream.memory._outgoing import DeviceRange, Step, bytes_of
from npystream.memory._pool import Lease

_AHEAD = 4
"""The steps of one output that are admitted at a time."""
_MOST_HELD = 64 << 20
_MOST_OPEN = 256
_TOGETHER = 16
"""So many files are worth a commit, even though more are on their way."""


@dataclass(eq=False)
class _Request:
    steps: Iterator[Step]
    upcoming: Step | None
    promise: Promise[None] | None
    early: bool
    unfinished: int = 0


@dataclass(eq=False)
class _Admitted:
    step: Step
    request: _Request
    ready: bool
    copying: bool = False
    slot: tuple[Lease, Bytes] | None = None


@dataclass(eq=False)
class Output:
    """Somewhere that steps send bytes, which may be a ``file``."""

    file: NewFile | None = None
    error: BaseException | None = None
    ended: Promise[None] = field(default_factory=Promise)
    """Kept once the file is at its path. It fails with ``error``, once the file is gone."""
    closing: bool = False
    busy: bool = False
    requests: deque[_Request] = field(default_factory=deque)
    admitted: deque[_Admitted] = field(default_factory=deque)
    promises: set[Promise[None]] = field(default_factory=set)


def write_lane(core: Core) -> "WriteLane":
    """Return the lane of an engine that is running."""
    if core.write_lane is None:
        with core.scheduler.lock:
            core.write_lane = core.write_lane or WriteLane(core)
    lane: WriteLane = core.write_lane
    return lane


def _next_step(steps: Iterator[Step]) -> Step | None:
    """A failure to make a step becomes a step that fails, so that it ends only its own output."""

    def fail(error: BaseException, _: Bytes) -> None:
        raise error

    try:
        return next(steps, None)
    except Exception as error:
        return Step(partial(fail, without_frames(error)))


class WriteLane:
    """Serves every thread. The scheduler's calls need its lock; the others take it."""

    def __init__(self, core: Core) -> None:
        self._core, self._scheduler, self._ledger = core, core.scheduler, core.ledger
        self._account = Account()
        self._outputs: set[Output] = set()
        self._unopened: OrderedDict[Output, None] = OrderedDict()
        """Files that were submitted whole, and wait for a descriptor."""
        self._open: set[Output] = set()
        self._most_open = max(min(spare_descriptors(), _MOST_OPEN), 1)
        self._held_back: OrderedDict[Output, None] = OrderedDict()
        self._to_copy: OrderedDict[_Admitted, Output] = OrderedDict()
        self._to_act: OrderedDict[Output, None] = OrderedDict()
        self._to_commit: OrderedDict[Output, None] = OrderedDict()
        self._copying = self._committing = 0

    def submit(
        self, output: Output, steps: Iterable[Step], *, early: bool = False
    ) -> Promise[None]:
        """Queue at least one step. The promise is kept when they are done.

        With ``early``, it is kept as soon as their sources are no longer needed.
        """
        promise: Promise[None] = Promise()
        self._queue(output, steps, promise, early=early)
        return promise

    def finish(self, output: Output, steps: Iterable[Step]) -> Promise[None]:
        """Queue a file's last steps, and then its commit."""
        self._queue(output, steps, None, early=False)
        return output.ended

    def abort(self, output: Output, error: BaseException) -> None:
        """Give up whatever an output has not done. Safe wherever a coroutine may be collected."""

        def give_up() -> None:
            self._fail(output, error)
            self._advance(output)

        if output.ended.done:
            return
        if self._scheduler.interrupted:
            self._scheduler.post(partial(self._scheduler.locked, give_up))
        else:
            self._scheduler.locked(give_up)

    def ready(self) -> bool:
        """Say whether a worker can do something for this lane."""
        return bool(self._to_act) or self._may_copy() or self._may_open() or self._may_commit()

    def take_work(self) -> Work:
        """Copies go first, since they take no time and let the rest overlap."""
        if self._may_copy():
            entry, output = self._to_copy.popitem(last=False)
            entry.copying = True
            self._copying += 1
            return partial(self._copy, output, entry)
        if self._may_commit():
            outputs, self._to_commit = [*self._to_commit], OrderedDict()
            for output in outputs:
                output.busy = True
            self._committing += 1
            return partial(self._commit, outputs)
        if self._may_open():
            self._open.add(output := self._unopened.popitem(last=False)[0])
            self._advance(output, notify=False)
        if not self._to_act:
            return tuple
        output, _ = self._to_act.popitem(last=False)
        output.busy = True
        return partial(self._act, output, None if output.error else output.admitted[0])

    def backlog(self) -> int:
        """Count the outputs that wait for a worker or for memory."""
        return sum(map(len, (self._unopened, self._held_back, self._to_act, self._to_commit)))

    def shed(self) -> None:
        """Nothing here is ahead of need."""

    def drop_prefetch(self) -> bool:
        """Say whether a step has memory, which it will soon let go of."""
        entries = (entry for output in self._outputs for entry in output.admitted)
        return any(entry.slot or (entry.ready and entry.step.cost) for entry in entries)

    def stop(self, error: BaseException) -> None:
        """Fail every output. A worker that has one discards its file."""
        with self._scheduler.lock:
            outputs = [*self._outputs]
            idle = {output for output in outputs if not output.busy}
            for output in outputs:
                self._fail(output, error)
                output.busy = True
        for output in outputs:
            if output.file is not None and output in idle:
                output.file.discard()
            self._tell(output)

    def _queue(
        self, output: Output, steps: Iterable[Step], promise: Promise[None] | None, *, early: bool
    ) -> None:
        request = _Request(steps := iter(steps), next(steps), promise, early)
        with self._scheduler.lock:
            self._scheduler.check()
            if promise is not None:
                output.promises.add(promise)
            if output.error is not None:
                if output.ended.done:
                    self._tell(output)
                return
            if not self._outputs:
                self._scheduler.add(self)
            output.requests.append(request)
            output.closing = promise is None
            if output.closing and output not in self._outputs:
                self._unopened[output] = None
            self._outputs.add(output)
            self._advance(output)

    def _may_copy(self) -> bool:
        return bool(self._to_copy) and self._copying < MOST_QUEUED

    def _may_open(self) -> bool:
        return bool(self._unopened) and len(self._open) < self._most_open

    def _may_commit(self) -> bool:
        """Files wait for one another only while more are about to be written."""
        if not self._to_commit or self._committing >= max(self._scheduler.threads - 1, 1):
            return False
        return len(self._to_commit) >= _TOGETHER or not self._may_open()

    def _advance(self, output: Output, *, notify: bool = True) -> None:
        """Admit what fits, and put an output in the queue for whatever comes next."""
        if output in self._outputs and output not in self._unopened:
            self._admit(output)
            if output.busy:
                pass
            elif output.error is not None or (output.admitted and output.admitted[0].ready):
                self._to_act[output] = None
            elif not (output.admitted or output.requests):
                if output.closing:
                    self._to_commit[output] = None
                elif output.file is None:
                    self._remove(output)
        if notify:
            self._scheduler.notify(self)

    def _admit(self, output: Output) -> None:
        while output.requests and len(output.admitted) < _AHEAD:
            request, held = output.requests[0], self._account.passing
            step = request.upcoming
            assert step is not None
            if step.cost and held:
                fits = held + step.cost <= _MOST_HELD and self._ledger.fits(Cost(0, step.cost))
                if not fits or next(iter(self._held_back), output) is not output:
                    self._ledger.waits += output not in self._held_back
                    self._held_back[output] = None
                    return
            self._held_back.pop(output, None)
            self._ledger.charge(self._account, 0, held + step.cost)
            entry = _Admitted(step, request, not isinstance(step.source, DeviceRange))
            output.admitted.append(entry)
            if not entry.ready:
                self._to_copy[entry] = output
            request.unfinished += 1
            request.upcoming = _next_step(request.steps)
            if request.upcoming is None:
                output.requests.popleft()

    def _refund(self, entry: _Admitted) -> None:
        entry.slot = None
        self._ledger.charge(self._account, 0, self._account.passing - entry.step.cost)
        while entry.step.cost and (first := next(iter(self._held_back), None)):
            self._advance(first, notify=False)
            if next(iter(self._held_back), None) is first:
                break

    def _copy(self, output: Output, entry: _Admitted) -> None:
        source, done = entry.step.source, partial(self._copied, output, entry)
        assert isinstance(source, DeviceRange)
        try:
            downloads = self._core.downloads(source.array.device)
            entry.slot = acquire_needed(self._scheduler, partial(downloads.slot, source.nbytes))
            downloads.copy(source, entry.slot[0], done)
        except BaseException as error:
            done(error)

    def _copied(self, output: Output, entry: _Admitted, error: BaseException | None) -> None:
        with self._scheduler.lock:
            self._copying -= 1
            if error is not None:
                self._fail(output, without_frames(error))
            entry.copying, entry.ready = False, True
            if output.error is not None:
                self._refund(entry)
            elif entry.request.early:
                self._count(output, entry.request)
            self._advance(output)

    def _act(self, output: Output, entry: _Admitted | None) -> None:
        if entry is not None:
            error, source = None, entry.step.source
            try:
                if isinstance(source, DeviceRange):
                    assert entry.slot is not None
                    entry.step.action(entry.slot[1])
                else:
                    entry.step.action(bytes_of(source))
            except BaseException as caught:
                error = without_frames(caught)
            with self._scheduler.lock:
                if error is not None:
                    self._fail(output, error)
                output.admitted.popleft()
                self._refund(entry)
                if output.error is None:
                    if not (entry.request.early and isinstance(source, DeviceRange)):
                        self._count(output, entry.request)
                    output.busy = False
                    self._advance(output)
                    return
        self._end([output])

    def _commit(self, outputs: list[Output]) -> None:
        owners = {output.file: output for output in outputs if output.file}
        errors = commit([*owners], lambda file: owners[file].error is None)
        with self._scheduler.lock:
            self._committing -= 1
            for file, error in errors.items():
                self._fail(owners[file], without_frames(error))
        self._end(outputs)

    def _end(self, outputs: list[Output]) -> None:
        for output in outputs:
            if output.file is not None:
                output.file.discard()
        with self._scheduler.lock:
            for output in outputs:
                self._remove(output)
                self._tell(output)
            self._scheduler.notify(self)

    def _count(self, output: Output, request: _Request) -> None:
        request.unfinished -= 1
        if request.promise and not request.unfinished and request.upcoming is None:
            output.promises.discard(request.promise)
            request.promise.keep(None)

    def _fail(self, output: Output, error: BaseException) -> None:
        """Drop the steps that nothing is working on. The first error stands."""
        if output.error is not None:
            return
        output.error = error
        for queue in (self._unopened, self._held_back, self._to_commit):
            queue.pop(output, None)
        dropped = [*output.admitted][output.busy :]
        self._scheduler.discard((output.requests, dropped))
        output.requests, output.admitted = deque(), deque([*output.admitted][: output.busy])
        for entry in dropped:
            self._to_copy.pop(entry, None)
            if not entry.copying:
                self._refund(entry)

    def _remove(self, output: Output) -> None:
        self._outputs.discard(output)
        self._open.discard(output)
        if not self._outputs:
            self._scheduler.remove(self)

    def _tell(self, output: Output) -> None:
        for promise in (output.ended, *output.promises):
            if output.error is None:
                promise.keep(None)
            else:
                promise.fail(output.error)

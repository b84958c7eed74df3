"""The lane on which single arrays are loaded. Each calling thread has its own.

Invariants:

* A load is charged from the reading of its header until its caller has taken the result, so
  workers cannot run far ahead of a slow event loop.
* With the budget spent, a small load waits only for its own loop to collect results, and a large
  one only for that loop's other large ones. No reader and no other loop can stall it.
* A caller that leaves only marks its load. Work under way keeps its memory until it ends.
"""

import functools
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from time import monotonic, perf_counter
from typing import Any, TypeVar

import numpy as np

from npystream._kept_errors import without_frames
from npystream._typing import Bytes
from npystream.engine.scheduling._budget import Account, Cost
from npystream.engine.scheduling._core import Core
from npystream.engine.scheduling._promise import Promise
from npystream.engine.scheduling._scheduler import Work
from npystream.engine.scheduling._shortage import acquire_needed
from npystream.io.reading._batch_layout import PIECE_BYTES
from npystream.io.reading._item_read import ItemRead, LikeFiles, Loadable
from npystream.io.reading._selection import SampleOptions
from npystream.memory._pool import Lease
from npystream.memory._slabs import block_size, shared_slab_size
from npystream.memory._tensor import lend_tensor
from npystream.memory._transport import Span, slot_bytes

T = TypeVar("T")
_NOTHING, _ANYTHING = Cost(0, 0), Cost(1, 0)
_MOST_TOGETHER = 32
_BYTES_TOGETHER = 4 << 20

LocalItem = tuple[str, SampleOptions]
"""A local path, and what is taken from it."""


class LoadRequest:
    """What one caller waits for: ``begin``'s result or, if that is a ``Loadable``, its own.

    With ``to_host``, that is its plain bytes.
    """

    def __init__(
        self, begin: Callable[[], object], *, to_host: bool = False, file: LocalItem | None = None
    ) -> None:
        self.begin: Callable[[], object] | None = begin
        self.file = file
        """Set while it may be read on a guess."""
        self.to_host = to_host
        self.promise: Promise[Any] = Promise()
        self.account = Account()
        self.asked = perf_counter()
        self.item: Loadable | None = None
        self.lease: Lease | None = None
        self.error: BaseException | None = None
        self.cost = _NOTHING
        self.todo: Sequence[tuple[int, int]] = ()
        self.running = 0
        self.left = self.together = False

    def forget(self) -> tuple[object, Loadable | None, Lease | None]:
        """Give up, and return, all that refers to the item or to memory."""
        held = self.begin, self.item, self.lease
        self.begin = self.item = self.lease = None
        return held


async def run_loads(core: Core, requests: Sequence[LoadRequest]) -> list[Any]:
    """Return the results of some requests, or raise the error of the first that has one."""
    scheduler, key = core.scheduler, threading.get_ident()
    with scheduler.lock:
        lane: LoadLane = core.load_lanes.get(key) or LoadLane(core, key)
        lane.submit(requests)
    try:
        results = []
        for request in requests:
            await request.promise.wait()
            results.append(request.promise.result())
        return results
    finally:
        if not scheduler.interrupted:
            lane.leave(requests)
        else:  # the coroutine is being collected
            scheduler.post(functools.partial(lane.leave, requests))


async def on_worker(core: Core, function: Callable[[], T]) -> T:
    """Return the result of a blocking function, which a worker calls in its turn among loads."""
    requests = [LoadRequest(function)]
    del function  # or an error's traceback would keep what it refers to
    result: T = (await run_loads(core, requests))[0]
    return result


class LoadLane:
    """Serves one thread's requests. ``submit`` and the scheduler's calls need its lock."""

    def __init__(self, core: Core, key: int) -> None:
        self._core, self._key = core, key
        self._scheduler, self._ledger = core.scheduler, core.ledger
        self._present: set[LoadRequest] = set()
        # Queues that a cancelled request can leave in constant time.
        self._new: OrderedDict[LoadRequest, None] = OrderedDict()
        self._deferred: OrderedDict[LoadRequest, None] = OrderedDict()
        self._shared: OrderedDict[LoadRequest, None] = OrderedDict()
        self._large: set[LoadRequest] = set()
        self._uncollected: set[LoadRequest] = set()
        self._new_first = True
        self._held_back = False
        self._scheduler.add(self)
        core.load_lanes[key] = self

    def submit(self, requests: Sequence[LoadRequest]) -> None:
        """Queue some requests, of which there is at least one."""
        self._scheduler.check()
        for request in requests:
            request.together = len(requests) > 1
            self._present.add(request)
            self._new[request] = None
        self._scheduler.notify(self)

    def ready(self) -> bool:
        """Say whether a worker can do something for this lane."""
        return bool(self._shared) or self._may_begin() or self._may_admit()

    def take_work(self) -> Work:
        """Alternate between new requests and large ones, so that neither starves the other."""
        self._new_first = not self._new_first
        if self._may_begin() and (self._new_first or not (self._shared or self._may_admit())):
            request, _ = self._new.popitem(last=False)
            self._ledger.waits += self._held_back
            self._held_back = False
            if (like := self._core.load_guess.like) and (some := self._admit_like(request, like)):
                return functools.partial(self._write_like, some, like)
            self._ledger.queue_wait += perf_counter() - request.asked
            return functools.partial(self._begin, request)
        if self._shared:
            request = next(iter(self._shared))
            request.running += 1
            piece, *request.todo = request.todo
            if not request.todo:
                del self._shared[request]
            return functools.partial(self._write, request, *piece)
        request, _ = self._deferred.popitem(last=False)
        self._large.add(request)
        self._admit(request)
        return functools.partial(self._launch, request)

    def backlog(self) -> int:
        """Count the work that waits for a worker or for memory."""
        return len(self._new) + len(self._deferred) + sum(len(r.todo) for r in self._shared)

    def shed(self) -> None:
        """Nothing is loaded ahead of need, so there is nothing to give up."""

    def drop_prefetch(self) -> bool:
        """Say whether a load has memory, which its caller may soon let go of."""
        return bool(self._uncollected) or any(request.lease for request in self._present)

    def stop(self, error: BaseException) -> None:
        """Fail every request."""
        with self._scheduler.lock:
            requests = list(self._present)
        for request in requests:
            request.promise.fail(error)

    def leave(self, requests: Sequence[LoadRequest]) -> None:
        """Note that the caller has taken these results, or has given up."""
        with self._scheduler.lock:
            for request in requests:
                request.left = True
                self._present.discard(request)
                self._uncollected.discard(request)
                self._withdraw(request)
                if not request.running:
                    self._refund(request)
            if not self._present:
                self._scheduler.remove(self)
                self._core.loaded_at = monotonic()
                del self._core.load_lanes[self._key]
            self._scheduler.notify(self)

    def _withdraw(self, request: LoadRequest) -> None:
        """Unqueue a request. A cancelled task keeps it, so it must keep no file and no block."""
        for queue in (self._new, self._deferred, self._shared):
            if request in queue:
                del queue[request]
                if not request.running:
                    self._scheduler.discard(request.forget())

    def _may_begin(self) -> bool:
        if self._new and self._uncollected and not self._ledger.fits(_ANYTHING):
            self._held_back = True
            return False
        return bool(self._new)

    def _may_admit(self) -> bool:
        first = next(iter(self._deferred)) if self._deferred else None
        return first is not None and (not self._large or self._ledger.fits(first.cost))

    def _admit(self, request: LoadRequest) -> None:
        request.running = 1
        self._ledger.charge(request.account, *request.cost)

    def _admit_like(self, first: LoadRequest, like: LikeFiles) -> list[LoadRequest]:
        """Admit a request that the guess suits, and some of the next if many are waiting."""
        nbytes, ledger, now = like.read.nbytes, self._ledger, perf_counter()
        if first.file is None or first.file[1] != like.options or nbytes > _BYTES_TOGETHER:
            return []
        cost, some = Cost(block_size(nbytes), nbytes * ledger.on_gpu), [first]
        most = min(_MOST_TOGETHER, len(self._new) // self._scheduler.threads)
        for request in itertools.islice(self._new, min(most, _BYTES_TOGETHER // nbytes - 1)):
            together = Cost(*[part * (len(some) + 1) for part in cost])
            if request.file is None or request.file[1] != like.options or not ledger.fits(together):
                break
            some.append(request)
        for request in some:
            self._new.pop(request, None)
            request.cost = cost
            self._admit(request)
            ledger.queue_wait += now - request.asked
        return some

    def _write_like(self, requests: list[LoadRequest], like: LikeFiles) -> None:
        """Read some files in one plan. One that fails is queued again, to be read alone."""
        core, read, nbytes = self._core, like.read, like.read.nbytes
        paths, wrong, spans = [r.file[0] for r in requests if r.file], set[int](), list[Span]()

        def write(outputs: list[Bytes]) -> None:
            wrong.update(like.write(paths, outputs, core.load_ways).tolist())

        def done(error: BaseException | None) -> None:
            results = []
            with self._scheduler.lock:
                for k, request in enumerate(requests):
                    request.running = 0
                    if request.left:
                        self._refund(request)
                    elif error is None and k not in wrong:
                        self._uncollected.add(request)
                        results.append((request.promise, spans[k].lease))
                    else:
                        self._refund(request)
                        request.file, self._new[request] = None, None
                        self._new.move_to_end(request, last=False)
                if len(results) < len(requests):
                    self._scheduler.notify(self)
            if 2 * len(wrong) > len(requests):
                core.load_guess.like = None
            for promise, lease in results:
                promise.keep(lend_tensor(lease, 0, read.shape, read.target))

        try:
            acquire, slab = core.transport.blocks.acquire, _slab_for(nbytes)
            spans += [Span(acquire(nbytes, slab=slab, needed=False), 0, nbytes) for _ in requests]
            slot = shared_slab_size(slot_bytes([nbytes]) * len(spans))
            core.transport.deliver(spans, write, done, stock=1, slot=slot)
        except BaseException as error:
            done(error)

    def _refund(self, request: LoadRequest) -> None:
        self._large.discard(request)
        self._ledger.charge(request.account, 0, 0)

    def _begin(self, request: LoadRequest) -> None:
        begin, request.begin = request.begin, None
        assert begin is not None
        try:
            if not isinstance(item := begin(), Loadable):
                request.promise.keep(item)
                return
            request.item, nbytes = item, item.nbytes
            scratch, at_once = item.piece_scratch(), min(len(item.pieces), self._scheduler.threads)
            if request.to_host:
                request.cost = Cost(0, nbytes + scratch)
            else:
                pinned = item.pieces[0][1] * self._ledger.on_gpu
                request.cost = Cost(block_size(nbytes), at_once * (scratch + pinned))
            if large := nbytes + scratch > PIECE_BYTES:
                item.leave_thread()
            elif request.file and isinstance(item, ItemRead) and self._core.staging is None:
                self._core.load_guess.note(item)
        except BaseException as error:
            request.promise.fail(without_frames(error))
            return
        with self._scheduler.lock:
            if request.left:
                request.forget()  # `item` goes later, without the lock
                return
            if large:
                self._deferred[request] = None
                self._ledger.waits += not self._ledger.fits(request.cost)
                self._scheduler.notify(self)
                return
            self._admit(request)
        self._launch(request)

    def _launch(self, request: LoadRequest) -> None:
        item, blocks, sample = request.item, self._core.transport.blocks, None
        assert item is not None
        nbytes, scratch = item.nbytes, self._core.transport.scratch
        try:
            if request.to_host:
                sample = np.empty(nbytes, np.uint8)
                for start, stop in item.pieces:
                    item.write(start, stop, sample[start:stop], scratch)
            else:
                request.lease = acquire_needed(
                    self._scheduler, lambda: blocks.acquire(nbytes, slab=_slab_for(nbytes))
                )
        except BaseException as error:
            self._done(request, error)
            return
        if sample is not None:
            self._done(request, None, sample)
            return
        if len(item.pieces) > 1:
            with self._scheduler.lock:
                if not request.left:
                    request.todo = item.pieces[1:]
                    self._shared[request] = None
                    self._scheduler.notify(self)
        self._write(request, *item.pieces[0])

    def _write(self, request: LoadRequest, start: int, stop: int) -> None:
        item, lease, done = request.item, request.lease, functools.partial(self._done, request)
        assert item is not None
        assert lease is not None
        core, span, staged = self._core, Span(lease, start, stop), False
        try:
            staged = core.staging is not None and item.stage(span, core.staging)
            if not staged:
                slot, scratch = shared_slab_size(stop - start), core.transport.scratch
                core.transport.deliver(
                    [span],
                    lambda o: item.write(start, stop, o[0], scratch),
                    done,
                    stock=1,
                    slot=slot,
                )
        except BaseException as error:
            done(error)
        if staged:
            done(None)

    def _done(self, request: LoadRequest, error: BaseException | None, result: Any = None) -> None:
        with self._scheduler.lock:
            if error is not None and request.error is None:
                request.error = without_frames(error)
                self._shared.pop(request, None)
            request.running -= 1
            if request.running or request in self._shared:
                return
            # Results that are awaited together are all kept, so none could be waited for.
            if request.left or request.together:
                self._refund(request)
                self._scheduler.notify(self)
            else:
                self._uncollected.add(request)
        _, item, lease = request.forget()
        if request.left:
            return
        if request.error is not None:
            request.promise.fail(request.error)
            return
        if item is not None and lease is not None:
            result = item.result(lease)
        request.promise.keep(result)


def _slab_for(nbytes: int) -> int:
    """A tensor may live long, and keeps its whole slab, so only small ones share."""
    slab = shared_slab_size(nbytes)
    return slab if 4 * nbytes <= slab else 0

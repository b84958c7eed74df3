"""Some consecutive batches, on their way from indices to the caller."""

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from npystream.engine._budget import Account
from npystream.engine._plan import Piece, Plan
from npystream.engine._planner import Planner
from npystream.engine._request import Request, without_frames
from npystream.memory._pool import Bytes, Lease
from npystream.memory._transport import Span, Transport


class Owner(Protocol):
    """What a job needs of its lane."""

    planner: Planner
    transport: Transport

    def offer(self, job: "Job", pieces: list[Piece]) -> None:
        """Let other workers take ``pieces``."""

    def retire(self, job: "Job", bytes_read: int) -> None:
        """Note that one of the job's running tasks has ended."""


class Job:
    """Holds its blocks from planning until its batches do.

    The worker that begins a job plans it and runs its first piece, which is usually the only one.
    The lane's lock guards ``todo``, ``running`` and ``done``.
    """

    def __init__(self, owner: Owner, steps: int, stock: int) -> None:
        self.steps = steps
        self.account = Account()
        self.todo: deque[Piece] = deque()
        self.running = 1
        self.done = False
        self.batches: list[Any] = []
        self.error: BaseException | None = None
        """What to raise after ``batches``, which then stop short."""
        self._owner = owner
        self._stock = stock
        self._leases: list[Lease] = []
        self._request: Request
        self._plan: Plan

    def begin(self, choose: Callable[[], Request]) -> None:
        """Choose the samples, plan them, take the blocks and start reading."""
        owner, bytes_read = self._owner, 0
        try:
            self._request = request = choose()
            self._plan, bytes_read = owner.planner.plan(request)
            blocks, stock = owner.transport.blocks, self._stock
            self._leases = [blocks.acquire(p.nbytes, stock=stock) for p in self._plan.placements]
            self.batches = owner.planner.wrap(request, self._plan, self._leases)
        except BaseException as error:
            self._leases = []
            self.error = without_frames(error)
            owner.retire(self, bytes_read)
            return
        first, *others = self._plan.pieces
        if others:
            owner.offer(self, others)
        self.run(first, bytes_read)

    def run(self, piece: Piece, bytes_read: int = 0) -> None:
        """Read one piece. Its copy, if there is one, may end after this returns."""
        owner, request, plan = self._owner, self._request, self._plan
        transport = owner.transport

        def write(windows: list[Bytes]) -> None:
            nonlocal bytes_read
            cohort = owner.planner.cohorts[piece.cohort]
            bytes_read += cohort.fill(request, plan, piece, windows, transport.scratch)

        def done(error: BaseException | None) -> None:
            if error is not None:
                request.fail(piece.first, error)
            owner.retire(self, bytes_read)

        spans = [Span(self._leases[column], start, stop) for column, start, stop in piece.ranges]
        try:
            transport.fill(spans, write, done, stock=self._stock * len(plan.pieces))
        except BaseException as error:
            done(error)

    def conclude(self) -> None:
        """Once nothing runs any more, drop the batches from the first bad sample on."""
        self.done = True
        self._leases = []
        if self.error is None and self._request.errors:
            position = min(self._request.errors)
            self.error = self._request.errors[position]
            del self.batches[position // self._owner.planner.batch_size :]

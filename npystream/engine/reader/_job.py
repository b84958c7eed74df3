"""Some consecutive batches, on their way from indices to the caller."""

from collections import Counter, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from npystream._kept_errors import without_frames
from npystream._trace import traced
from npystream._typing import Bytes
from npystream.engine.scheduling._budget import Account, Cost
from npystream.engine.scheduling._shortage import acquire_needed
from npystream.errors import DeviceError
from npystream.io.reading._batch_layout import JobLayout, Piece, masking_piece
from npystream.io.reading._request import Request, Task
from npystream.memory._gpu import is_out_of_memory
from npystream.memory._pool import Lease
from npystream.memory._transport import Span

if TYPE_CHECKING:
    from npystream.engine.reader._pass import Pass

T = TypeVar("T")


class Job:
    """Holds its blocks from planning until its batches do.

    The worker that begins a job plans it and runs its first piece, which is usually the only one.
    The scheduler's lock guards ``todo``, ``running``, ``done`` and ``dropped``.
    """

    layout: JobLayout
    _request: Request
    rejected = False
    """Whether ``error`` was raised by the caller's transform, or is about its result."""

    def __init__(self, owner: "Pass", first: int, steps: int, *, stock: int, masks: bool) -> None:
        self.first, self.steps = first, steps
        self.account = Account()
        self.todo: deque[Piece] = deque()
        self.running = 1
        self.done = self.dropped = False
        self.batches: list[Any] = []
        self.error: BaseException | None = None
        """What to raise after ``batches``, which then stop short."""
        self.masked: list[tuple[int, BaseException]] = []
        """The errors behind masked samples, each with its step."""
        self._owner = owner
        self._transport, self._staging, self._stock = owner.transport, owner.core.staging, stock
        self._masks, self._masking_queued, self._settled = masks, False, False
        self._leases: list[Lease] = []
        self._valid: NDArray[np.bool_] | None = None
        self._surveyed_bytes = 0

    def needs(self) -> Cost:
        """Return the memory that it turned out to need when it was planned."""
        return Cost(self.layout.size, self.account.passing)

    @property
    def kept(self) -> int:
        """The memory of its batches, once it is done."""
        return self.account.kept

    @traced("schedule")
    def begin(self, choose: Callable[[], Request]) -> None:
        """Choose the samples and plan them; then launch, if there is memory for that."""
        try:
            self._request = choose()
            self.layout, self._surveyed_bytes = self._owner.planner.plan(self._request)
        except BaseException as error:
            self._give_up(error)
        else:
            if self.needs() == (self.account.kept, self.account.passing) or self._owner.admit(self):
                self.launch()

    def launch(self) -> None:
        """Take the blocks and start reading."""
        owner, request, layout = self._owner, self._request, self.layout
        try:
            self._with_memory(self._acquire)
            self._valid = request.valid
            if self._masks and self._valid is None:
                self._valid = np.ones(len(request.indices), bool)
            self.batches = owner.planner.wrap(request, layout, self._leases, self._valid)
        except BaseException as error:
            self._give_up(error)
            return
        first, *others = layout.pieces
        if others:
            owner.offer(self, others)
        self.run(first, self._surveyed_bytes)

    @traced("schedule")
    def run(self, piece: Piece, bytes_read: int = 0) -> None:
        """Read one piece. Its copy, if there is one, may end after this returns."""
        owner, request, layout = self._owner, self._request, self.layout
        transport = self._transport
        task = Task(request, layout, piece, transport.scratch)

        def write(outputs: list[Bytes]) -> None:
            nonlocal bytes_read
            bytes_read += owner.planner.write(task, outputs)

        def done(error: BaseException | None) -> None:
            if error is not None:
                request.abort(piece.first, error)
            owner.retire(self, bytes_read)

        spans = [Span(self._leases[column], start, stop) for column, start, stop in piece.ranges]
        staged = None
        try:
            if self._staging is not None:
                staged = owner.planner.stage(task, spans, self._staging)
            if staged is None:
                stock = self._stock * len(layout.pieces)
                transport.deliver(spans, write, done, stock=stock, slot=owner.planner.slot)
        except BaseException as error:
            done(None if is_out_of_memory(error) and owner.postpone(self) else error)
        if staged is not None:
            bytes_read += staged
            done(None)

    def queue_more(self) -> bool:
        """Once all is read, queue the writing of ``fill`` over bad samples, if any are masked."""
        if self._masks and not self._masking_queued and self.error is None:
            self._masking_queued = True
            self.todo.extend(
                masking_piece(self.layout, position) for position in self._request.errors
            )
        return bool(self.todo)

    def conclude(self) -> object:
        """Once nothing runs any more, mask the bad samples or stop short. Return its open files."""
        self.done = True
        self._leases = []
        self._settle()
        return self.release_files()

    def release_files(self) -> object:
        """Return the files that were kept open for this job, which close with the result."""
        if not hasattr(self, "_request"):
            return None
        files = self._request.surveyed.copy()
        self._request.surveyed.clear()
        return files

    def _settle(self) -> None:
        if not self._settled and self.error is None and self._request.errors:
            self._mask()
        self._settled = True

    def _mask(self) -> None:
        request, batch_size = self._request, self._owner.planner.batch_size
        for position, error in sorted(self._owner.planner.failures(request).items()):
            if not self._masks or position in request.fatal:
                self.stop_at(self.first + position // batch_size, error)
                return
            assert self._valid is not None
            if self._valid[position]:  # padding repeats a sample that is reported at its own place
                self._valid[position] = False
                self.masked.append((self.first + position // batch_size, error))

    def stop_at(self, step: int, error: BaseException) -> None:
        """Raise ``error`` in place of the batch of ``step``."""
        self.error = error
        del self.batches[step - self.first :]

    def _with_memory(self, acquire: Callable[..., T]) -> T:
        """Call ``acquire``. If memory is short, postpone the job, unless it is awaited."""
        try:
            return acquire(needed=False)
        except (MemoryError, DeviceError) as error:
            if not is_out_of_memory(error) or self._owner.postpone(self):
                raise
        return acquire_needed(self._owner.core.scheduler, acquire)

    def _acquire(self, *, needed: bool = True) -> None:
        blocks, slabs = self._transport.blocks, self._owner.planner.slabs
        counts = Counter(slabs) if self._stock > 1 else {}
        try:
            for placement, slab in zip(self.layout.placements, slabs, strict=True):
                stock = self._stock * counts[slab] if self._stock > 1 else 1
                nbytes = placement.nbytes
                self._leases.append(blocks.acquire(nbytes, stock=stock, slab=slab, needed=needed))
        except BaseException:
            self._leases = []  # or the next attempt would need the first columns twice
            raise

    def _give_up(self, error: BaseException) -> None:
        self._leases = []
        self.error = without_frames(error)
        self._owner.retire(self, self._surveyed_bytes)

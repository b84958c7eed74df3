"""Which of a feed's items make a batch, where they go in its block, and their copy to there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npystream._typing import Bytes, Shape
from npystream.engine.reader._feed_queue import Entry, FeedQueue
from npystream.io.reading._batch_layout import (
    LARGE_SAMPLE,
    PIECE_BYTES,
    PIECE_ROWS,
    JobLayout,
    cut,
    place,
    place_ragged,
)
from npystream.io.reading._finish import Padding
from npystream.io.reading._request import Request, Task
from npystream.memory._batch import Origin, lend_batches
from npystream.memory._pool import Lease
from npystream.memory._slabs import block_size, shared_slab_size
from npystream.memory._staging import StagingTransport
from npystream.memory._transport import Span


@dataclass(eq=False)
class Delivery(Request):
    """A request for items that have been read already."""

    entries: list[Entry] = field(default_factory=list)


@dataclass(slots=True)
class NextBatch:
    """The oldest items of a feed, as far as they can share a batch."""

    first: int = -1
    """The number of the oldest."""
    count: int = 0
    nbytes: int = 0
    full: bool = False
    box: Shape = ()
    """The shape that they are padded to."""


class FeedPlanner:
    """Lays out and writes batches of a feed's items, for an engine whose budget is ``budget``."""

    def __init__(self, feed: FeedQueue, batch_size: int, budget: int) -> None:
        self._feed, self._schema = feed, feed.schema
        self.batch_size = min(batch_size, feed.room)
        self._most = min(feed.capacity, budget // 2)
        self._next = NextBatch()
        if self._schema.varies:
            self.nbytes = 0
            self.usual = budget // 16
            """A larger batch has a block of its own, so that it does not enlarge the slabs."""
        else:  # every block has room for a full batch, so that batches of any length share blocks
            self.usual = self.nbytes = self.batch_size * self._schema.nbytes(self._schema.least)
        self.slabs = [block_size(self.nbytes)]
        self.slot = block_size(min(self.nbytes, max(PIECE_BYTES, self.nbytes // self.batch_size)))

    def next_batch(self) -> NextBatch:
        """Size the batch that could leave a feed that is not empty. Needs the scheduler's lock."""
        feed, batch = self._feed, self._next
        if not self._schema.varies:
            count = min(len(feed), self.batch_size)
            batch.count, batch.nbytes, batch.full = count, self.nbytes, count == self.batch_size
            return batch
        if batch.first != feed[0].number:
            batch = self._next = NextBatch(feed[0].number, box=self._schema.least)
        while not batch.full and batch.count < len(feed):
            self._extend(batch, feed[batch.count])
        return batch

    def _extend(self, batch: NextBatch, entry: Entry) -> None:
        """Add an item, unless the batch has one already and would become too large."""
        count, box = batch.count + 1, tuple(map(max, batch.box, entry.shape))
        nbytes = extent = batch.nbytes + len(entry.sample)
        if self._schema.ragged == "pad":
            nbytes = extent = count * self._schema.nbytes(box)
        if 0 in box:  # NumPy limits the other axes of an empty array too
            extent = count * math.prod(filter(None, box))
        if extent <= self._most or count == 1:
            batch.count, batch.nbytes, batch.box = count, nbytes, box
        batch.full = extent > self._most or count == self.batch_size

    def plan(self, request: Request) -> tuple[JobLayout, int]:
        """Lay out a job. Return that, and the bytes that were read to make it."""
        assert isinstance(request, Delivery)
        count, schema = len(request.entries), self._schema
        if schema.varies:
            shapes = np.array([entry.shape for entry in request.entries], np.int64)
            padding = schema.shape if schema.ragged == "pad" else None
            placement = place_ragged(shapes, count, padding, schema.itemsize)
            self._note_size(placement.nbytes)
        else:
            placement = place(count, count, schema.least, schema.itemsize)
            placement = placement._replace(nbytes=self.nbytes)
        pieces = cut(0, [0], [placement], PIECE_ROWS)
        return JobLayout([placement], pieces, block_size(placement.nbytes)), 0

    def _note_size(self, nbytes: int) -> None:
        """Keep to the largest usual size so far, so that jobs are cut from the same slabs."""
        if nbytes <= self.usual:
            self.slabs = [max(self.slabs[0], shared_slab_size(nbytes))]
            self.slot = min(self.slabs[0], LARGE_SAMPLE)

    def write(self, task: Task, outputs: list[Bytes]) -> int:
        """Copy a piece's items into its output."""
        assert isinstance(task.request, Delivery)
        entries = task.request.entries[task.piece.first : task.piece.last]
        boxes = task.layout.placements[0].boxes
        if boxes is None:
            np.concatenate([entry.sample for entry in entries], out=outputs[0])
        elif len(outputs[0]):
            self._pad(entries, tuple(boxes[0].tolist()), outputs[0])
        return 0

    def _pad(self, entries: list[Entry], box: Shape, output: Bytes) -> None:
        schema, size = self._schema, self._schema.nbytes(box)
        if short := [k * size for k, entry in enumerate(entries) if entry.shape != box]:
            Padding(np.array(short), size, schema.fill).write(output)
        item = np.dtype((np.void, schema.itemsize))
        slots = np.ndarray((len(entries), *box), item, output)
        for k, entry in enumerate(entries):
            if len(entry.sample):
                corner: tuple[int | slice, ...] = k, *[slice(length) for length in entry.shape]
                slots[corner] = np.ndarray(entry.shape, item, entry.sample)

    def stage(self, task: Task, spans: list[Span], via: StagingTransport) -> None:
        """Return ``None``: the items are on the host, so they take the pinned path."""

    def failures(self, request: Request) -> dict[int, BaseException]:
        """Return a job's errors by position."""
        return request.errors

    def wrap(
        self,
        request: Request,
        layout: JobLayout,
        leases: Sequence[Lease],
        valid: NDArray[np.bool_] | None,
    ) -> list[Any]:
        """Return the job's one batch."""
        assert isinstance(request, Delivery)
        placement, tags = layout.placements[0], [entry.tag for entry in request.entries]
        offsets = placement.starts if self._schema.ragged == "keep" else None
        origin = Origin(request.indices, request.epoch, None, None, placement.shapes, offsets, tags)
        return lend_batches(leases[0], self._schema.target, origin, placement.cuts)

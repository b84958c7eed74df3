"""Lays out, writes and wraps batches of some columns."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from npystream._typing import Bytes, Ints
from npystream.datasets._column import Column
from npystream.datasets._provenance import ColumnProvenance
from npystream.io.reading._batch_layout import MASK, Piece, Placement, cut, place, place_ragged
from npystream.io.reading._finish import Padding
from npystream.io.reading._indices import Indices, Keys
from npystream.io.reading._request import Request, Task
from npystream.io.storage._ways import Ways
from npystream.memory._batch import Batch, Origin, lend_batches
from npystream.memory._pool import Lease


def keys_for(
    columns: Sequence[Column], indices: Indices, epoch: int
) -> Callable[[slice | Ints], Keys] | None:
    """Return what all the columns draw their regions by, unless that is the indices themselves.

    They follow the first that draws, so that they stay aligned however each was combined.
    """
    column = next((column for column in columns if column.draws), None)
    if column is None or not column.height:
        return None
    return lambda which: column.keys(indices.keys(which), epoch)


class Batcher:
    """The columns must have found their schemas. Its methods run on many workers at once."""

    def __init__(self, columns: Sequence[Column], ways: Ways, batch_size: int) -> None:
        self.columns, self.ways, self.batch_size = columns, ways, batch_size
        together: dict[object, dict[int, Column]] = {}
        for number, column in enumerate(columns):
            together.setdefault(column.group_key, {})[number] = column
            if column.schema.shaping.ragged == "pad":
                column.check_fill()
        self.groups = [
            ([*some], columns[min(some)].group(some, ways)) for some in together.values()
        ]
        self._group_of = {number: group for some, group in self.groups for number in some}
        self._preparing = [group for _, group in self.groups if group.prepares]

    def prepare(self, request: Request) -> int:
        """Do what must come before :meth:`place`. Return the bytes read."""
        return sum([group.prepare(request) for group in self._preparing])

    def place(self, request: Request, number: int) -> Placement:
        """Lay out one column's block."""
        count, schema = len(request.indices), self.columns[number].schema
        shaping, itemsize = schema.shaping, schema.dtype.itemsize
        if shaping.ragged == "error":
            return place(count, self.batch_size, schema.shape, itemsize)
        shapes, lost = self._group_of[number].shapes(request, number, len(schema.shape))
        pads, size = shaping.ragged == "pad", self.batch_size
        if lost.any():  # such a sample is empty, unless it has no other to be padded to
            if pads:
                all_lost = np.logical_and.reduceat(lost, np.arange(0, count, size))
                lost = all_lost[np.arange(count) // size]
            shapes[lost] = schema.shape
        return place_ragged(shapes, size, (shaping.shape or ()) if pads else None, itemsize)

    def cut(self, request: Request, placements: list[Placement], piece_bytes: int) -> list[Piece]:
        """Cut a job into pieces."""
        return [
            part
            for number, (columns, group) in enumerate(self.groups)
            for piece in cut(
                number, columns, placements, group.piece_length(piece_bytes), piece_bytes
            )
            for part in group.divide(request, piece, piece_bytes)
        ]

    def write(self, task: Task, outputs: list[Bytes]) -> int:
        """Write a piece into one output per range. Return the bytes read."""
        if task.piece.group != MASK:
            return self.groups[task.piece.group][1].write(task, outputs)
        index = task.request.indices[task.piece.first : task.piece.last].item()
        for output, column in zip(outputs, self.columns, strict=True):
            if len(output):
                fill = column.fill_at(index, task.request.epoch)
                Padding(np.zeros(1, np.int64), len(output), fill).write(output)
        return 0

    def batches(
        self,
        request: Request,
        number: int,
        placement: Placement,
        lease: Lease,
        valid: NDArray[np.bool_] | None,
    ) -> list[Batch]:
        """Return one column's batches, which lie in ``lease``."""
        column, indices, epoch = self.columns[number], request.indices, request.epoch
        about = ColumnProvenance(
            column, indices, epoch, request.keys or indices.keys, request.notes
        )
        offsets = placement.starts if column.schema.shaping.ragged == "keep" else None
        origin = Origin(indices, epoch, about, valid, placement.shapes, offsets)
        return lend_batches(lease, column.schema.target, origin, placement.cuts)

"""Combined columns that are read together: each part writes its own samples of a piece."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npystream._typing import Bytes, Ints
from npystream.datasets._column import ColumnGroup
from npystream.datasets.order._index_map import IndexMap
from npystream.io.reading._batch_layout import Piece
from npystream.io.reading._request import Request, Task


class _Share(NamedTuple):
    """One part's samples of a request. Without ``positions``, they are all of them."""

    part: int
    positions: Ints | None
    request: Request


class CombinedGroup(ColumnGroup):
    """Writes pieces through its parts' groups, and is sized for the largest samples of any."""

    prepares = True

    def __init__(self, index_map: IndexMap, groups: list[ColumnGroup]) -> None:
        self._map, self._groups = index_map, groups
        self.sample_bytes = max(group.sample_bytes for group in groups)
        self.most_samples = min(group.most_samples for group in groups)
        self.surveys = any(group.surveys for group in groups)
        self.stages = all(group.stages for group in groups)

    @property
    def scratch_bytes(self) -> int:  # type: ignore[override]
        return max(group.scratch_bytes for group in self._groups)

    def piece_length(self, piece_bytes: int) -> int:
        return min(group.piece_length(piece_bytes) for group in self._groups)

    def reply_bytes(self, samples: int) -> int:
        return max(group.reply_bytes(samples) for group in self._groups)

    def release(self) -> None:
        for group in self._groups:
            group.release()

    def prepare(self, request: Request) -> int:
        if self._map not in request.parts:  # paired columns in other groups have the same map
            request.parts[self._map] = [
                _Share(part, positions, request.part(positions, indices))
                for part, positions, indices in self._map.routes(request.indices[:], request.epoch)
            ]
        shares = [(self._groups[part], own) for part, _, own in request.parts[self._map]]
        return sum(group.prepare(own) for group, own in shares if group.prepares)

    def shapes(self, request: Request, column: int, axes: int) -> tuple[Ints, NDArray[np.bool_]]:
        count = len(request.indices)
        shapes, lost = np.empty((count, axes), np.int64), np.empty(count, bool)
        for part, positions, own in request.parts[self._map]:
            which = slice(None) if positions is None else positions
            shapes[which], lost[which] = self._groups[part].shapes(own, column, axes)
        return shapes, lost

    def divide(self, request: Request, piece: Piece, piece_bytes: int) -> list[Piece]:
        if not self.surveys or piece.last - piece.first > 1:
            return [piece]
        ((share, own),) = self._shares(request, piece)
        divided = self._groups[share.part].divide(share.request, own, piece_bytes)
        return [part._replace(first=piece.first, last=piece.last) for part in divided]

    def write(self, task: Task, outputs: list[Bytes]) -> int:
        read = 0
        for (part, positions, request), piece in self._shares(task.request, task.piece):
            layout = task.layout
            if positions is not None:
                placements = list(layout.placements)
                for column, _, _ in piece.ranges:
                    placements[column] = placements[column].part(positions)
                layout = layout._replace(placements=placements, recurs=False)
            own = Task(request, layout, piece, task.scratch, task.stage)
            read += self._groups[part].write(own, outputs)
        return read

    def _shares(self, request: Request, piece: Piece) -> Iterator[tuple[_Share, Piece]]:
        """Yield the parts that have samples in a piece, each with that in its own positions."""
        for share in request.parts[self._map]:
            if share.positions is None:
                yield share, piece
                continue
            first, last = share.positions.searchsorted((piece.first, piece.last)).tolist()
            if first < last:
                yield share, piece._replace(first=first, last=last)

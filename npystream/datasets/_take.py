"""One batch at given indices, as loads: one for each source."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from npystream._kept_errors import copy_of
from npystream._typing import Bytes, Ints
from npystream.datasets._agreement import check_agreement
from npystream.datasets._batcher import Batcher, keys_for
from npystream.datasets._choices import within
from npystream.datasets._column import Column
from npystream.datasets._doubts import Doubt, doubts_about
from npystream.datasets._given import Sources
from npystream.datasets._naming import named, naming, source_names
from npystream.datasets.order._order import Drawn
from npystream.io.reading._batch_layout import PIECE_BYTES, JobLayout, Piece
from npystream.io.reading._indices import Indices
from npystream.io.reading._item_read import Loadable
from npystream.io.reading._request import Request, Scratch, Task
from npystream.io.reading._row_cache import RowCache
from npystream.io.storage._ways import Ways
from npystream.memory._batch import Batch
from npystream.memory._pool import Lease


def open_take(
    sources: Sources, which: Ints, ways: Ways, max_header: int
) -> tuple[list[Callable[[], Loadable]], list[Doubt]]:
    """List the sources, which blocks. Return a load for each, for a worker to call."""
    names, columns = source_names(sources.keys), []
    for name, spec in zip(names, sources.specs, strict=True):
        with naming(name):
            columns.append(spec.looked(max_header))
    check_agreement(sources.keys, columns)
    if not len(chosen := within(which, len(columns[0]), "take")):
        raise ValueError("take was given no sample; give at least one index")
    for name, column in zip(names, columns, strict=True):
        with naming(name):
            column.find_schema()
    indices = Indices(0, 1, len(chosen), len(chosen), Drawn(chosen))
    loads = [
        partial(_BatchRead, name, column, columns, indices, ways)
        for name, column in zip(names, columns, strict=True)
    ]
    return [*loads], doubts_about(columns)


class _BatchRead(Loadable):
    def __init__(
        self,
        name: str | None,
        column: Column,
        paired: Sequence[Column],
        indices: Indices,
        ways: Ways,
    ) -> None:
        self._name = name
        self._batcher = batcher = Batcher([column], ways, len(indices))
        # With no room, the cache holds just the array whose rows are being copied.
        cache, keys = RowCache([], room=0, in_order=True), keys_for(paired, indices, 0)
        self._request = request = Request(indices, None, 0, cache, keys=keys)
        batcher.prepare(request)
        placements = [batcher.place(request, 0)]
        self.nbytes = placements[0].nbytes
        self._layout = JobLayout(
            placements, batcher.cut(request, placements, PIECE_BYTES), 0, False
        )
        self._pieces: defaultdict[tuple[int, int], list[Piece]] = defaultdict(list)
        for piece in self._layout.pieces:  # those of empty samples may share a range
            self._pieces[piece.ranges[0][1:]].append(piece)
        self.pieces = list(self._pieces)

    def piece_scratch(self) -> int:
        ((_, group),), (column,) = self._batcher.groups, self._batcher.columns
        count = max(piece.last - piece.first for piece in self._layout.pieces)
        needs = [need.stored for some in column.cache_needs().values() for need in some]
        decoded = max(map(self._request.cache.bytes_for, needs), default=0)
        return count * group.scratch_bytes + group.reply_bytes(count) + decoded

    def write(self, start: int, stop: int, out: Bytes, scratch: Scratch) -> None:
        for piece in self._pieces[start, stop]:
            self._batcher.write(Task(self._request, self._layout, piece, scratch), [out])
        if errors := self._request.errors.copy():
            own = (first := min(errors)) not in self._request.fatal
            raise copy_of(named(errors[first], self._name if own else None))

    def result(self, lease: Lease) -> Batch:
        return self._batcher.batches(self._request, 0, self._layout.placements[0], lease, None)[0]

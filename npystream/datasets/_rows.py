"""The samples of ``Rows``."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npystream._typing import Ints, Shape
from npystream.datasets._column import Context, FileRuns
from npystream.datasets._row_index import Cutting, RowIndex
from npystream.datasets._stored_column import Alike, RowRanges, StoredColumn, StoredSpec
from npystream.errors import Error, FormatError
from npystream.io.formats._format import StoredArray
from npystream.io.reading._finish import groups_of
from npystream.io.reading._headers import Headers, Probe
from npystream.io.reading._native_plan import RowOffsets
from npystream.io.reading._request import Group, Notes, Request
from npystream.io.reading._row_cache import Need
from npystream.io.reading._shared_chunks import Bands
from npystream.io.reading._storage_kinds import is_strided
from npystream.io.storage._store import StoredFile
from npystream.io.storage._stores import Opened


@dataclass(frozen=True)
class RowsSpec(StoredSpec):
    """The options of ``Rows``."""

    rows: slice
    window: int | None
    stride: int

    def _column(self, context: Context) -> "RowsColumn":
        return RowsColumn(self, context)


class RowsColumn(StoredColumn):
    """Many samples per file."""

    row_counts: Ints

    def __init__(self, spec: RowsSpec, context: Context) -> None:
        super().__init__(spec, context)
        if not spec.known.index_is_kept and not (context.looks and spec.known.index):
            axis = int(isinstance(self._selection.member, tuple))
            cutting = Cutting(spec.rows, spec.window, spec.stride, axis)
            spec.known.index = RowIndex(self.listing, cutting, context.threads, self._probe_some)
        self._index: RowIndex = spec.known.index
        self._window = spec.window
        self.row_counts, self.findings = self._index.counts, self._index.findings

    def __len__(self) -> int:
        return self._index.length

    def keep_index(self) -> None:
        if not self._spec.known.index_is_kept:
            self._spec.known.index, self._spec.known.index_is_kept = self._index, True

    def files_of(self, indices: Ints) -> Ints:
        return self._index.files_of(indices)

    def file_runs(self) -> FileRuns:
        numbers = np.arange(len(self.listing)) if self.has_files else np.array([-1])
        return FileRuns(self._index.firsts[1:], numbers)

    def rows(self, indices: Ints, epoch: int) -> list[Any] | None:
        return self._index.rows_of(indices)

    def _find_schema(self, among: Ints | None) -> None:
        index, errors = self._index, []
        if among is None:
            files = np.flatnonzero(index.counts) if len(self) else np.zeros(1, np.int64)
            among = index.firsts[files]
        else:
            files = index.files_of(among)
        firsts = np.sort(np.unique(index.kind[files], return_index=True)[1])
        for file, sample in np.column_stack((files, among))[firsts].tolist():
            found = self._probe(self.headers(), np.array([file]))
            if found.errors:
                raise found.errors[0]
            layout = index.kinds[index.kind[file]].layout
            try:
                self._set_schema(layout, found.kinds[0], file, sample)
                return
            except Error as error:
                errors.append(self._at(file, error))
        raise errors[0]

    def identity(self) -> list[bytes]:
        return [*super().identity(), self.row_counts.astype("<i8").tobytes()]

    def identity_v1(self) -> list[bytes]:
        return [*super().identity_v1(), self.row_counts.astype("<i8").tobytes()]

    def cache_needs(self) -> dict[Hashable, list[Need]]:
        index = self._index
        needs, key = list[Need](), None
        for files in groups_of(index.kind):
            layout, hop, stored, scattered = index.kinds[index.kind[files[0]]]
            path = self.listing.path(files[0])
            if stored and scattered:
                needs.append(Need(stored, len(files), path))
            elif stored and layout.chunked and (counts := index.counts[files]).max() > 1:
                axis, window = int(isinstance(self._selection.member, tuple)), self._window
                span = (window - 1) * layout.strides[axis] if window else 0
                same = not self.draws and len(index.kinds) == 1
                read, key = self.typical if same else None, id(self)
                if bands := Bands.of(stored, len(counts), path, (hop, span), read):
                    needs.append(Need(stored, len(files), path, bands))
        # Columns share a whole array, but each has chunks of its own.
        return (
            {(self.listing.key, self._selection.member, needs[0].stored, key): needs}
            if needs
            else {}
        )

    def row_ranges(self) -> RowRanges | None:
        index = self._index
        (layout, hop, *_), *others = index.kinds
        if others or not is_strided(self.example) or callable(self.options.region):
            return None
        read, shift = self._checked(layout, *self.options.region_of(layout))
        rows = RowOffsets(index.firsts[1:], index.origins - index.firsts[:-1] * hop, hop)
        return RowRanges(rows, index.stamps, layout, read, shift) if read.geometry else None

    def locate(self, request: Request, positions: Ints, headers: Headers) -> list[Group]:
        index, indices = self._index, request.indices[positions]
        files = index.files_of(indices)
        within, groups = indices - index.firsts[files], []
        for some in groups_of(index.kind[files]) if len(index.kinds) > 1 else [slice(None)]:
            these = files[some]
            number = index.kind[these[0]]
            layout, hop, _, scattered = index.kinds[number]
            starts = index.origins[these] + within[some] * hop
            stored, stamps = index.examples[number], index.stamps.take(these, axis=0)
            alike = Alike(layout, stored, positions[some], these, starts, stamps, hop)
            groups += self._groups(request, alike, cached=scattered and request.cache.takes(stored))
        return groups

    def sample(self, index: int, key: tuple[int, int]) -> NDArray[Any]:
        file = int(self._index.firsts.searchsorted(index, "right")) - 1
        try:
            return self._sample_of(file, index, key)
        except FormatError:
            if not self._unchanged(self.example, file, self._index.stamps[file]):
                raise
        return self._sample_of(file, index, key)

    def _is_as_located(
        self, file: int, stored: StoredArray, found: StoredArray, stamp: Ints
    ) -> bool:
        return self._index.restamp(file, found, stamp)

    def _sample_of(self, file: int, index: int, key: tuple[int, int]) -> NDArray[Any]:
        rows, store = self._index, self.listing.store()
        number, stamp = rows.kind.item(file), rows.stamps[file : file + 1]
        layout, hop, *_ = rows.kinds[number]
        opened = Opened(store, StoredFile(store, file, stamp.item(0), stamp[0]), stamp)
        start = rows.origins.item(file) + (index - rows.firsts.item(file)) * hop
        return self._read_one(opened, rows.examples[number], layout, start, (index, key))

    def _shapes(self, indices: Ints, notes: Notes) -> list[Shape | None]:
        shapes = [self._shape_of(kind.layout) for kind in self._index.kinds]
        return [shapes[kind] for kind in self._index.kind[self.files_of(indices)].tolist()]

    def _probe_some(self, files: Ints) -> Probe:
        headers = self.headers()
        headers.prefetch(files, [(self.options.format, self._selection.member)])
        return self._probe(headers, files)

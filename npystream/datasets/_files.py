"""The samples of ``Files``."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npystream._kept_errors import extended
from npystream._typing import Ints, Shape
from npystream.datasets._column import Context, FileRuns
from npystream.datasets._file_group import Guess
from npystream.datasets._stored_column import Alike, StoredColumn, StoredSpec
from npystream.errors import Error
from npystream.io.formats._format import StoredArray
from npystream.io.formats._registry import Parser, find_array
from npystream.io.reading._finish import groups_of
from npystream.io.reading._headers import Headers
from npystream.io.reading._item_read import ItemRead
from npystream.io.reading._request import HEAP, Group, Notes, Request
from npystream.io.reading._selection import SampleLayout, SampleOptions
from npystream.io.reading._storage_kinds import origin
from npystream.io.storage._stores import Opened, open_listed

_MOST_MARKS = 64
"""For each member that is read. With more, parsing a file costs less than proving it."""
_MOST_CHECKED = 8 << 20


class FilesSpec(StoredSpec):
    """The options of ``Files``."""

    def _column(self, context: Context) -> "FilesColumn":
        return FilesColumn(self, context)


class FilesColumn(StoredColumn):
    """One sample per file.

    Most data sets repeat one header, so files are read on a guess and their signatures compared
    afterwards. The guess follows the majority of the files lately probed.
    """

    def __len__(self) -> int:
        return len(self.listing)

    def files_of(self, indices: Ints) -> Ints:
        return indices

    def file_runs(self) -> FileRuns:
        return FileRuns(np.arange(1, len(self) + 1), np.arange(len(self)))

    def _find_schema(self, among: Ints | None) -> None:
        headers, errors = self.headers(), list[BaseException]()
        most = self.context.most_tried
        for file in (tried := range(min(len(self), most)) if among is None else among.tolist()):
            del errors[1:]
            found = self._probe(headers, np.array([file]))
            errors.extend(found.errors.values())
            for stored in found.kinds:
                try:
                    self._set_schema(SampleLayout.of(stored), stored, file, file)
                except Error as error:
                    errors.append(self._at(file, error))
                else:
                    self.long_headers = headers.long
                    self._guess(stored)
                    return
        if self.context.max_errors and len(tried) == most < len(self):
            remedy = "so mend them, or raise max_errors to look further"
            raise extended(
                errors[0], after=f"; none of the first {most:,} samples can be read, {remedy}"
            )
        raise errors[0]

    def locate(self, request: Request, positions: Ints, headers: Headers) -> list[Group]:
        files = request.indices[positions]
        found = self._probe(headers, files)
        for k, error in found.errors.items():
            request.fail(int(positions[k]), error)
        groups = []
        for some in groups_of(found.which):
            if (kind := found.which[some[0]]) >= 0:
                stored = found.kinds[kind]
                starts = np.full(len(some), origin(stored))
                where = (positions[some], files[some], starts, found.stamps[some])
                groups += self._groups(request, Alike(SampleLayout.of(stored), stored, *where))
        return groups

    def sample(self, index: int, key: tuple[int, int]) -> NDArray[Any]:
        opened, stored = self._open(index)
        return self._read_one(opened, stored, SampleLayout.of(stored), origin(stored), (index, key))

    def sampled_values(self, file: int, *, sound: bool) -> list[bytes]:
        if sound:
            opened, stored = self._open(min(file, len(self) - 1))
            if stored.nbytes <= _MOST_CHECKED:
                item = ItemRead(opened, stored, SampleOptions(self._selection))
                item.write(0, item.nbytes, np.empty(item.nbytes, np.uint8), HEAP)
        return super().sampled_values(file, sound=sound)

    def shifts(self, request: Request, which: slice | Ints, layout: SampleLayout) -> Ints | None:
        if (shifts := super().shifts(request, which, layout)) is not None:
            self.note_shapes(request, request.indices[which], repeat(self._shape_of(layout)))
        return shifts

    def note_shapes(self, request: Request, files: Ints, shapes: Iterable[Sequence[int]]) -> None:
        """A wrong guess is corrected by a later note."""
        request.notes.setdefault(self, {}).update(zip(files.tolist(), shapes, strict=False))

    def _shapes(self, indices: Ints, notes: Notes) -> list[Shape | None]:
        return list(map(notes.get(self, {}).get, indices.tolist()))

    def _is_as_located(
        self, file: int, stored: StoredArray, found: StoredArray, stamp: Ints
    ) -> bool:
        return found == stored

    def _open(self, file: int) -> tuple[Opened, StoredArray]:
        opened = open_listed(self.listing, file)
        contents = Parser(self.context.max_header, self.options.format).open(opened.file)
        return opened, find_array(contents, opened.file, self._selection.member)

    def revise(self, groups: list[Group], among: int) -> None:
        counts: Counter[StoredArray] = Counter()
        for group in groups:
            counts[group.stored] += len(group.positions)
        if counts.total() > among / 2:
            ((stored, count),) = counts.most_common(1)
            if count > among / 2:
                self._guess(stored)
            else:
                self.guess = None

    def _guess(self, stored: StoredArray) -> None:
        guess, layout = None, SampleLayout.of(stored)
        marks = len(stored.signature.marks) if stored.signature else math.inf
        members = len(member) if isinstance(member := self._selection.member, tuple) else 1
        if marks <= _MOST_MARKS * members and not callable(self.options.region):
            read, shift = self._checked(layout, *self.options.region_of(layout))
            guess = Guess(read, stored, layout, origin(stored) + shift)
        self.guess = guess

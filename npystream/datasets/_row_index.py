"""Where the samples of ``Rows`` are: an entry for each file, and none for a row."""

import heapq
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from npystream._typing import Ints
from npystream.dtypes._names import describe
from npystream.errors import LimitError, MismatchError
from npystream.io.formats._format import StoredArray
from npystream.io.reading._headers import Probe, in_threads
from npystream.io.reading._selection import SampleLayout
from npystream.io.reading._storage_kinds import is_encoded, is_strided, origin
from npystream.io.reading._surplus import BLOCK, longest, surplus_of
from npystream.io.storage._findings import Finding
from npystream.io.storage._listing import Listing
from npystream.io.storage._store import StoredFile

_MOST_LOOKED_AT = 64


class Cutting(NamedTuple):
    """How an array is cut into samples."""

    rows: slice
    window: int | None
    stride: int
    axis: int
    """That of the rows, which is 1 where members are stacked."""


class Kind(NamedTuple):
    """What files have in common whose samples one ``SampleRead`` serves."""

    layout: SampleLayout
    hop: int
    """Bytes from one sample to the next."""
    stored: StoredArray | None
    """The array, unless the layout says all that matters of it."""
    scattered: bool
    """Whether it is encoded or in Fortran order, so that a row is not a range of bytes."""


class RowIndex:
    """Reads every file's header. After that, only inodes change."""

    def __init__(
        self, listing: Listing, cutting: Cutting, threads: int, probe: Callable[[Ints], Probe]
    ) -> None:
        self._listing, self._cutting = listing, cutting
        self._numbers: dict[Kind, int] = {}
        self.examples: list[StoredArray] = []
        """An array of each kind."""
        facts, stamps, first = [], [], 0
        long: list[tuple[int, int, StoredArray]] = []
        for found in in_threads(len(listing), threads, probe):
            if found.errors:
                raise found.errors[min(found.errors)]
            examples = np.unique(found.which, return_index=True)[1] + first
            kinds = zip(found.kinds, examples.tolist(), strict=True)
            facts.append(np.array([self._number(*kind) for kind in kinds])[found.which])
            stamps.append(found.stamps)
            sizes, limits = found.stamps[:, 0], np.array([*map(longest, found.kinds)])
            for k in np.flatnonzero(sizes > limits[found.which]).tolist():
                long.append((first + k, sizes.item(k), found.kinds[found.which[k]]))
            first += len(found.which)
        self.kinds = list(self._numbers)
        self.kind, self.origins, self.counts, self._first_rows = np.concatenate(facts).T.copy()
        self.stamps = np.concatenate(stamps)
        self.firsts = np.concatenate(([0], self.counts.cumsum()))
        if (wrapped := self.firsts < 0).any():
            raise LimitError(
                "with this file the source would have 2**63 samples or more, past the fixed limit; "
                "take fewer of each file with rows=",
                path=listing.path(int(wrapped.argmax()) - 1),
            )
        self.length = int(self.firsts[-1])
        stop = cutting.rows.stop
        self.findings = self._surplus(long) if long and (stop is None or stop < 0) else []

    def restamp(self, file: int, stored: StoredArray, stamp: Ints) -> bool:
        """Accept a file's new stamp, if its samples are where they were."""
        known = self.kinds[self.kind[file]], self.origins[file], self.counts[file]
        with suppress(MismatchError):
            if self._describe(stored, file)[:3] == known:
                self.stamps[file] = stamp
                return True
        return False

    def files_of(self, indices: Ints) -> Ints:
        """Return the file of each sample."""
        return self.firsts.searchsorted(indices, "right") - 1

    def rows_of(self, indices: Ints) -> list[int]:
        """Return each sample's first row in its file."""
        files, step = self.files_of(indices), (self._cutting.rows.step or 1) * self._cutting.stride
        pairs = np.column_stack((self._first_rows[files], indices - self.firsts[files]))
        return [first + number * step for first, number in pairs.tolist()]

    def _surplus(self, long: list[tuple[int, int, StoredArray]]) -> list[Finding]:
        """Look at some long files, those first whose sizes do not suggest padding."""
        store = self._listing.store()
        some = heapq.nsmallest(_MOST_LOOKED_AT, long, key=lambda entry: not entry[1] % BLOCK)
        found = [surplus_of(StoredFile(store, file, size), stored) for file, size, stored in some]
        return [finding for finding in found if finding]

    def _number(self, stored: StoredArray, file: int) -> tuple[int, int, int, int]:
        """As :meth:`_describe`, with the kind's number."""
        kind, start, count, first_row = self._describe(stored, file)
        number = self._numbers.setdefault(kind, len(self._numbers))
        if number == len(self.examples):
            self.examples.append(stored)
        return number, start, count, first_row

    def _describe(self, stored: StoredArray, file: int) -> tuple[Kind, int, int, int]:
        """Return an array's kind, its first sample's offset, its samples and its first row."""
        whole, (chosen, window, stride, axis) = SampleLayout.of(stored), self._cutting
        if len(whole.shape) == axis:
            raise MismatchError(
                f"holds a single {describe(whole.dtype)} with no axis, so it has no rows; read it "
                "with Files, or leave it out",
                path=self._listing.path(file),
            )
        shape, strides = list(whole.shape), list(whole.strides)
        rows = range(shape[axis])[chosen]
        # A step that is never taken may be too large for an offset.
        step = (rows.step if len(rows) > 1 else 1) * strides[axis]
        start = origin(stored) + rows.start * strides[axis]
        shape[axis : axis + 1], strides[axis : axis + 1] = (
            ([window], [step]) if window else ((), ())
        )
        count = len(range(0, len(rows) - (window or 1) + 1, stride))
        scattered = is_encoded(stored) or (stored.fortran and self._listing.has_paths)
        kind = Kind(
            SampleLayout(whole.dtype, tuple(shape), tuple(strides), whole.chunked),
            step * (stride if count > 1 else 1),
            stored if scattered or not is_strided(stored) else None,
            scattered,
        )
        return kind, start, count, rows.start

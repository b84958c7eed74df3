"""Where a writer's rows go in its file, and which have come."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from npystream._typing import Bytes, Ints, Shape
from npystream.dtypes._names import describe
from npystream.errors import Error, MismatchError
from npystream.io.formats._encoding import npy_header
from npystream.io.storage._new_file import NewFile
from npystream.memory._outgoing import Outgoing


class RowFile:
    """Callers :meth:`claim` places, one at a time, and workers then write to them."""

    def __init__(self, file: NewFile, length: int | None) -> None:
        self.file, self._length = file, length
        self._kind: tuple[np.dtype[Any], Shape] | None = None
        self._header, self._row_bytes, self._appended = b"", 0, 0
        self._placed: np.ndarray | None = None

    def claim(self, dtype: np.dtype[Any], shape: Shape, indices: object) -> int | Ints:
        """Return the place of the first of some rows, or of each. A refusal changes nothing."""
        try:
            if self._kind is None or not shape or (dtype, shape[1:]) != self._kind:
                header = self._first_header(dtype, shape)
            place = self._end_for(shape[0]) if indices is None else self._checked(indices, shape[0])
        except Error as error:
            error.path = self.file.path
            raise
        if self._kind is None:
            self._kind, self._header = (dtype, shape[1:]), header
            self._row_bytes = math.prod(shape[1:]) * dtype.itemsize
        if isinstance(place, int):
            self._appended += shape[0]
            return place
        if self._placed is None:
            self._placed = np.zeros(self._length or 0, bool)
        self._placed[place] = True
        return place

    def write(self, place: int | Ints, offset: int, piece: Bytes) -> None:
        """Write a piece of the bytes of some rows, which begins at ``offset`` in those."""
        start, size = len(self._header), self._row_bytes
        if not self.file.size:  # so that rows in order are appended
            self.file.write([self._header])
        if isinstance(place, int) or not len(piece):
            at = start + place * size + offset if isinstance(place, int) else start
            self.file.write([piece], at)
            return
        first, stop = offset // size, offset + len(piece)
        rows = place[first : (stop - 1) // size + 1]
        breaks = (np.flatnonzero(np.diff(rows) != 1) + 1).tolist()
        for low, high in pairwise([0, *breaks, len(rows)]):
            begin, end = max((first + low) * size, offset), min((first + high) * size, stop)
            at = start + rows.item(low) * size + begin - (first + low) * size
            self.file.write([piece[begin - offset : end - offset]], at)

    def finish(self) -> None:
        """Check that every row has come, write the header, and sync."""
        if self._kind is None:
            raise self._unfinished(
                "no rows were written, so the file has no type and no shape; for an empty file, "
                "write an array of no rows"
            )
        length = self._appended if self._length is None else self._length
        lacking, first = length - self._appended, self._appended
        if lacking and self._placed is not None:
            later = self._placed[first:]
            lacking, first = lacking - int(np.count_nonzero(later)), first + int(later.argmin())
        if lacking:
            raise self._unfinished(
                f"{lacking:,} of its {length:,} rows were never written, the first being row "
                f"{first}, so the file was given up; write every row, or give a smaller length"
            )
        self.file.write([npy_header(self._kind[0], (length, *self._kind[1]))], 0)
        self.file.sync()

    def _unfinished(self, message: str) -> MismatchError:
        return MismatchError(message, path=self.file.path)

    def _first_header(self, dtype: np.dtype[Any], shape: Shape) -> bytes:
        if not shape:
            raise MismatchError("the rows have no axis to count them; pass rows[None] for one row")
        if self._kind is not None:
            raise MismatchError(
                f"the rows are {_spelled(dtype)} of shape {shape[1:]}, but the first were "
                f"{_spelled(self._kind[0])} of shape {self._kind[1]}; cast or pad them to those, "
                "and give one row as rows[None]"
            )
        return npy_header(dtype, (0, *shape[1:]))

    def _end_for(self, count: int) -> int:
        if self._length is not None and self._appended + count > self._length:
            raise MismatchError(
                f"{count:,} more rows would make {self._appended + count:,}, but length is "
                f"{self._length:,}; raise length, or leave it out"
            )
        return self._appended

    def _checked(self, indices: object, count: int) -> Ints:
        if (length := self._length) is None:
            raise ValueError("indices need the file's length; pass length= to the Writer")
        listed = isinstance(indices, list | tuple | range)
        given = np.asarray(indices) if listed else Outgoing(indices, "indices").host_values()
        if given is None or given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
            raise TypeError("indices must be a sequence of integers on the host, one for each row")
        if len(given) != count:
            raise MismatchError(
                f"there are {len(given):,} indices for {count:,} rows; give one for each"
            )
        for index in (int(given.min()), int(given.max())) if count else ():
            if not 0 <= index < length:
                raise MismatchError(
                    f"the index {index} is outside the file's {length:,} rows; give indices from 0 "
                    f"to {length - 1}"
                )
        return given.astype(np.int64)


def _spelled(dtype: np.dtype[Any]) -> str:
    return describe(dtype) if dtype.isnative else f"{describe(dtype)} ({dtype.str})"

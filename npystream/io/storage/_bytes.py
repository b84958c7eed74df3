"""Stores of one file that is in no listing: bytes in memory, or an upload that spilled."""

import bisect
import itertools
import os
import tempfile
import weakref
from collections.abc import Sequence

import numpy as np

from npystream._typing import Bytes, Ints
from npystream.io import native
from npystream.io.storage import _table
from npystream.io.storage._store import Store, StoredFile
from npystream.io.storage._table import Buffer, Outcome
from npystream.io.storage._ways import Ways

_QUICK_COPY = 256 << 10
"""Up to this, copying takes less time than handing the GIL over would."""
_LONG_RUN = 64 << 10
_STEP = 1 << 20
_FIRST = np.zeros(1, np.int64)
STAMP = np.zeros((1, 3), np.int64)
"""That of every such file, since none can change."""


class OneFileStore(Store):
    """Threads may share it. Ranges asked for lie within ``size``."""

    size = bytes_read = 0
    _location: bytes | None = None

    def __init__(self, name: str | None) -> None:
        self._name = name

    def path(self, file: int) -> str | None:
        return self._name

    def size_of(self, stamp: Ints) -> int:
        return self.size

    def location(self, file: int) -> bytes | None:
        return self._location

    def fresh(self) -> Store:
        return self

    def file(self) -> StoredFile:
        return StoredFile(self, 0, self.size)

    def failure(self, file: int, got: int) -> OSError:
        reason = (
            f"{os.strerror(-got)}, in the temporary file of an upload that did not fit in memory "
            "(set TMPDIR to a folder with room, or raise Engine(host_memory=...))"
        )
        return OSError(-got, reason, self._name)


class MemoryStore(OneFileStore):
    """Bytes in any number of segments, which are joined only if they are few."""

    def __init__(self, segments: Sequence[memoryview], name: str | None) -> None:
        self._name, self._segments = name, segments
        self._ends = list(itertools.accumulate(map(len, segments)))
        self.size = self._ends[-1] if segments else 0
        joins = len(segments) == 1 or self.size <= _QUICK_COPY
        self.runs_plans = native.BUILT and self.size > 0 and joins

    def read_from(self, location: bytes | None, ways: Ways) -> "MemoryStore":
        """Note that the bytes are all of a file, which was read in these ways."""
        self._location, self.ways = location, ways
        return self

    def read_held(self, file: int, offset: int, length: int) -> bytes:
        return b"".join(self._parts(offset, length))

    def run_plan(self, *parts: object) -> Ints:
        segments = self._segments
        return _table.run_plan(segments[0] if len(segments) == 1 else b"".join(segments), *parts)[0]

    def read(
        self, files: Ints, rows: Ints, buffers: Sequence[Buffer], *, stat: bool = False
    ) -> Outcome:
        _, offsets, lengths, numbers, places = rows.T
        edges = np.flatnonzero((lengths[1:] != lengths[:-1]) | (numbers[1:] != numbers[:-1])) + 1
        for first, last in itertools.pairwise([0, *edges.tolist(), len(rows)]):
            if length := int(lengths[first]):
                out = np.frombuffer(buffers[numbers[first]], np.uint8)
                self._gather(offsets[first:last], length, out, places[first:last])
        return Outcome(0, 0, lengths, STAMP)

    def _gather(self, starts: Ints, length: int, out: Bytes, places: Ints) -> None:
        """Copy ascending ranges, a segment at a time: joining those would double the memory."""
        run, first = np.dtype((np.void, min(length, _LONG_RUN))), 0
        while first < len(starts):
            number = bisect.bisect_right(self._ends, int(starts[first]))
            segment, end = self._segments[number], self._ends[number]
            last = min(int(starts.searchsorted(end - length, "right")), first + _STEP // length)
            if last > first + 1 and length < _LONG_RUN:
                runs = np.ndarray(len(segment) - length + 1, run, segment, 0, (1,))
                slots = np.ndarray(len(out) - length + 1, run, out, 0, (1,))
                slots[places[first:last]] = runs[starts[first:last] - (end - len(segment))]
                first = last
                continue
            at = int(places[first])
            for part in self._parts(int(starts[first]), length):
                if len(part) <= _QUICK_COPY:
                    out.data[at : at + len(part)] = part
                else:
                    out[at : at + len(part)] = np.frombuffer(part, np.uint8)
                at += len(part)
            first += 1

    def _parts(self, offset: int, length: int) -> list[memoryview]:
        if len(self._segments) == 1:
            return [self._segments[0][offset : offset + length]]
        parts, number = [], bisect.bisect_right(self._ends, offset)
        while length:
            segment = self._segments[number]
            start = offset - self._ends[number] + len(segment)
            parts.append(segment[start : start + length])
            offset, length, number = offset + len(parts[-1]), length - len(parts[-1]), number + 1
        return parts


class SpillStore(OneFileStore):
    """A temporary file with no name, which goes with this object. All its methods block."""

    _descriptor = -1

    def append(self, segments: Sequence[memoryview]) -> None:
        try:
            if self._descriptor < 0:
                with tempfile.TemporaryFile() as file:
                    self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor).atexit = False
            with open(self._descriptor, "ab", closefd=False) as file:
                file.writelines(segments)
        except OSError as error:
            raise self.failure(0, -(error.errno or 0)) from None
        self.size += sum(map(len, segments))

    def read(
        self, files: Ints, rows: Ints, buffers: Sequence[Buffer], *, stat: bool = False
    ) -> Outcome:
        fds = np.array([self._descriptor], np.int32)
        return _table.read_table(b"\0", _FIRST, _FIRST, rows, buffers, fds=fds)._replace(
            stamps=STAMP
        )

"""The read of one array by itself: the plans of a reader, for one sample."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from npystream._typing import Bytes, Ints, Shape
from npystream.io.formats._format import StoredArray, Strided, dense_strides
from npystream.io.reading._batch_layout import LARGE_SAMPLE, PIECE_BYTES
from npystream.io.reading._chunk_read import check_chunks, working_bytes
from npystream.io.reading._finish import part_for
from npystream.io.reading._indices import Indices
from npystream.io.reading._native_plan import FILES, Proof, Slots
from npystream.io.reading._read_plan import ReadPlan
from npystream.io.reading._request import Group, Request, Scratch
from npystream.io.reading._sample_read import SampleRead
from npystream.io.reading._selection import SampleOptions
from npystream.io.reading._storage_kinds import (
    checksums_for,
    is_chunked,
    is_encoded,
    is_strided,
    origin,
    proof_of,
    read_sample,
)
from npystream.io.storage._bytes import MemoryStore
from npystream.io.storage._store import NeedsHost
from npystream.io.storage._stores import Opened, open_paths
from npystream.io.storage._ways import Ways
from npystream.memory._outgoing import bytes_of
from npystream.memory._pool import Lease
from npystream.memory._staging import StagingTransport
from npystream.memory._tensor import Tensor, lend_tensor
from npystream.memory._transport import Span

_FIRST = np.zeros(1, np.int64)

Fill = Callable[[], bytes]


class Loadable(ABC):
    """One block's worth of a load. Its methods block."""

    nbytes: int
    pieces: list[tuple[int, int]]
    """The ranges of the block that workers can write at the same time."""

    @abstractmethod
    def piece_scratch(self) -> int:
        """Return the host memory that a piece needs beside its result."""

    @abstractmethod
    def write(self, start: int, stop: int, out: Bytes, scratch: Scratch) -> None:
        """Put one of the pieces into ``out``."""

    @abstractmethod
    def result(self, lease: Lease) -> object:
        """Return what the caller gets, once the block is written."""

    def leave_thread(self) -> None:  # noqa: B027
        """Prepare to be written later, or by other threads."""

    def stage(self, span: Span, via: StagingTransport) -> bool:
        """Read one of the pieces into ``span`` on the device; or say that it needs the host."""
        return False


class OneSample(NamedTuple):
    """A sample of an opened file, and how it is read."""

    opened: Opened
    stored: StoredArray
    read: SampleRead
    start: int
    rows: bool = False
    """See ``Group``."""

    @property
    def direct(self) -> bool:
        """Whether what is read needs neither decoding nor a checksum."""
        checked = not self.rows and checksums_for(self.stored, self.read)
        return not (is_encoded(self.stored) or is_chunked(self.stored) or checked)

    def write(
        self, out: Bytes, scratch: Scratch, box: Shape | None = None, fill: Fill | None = None
    ) -> None:
        """Put it into ``out``, padded to ``box`` with ``fill``, or else with zeros."""
        (store, file, stamp, _), stored, read, start, rows = self
        whole = not (read.frame or is_chunked(stored)) and box in (None, read.shape)
        if whole and store.runs_plans and not self.direct:  # a table would cost more than it saves
            raw = out if read.in_place else np.asarray(scratch.acquire(read.raw_nbytes))
            read_sample(file, stored, read, start, raw := raw[: read.raw_nbytes])
            for error in () if read.plain else read.finish(raw, out, 1).values():
                error.path = file.path
                raise error
            return
        if read.geometry and whole and store.runs_plans and is_strided(stored):
            where = (file.number, 1, 1, file.number + 1, None), FILES, (start, None)
            if not len(store.run_plan(*where, Proof(stamp), read.geometry, Slots([out]))):
                return
        group = Group(read, stored, _FIRST, _FIRST, _FIRST + start, stamp, rows=rows)
        part = part_for(group, 0, _FIRST, box, fill or partial(bytes, read.dtype.itemsize))
        request = Request(Indices.of(_FIRST), None, 0)
        ReadPlan([part], 1).run(request, store, _FIRST + file.number, [out], scratch)
        if request.errors:
            raise request.errors.pop(0)


class ItemRead(Loadable):
    """An array whose header has been read, and which the options suit."""

    def __init__(self, opened: Opened, stored: StoredArray, options: SampleOptions) -> None:
        self.opened, self.stored, self.options = opened, stored, options
        self.read, shift = options.read_for(stored, opened.file.path)
        self.start = origin(stored) + shift
        if is_chunked(stored) and self.read.nbytes:
            check_chunks(stored, opened.store.ways, opened.file.path)
        self.nbytes = size = step = self.read.padded_nbytes
        if size > LARGE_SAMPLE:
            unit = Group(self.read, stored, _FIRST, _FIRST, _FIRST + self.start).unit
            step = max(PIECE_BYTES // unit, 1) * unit if unit else size
        self.pieces = [(at, min(at + step, size)) for at in range(0, size, step or 1)] or [(0, 0)]

    def piece_scratch(self) -> int:
        read = self._part(*self.pieces[0]).read
        fetched = max(read.raw_nbytes, read.scratch_bytes)  # a section is longer than its items
        store = self.opened.store
        chunks = working_bytes(self.stored, store.ways) if is_chunked(self.stored) else 0
        return read.scratch_bytes + store.reply_bytes(len(read.runs), fetched) + chunks

    def write(self, start: int, stop: int, out: Bytes, scratch: Scratch) -> None:
        self._part(start, stop).write(out, scratch)

    def result(self, lease: Lease) -> Tensor:
        return lend_tensor(lease, 0, self.read.padded_shape, self.read.target)

    def leave_thread(self) -> None:
        self.opened = self.opened.reopened()

    def stage(self, span: Span, via: StagingTransport) -> bool:
        part = self._part(span.start, span.stop)
        read = part.read
        if part.direct and read.plain and read.nbytes and not (read.sections or read.frame):
            with suppress(NeedsHost):
                with via.stage([span]) as stage:
                    opened = self.opened._replace(store=self.opened.store.fresh().staged(stage))
                    part._replace(opened=opened).write(np.empty(0, np.uint8), via.scratch)
                return True
        return False

    def _part(self, start: int, stop: int) -> OneSample:
        if stop - start == self.nbytes:
            return OneSample(self.opened, self.stored, self.read, self.start)
        opened = self.opened._replace(store=self.opened.store.fresh())
        return OneSample(opened, self.stored, self.read.part(start, stop), self.start)


class LikeFiles(NamedTuple):
    """Reads other files on the guess that they are laid out as one that was loaded."""

    options: SampleOptions
    read: SampleRead
    start: int
    proof: Proof

    @classmethod
    def of(cls, item: ItemRead) -> "LikeFiles | None":
        """Return the guess from ``item``, if the extension can read and prove files by it."""
        read, options = item.read, item.options
        if not read.geometry or read.frame or callable(options.region) or options.format:
            return None
        proof = proof_of(item.stored, read) if item.opened.store.runs_plans else None
        return None if proof is None else cls(options, read, item.start, proof)

    def write(self, paths: list[str], outputs: Sequence[Bytes], ways: Ways) -> Ints:
        """Put each file's array into its output. Return those for which the guess was wrong."""
        order, where = (0, 1, len(paths), len(paths), None), (FILES, (self.start, None))
        parts = *where, self.proof, self.read.geometry, Slots(outputs)
        return open_paths(paths, ways).run_plan(order, *parts)


class LoadGuess:
    """Guesses that local files are like the last two that were loaded. Any thread may use it."""

    like: LikeFiles | None = None
    _last: StoredArray | None = None

    def note(self, item: ItemRead) -> None:
        """Take note of a file whose header was read."""
        if item.stored is self._last:  # a format keeps the headers that it has parsed
            self.like = LikeFiles.of(item)
        self._last = item.stored


def as_stored(array: NDArray[Any]) -> tuple[Opened, StoredArray]:
    """Return an array's bytes as a file, which copies them only if they are not in C order."""
    segments = [bytes_of(array).data] if array.nbytes else []
    storage = Strided(0, dense_strides(array.shape, array.itemsize))
    stored = StoredArray("array", array.dtype, array.shape, storage)
    return Opened.of(MemoryStore(segments, None)), stored

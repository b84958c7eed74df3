"""The samples that one job reads, and what is known of them."""

import errno
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from npystream._kept_errors import without_frames
from npystream._typing import Bytes, Ints
from npystream.io.formats._format import Checksum, StoredArray
from npystream.io.reading._batch_layout import JobLayout, Piece
from npystream.io.reading._chunk_grid import band_bytes
from npystream.io.reading._indices import Indices, Keys
from npystream.io.reading._row_cache import NO_CACHE, RowCache
from npystream.io.reading._sample_read import SampleRead
from npystream.io.reading._storage_kinds import checksums_for, is_chunked, is_encoded
from npystream.io.reading._varied import Varied
from npystream.io.storage._descriptors import KeptFiles
from npystream.memory._staging import Stage

Notes = dict[object, dict[Any, Any]]
"""For each column, what its reads have shown of the samples' regions."""

_NOT_THE_FILES_FAULT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


@dataclass(frozen=True, eq=False)
class Group:
    """Samples that one ``SampleRead`` serves.

    Its reads are proved in one of two ways. A probed group has ``stamps``, and its files must
    still bear them afterwards. A guessed group has none, and its signature is read with the data.
    """

    read: SampleRead
    stored: StoredArray
    positions: Ints
    """The samples' places in the request, ascending."""
    files: Ints
    starts: Ints
    """Each sample's offset in its file, or in its array as decoded."""
    stamps: Ints | None = None
    cached: bool = False
    """Whether the samples are taken from the whole array, in the reader's cache."""
    rows: bool = False
    """Whether they are rows, for which ``stored`` may be the array of another, like file."""
    unchanged: Callable[[int, Ints], bool] | None = None
    """Asked of a file, with its former stamp, whose inode alone differs, as FUSE's may."""
    hop: int = 0
    """For rows: the bytes from one sample to the next."""

    @property
    def indirect(self) -> bool:
        """Whether the samples do not come by rows of the read table."""
        return self.cached or self.read.sections is not None or is_encoded(self.stored)

    @property
    def checksums(self) -> tuple[Checksum, ...]:
        """The CRCs to check."""
        return () if self.rows else checksums_for(self.stored, self.read)

    @property
    def unit(self) -> int:
        """The bytes at whose multiples its first sample can be read in parts; 0 if it cannot."""
        if is_chunked(self.stored):
            return band_bytes(self.stored, self.read, int(self.starts[0]))
        divisible = self.read.divisible and not self.checksums and not self.indirect
        return self.read.dtype.itemsize * divisible

    def between(self, first: int, last: int) -> "Group | None":
        """Return the part at positions ``first`` to ``last``, if there is any."""
        keep = slice(*self.positions.searchsorted((first, last)).tolist())
        if keep.start == keep.stop:
            return None
        if keep.stop - keep.start == len(self.positions):
            return self
        return self.part(keep)

    def part(self, keep: slice | Ints) -> "Group":
        """Return some of the samples."""
        return replace(
            self,
            positions=self.positions[keep],
            files=self.files[keep],
            starts=self.starts[keep],
            stamps=None if self.stamps is None else self.stamps[keep],
        )


class Located:
    """The ``count`` samples of one column in a request: in groups, or else ``varied``."""

    def __init__(self, groups: list[Group], count: int, varied: Varied | None = None) -> None:
        self.groups, self.varied = groups, varied
        self._numbers = np.full(count, -1)
        for number, group in enumerate(groups):
            self._numbers[group.positions] = number

    def shapes(self, axes: int) -> tuple[Ints, NDArray[np.bool_]]:
        """Return each sample's shape, and which samples were not found; their shapes are 0."""
        shapes, lost = np.zeros((len(self._numbers), axes), np.int64), self._numbers < 0
        for group in self.groups:
            shapes[group.positions] = group.read.padded_shape
        if self.varied is not None:
            shapes[self.varied.positions], lost[self.varied.positions] = self.varied.shapes, False
        return shapes, lost

    def between(self, first: int, last: int) -> Iterator[Group]:
        """Yield the groups' parts at positions ``first`` to ``last``."""
        for number in dict.fromkeys(self._numbers[first:last].tolist()) if self.groups else ():
            if number >= 0 and (part := self.groups[number].between(first, last)):
                yield part


@dataclass(eq=False)
class Request:
    """Sample indices in delivery order. Several workers write different parts at once."""

    indices: Indices
    valid: NDArray[np.bool_] | None
    """Which are not padding; ``None`` if none is."""
    epoch: int
    cache: RowCache = NO_CACHE
    kept: dict[object, KeptFiles] = field(default_factory=dict)
    """The open files of this pass, by group of columns."""
    surveyed: dict[object, KeptFiles] = field(default_factory=dict)
    """Those of this job alone."""
    errors: dict[int, BaseException] = field(default_factory=dict)
    """By position in the job."""
    fatal: set[int] = field(default_factory=set)
    """The positions whose errors are never masked."""
    located: dict[int, Located] = field(default_factory=dict)
    """By column, for the columns that had to be probed before planning."""
    long_pieces: bool = False
    """Whether pieces may be long, since nobody would be kept waiting by them."""
    keys: Callable[[slice | Ints], Keys] | None = None
    """What the regions at some positions are drawn by, unless by their own indices."""
    notes: Notes = field(default_factory=dict)
    parts: dict[object, Any] = field(default_factory=dict)
    """By index map, the requests that this one makes of the columns that were combined."""
    places: Ints | None = None
    """In such a request, each sample's position in the job."""

    def keys_at(self, which: slice | Ints) -> Keys:
        """Return what the regions at some positions are drawn by."""
        return (self.keys or self.indices.keys)(which)

    def part(self, positions: Ints | None, indices: Ints) -> "Request":
        """Return the request for the samples at ``positions``, or all, under other indices.

        It shares this one's files and errors, but does not refer to it.
        """
        keys = outer = self.keys or self.indices.keys
        places = self.places
        if positions is not None:
            places = positions if places is None else places[positions]

            def keys(which: slice | Ints) -> Keys:
                return outer(positions[which])

        part = object.__new__(Request)  # `replace` would take as long as routing a small job
        own = {"indices": Indices.of(indices), "located": {}, "parts": {}, "places": places}
        vars(part).update(vars(self), keys=keys, **own)
        return part

    def fail(self, position: int, error: BaseException) -> None:
        """Note why a sample cannot be delivered. The first reason stands."""
        if isinstance(error, OSError) and error.errno in _NOT_THE_FILES_FAULT:
            self.abort(position, error)
        else:
            self.errors.setdefault(self._place(position), without_frames(error))

    def abort(self, position: int, error: BaseException) -> None:
        """Note a failure that is not the sample's own."""
        if (place := self._place(position)) not in self.fatal:
            self.fatal.add(place)
            self.errors[place] = without_frames(error)

    def has_failed(self, position: int) -> bool:
        """Say whether a sample cannot be delivered."""
        return self._place(position) in self.errors

    def _place(self, position: int) -> int:
        return position if self.places is None else int(self.places[position])


class Scratch(Protocol):
    """Lends host memory, for as long as the result or an array over it lives."""

    def acquire(self, nbytes: int, /) -> Any: ...


class _Heap:
    def acquire(self, nbytes: int, /) -> Bytes:
        return np.empty(nbytes, np.uint8)


HEAP: Scratch = _Heap()
"""For a read on the caller's own thread, which belongs to no engine."""


class Task(NamedTuple):
    """One piece of a job, as a worker is given it."""

    request: Request
    layout: JobLayout
    piece: Piece
    scratch: Scratch
    stage: Stage | None = None
    """If set, the outputs only stand for its spans, and ``NeedsHost`` may be raised."""

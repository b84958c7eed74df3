"""Arrays that are stored as a grid of chunks, and how a format says where those are.

Such an array has no offsets of its own, so they are worked out as if it lay at 0 in C order.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import numpy as np

from npystream._typing import Bytes, Ints, Shape
from npystream.errors import Error
from npystream.io.formats._codecs import Chain

if TYPE_CHECKING:
    from npystream.io.formats._format import Folder, ListedFile, StoredArray

ABSENT = -1
"""The length of a chunk that was never written."""
_LEAST_RANGE, _MOST_RANGE = 4 << 10, 4 << 20

Failure = Error | OSError


class Chunks(NamedTuple):
    """Where some chunks are, with an entry of each array for each."""

    offsets: Ints
    lengths: Ints
    skipped: Ints | int = 0
    """A bit for each codec that was not applied."""
    names: str | None = None
    """The files of a folder that hold them, each followed by a NUL."""
    which: Ints | None = None
    """Each chunk's file among those."""
    stamps: Ints | None = None
    """Those that the files had when they were asked where their chunks are.

    Without them, each chunk is all of a file that may not exist, and its length means nothing.
    """
    errors: dict[int, Failure] | None = None
    """For the chunks that could not be located."""


class FileFinder(Protocol):
    """Finds the chunks of like arrays, in whichever file. Threads may share it, and it pickles.

    ``coords`` has a row for each chunk, with its place in the grid.
    """

    @property
    def in_folder(self) -> Literal[False]: ...

    @property
    def way(self) -> str | None:
        """The library that :meth:`read` calls, if any."""

    def locate(self, file: "ListedFile", coords: Ints, /) -> Chunks | None:
        """Say where chunks are; or ``None`` if only :meth:`read` can have them."""

    def read(self, file: "ListedFile", coords: Ints, /) -> Sequence[Bytes | Failure]:
        """Return each chunk decoded, at its full size, or else its error."""


class FolderFinder(Protocol):
    """The same for folders, whose chunks are in files of their own."""

    @property
    def in_folder(self) -> Literal[True]: ...

    def locate(self, folder: "Folder", coords: Ints, /) -> Chunks: ...

    def confirm(self, folder: "Folder", /) -> bool:
        """Say whether a folder still holds such an array. A file shows that by its stamp."""


class Chunked(NamedTuple):
    """Items in chunks of one shape. Those at the edges have their full size."""

    strides: Shape
    name: str | None
    """The member, for errors."""
    shape: Shape
    inner: Shape
    """The strides within a decoded chunk."""
    chain: Chain
    fill: bytes
    """An item of a chunk that is absent. Zeros at its end may be left out."""
    finder: FileFinder | FolderFinder
    stated: Shape | None
    """The chunk's shape as the file has it, if it has one. ``shape`` may be a part of that."""
    codecs: tuple[str, ...]
    """What the file calls its codecs, whoever decodes them."""
    recast: np.dtype[Any] | None = None
    """The chunks' type, if its byte order is not the array's."""
    offset: int = 0


class Joined(NamedTuple):
    """Chunked members of one type and shape, which axis 0 counts."""

    strides: Shape
    members: "tuple[StoredArray, ...]"
    offset: int = 0


def grid_of(shape: Shape, chunk: Shape) -> Shape:
    """Return the number of chunks on each axis."""
    return tuple(-(-size // part) for size, part in zip(shape, chunk, strict=True))


def range_chunks(shape: Shape, itemsize: int) -> Shape:
    """Return a shape of chunks for an array that has none. Each is a range of it in C order."""
    for axis, length in enumerate(shape):
        if (size := math.prod(shape[axis + 1 :]) * itemsize) <= _MOST_RANGE:
            count = -(-_LEAST_RANGE // max(size, 1)) if axis == 0 else _MOST_RANGE // max(size, 1)
            return tuple(max(n, 1) for n in (*[1] * axis, min(count, length), *shape[axis + 1 :]))
    return (1,) * len(shape)


def about(member: str | None, text: str) -> str:
    """Lead an error's text with the member that it is about, if it has a name."""
    return text if member is None else f"member {member[:200]!r}: {text}"

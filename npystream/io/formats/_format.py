"""What a format is given, and what it says about an array. Values are frozen.

Equal ``StoredArray`` values are read in just the same way. A format's errors have no path; the
registry adds it.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from npystream._typing import Bytes, Ints, Shape
from npystream.errors import FormatError, LimitError, MismatchError, UnsupportedDTypeError
from npystream.io.formats._chunked import Chunked, Failure, Joined

MAX_DIMS = 63
"""NumPy's 64, less the batch axis."""
_MAX_LISTED = 20
MEMBER_STRIDE = 1 << 46
MOST_STACKED = 1 << 15

Member = str | tuple[str, ...] | None
"""An array's name; several, to be stacked; or ``None`` for the only one."""
Read = Callable[[int, int], bytes]
"""``read(offset, length)`` returns exactly that many bytes of one file, or raises."""


class File(Protocol):
    """All that a format sees. Ranges asked for lie within ``size``; a read's errors pass on."""

    path: str | None
    size: int

    def read(self, offset: int, length: int) -> bytes: ...


class ListedFile(File, Protocol):
    """A file that the caller named, and that did not come as bytes or a stream."""

    @property
    def location(self) -> bytes | None:
        """Its absolute path, if it is local."""

    @property
    def version(self) -> bytes | None:
        """What differs once it has been changed, if that is known."""


@runtime_checkable
class Folder(File, Protocol):
    """A folder or prefix that counts as one file. It has no bytes of its own."""

    def read_parts(
        self, names: Sequence[str], offset: int, length: int
    ) -> Sequence[tuple[bytes, Ints] | Failure | None]:
        """Return at most ``length`` bytes and the stamp of each file; ``None`` if it is absent.

        A negative ``offset`` is from the file's end. A stamp begins with the file's size.
        """

    def version_of(self, name: str) -> Hashable | None:
        """Return what differs once a file has been changed, if that takes no request."""

    def subfolders(self, prefix: str) -> list[str] | None:
        """Name the folders in this one, or in one below; ``None`` if they cannot be listed."""


class Signature(NamedTuple):
    """What proves that another file holds its array in the same way."""

    marks: tuple[tuple[int, bytes], ...]
    """Bytes that it must have, each with their offset."""
    size: int
    exact: bool
    """Whether it must have just ``size`` bytes, or may have more."""


class Checksum(NamedTuple):
    """The CRC-32 of an array's data, for when all of it is read."""

    offset: int
    """Where the file has it, as four bytes in little-endian order."""
    seed: int
    advice: str
    """The message for a mismatch."""


class Strided(NamedTuple):
    """Items that lie in the file as they are."""

    offset: int
    strides: Shape
    checksum: Checksum | None = None


class Stacked(NamedTuple):
    """Members that lie anywhere in the file, in C order. ``offset`` is that of the first.

    Offsets are worked out as if member m began at ``m * MEMBER_STRIDE``, which is so far from the
    next that no range spans two.
    """

    offset: int
    strides: Shape
    members: tuple[Strided, ...]

    def in_file(self, offsets: Ints) -> Ints:
        """Turn such offsets into the file's."""
        moves = np.array([part.offset - m * MEMBER_STRIDE for m, part in enumerate(self.members)])
        found: Ints = offsets + moves.take(offsets // MEMBER_STRIDE, mode="clip")
        return found


class Decoder(Protocol):
    """One stream on its way through its codec, in bounded memory. Both methods may raise."""

    def gather(self, offsets: Ints, length: int, out: Bytes) -> None:
        """Copy equally long decoded ranges back to back into ``out``. Going back is slow."""

    def finish(self) -> None:
        """Decode the rest, and check the whole. What was gathered is unproven until then."""


class StreamCodec(Protocol):
    """How a whole array is encoded. Decoding releases the GIL."""

    def decoder(self, file: File, offset: int, length: int) -> Decoder: ...


class Encoded(NamedTuple):
    """Items that have to be decoded. The array is one stream, ``length`` bytes at ``offset``."""

    offset: int
    strides: Shape
    """Of the decoded stream."""
    length: int
    codec: StreamCodec


class StoredArray(NamedTuple):
    """An array in a file. ``dtype`` is as stored, byte order included."""

    format: str
    dtype: np.dtype[Any]
    shape: Shape
    storage: Strided | Stacked | Encoded | Chunked | Joined
    signature: Signature | None = None
    digest: bytes | None = None
    """What a checkpoint knows the values by, where they cannot be sampled cheaply."""
    surplus: int = 0
    """Bytes that no array accounts for, besides any after those that a signature covers."""

    @property
    def nbytes(self) -> int:
        """The size of the decoded data."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def stored_nbytes(self) -> int:
        """The size of the data in the file, unless it is in chunks."""
        return self.storage.length if isinstance(self.storage, Encoded) else self.nbytes

    @property
    def fortran(self) -> bool:
        """Whether the data needs transposing."""
        strides, form = self.storage.strides, (self.shape, self.dtype.itemsize)
        return strides != dense_strides(*form) and strides == dense_strides(*form, fortran=True)


class Contents(Protocol):
    """A file's parsed header or directory. Threads may share it."""

    @property
    def members(self) -> Sequence[str | None]:
        """The arrays' names, in order. A format without names has the one member ``None``."""

    @property
    def signature(self) -> Signature | None:
        """What proves that another file has the same contents, if anything short does."""

    @property
    def footprint(self) -> int:
        """About how many bytes of memory this object takes; 0 if it is not worth keeping."""

    def array(self, file: File, member: str | None) -> StoredArray:
        """Describe one array of the file that was opened; ``None`` stands for the only one."""


class Format(Protocol):
    """A kind of file. ``head`` is the file's first bytes: at least 12, unless it has fewer."""

    def open(self, file: File, head: bytes, max_header: int) -> Contents:
        """Parse a header or directory, and check it against the file's size."""

    def least_size(self, start: File, head: bytes, max_header: int) -> tuple[int, bool]:
        """Given the start of a stream, return a size that it will reach.

        Also say whether that is the whole file's size, so that ``open`` needs only this start.
        """


class SingleArray(NamedTuple):
    """The contents of a file that has no members."""

    stored: StoredArray
    footprint: int = 0
    members: Sequence[None] = (None,)

    @property
    def signature(self) -> Signature | None:
        return self.stored.signature

    def array(self, file: File, member: str | None) -> StoredArray:
        if member is not None:
            raise MismatchError(
                f"member={member!r} was given, but this is a plain {self.stored.format} file, not "
                "an .npz archive or another file of named arrays; drop member=, or leave this "
                "file out"
            )
        return self.stored


class Described(NamedTuple):
    """The format of a file whose one array is known already."""

    stored: StoredArray

    def open(self, file: File, head: bytes, max_header: int) -> SingleArray:
        return SingleArray(self.stored)

    def least_size(self, start: File, head: bytes, max_header: int) -> tuple[int, bool]:
        return 0, False


def dense_strides(shape: Sequence[int], itemsize: int, *, fortran: bool = False) -> Shape:
    """Return the strides of a dense array; those of C order if both orders are the same bytes."""
    if fortran and itemsize and 0 not in shape and sum(n > 1 for n in shape) > 1:
        return dense_strides(shape[::-1], itemsize)[::-1]
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= length
    return tuple(reversed(strides))


def check_dimensions(count: int) -> None:
    """Refuse an array with too many axes to be put in a batch."""
    if count > MAX_DIMS:
        raise LimitError(
            f"the array has {count} dimensions, past the fixed limit of {MAX_DIMS} "
            "(a batch adds one to make NumPy's 64); reshape it and save it again"
        )


def check_header_size(size: int, max_header: int) -> None:
    """Refuse a header of ``size`` bytes before it is read."""
    if size > max_header:
        raise LimitError(
            f"the header takes {size} bytes, more than max_header={max_header}; "
            "if you trust the file, raise the limit with Engine(max_header=...)"
        )


def truncated(what: str, expected: str, size: int) -> FormatError:
    """Return the error for a file that ends too soon, at ``size`` bytes."""
    return FormatError(
        f"truncated {what}: expected {expected}, found {size} bytes; "
        "wait for its writer to finish, or copy it again"
    )


def no_such_member(what: str, members: Sequence[str], member: str | None) -> MismatchError:
    """Return the error for a ``member`` that does not pick one of ``members``."""
    if not members:
        return MismatchError(
            f"the {what} has no members, expected at least one to read with member=; "
            "save it again with its arrays, or leave it out"
        )
    listed = ", ".join(map(quote_name, members[:_MAX_LISTED]))
    if len(members) > _MAX_LISTED:
        listed += f" and {len(members) - _MAX_LISTED} more"
    cause = f"{len(members)} members" if member is None else f"no member {quote_name(member)}"
    return MismatchError(f"the {what} has {cause}; pass member= with one of {listed}")


def unsupported_member(found: str, expected: str) -> UnsupportedDTypeError:
    """Return the error for a member whose type no array here can hold."""
    return UnsupportedDTypeError(
        f"the input type is {found}, expected {expected}; leave it out by naming the others with "
        "member= or members=, or save it again with such a type",
        found=found,
        expected=expected,
    )


def quote_name(name: str) -> str:
    """Return a ``repr`` of bounded length."""
    return repr(name) if len(name) <= 100 else f"{name[:100]!r}..."

"""What an array's kind of storage means for a read, and reads that share no table."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from npystream._typing import Bytes, Ints
from npystream.errors import FormatError
from npystream.io.formats._checksum import crc32_rows
from npystream.io.formats._chunked import Chunked, Joined
from npystream.io.formats._format import (
    MEMBER_STRIDE,
    Checksum,
    Encoded,
    Stacked,
    StoredArray,
    Strided,
)
from npystream.io.reading._native_plan import Proof
from npystream.io.reading._sample_read import SampleRead
from npystream.io.storage._store import StoredFile


def is_encoded(stored: StoredArray) -> bool:
    """Say whether an array's items are one encoded stream, so that no table can read them."""
    return isinstance(stored.storage, Encoded)


def is_chunked(stored: StoredArray) -> bool:
    """Say whether an array's items lie in a grid of chunks, which no table can read either."""
    return isinstance(stored.storage, Chunked | Joined)


def origin(stored: StoredArray) -> int:
    """Return the offset of the first item: in the file, or else in the array as decoded."""
    return stored.storage.offset if isinstance(stored.storage, Strided) else 0


def file_range(stored: StoredArray) -> tuple[int, int]:
    """Return the offset and the length of all a single array's bytes in the file."""
    return stored.storage.offset, stored.stored_nbytes


def in_file(stored: StoredArray, offsets: Ints) -> Ints:
    """Return where in its file an array that is not encoded has these offsets."""
    return stored.storage.in_file(offsets) if isinstance(stored.storage, Stacked) else offsets


def is_strided(stored: StoredArray) -> bool:
    """Say whether strides alone lead to an array's items in the file, as the extension needs."""
    return isinstance(stored.storage, Strided)


def checksums_for(stored: StoredArray, read: SampleRead) -> tuple[Checksum, ...]:
    """Return the CRC of each equal part of what ``read`` reads. A region cannot be checked."""
    if isinstance(storage := stored.storage, Strided):
        return (storage.checksum,) if storage.checksum and read.covers(stored.nbytes) else ()
    if not isinstance(storage, Stacked) or read.raw_nbytes != stored.nbytes or read.sections:
        return ()
    checksums = tuple(member.checksum for member in storage.members if member.checksum)
    whole = read.runs.tolist() == [m * MEMBER_STRIDE for m in range(len(storage.members))]
    return checksums if whole and len(checksums) == len(storage.members) else ()


def mismatches(
    checksums: Sequence[Checksum], raw: Bytes, places: Ints, length: int, wanted: NDArray[np.uint32]
) -> Iterator[tuple[int, Checksum]]:
    """Yield each sample whose bytes fail a checksum. ``wanted`` has a row for each checksum."""
    size = length // len(checksums)
    for number, checksum in enumerate(checksums):
        found = crc32_rows(raw, places + number * size, size, checksum.seed)
        yield from ((k, checksum) for k in np.flatnonzero(found != wanted[number]).tolist())


def proof_of(stored: StoredArray, read: SampleRead) -> Proof | None:
    """Return how the extension can prove that another file holds its array as ``stored``."""
    if stored.signature is None or not is_strided(stored) or checksums_for(stored, read):
        return None
    marks, size, exact = stored.signature
    if len(marks) > 1 or any(at for at, _ in marks) or not size:
        return None
    needed = exact or not read.covers(stored.nbytes)
    return Proof(None, marks[0][1] if marks else b"", size * needed, size * exact)


def read_sample(
    file: StoredFile, stored: StoredArray, read: SampleRead, start: int, raw: Bytes
) -> None:
    """Put into ``raw`` what ``read`` finishes, for a sample at ``start``; see :func:`origin`."""
    if isinstance(storage := stored.storage, Encoded):
        decoder = storage.codec.decoder(file, storage.offset, storage.length)
        read.collect(decoder.gather, start, raw)
        decoder.finish()
        return
    read.collect(lambda offsets, *rest: file.gather(in_file(stored, offsets), *rest), start, raw)
    if checksums := checksums_for(stored, read):
        wanted = np.frombuffer(b"".join(file.read(each.offset, 4) for each in checksums), "<u4")
        for _, checksum in mismatches(checksums, raw, np.zeros(1, np.int64), len(raw), wanted):
            raise FormatError(checksum.advice, path=file.path)


def read_whole(file: StoredFile, stored: StoredArray) -> Bytes:
    """Return all the array's bytes, decoded."""
    data = np.empty(stored.nbytes, np.uint8)
    read_sample(file, stored, SampleRead.of_bytes(len(data)), origin(stored), data)
    return data

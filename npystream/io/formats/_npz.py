"""The ``.npz`` format: a zip archive whose members are ``.npy`` files, stored or deflated."""

import re
import zlib
from collections.abc import Container

from npystream.errors import Error, FormatError, LimitError, MismatchError
from npystream.io.formats import _npy, _zip
from npystream.io.formats._deflate import DeflatedMember, inflate_start
from npystream.io.formats._format import (
    Checksum,
    Encoded,
    File,
    Read,
    Signature,
    StoredArray,
    Strided,
    no_such_member,
    quote_name,
)
from npystream.io.formats._unknown import foreign_archive, sparse_advice

_TAIL = 2048
"""Bytes read from the end at first: the directory of some thirty members."""
_READ_AHEAD = 1024
"""Bytes read with a local header: its extra fields and all but a record's ``.npy`` header."""
_MAX_DIRECTORY = 16 << 20
"""Some 250,000 members. A greater ``max_header`` raises it."""
_USUAL_HEADER = 128
_MOST_SIGNED = 256
"""Each member's signature holds the whole directory, so larger archives have none."""
_ENTRY_BYTES = 600
_NOT_DATA = re.compile(r"/\Z|\A__MACOSX/|(?:\A|/)\.DS_Store\Z")
"""Folders, and what the macOS Finder adds."""
_SIDECAR = re.compile(r"((?:.*/)?)\._([^/]+)")
"""The metadata that macOS keeps beside a file: the file's folder and name."""
_BAD_CRC = str(
    _zip.damaged("the member's data does not match the checksum (CRC-32) in the directory")
)


class _Reads:
    """Serves a range from the last read if it is there, since a member takes several small ones."""

    def __init__(self, file: File, recent: tuple[int, bytes] = (0, b"")) -> None:
        self._file, self.recent = file, recent

    def __call__(self, offset: int, length: int, ahead: int = 0) -> bytes:
        start, data = self.recent
        if length and not start <= offset <= start + len(data) - length:
            data = self._file.read(offset, min(length + ahead, self._file.size - offset))
            start, self.recent = offset, (offset, data)
        return data[offset - start : offset - start + length]


class Archive:
    """An archive's directory. ``members`` are as ``np.load`` lists them, if they are data."""

    signature = None

    def __init__(self, file: File, max_header: int) -> None:
        self._size, self._max_header = file.size, max_header
        read = _Reads(file)
        self._start, length = _find_directory(read, file.size, max_header)
        entries = _zip.parse_directory(read(self._start, length))
        self.footprint = _ENTRY_BYTES * len(entries) + 3 * length + _TAIL
        # As in np.load, an exact name beats one that lacks ".npy", and the last duplicate wins.
        exact = {entry.name: entry for entry in entries}
        short = {entry.name.removesuffix(".npy"): entry for entry in entries}
        former = {_zip.former_name(entry): entry for entry in entries if entry.extra}
        self._named = {n.removesuffix(".npy"): e for n, e in former.items()} | former
        self._named |= short | exact
        self._files = [entry for name, entry in exact.items() if _is_data(name, exact)]
        self.members = [name for name, entry in short.items() if _is_data(entry.name, exact)]
        guessable = len(entries) <= _MOST_SIGNED and file.size - self._start <= _zip.LONGEST_END
        tail = read(self._start, file.size - self._start) if guessable else b""
        noise = _zip.directory_noise(entries if guessable else ())
        self._marks = _zip.fragments(tail, self._start, noise)
        self._recent = read.recent
        self._advice: str | None = None
        self._lead = min((entry.local for entry in entries), default=0)
        """The bytes before the first member, such as those of an earlier archive."""

    def array(self, file: File, member: str | None) -> StoredArray:
        if member is None and len(self._files) == 1:
            entry = self._files[0]
        elif member is not None and member in self._named:
            entry = self._named[member]
        else:
            raise self._no_such_member(member)
        try:
            return self._locate(_Reads(file, self._recent), _zip.widen(entry))
        except Error as error:
            foreign = not entry.name.endswith(".npy") and self._foreign()
            error.args = (_about(entry, foreign or error.args[0]),)
            raise

    def _no_such_member(self, member: str | None) -> MismatchError:
        if foreign := self._foreign():
            return MismatchError(foreign)
        names = [entry.name.removesuffix(".npy") for entry in self._files]
        error = no_such_member("archive", names, member)
        return MismatchError(f"{error}{sparse_advice(names)}")

    def _foreign(self) -> str:
        if self._advice is None:  # once, since it may be asked for each of many members
            names = [entry.name for entry in self._files]
            has_arrays = any(name.endswith(".npy") for name in names)
            self._advice = "" if has_arrays else foreign_archive(names)
        return self._advice

    def _locate(self, read: _Reads, entry: _zip.Entry) -> StoredArray:
        _zip.check_entry(entry, self._start)
        head = read(entry.local, _zip.LOCAL.size + len(entry.raw_name), _READ_AHEAD)
        start = entry.local + _zip.local_size(head, entry)
        _zip.check_end(entry, start, self._start)
        if entry.method == _zip.DEFLATED:
            return self._deflated(read, entry, start)
        local = read(entry.local, start - entry.local, _READ_AHEAD)
        prefix = read(start, min(entry.size, _READ_AHEAD // 2))
        raw = read(start, _npy.header_size(prefix, entry.size, self._max_header))
        inner = _npy.parse_header(raw, entry.size).stored
        checksum = signature = None
        if len(raw) + inner.nbytes == entry.size:  # or it also covers bytes that follow the data
            at = self._start + entry.at + _zip.CRC_IN_ENTRY
            checksum = Checksum(at, zlib.crc32(raw), _about(entry, _BAD_CRC))
        if self._marks:
            marks = _zip.fragments(local + raw, entry.local, _zip.local_noise(local, entry))
            # The first bytes decide whether a file is opened as an archive at all.
            magic = [(0, _zip.MAGICS[0])] if entry.local else []
            signature = Signature((*magic, *marks, *self._marks), self._size, exact=True)
        storage = Strided(start + len(raw), inner.storage.strides, checksum)
        surplus = self._lead + entry.size - len(raw) - inner.nbytes
        return StoredArray(".npz", inner.dtype, inner.shape, storage, signature, None, surplus)

    def _deflated(self, read: Read, entry: _zip.Entry, start: int) -> StoredArray:
        size, length = entry.size, entry.compressed
        head = inflate_start(read, start, length, min(size, _USUAL_HEADER), size)
        offset = _npy.header_size(head, size, self._max_header)
        if offset > len(head):
            head = inflate_start(read, start, length, offset, size)
        inner = _npy.parse_header(head[:offset], size).stored
        codec = DeflatedMember(entry.name.removesuffix(".npy"), offset, size, entry.crc)
        storage = Encoded(start, inner.storage.strides, length, codec)
        digest = entry.crc.to_bytes(4, "little")
        surplus = self._lead + size - offset - inner.nbytes
        return StoredArray(".npz", inner.dtype, inner.shape, storage, None, digest, surplus)


def _is_data(name: str, names: Container[str]) -> bool:
    if "._" in name and (sidecar := _SIDECAR.fullmatch(name)) and sidecar[1] + sidecar[2] in names:
        return False
    return not _NOT_DATA.search(name)


def claims(head: bytes) -> bool:
    return head.startswith(_zip.MAGICS)


def open(file: File, head: bytes, max_header: int) -> Archive:
    return Archive(file, max_header)


def least_size(start: File, head: bytes, max_header: int) -> tuple[int, bool]:
    """The directory comes last, but the first member may already be too large."""
    return _zip.first_member_size(start.read) if head.startswith(_zip.MAGICS[0]) else 0, False


def _about(entry: _zip.Entry, message: str) -> str:
    return f"member {quote_name(entry.name.removesuffix('.npy'))}: {message}"


def _find_directory(read: Read, size: int, max_header: int) -> tuple[int, int]:
    """Return the directory's offset and length."""
    for reach in (_TAIL, _zip.LONGEST_END):
        base = max(size - reach, 0)
        tail = read(base, size - base)
        if (at := _zip.find_end(tail)) >= 0:
            break
    else:
        raise FormatError(
            f"truncated or half-written archive: found {size} bytes, expected them to finish with "
            "a zip directory; wait for its writer to finish, or copy it again"
        )
    length, start, _ = _zip.END.unpack_from(tail, at)
    end = base + at
    if start + length != end and end >= _zip.LOCATOR.size + _zip.END64.size:
        locator = end - _zip.LOCATOR.size
        magic, record, _ = _zip.LOCATOR.unpack(read(locator, _zip.LOCATOR.size))
        if magic == b"PK\6\7" and record + _zip.END64.size <= locator:
            magic, length, start = _zip.END64.unpack(read(record, _zip.END64.size))
            if magic != b"PK\6\6":
                raise _zip.damaged(f"found {magic!r} at byte {record}, expected a zip64 record")
            end = record
    if start + length != end:
        raise _zip.damaged(
            f"it declares a directory of {length} bytes at byte {start}, "
            f"expected one that ends at byte {end}"
        )
    if length > (limit := max(max_header, _MAX_DIRECTORY)):
        raise LimitError(
            f"the archive's directory takes {length} bytes, more than the limit of {limit}; "
            "if you trust the file, raise the limit with Engine(max_header=...)"
        )
    return start, length

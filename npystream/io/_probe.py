"""Finds out what many files hold by reading their headers."""

from dataclasses import dataclass, field

import numpy as np

from npystream.errors import Error, FormatError
from npystream.io import _table
from npystream.io._access import Access, Ints
from npystream.io._npy import PREFIX, Header, check_size, header_size, parse_header

_GLANCE = 256
"""Bytes read before a header's length is known. Only records have longer headers."""


@dataclass(frozen=True)
class Stored:
    """An array in a file."""

    header: Header
    start: int
    """The file offset of the data."""
    marks: tuple[tuple[int, bytes], ...]
    """Bytes, by offset, which prove that another file holds its array in just this way."""


@dataclass
class Probe:
    """What was found, for each file asked about."""

    which: Ints
    """An index into ``kinds``, or -1 for the files in ``errors``."""
    stamps: Ints
    """Size, modification time and inode."""
    kinds: list[Stored] = field(default_factory=list)
    errors: dict[int, Exception] = field(default_factory=dict)


def changed(path: str) -> FormatError:
    """Return the error for a file that is no longer what its header said."""
    return FormatError(
        "the file was changed, replaced or cut short after its header was read; finish writing "
        "files before reading them, then make a new source",
        path=path,
    )


def probe(access: Access, files: Ints) -> Probe:
    """Read the headers of ``files``. The parser sees each distinct header once."""
    count = len(files)
    heads = np.zeros((count, _GLANCE), np.uint8)
    rows = np.zeros((count, 5), np.int64)
    rows[:, _table.FILE] = np.arange(count)
    rows[:, _table.LENGTH] = _GLANCE
    rows[:, _table.DEST] = rows[:, _table.FILE] * _GLANCE
    outcome = access.read(files, rows, [heads.reshape(-1)], stat=True)
    assert outcome.stamps is not None
    found = Probe(np.full(count, -1), outcome.stamps)
    known: dict[Stored, int] = {}

    def examine(k: int) -> Stored | None:
        try:
            if outcome.got[k] < 0:
                raise access.failure(files[k], int(outcome.got[k]))
            head = heads[k, : outcome.got[k]].tobytes()
            stored = _parse(access, int(files[k]), head, int(found.stamps[k, 0]))
        except (Error, OSError) as error:
            found.errors[k] = error
            return None
        found.which[k] = known.setdefault(stored, len(known))
        return stored

    for alike in _group(heads):
        stored = examine(int(alike[0]))
        rest = alike[1:]
        if stored is not None and stored.start <= _GLANCE and len(rest):
            whole = found.stamps[rest, 0] >= stored.start + stored.header.nbytes
            whole &= outcome.got[rest] >= stored.start
            found.which[rest[whole]] = known[stored]
            rest = rest[~whole]
        for k in rest.tolist():
            examine(k)
    found.kinds = list(known)
    return found


def groups_of(labels: Ints) -> list[Ints]:
    """Split ``range(len(labels))`` by label, keeping each part in ascending order."""
    order = np.argsort(labels, kind="stable")
    edges = np.flatnonzero(np.diff(labels[order])) + 1
    return np.split(order, edges) if len(order) else []


def _group(heads: np.ndarray) -> list[Ints]:
    """Group the files whose first bytes are equal up to the end of the header."""
    if len(heads) == 1:
        return [np.zeros(1, np.int64)]
    # Only the low half of a four-byte length is used. Where it misleads, `probe` looks again.
    ends = heads[:, 8:10].copy().view("<u2").astype(np.int32) + np.where(heads[:, 6:7] == 1, 10, 12)
    bare = heads * (np.arange(_GLANCE) < ends)
    return groups_of(np.unique(bare.view(f"V{_GLANCE}")[:, 0], return_inverse=True)[1])


def _parse(access: Access, file: int, head: bytes, size: int) -> Stored:
    path = access.listing.path(file)
    if len(head) < min(size, PREFIX):
        raise changed(path)
    offset = header_size(head, size=size, max_header=access.max_header, path=path)
    if offset > len(head):
        buffer = bytearray(offset)
        outcome = access.read(np.array([file]), np.array([[0, 0, offset, 0, 0]]), [buffer])
        if outcome.incomplete:
            got = int(outcome.got[0])
            raise access.failure(file, got) if got < 0 else changed(path)
        head = bytes(buffer)
    raw = head[:offset]
    header = parse_header(raw, path=path)
    check_size(header, size, path=path)
    return Stored(header, offset, ((0, raw),))

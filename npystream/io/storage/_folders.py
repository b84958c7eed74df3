"""Folders and prefixes that count as one file: those that hold Zarr's metadata."""

import os
from collections.abc import Hashable, Sequence
from contextlib import suppress

import numpy as np

from npystream._typing import Ints
from npystream.errors import Error
from npystream.io.storage._store import Store, StoredFile, changed
from npystream.io.storage._table import table_rows
from npystream.io.storage._walk import MARKS

_FIRST_READ = 16 << 10
_ROUND_BYTES = 16 << 20

_Part = tuple[bytes, Ints] | Error | OSError | None


def open_folder(store: Store, number: int, got: int, head: bytes = b"") -> "StoredFolder | None":
    """Return a listed path as a folder, if it is one. ``got`` and ``head`` are from reading it."""
    if not store.may_be_folder(number, got, head):
        return None
    parts = (folder := StoredFolder(store, number)).read_parts(MARKS, 0, 0)
    return folder if any(isinstance(part, tuple) for part in parts) else None


class StoredFolder(StoredFile):
    """Folder ``number`` of a store, which counts the bytes that are read below it."""

    def __init__(self, store: Store, number: int) -> None:
        super().__init__(store, number, 0)

    def read(self, offset: int, length: int) -> bytes:
        return b""

    def below(self, names: str) -> Store:
        """Return a store over some of its files. Each name is followed by a NUL."""
        return self._store.listing.below(self.number, names).store(self._store.ways)

    def version_of(self, name: str) -> Hashable | None:
        with suppress(OSError):
            if (location := self.location) is not None:
                status = os.stat(location + b"/" + os.fsencode(name))
                return status.st_size, status.st_mtime_ns, status.st_ino
        return None

    def subfolders(self, prefix: str) -> list[str] | None:
        return self._store.listing.subfolders(self.number, prefix)

    def read_parts(self, names: Sequence[str], offset: int, length: int) -> list[_Part]:
        """See ``Folder`` among the formats."""
        store, count = self.below("\0".join([*names, ""])), len(names)
        nothing, files = np.zeros(count, np.int64), np.arange(count)
        parts = _read(store, files, nothing, nothing + (offset == 0) * min(length, _FIRST_READ))
        for first in range(0, count, step := _ROUND_BYTES // (length + 1) + 1):
            more = []
            for k, part in enumerate(parts[first : first + step], first):
                if isinstance(part, tuple):
                    start = max(part[1].item(0) + offset, 0) if offset < 0 else offset
                    if len(part[0]) < (wanted := min(length, part[1].item(0) - start)):
                        more.append((k, start, wanted))
            for (k, *_), part in zip(
                more, _read(store, *np.array(more).T) if more else (), strict=True
            ):
                before = parts[k]
                assert isinstance(before, tuple)
                same = isinstance(part, tuple) and (part[1][:2] == before[1][:2]).all()
                parts[k] = part if same or isinstance(part, Exception) else changed(store.path(k))
        self._store.bytes_read += store.bytes_read
        return parts


def _read(store: Store, files: Ints, offsets: Ints, lengths: Ints) -> list[_Part]:
    places, buffer = lengths.cumsum() - lengths, np.empty(lengths.sum(), np.uint8)
    rows = table_rows(np.arange(len(files)), offsets, lengths, 0, places)
    outcome = store.read(np.ascontiguousarray(files), rows, [buffer], stat=True)
    assert outcome.stamps is not None
    results = zip(
        files.tolist(), outcome.got.tolist(), places.tolist(), outcome.stamps, strict=True
    )
    return [
        (buffer[at : at + got].tobytes(), stamp)
        if got >= 0
        else None
        if store.is_absent(file, got)
        else store.failure(file, got)
        for file, got, at, stamp in results
    ]

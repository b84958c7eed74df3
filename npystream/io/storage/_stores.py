"""What the engine needs of the stores, whichever they are: a single file, and their threads."""

import functools
import os
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from npystream._typing import Ints
from npystream.io.storage import _table
from npystream.io.storage._bytes import STAMP, MemoryStore, OneFileStore
from npystream.io.storage._descriptors import KeptFiles
from npystream.io.storage._folders import open_folder
from npystream.io.storage._kvikio import load_kvikio
from npystream.io.storage._listing import Listing
from npystream.io.storage._store import Store, StoredFile, changed
from npystream.io.storage._ways import Ways
from npystream.io.storage.remote._bridge import Bridge, waited_seconds
from npystream.io.storage.remote._listing import RemoteListing
from npystream.io.storage.remote._runtime import let_clients_finish
from npystream.io.storage.remote._url import Remote

__all__ = ["Bridge", "Remote", "let_clients_finish", "load_kvikio"]

_SMALL_FILE = 1 << 20
_SMALL_OBJECT = 256 << 10
_HEAD = 16 << 10
_FIRST = np.zeros(1, np.int64)
_SMALL_READ = _table.gather_rows(_FIRST, _SMALL_FILE)
_HEAD_READ = _table.gather_rows(_FIRST, _HEAD)
_thread = threading.local()


def storage_seconds() -> float:
    """Return how long this thread has waited for storage, near or remote."""
    return _table.blocked_seconds() + waited_seconds()


class Opened(NamedTuple):
    """One file of a store, with the stamp that it must keep, as a row."""

    store: Store
    file: StoredFile
    stamp: Ints
    borrowed: "Callable[[], Opened] | None" = None
    """If the bytes are in memory that this thread reuses: how to open the file for another."""

    @classmethod
    def of(cls, store: OneFileStore) -> "Opened":
        """Return the file of a store that has only one."""
        return cls(store, store.file(), STAMP)

    def reopened(self) -> "Opened":
        """Return the same file for another thread or a later time, without what was read ahead."""
        if self.borrowed is not None:
            return self.borrowed()
        store = self.store.fresh()
        return Opened(store, StoredFile(store, 0, self.file.size, self.stamp[0]), self.stamp)


def open_file(place: str | Remote, ways: Ways, *, shared: bool = False) -> Opened:
    """Open a file or an object, for one read or to be ``shared``. A small one is read whole."""
    if isinstance(place, Remote):
        store, size = RemoteListing.of_objects([place]).store(ways), _SMALL_OBJECT
        path, buffer = store.listing.path(0), np.empty(size, np.uint8).data
        outcome = store.read(_FIRST, _table.gather_rows(_FIRST, size), [buffer], stat=True)
        got, location = int(outcome.got[0]), None
        if folder := open_folder(store, 0, got, bytes(buffer[: min(max(got, 0), 1)])):
            return Opened(store, folder, STAMP)
        if got < 0:
            raise store.failure(0, got)
    else:  # a listing and a store would cost more than the read
        path, size, name = place, _SMALL_FILE, os.fsencode(place) + b"\0"
        if not hasattr(_thread, "buffer"):
            _thread.buffer = np.empty(size, np.uint8).data
        buffer = _thread.buffer
        outcome = _table.read_table(
            name, _FIRST, _FIRST, _SMALL_READ, [buffer], stat=True, way=ways.way
        )
        ways.note(outcome.ways)
        if (got := int(outcome.got[0])) < 0:
            return _as_folder(_listing(place).store(ways), 0, got)
        location = name[:-1] if name[0] == ord("/") else os.path.join(os.getcwdb(), name[:-1])
    assert outcome.stamps is not None
    stamp, length = outcome.stamps, outcome.stamps.item(0)
    if got != min(length, size):
        raise changed(path)
    if got < length:
        return _stored(place, ways, stamp, bytes(buffer[:_HEAD]), shared)
    memory = MemoryStore([memoryview(bytes(buffer[:got])) if shared else buffer[:got]], path)
    memory.read_from(location, ways)
    again = None if shared else functools.partial(_stored, place, ways, stamp)
    return Opened(memory, memory.file(), STAMP, again)


def open_listed(listing: Listing, number: int) -> Opened:
    """Open one file of a listing, by a read of its start. That is all of a small one."""
    store, head = listing.store(), np.empty(_HEAD, np.uint8)
    outcome = store.read(np.array([number]), _HEAD_READ, [head], stat=True)
    if (got := outcome.got.item(0)) < 0:
        return _as_folder(store, number, got)
    if folder := open_folder(store, number, got, head[: min(got, 1)].tobytes()):
        return Opened(store, folder, STAMP)
    assert outcome.stamps is not None
    stamp, size = outcome.stamps, outcome.stamps.item(0)
    if got != min(size, _HEAD):
        raise changed(store.path(number))
    if got == size:
        memory = MemoryStore([head.data[:got]], store.path(number))
        return Opened.of(memory.read_from(store.location(number), store.ways))
    return Opened(store, StoredFile(store, number, size, stamp[0], head.tobytes()), stamp)


def open_paths(paths: list[str], ways: Ways) -> Store:
    """Return a store over local paths. No file is touched."""
    return Listing.of(paths, "" if all(map(os.path.isabs, paths)) else os.getcwd()).store(ways)


def _as_folder(store: Store, number: int, got: int) -> Opened:
    """Open a path that could not be read as a file, or raise for that."""
    if (folder := open_folder(store, number, got)) is None:
        raise store.failure(number, got)
    return Opened(store, folder, STAMP)


def _stored(
    place: str | Remote, ways: Ways, stamp: Ints, head: bytes = b"", keep: bool = False
) -> Opened:
    listing = _listing(place)
    store = listing.store(ways, KeptFiles(listing) if keep else None)
    return Opened(store, StoredFile(store, 0, stamp.item(0), stamp[0], head), stamp)


def _listing(place: str | Remote) -> Listing:
    if isinstance(place, Remote):
        return RemoteListing.of_objects([place])
    return Listing.of([place], "" if os.path.isabs(place) else os.getcwd())

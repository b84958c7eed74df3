"""Whole arrays and shared chunks kept in memory, for rows that are not ranges of their file.

A row of an encoded array needs everything before it decoded, and a row of a Fortran-order array
is spread over the whole file.

An array that a worker is decoding or copying from counts against the limit and is never evicted.
A worker uses one array at a time and the largest fits, so one that waits for room will get it.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from npystream._kept_errors import copy_of, without_frames
from npystream._typing import Bytes
from npystream.errors import Error, LimitError
from npystream.io.formats._format import StoredArray
from npystream.io.reading._decoded_chunks import DecodedChunks
from npystream.io.reading._shared_chunks import Bands, SharedChunks
from npystream.io.reading._storage_kinds import is_encoded

_MARGIN = 16 << 20


class Need(NamedTuple):
    """A kind of array, the number of files that hold one, and the path of the first."""

    stored: StoredArray
    files: int
    path: str
    bands: Bands | None = None
    """Set if the array is chunked, so that chunks are kept and not all of it."""


@dataclass(eq=False)
class _Entry:
    nbytes: int
    users: int = 0
    data: Bytes | None = None
    error: BaseException | None = None
    decoding: threading.Lock = field(default_factory=threading.Lock)


class RowCache:
    """Holds at most ``limit`` bytes, and decodes each array once however many workers want it."""

    def __init__(
        self,
        columns: Iterable[list[Need]],
        *,
        room: int,
        in_order: bool,
        blocks: tuple[int, int] | None = None,
    ) -> None:
        """Size the cache: for all the arrays, or if read in order for each column's largest.

        ``blocks`` is the size and the window of a shuffle in blocks.

        Raises:
            LimitError: The encoded arrays do not fit in ``room``.
        """
        columns = list(columns)
        everything = [some for needs in columns if (some := [n for n in needs if not n.bands])]
        encoded = [[need for need in needs if is_encoded(need.stored)] for needs in everything]
        self._takes_fortran = bool(everything) and _size(everything, in_order) <= room
        size = _size(everything if self._takes_fortran else encoded, in_order)
        if size > room:
            largest = max((n for needs in encoded for n in needs), key=lambda n: n.stored.nbytes)
            how = "each member" if in_order else "in any but their own order, all members"
            raise LimitError(
                "rows of compressed members, and of stacks that are not in C order and one byte "
                f"order, are served from memory, and {how} must fit in half of host_memory: they "
                f"need {size:,} bytes and have {room:,}; save the files uncompressed, as np.savez "
                "does, from np.ascontiguousarray(array), or raise Engine(host_memory=...)",
                path=largest.path,
            )
        # In order, workers on either side of a file's end need both files.
        self._whole = min(2 * size + _MARGIN, room, _size(everything, False)) if size else 0
        self.shared = SharedChunks(
            [[n.bands for n in needs if n.bands] for needs in columns], room - self._whole
        )
        self.chunks = DecodedChunks(self.shared.size(in_order=in_order, blocks=blocks))
        self.limit = self._whole + self.chunks.limit
        self._changed = threading.Condition(threading.Lock())
        self._entries: OrderedDict[object, _Entry] = OrderedDict()
        self._held = 0

    def takes(self, stored: StoredArray) -> bool:
        """Say whether an array's rows are served from here."""
        return is_encoded(stored) or self._takes_fortran

    def bytes_for(self, stored: StoredArray) -> int:
        """Return what an array takes here while its rows are served."""
        return stored.nbytes * self.takes(stored)

    def use(
        self, key: object, nbytes: int, decode: Callable[[], Bytes], copy: Callable[[Bytes], None]
    ) -> None:
        """Call ``copy`` with an array's bytes, which ``decode`` gives unless they are here."""
        with self._changed:
            self._changed.wait_for(lambda: key in self._entries or self._make_room(nbytes))
            if (entry := self._entries.get(key)) is None:
                entry = self._entries[key] = _Entry(nbytes)
                self._held += nbytes
            self._entries.move_to_end(key)
            entry.users += 1
        try:
            with entry.decoding:
                if entry.data is None and entry.error is None:
                    try:
                        entry.data = decode()
                    except Error as error:  # any other is worth another try
                        entry.error = without_frames(error)
            if entry.data is None:
                assert entry.error is not None
                raise copy_of(entry.error)
            copy(entry.data)
        finally:
            with self._changed:
                entry.users -= 1
                self._changed.notify_all()

    def clear(self) -> None:
        """Let go of every array. This takes no lock, and is for when no more reads are wanted."""
        self._entries = OrderedDict()
        self.chunks.clear()

    def _make_room(self, nbytes: int) -> bool:
        entries = self._entries
        while entries and self._held + nbytes > self._whole:
            key = next((key for key, entry in entries.items() if not entry.users), None)
            if key is None:
                return False
            entries[key].data = None  # its last user may still refer to the entry
            self._held -= entries.pop(key).nbytes
        return True


def _size(columns: list[list[Need]], in_order: bool) -> int:
    if in_order:
        return sum(max((n.stored.nbytes for n in needs), default=0) for needs in columns)
    return sum(need.stored.nbytes * need.files for needs in columns for need in needs)


NO_CACHE = RowCache([], room=0, in_order=True)

"""Decoded chunks, kept for the samples that have yet to use them.

A chunk goes when its last sample has claimed it, or else when it is the longest unused and room is
needed. A worker decodes all that it has claimed before it waits for another's, so none waits for
ever.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from npystream._typing import Bytes

ENTRY_BYTES = 512
"""What keeping a chunk costs besides its data."""


@dataclass(slots=True, eq=False)
class Entry:
    """One chunk. If it has no ``data`` once ``done`` is set, it could not be decoded."""

    nbytes: int
    users: int
    """The samples that have yet to claim it."""
    done: threading.Event
    data: Bytes | None = None


class DecodedChunks:
    """Holds at most ``limit`` bytes."""

    def __init__(self, limit: int) -> None:
        self.limit, self._held = limit, 0
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, Entry] = OrderedDict()

    def find(self, keys: Sequence[Hashable], present: Sequence[int]) -> list[Entry | None]:
        """Claim those chunks that are here or on their way, each for so many samples."""
        with self._lock:
            return list(map(self._take, keys, present))

    def claim(
        self, asked: Sequence[tuple[Hashable, int, int]], nbytes: int, done: threading.Event
    ) -> list[Entry | None]:
        """Like :meth:`find`, but add the chunks that others will use, for the caller to decode.

        ``asked`` has each one's key, the samples that claim it now, and all that use it.
        """
        found, nbytes = [], nbytes + ENTRY_BYTES
        with self._lock:
            entries = self._entries
            for key, here, everywhere in asked:
                entry = self._take(key, here)
                if entry is None and here < everywhere and nbytes <= self.limit:
                    while self._held + nbytes > self.limit:
                        self._held -= entries.popitem(last=False)[1].nbytes
                    entry = entries[key] = Entry(nbytes, everywhere - here, done)
                    self._held += nbytes
                found.append(entry)
        return found

    def clear(self) -> None:
        """Let go of every chunk. This takes no lock, and is for when no more reads are wanted."""
        for entry in list(self._entries.values()):
            entry.data = None

    def _take(self, key: Hashable, present: int) -> Entry | None:
        if (entry := self._entries.get(key)) is None:
            return None
        entry.users -= present
        if (failed := entry.done.is_set() and entry.data is None) or entry.users <= 0:
            self._held -= self._entries.pop(key).nbytes
        else:
            self._entries.move_to_end(key)
        return None if failed else entry

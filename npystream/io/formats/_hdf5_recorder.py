"""The file object that h5py reads.

h5py holds its lock meanwhile, and any thread that collects one of its objects waits for that lock.
A request needs other threads, so none is made from inside h5py: the attempt fails, the missing
range is fetched, and the attempt is made again.
"""

import os
from typing import Any

from npystream.io.formats._format import ListedFile

_LOCAL_AHEAD, _FIRST_AHEAD, _LATER_AHEAD = 4 << 10, 16 << 10, 512 << 10
_FEW_BLOCKS = 4

Blocks = list[tuple[int, bytes]]
"""Ranges that were read ahead, each with its offset."""


class NotFetchedError(Exception):
    """Its arguments are the start and the stop of a range that takes a request."""


class Recorder:
    """Notes each range that h5py asks for, and the first error."""

    def __init__(self, file: ListedFile, blocks: Blocks | None = None) -> None:
        self.file, self._blocks = file, [] if blocks is None else blocks
        self._local, self._position = file.location is not None, 0
        self.ranges: dict[tuple[int, int], bytes | None] = {}
        """With their bytes, unless the file is local."""
        self.error: BaseException | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._position = offset + (0, self._position, self.file.size)[whence]

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        """An exception would leave HDF5 unable to close the file, so zeros stand for what fails."""
        view = memoryview(buffer).cast("B")
        start = min(max(self._position, 0), self.file.size)
        span, data = (start, min(start + len(view), self.file.size)), b""
        try:
            if self.error is None:
                data = self.read(*span, fetch=self._local)
                self.ranges[span] = None if self._local else data
        except BaseException as error:
            self.error = error
        view[:] = data.ljust(len(view), b"\0")
        return len(view)

    def fetch(self, start: int, stop: int) -> None:
        """Get a range that was missing, for another attempt."""
        self.ranges[start, stop], self.error = self.read(start, stop), None

    def read(self, start: int, stop: int, *, fetch: bool = True) -> bytes:
        """Return a range. HDF5 makes many small reads, so more is read than it asks for."""
        file, blocks = self.file, self._blocks
        if (known := self.ranges.get((start, stop))) is not None:
            return known
        for first, block in reversed(blocks):
            if first <= start and stop <= first + len(block):
                return block[start - first : stop - first]
        if not fetch:
            raise NotFetchedError(start, stop)
        ahead = _LOCAL_AHEAD * (not blocks)
        if not self._local:  # an index of chunks lies all over the file
            ahead = _FIRST_AHEAD if len(blocks) < _FEW_BLOCKS else _LATER_AHEAD
        if stop - start >= ahead:
            return file.read(start, stop - start)
        first = start - start % _LOCAL_AHEAD if stop - start + _LOCAL_AHEAD <= ahead else start
        block = file.read(first, min(ahead, file.size - first))
        blocks[:] = [*blocks[:_FEW_BLOCKS], *blocks[_FEW_BLOCKS:][-_FEW_BLOCKS:], (first, block)]
        return block[start - first : stop - first]

"""One task's way to the files of a listing."""

import errno
import os
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from npystream.io import _table
from npystream.io._listing import Listing

Ints = NDArray[np.int64]
Buffer = bytearray | NDArray[np.uint8]

_DESCRIPTORS = "raise the limit with ulimit -n, or give the engine fewer threads"
_REMEDIES = {
    errno.ENOENT: "check the path, and that nothing has moved or deleted the file",
    errno.EACCES: "check the permissions of the file and of its folders",
    errno.EISDIR: "a list of paths must hold files; pass a folder by itself to search it",
    errno.ESPIPE: "this is a pipe, socket or device; save its contents to a regular file",
    errno.EIO: "the storage failed to deliver the file; check the disk or mount",
    errno.EMFILE: _DESCRIPTORS,
    errno.ENFILE: _DESCRIPTORS,
}


class Access:
    """Runs read tables over one listing, and counts their bytes. For one thread at a time."""

    def __init__(self, listing: Listing, *, max_header: int) -> None:
        self.listing = listing
        self.max_header = max_header
        self.bytes_read = 0

    def read(
        self, files: Ints, rows: Ints, buffers: Sequence[Buffer], *, stat: bool = False
    ) -> _table.Outcome:
        """Run a table; see :func:`npystream.io._table.read_table`."""
        listing = self.listing
        outcome = _table.read_table(listing.blob, listing.starts, files, rows, buffers, stat=stat)
        self.bytes_read += outcome.bytes_read
        return outcome

    def failure(self, file: int, got: int) -> OSError:
        """Return the error behind a row's negative result."""
        reason = os.strerror(-got)
        if remedy := _REMEDIES.get(-got):
            reason = f"{reason} ({remedy})"
        return OSError(-got, reason, self.listing.path(file))

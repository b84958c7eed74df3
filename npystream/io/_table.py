"""The read table: many file reads, described as data and run in one call.

Each row reads LENGTH bytes at OFFSET of a file to ``buffers[BUFFER][DEST:]``, in the table's order.

- Consecutive rows with the same FILE share one open and close, even if they are all empty.
- Those that follow each other in the file, with gaps of at most 2048 bytes, share one read.
- A failed open, fstat or close fails all those rows, and a failed read the rows that it left
  unfinished. The rest of the table goes on.

The C loop runs the whole table in one release of the GIL. The Python loop gives the same results
where the extension was not built.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from npystream.io import _pyloop

try:
    import npystream.io._native as _native
except ImportError:
    NATIVE = False
else:
    NATIVE = True

FILE, OFFSET, LENGTH, BUFFER, DEST = range(5)


class Outcome(NamedTuple):
    """What became of a table's rows. The arrays are the caller's."""

    incomplete: int
    """The number of rows whose `got` is not their LENGTH."""
    bytes_read: int
    """All bytes read from files, gaps included."""
    got: NDArray[np.int64]
    """Per row: the bytes read (fewer than LENGTH at the end of the file), or ``-errno``."""
    stamps: NDArray[np.int64] | None
    """Per file: size, mtime in nanoseconds and inode; zeros if it failed or has no row."""


def read_table(
    blob: bytes,
    starts: NDArray[np.int64],
    files: NDArray[np.int64],
    rows: NDArray[np.int64],
    buffers: Sequence[Any],
    *,
    fds: NDArray[np.int32] | None = None,
    stat: bool = False,
) -> Outcome:
    """Run the reads in `rows`, of shape (n, 5), blocking until all have ended.

    `blob` holds NUL-terminated paths, and path i begins at ``starts[i]``. A row's FILE indexes
    `files`, whose values index `starts`, so one `rows` array serves many sets of files. Where
    ``fds[FILE]`` is not negative, that descriptor is used and left open. `buffers` are writable
    and C-contiguous, and are not kept.

    With `stat`, each file is stamped after its reads; a directory then fails with EISDIR and any
    other file that is not regular with ESPIPE. A FIFO never blocks.

    Raises ValueError, before any read, for a malformed table. The system's errors are never
    raised: they are in `Outcome.got`.
    """
    got = np.empty(len(rows), np.int64)
    stamps = np.zeros((len(files), 3), np.int64) if stat else None
    read_rows = _native.read_rows if NATIVE else _pyloop.read_rows
    incomplete, bytes_read = read_rows(blob, starts, files, rows, buffers, fds, got, stamps)
    return Outcome(incomplete, bytes_read, got, stamps)

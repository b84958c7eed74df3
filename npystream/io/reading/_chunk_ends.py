"""The first and last values of a chunked array, by which a checkpoint knows it.

Checkpoints store a hash of them, so which values these are may never change.
"""

import numpy as np

from npystream.errors import FormatError, LimitError
from npystream.io.formats._format import StoredArray
from npystream.io.reading._chunk_fetch import ChunkedFiles
from npystream.io.reading._chunk_grid import chunks_of, members_of
from npystream.io.reading._chunk_read import read_chunked
from npystream.io.reading._selection import SampleLayout, Selection, sample_read
from npystream.io.storage._listing import Listing
from npystream.io.storage._stores import open_listed

_LARGEST_CHUNK = 16 << 20


def ends_of(listing: Listing, file: int, stored: StoredArray, most: int) -> bytes:
    """Return a run of at most ``most`` bytes from each end. One that is damaged is left out.

    The bytes are as stored, and each run lies within two chunks.
    """
    member = members_of(stored)[0]
    storage = chunks_of(member)
    if not member.nbytes or storage.chain.widest > _LARGEST_CHUNK:
        return b""
    item = member.dtype.itemsize
    count = min([*member.shape[-1:], *storage.shape[-1:], max(most // item, 1)])
    run = SampleLayout(member.dtype, (count,), (item,), chunked=True)
    (read, _), size = sample_read(run, Selection(), None, None), count * item
    store, stored_file, stamp, _ = open_listed(listing, file)
    files, out = (
        ChunkedFiles(store, np.array([stored_file.number]), stamp),
        np.empty((2, size), np.uint8),
    )
    samples = np.zeros(2, np.int64), np.array([0, member.nbytes - size]), np.array([0, size])
    errors = read_chunked(member, read, files, samples, out.reshape(-1))
    for error in errors.values():
        if not isinstance(error, FormatError | LimitError):  # those are for its samples to report
            raise error
    return b"".join(out[end, :most].tobytes() for end in (0, 1) if end not in errors)

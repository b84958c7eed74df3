"""The first and last values of a chunked array, by which a checkpoint knows it.

Checkpoints store a hash of them, so which values these are may never change.
"""

import numpy as np

from npystream.errors import FormatError, LimitError
from npystream.io.formats._format import StoredArray
from npystream.io.reading._chunk_grid import chunks_of, members_of
from npystream.io.reading._item_read import ItemRead
from npystream.io.reading._region import Region
from npystream.io.reading._request import HEAP
from npystream.io.reading._selection import SampleOptions, Selection
from npystream.io.storage._listing import Listing
from npystream.io.storage._stores import open_listed

_LARGEST_CHUNK = 16 << 20


def ends_of(listing: Listing, file: int, stored: StoredArray, most: int) -> bytes:
    """Return a run of at most ``most`` bytes from each end. One that is damaged is left out."""
    member = members_of(stored)[0]
    storage = chunks_of(member)
    if not member.nbytes or storage.chain.widest > _LARGEST_CHUNK:
        return b""
    others, fitting = len(member.shape) - 1, max(most // member.dtype.itemsize, 1)
    count = min([*member.shape[-1:], *storage.shape[-1:], fitting])
    ends: list[Region] = [(0,) * others + (slice(count),), (-1,) * others + (slice(-count, None),)]
    opened, values = open_listed(listing, file), b""
    for region in ends if member.shape else [()]:
        try:
            item = ItemRead(opened, member, SampleOptions(Selection(), region))
            item.write(0, item.nbytes, out := np.empty(item.nbytes, np.uint8), HEAP)
        except (FormatError, LimitError):  # the samples that need it report that
            continue
        values += out[:most].tobytes()
    return values

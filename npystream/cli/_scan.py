"""Reading the header of every array in a listing, on several threads."""

import math
import os
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from npystream._typing import Ints
from npystream.cli._layout import Layout, in_fortran_order, layout_of
from npystream.cli._terminal import progress
from npystream.datasets._column import MAX_HEADER
from npystream.errors import Error
from npystream.io.formats._format import Contents, File, Format, StoredArray
from npystream.io.formats._registry import find_array
from npystream.io.reading._headers import Headers, in_threads
from npystream.io.reading._storage_kinds import is_encoded
from npystream.io.reading._surplus import surplus_of
from npystream.io.storage._listing import Listing


class Traits(NamedTuple):
    """All that headers tell about an array. ``dtype`` is in native order, as it is delivered."""

    member: str | None
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    big_endian: bool
    fortran: bool
    deflated: bool
    surplus: str | None
    """What the file holds besides, in words."""
    layout: Layout | None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Failure = Error | OSError | ImportError
Members = dict[str | None, Traits | Failure]
"""What one file holds. A file that cannot be opened has the one member ``None``."""


def scan(listing: Listing, given: Format | None, threads: int | None) -> list[Members]:
    """Examine every file, and every member of those that have any. No payload is read."""
    with progress("Reading headers", len(listing)) as advance:

        def examine(files: Ints) -> list[Members]:
            headers = Headers(listing.store(), MAX_HEADER)
            with suppress(ImportError):  # it is reported for each array that needs the package
                headers.prefetch(files, [(given, None)] if given else [])
            results, errors, _ = headers.examine(files, given, _members)
            advance(len(files))
            return [{None: errors[k]} if r is None else r for k, r in enumerate(results)]

        parts = in_threads(len(listing), threads or min(32, (os.cpu_count() or 1) + 4), examine)
    return [members for part in parts for members in part]


def _members(contents: Contents, file: File) -> Members:
    try:
        members = contents.members
    except ImportError as error:
        return {None: error}
    results: Members = {}
    for member in members:
        try:
            results[member] = _traits(find_array(contents, file, member), member, file)
        except (Error, OSError, ImportError) as error:
            results[member] = error
    return results


def _traits(stored: StoredArray, member: str | None, file: File) -> Traits:
    big_endian = stored.dtype != stored.dtype.newbyteorder("<")
    native = stored.dtype.newbyteorder("=")
    surplus = surplus_of(file, stored)
    form = native, stored.shape, big_endian, in_fortran_order(stored), is_encoded(stored)
    return Traits(member, *form, surplus.cause if surplus else None, layout_of(stored))

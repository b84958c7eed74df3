"""What a sample is."""

import os
from collections.abc import Iterable
from typing import final

from npystream.engine._selection import Selection
from npystream.io._listing import Listing, Where

PathArgument = str | bytes | os.PathLike[str] | os.PathLike[bytes]
WhereArgument = PathArgument | Iterable[PathArgument]


@final
class Files:
    """A source in which each file is one sample.

    Making a source touches no file. It is listed once, when a reader first needs it.

    Args:
        where: A file, a directory, a glob, or a sequence of paths, whose order is kept.
        pattern: What to look for in a directory and below it: by default ``"*.npy"``, or
            ``"*.npz"`` when ``member`` is given.
        member: The array to take from each ``.npz`` archive.
        field: The field to take from a record type, as a contiguous array.
        view: A type with which to relabel the bytes, as ``ndarray.view`` does.
        dtype: A type to cast to, or an ``Enum`` class. A value that does not fit is an error.
    """

    def __init__(
        self,
        where: WhereArgument,
        *,
        pattern: str | None = None,
        member: str | None = None,
        field: str | None = None,
        view: object = None,
        dtype: object = None,
    ) -> None:
        self._selection = Selection.checked(member=member, field=field, view=view, dtype=dtype)
        default = "*.npy" if member is None else "*.npz"
        self._where = Where.of(where, pattern, default_pattern=default)
        self._listed: Listing | None = None

    def _listing(self) -> Listing:
        if self._listed is None:
            self._listed = self._where.list()
        return self._listed

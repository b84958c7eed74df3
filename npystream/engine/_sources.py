"""What a sample is."""

import os
from collections.abc import Iterable
from typing import final

from npystream.io._listing import Listing, Where

PathArgument = str | bytes | os.PathLike[str] | os.PathLike[bytes]
WhereArgument = PathArgument | Iterable[PathArgument]


@final
class Files:
    """A source in which each file is one sample.

    Making a source touches no file. It is listed once, when a reader first needs it.

    Args:
        where: A file, a directory, a glob, or a sequence of paths, whose order is kept.
        pattern: What to look for in a directory and below it; ``"*.npy"`` by default.
    """

    def __init__(self, where: WhereArgument, *, pattern: str | None = None) -> None:
        self._where = Where.of(where, pattern)
        self._listed: Listing | None = None

    def _listing(self) -> Listing:
        if self._listed is None:
            self._listed = self._where.list()
        return self._listed

"""The table of formats, and the one way in which a file is opened as one of them."""

import reprlib
from collections.abc import Callable
from typing import NamedTuple, cast

from npystream.errors import Error, MismatchError
from npystream.io.formats import _hdf5, _npy, _npz, _safetensors, _zarr
from npystream.io.formats._format import (
    Contents,
    File,
    Folder,
    Format,
    ListedFile,
    Member,
    StoredArray,
)
from npystream.io.formats._npy import like_shapes as like_shapes
from npystream.io.formats._raw import Raw as Raw
from npystream.io.formats._raw import RawFormat
from npystream.io.formats._stack import stack
from npystream.io.formats._unknown import HEAD as HEAD
from npystream.io.formats._unknown import not_an_array

FormatArgument = Raw | Callable[[str], Raw] | None
"""The option ``format``."""

LEAST_HEAD = 12
"""This many leading bytes suffice to tell the formats apart."""
UNNAMED = "arr_0"
"""What ``np.savez`` calls an array that has no name."""
SURVEY_PATTERN = "*.np[yz]"

_FORMATS: tuple[tuple[Callable[[bytes], bool], Format], ...] = (
    (_npy.claims, _npy),
    (_npz.claims, _npz),
    (_safetensors.claims, _safetensors),
)


def default_pattern(member: object) -> str:
    """Return what is looked for in a folder, unless the caller says."""
    return "*.npy" if member is None else "*.npz"


class Parser(NamedTuple):
    """Opens files as the format that claims them, or as the one that the caller gave.

    Its methods raise ``FormatError``, ``LimitError``, ``MismatchError`` or
    ``UnsupportedDTypeError``, with the file's path.
    """

    max_header: int
    given: Format | None = None
    uploads: bool = False
    """Whether the files came from strangers. If not, each is a ``ListedFile`` or a ``Folder``."""

    @property
    def calls_user(self) -> bool:
        """Whether opening a file runs the caller's function, which may block."""
        return isinstance(self.given, RawFormat) and callable(self.given.given)

    def open(self, file: File, head: bytes | None = None) -> Contents:
        """Parse a file's header or directory. ``head`` is its first bytes, if they are at hand."""
        head = file.read(0, min(file.size, HEAD)) if head is None else head
        try:
            if not head and isinstance(file, Folder):
                return self._open_folder(file)
            if (claimant := self.given or _claimant(head)) is not None:
                return claimant.open(file, head, self.max_header)
            if not self.uploads and _hdf5.claims(file, head):
                return _hdf5.Contents(cast(ListedFile, file))
            raise not_an_array(head, size=file.size)
        except Error as error:
            error.path = file.path
            raise

    def least_size(self, start: File, head: bytes) -> tuple[int, bool]:
        """See :meth:`Format.least_size`."""
        try:
            if (claimant := self.given or _claimant(head)) is None:
                raise not_an_array(head, size=start.size)
            return claimant.least_size(start, head, self.max_header)
        except Error as error:
            error.path = start.path
            raise

    def _open_folder(self, folder: Folder) -> Contents:
        if self.given is not None:
            raise MismatchError(
                "format= was given, but this is a Zarr store, which describes itself; leave "
                "format out"
            )
        return _zarr.Contents(folder, self.max_header)


def find_array(contents: Contents, file: File, member: Member) -> StoredArray:
    """Describe one array of an opened file."""
    try:
        if isinstance(member, tuple):
            return stack(contents, file, member)
        return contents.array(file, member)
    except Error as error:
        error.path = file.path
        raise


def checked_format(given: object) -> Format | None:
    if isinstance(given, Raw) or (callable(given) and not isinstance(given, type)):
        return RawFormat(given)
    if given is not None:
        raise TypeError(
            "format must be a Raw, as in Raw('uint16'), or a function of the path that returns "
            f"one, not {reprlib.repr(given)}; other formats are told by their first bytes"
        )
    return None


def _claimant(head: bytes) -> Format | None:
    for claims, candidate in _FORMATS:
        if claims(head):
            return candidate
    return None

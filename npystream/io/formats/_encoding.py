"""The bytes of ``.npy`` and ``.npz`` files that are written. Arrays are always in C order."""

import struct
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any, cast

import numpy as np

from npystream._memo import Memo
from npystream._typing import Bytes, Shape
from npystream.dtypes._byte_order import footprint
from npystream.dtypes._names import describe
from npystream.errors import UnsupportedDTypeError
from npystream.io.formats._unknown import MAGIC

Parts = Sequence[bytes | Bytes]
"""Consecutive bytes of a file."""

_ALIGNMENT = 64
_MOST_DIGITS = 21
"""As NumPy does, a header has room for its first length to grow to this many digits."""
_LONGEST_NAME = 2**16 - 5

_descrs: Memo[np.dtype[Any], str] = Memo()


def npy_header(dtype: np.dtype[Any], shape: Shape) -> bytes:
    """Return a header, whose size does not depend on ``shape[0]``.

    Raises:
        UnsupportedDTypeError: The format cannot describe the type.
    """
    if (descr := _descrs.get(dtype)) is None:
        descr = _descrs.put(dtype, repr(_descr(dtype)), 2 * footprint(dtype))
    text = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}"
    text += " " * (_MOST_DIGITS - len(str(shape[0])) if shape else 0)
    try:
        version, encoded = 1, text.encode("latin-1")
    except UnicodeEncodeError:
        version, encoded = 3, text.encode()
    if version == 1 and len(encoded) + _ALIGNMENT >= 2**16:
        version = 2
    length = struct.Struct("<H" if version == 1 else "<I")
    start = MAGIC + bytes([version, 0])
    padding = _ALIGNMENT - (len(start) + length.size + len(encoded) + 1) % _ALIGNMENT
    return start + length.pack(len(encoded) + padding + 1) + encoded + b" " * padding + b"\n"


def _descr(dtype: np.dtype[Any]) -> object:
    if dtype.hasobject or dtype.kind == "T":
        raise _unsupported(dtype, "has no fixed size", "convert it with astype(), as to 'U16'")
    if dtype.subdtype is not None:
        return _descr(dtype.subdtype[0]), dtype.subdtype[1]
    if dtype.names is None or dtype.fields is None:
        # NumPy has no name for another library's type, such as bfloat16.
        return f"|V{dtype.itemsize}" if dtype.type.__module__ != "numpy" else dtype.str
    fields, end = list[tuple[object, ...]](), 0
    for name in dtype.names:
        kind, offset, *title = dtype.fields[name]
        if offset < end:
            cause = "has fields that overlap or are out of order"
            raise _unsupported(dtype, cause, "use numpy.lib.recfunctions.repack_fields")
        fields += [("", f"|V{offset - end}")] * (offset > end)
        descr = _descr(kind)
        label = (title[0], name) if title else name
        fields.append((label, *descr) if isinstance(descr, tuple) else (label, descr))
        end = offset + kind.itemsize
    return fields + [("", f"|V{dtype.itemsize - end}")] * (dtype.itemsize > end)


def _unsupported(dtype: np.dtype[Any], cause: str, remedy: str) -> UnsupportedDTypeError:
    found, expected = describe(dtype), "a fixed-size type that an .npy header can describe"
    return UnsupportedDTypeError(
        f"the input type is {found}, which {cause}; expected {expected}; {remedy}",
        found=found,
        expected=expected,
    )


def check_member(name: object) -> None:
    """Refuse a name that ``np.load`` would not give back."""
    if not isinstance(name, str):
        raise TypeError(f"the keys of a dict to save must be strings, not {name!r}")
    with suppress(UnicodeEncodeError):
        if "\0" not in name and len(name.encode()) <= _LONGEST_NAME:
            return
    raise ValueError(f"{name[:100]!r} cannot name a member: it is too long, or not plain text")


class _Collector:
    """A file for ``zipfile`` that cannot seek, so that sizes and checksums follow the data."""

    def __init__(self) -> None:
        self.parts: list[bytes | Bytes] = []

    def write(self, data: bytes | Bytes) -> int:
        self.parts.append(data)
        return len(data)

    def flush(self) -> None:
        """Nothing is buffered."""


class _Zip(zipfile.ZipFile):
    def __del__(self) -> None:
        """An archive that was given up is not closed."""


class ArchiveEncoder:
    """Encodes an ``.npz``, a piece at a time. What it returns may refer to the piece."""

    def __init__(self, *, compress: bool) -> None:
        self._out = _Collector()
        self._zip = _Zip(cast(IO[bytes], self._out), "w")
        self._method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
        self._member: IO[bytes] | None = None

    def add(self, name: str, header: bytes, offset: int, piece: Any) -> Parts:
        """Add a piece of a member's data. The one at offset 0 begins the member."""
        if not offset or self._member is None:
            self._end_member()
            entry = zipfile.ZipInfo(f"{name}.npy")
            entry.compress_type = self._method
            self._member = self._zip.open(entry, "w", force_zip64=True)
            self._member.write(header)
        self._member.write(piece)
        return self._take()

    def close(self) -> Parts:
        """Return the end of the archive."""
        self._end_member()
        self._zip.close()
        return self._take()

    def _end_member(self) -> None:
        if self._member is not None:
            self._member.close()

    def _take(self) -> Parts:
        parts: Parts = self._out.parts
        self._out.parts = []
        return parts

"""HDF5, and so netCDF-4, MATLAB 7.3, CXI and NeXus. h5py finds the bytes, and we read them.

Whatever cannot be addressed with certainty is described as chunks that h5py reads.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from npystream._memo import Memo
from npystream.errors import Error, FormatError
from npystream.io.formats._chunked import about
from npystream.io.formats._format import (
    File,
    ListedFile,
    Signature,
    StoredArray,
    Strided,
    no_such_member,
)
from npystream.io.formats._hdf5_dataset import describe_dataset
from npystream.io.formats._hdf5_file import encoded, leaves_file, library, opened, use
from npystream.io.formats._hdf5_recorder import Blocks, Recorder
from npystream.io.formats._hdf5_virtual import check_sources
from npystream.io.formats._unknown import HDF5_MAGIC

_LEAST_USER_BLOCK = 512
_SHORT_GAP = 256
_LONGEST_SIGNATURE = 64 << 10
_BARE_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"

_last_of_size: Memo[tuple[int, str | None], StoredArray] = Memo()


def claims(file: File, head: bytes) -> bool:
    """The magic is at the start, or after a user block, whose size is a power of two."""
    at = _LEAST_USER_BLOCK
    while not head.startswith(HDF5_MAGIC) and at + len(HDF5_MAGIC) <= file.size:
        head, at = file.read(at, len(HDF5_MAGIC)), 2 * at
    return head.startswith(HDF5_MAGIC)


class Contents:
    """The datasets of a file. They are listed only if their names are asked for."""

    signature, footprint = None, 0

    def __init__(self, file: ListedFile) -> None:
        self._file, self._blocks = file, Blocks()

    @cached_property
    def members(self) -> Sequence[str]:
        try:
            return use(Recorder(self._file, self._blocks), _datasets)
        except Error as error:
            error.path = self._file.path
            raise

    def array(self, file: File, member: str | None) -> StoredArray:
        source, key = Recorder(self._file, self._blocks), (file.size, member)
        if (like := _last_of_size.get(key)) is not None and _bears(source, like):
            return like
        name = None if member is None else member.strip("/")

        def find(handle: Any) -> StoredArray | None:
            nonlocal name
            if member is None:
                name = names[0] if len(names := _datasets(handle)) == 1 else None
            return None if name is None or "\0" in name else self._find(handle, name)

        try:
            stored = use(source, find)
        except Error as error:
            error.args = (about(name, error.args[0]),)
            raise
        if stored is None:
            raise no_such_member("HDF5 file", self.members, member)
        if isinstance(stored.storage, Strided) and (signature := _signature(source, stored)):
            size = 1024 + sum(len(mark) for _, mark in signature.marks)
            return _last_of_size.put(key, stored._replace(signature=signature), size)
        return stored

    def _find(self, handle: Any, name: str) -> StoredArray | None:
        h5py = library()
        if (leaves := leaves_file(handle, name)) is None:
            return None
        if not leaves:
            item = h5py.h5o.open(handle, encoded(name) or b"/")
            if not isinstance(item, h5py.h5d.DatasetID):
                return None
            plist = item.get_create_plist()
            if plist.get_layout() != h5py.h5d.VIRTUAL and not plist.get_external_count():
                return describe_dataset(self._file, handle, item, name, by_path=False)
        if self._file.location is None:
            raise FormatError(
                "its values are in other files, to which h5py follows only a local one; read "
                "those files themselves, or copy them all to a disk"
            )
        with opened(self._file.location) as whole:
            item = h5py.h5d.open(whole, encoded(name))
            check_sources(item)
            return describe_dataset(self._file, whole, item, name, by_path=True)


def _datasets(handle: Any) -> list[str]:
    """List each dataset once, but for the dimensions that netCDF stores as if they were."""
    h5py, names = library(), []

    def visit(name: bytes, info: Any) -> None:
        if info.type == h5py.h5o.TYPE_DATASET:
            names.append(name)

    h5py.h5o.visit(handle, visit, info=True)
    return [
        name.decode(errors="surrogateescape") for name in names if not _is_dimension(handle, name)
    ]


def _is_dimension(handle: Any, name: bytes) -> bool:
    h5py = library()
    if not h5py.h5a.exists(handle, b"NAME", obj_name=name):
        return False
    label = h5py.Dataset(h5py.h5d.open(handle, name)).attrs["NAME"]
    return isinstance(label, bytes) and label.startswith(_BARE_DIMENSION)


def _signature(source: Recorder, stored: StoredArray) -> Signature | None:
    """Return all that h5py looked at, but for the data, into which it may have read ahead."""
    first, spans = stored.storage.offset, list[list[int]]()
    last = first + stored.nbytes
    for start, stop in sorted(source.ranges):
        if spans and start <= spans[-1][1] + _SHORT_GAP:
            spans[-1][1] = max(spans[-1][1], stop)
        else:
            spans.append([start, stop])
    cut = [pair for a, b in spans for pair in ((a, min(b, first)), (max(a, last), b))]
    if sum(max(stop - start, 0) for start, stop in cut) > _LONGEST_SIGNATURE:
        return None
    marks = tuple((start, source.read(start, stop)) for start, stop in cut if start < stop)
    return Signature(marks, source.file.size, exact=True)


def _bears(source: Recorder, like: StoredArray) -> bool:
    assert like.signature is not None
    return all(source.read(at, at + len(mark)) == mark for at, mark in like.signature.marks)

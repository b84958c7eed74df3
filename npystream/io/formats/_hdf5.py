"""HDF5, and so netCDF-4, MATLAB 7.3, CXI and NeXus. h5py finds the bytes, and we read them.

Whatever cannot be addressed with certainty is described as chunks that h5py reads.
"""

import math
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from npystream._memo import Memo
from npystream._typing import Shape
from npystream.errors import Error, FormatError, LimitError, UnsupportedDTypeError
from npystream.io.formats._chunked import Chunked, about, bands_of
from npystream.io.formats._codec_libraries import missing_library
from npystream.io.formats._codecs import Chain
from npystream.io.formats._format import (
    File,
    ListedFile,
    Signature,
    StoredArray,
    Strided,
    check_dimensions,
    dense_strides,
    no_such_member,
    truncated,
)
from npystream.io.formats._hdf5_chunks import Finder, codec_of, filter_name, load_filters
from npystream.io.formats._hdf5_file import Blocks, Recorder, ask, encoded, leaves_file, library, opened

_MAGIC = b"\x89HDF\r\n\x1a\n"
_LEAST_USER_BLOCK = 512
_FEW_CHUNKS = 256
"""Up to this, listing the chunks costs less than opening the file again."""
_LEAST_ROW = 1 << 10
"""From this size on, a row of a plain chunk is worth a read of its own."""
_SHORT_GAP = 256
_LONGEST_SIGNATURE = 64 << 10
_BARE_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"

_last_of_size: Memo[tuple[int, str | None], StoredArray] = Memo()


def claims(file: File, head: bytes) -> bool:
    """The signature is at the start, or after a user block, whose size is a power of two."""
    at = _LEAST_USER_BLOCK
    while not head.startswith(_MAGIC) and at + len(_MAGIC) <= file.size:
        head, at = file.read(at, len(_MAGIC)), 2 * at
    return head.startswith(_MAGIC)


class Contents:
    """The datasets of a file. They are listed only if their names are asked for."""

    signature, footprint = None, 0

    def __init__(self, file: ListedFile) -> None:
        self._file, self._blocks = file, Blocks()

    @cached_property
    def members(self) -> Sequence[str]:
        try:
            with opened(Recorder(self._file, self._blocks)) as handle:
                return _datasets(handle)
        except Error as error:
            error.path = self._file.path
            raise

    def array(self, file: File, member: str | None) -> StoredArray:
        source, key = Recorder(self._file, self._blocks), (file.size, member)
        if (like := _last_of_size.get(key)) is not None and _bears(source, like):
            return like
        name = None if member is None else member.strip("/")
        try:
            with opened(source) as handle:
                if name is None and len(names := _datasets(handle)) == 1:
                    (name,) = names
                stored = None if name is None or "\0" in name else self._find(handle, name)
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
                return _describe(self._file, handle, item, name, by_path=False)
        if self._file.location is None:
            raise FormatError(
                "its values are in other files, to which h5py follows only a local one; read "
                "those files themselves, or copy them all to a disk"
            )
        with opened(self._file.location) as whole:
            item = h5py.h5d.open(whole, encoded(name))
            _check_sources(item)
            return _describe(self._file, whole, item, name, by_path=True)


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


def _describe(file: ListedFile, handle: Any, item: Any, name: str, *, by_path: bool) -> StoredArray:
    h5py, plist = library(), item.get_create_plist()
    dtype, shape, inner = _type_and_shape(item)
    axes, shape, layout = len(shape), shape + inner, plist.get_layout()
    strides, nbytes = dense_strides(shape, dtype.itemsize), math.prod(shape) * dtype.itemsize
    direct = not by_path and _is_stored_as_read(item)
    if not nbytes:
        return StoredArray("HDF5", dtype, shape, Strided(0, strides))
    # The offset of unwritten data is not always None.
    if direct and layout == h5py.h5d.CONTIGUOUS and item.get_storage_size() == nbytes:
        if (offset := item.get_offset()) + nbytes > file.size:
            raise truncated("HDF5 file", f"{offset + nbytes} bytes", file.size)
        return StoredArray("HDF5", dtype, shape, Strided(offset, strides))
    stated = plist.get_chunk() + inner if layout == h5py.h5d.CHUNKED else None
    chunks = stated or bands_of(shape[:axes], math.prod(inner) * dtype.itemsize) + inner
    filters = [plist.get_filter(k) for k in range(plist.get_nfilters())] if stated else []
    numbers = tuple(number for number, *_ in filters)
    codecs = tuple(filter(None, (codec_of(number, values) for number, _, values, _ in filters)))
    direct = direct and bool(stated) and len(codecs) == len(filters)
    direct = direct and not missing_library(codecs) and _has_true_index(handle, item)
    if not direct:
        load_filters(numbers)
    by_rows = direct and not filters and math.prod(chunks[1:]) * dtype.itemsize >= _LEAST_ROW
    parts = (1, *chunks[1:]) if by_rows else chunks
    finder = Finder(name, dtype, shape, chunks, axes, parts, numbers, direct, by_path)
    if direct and math.prod(-(-n // c) for n, c in zip(shape, chunks, strict=True)) <= _FEW_CHUNKS:
        finder.note(file, item)
    size, within = math.prod(parts) * dtype.itemsize, dense_strides(parts, dtype.itemsize)
    chain, fill = Chain(codecs if direct else (), size, size), _fill(item) if direct else b""
    names = tuple(map(filter_name, numbers))
    storage = Chunked(strides, name, parts, within, chain, fill, finder, stated, names)
    return StoredArray("HDF5", dtype, shape, storage)


def _type_and_shape(item: Any) -> tuple[np.dtype[Any], Shape, Shape]:
    """Also return the axes that an array type adds."""
    try:
        dtype, shape, inner = item.dtype, item.shape, ()
    except TypeError as error:
        raise _unsupported(f"one that NumPy lacks ({str(error)[:200]})") from None
    if dtype.hasobject:
        raise _unsupported("of variable length, or a reference")
    if shape is None:
        raise FormatError("it has an empty dataspace, and so no array; read another member")
    while dtype.subdtype is not None:
        dtype, inner = dtype.subdtype[0], inner + dtype.subdtype[1]
    check_dimensions(len(shape + inner))
    if math.prod(filter(None, shape + inner)) * dtype.itemsize >> 62:
        raise LimitError("it has 2**62 bytes or more, past the fixed limit; copy the file again")
    return _without_metadata(dtype), shape, inner


def _unsupported(found: str) -> UnsupportedDTypeError:
    return UnsupportedDTypeError(
        f"the input type is {found}, expected a NumPy type of fixed size; read another member, or "
        "save this one again with such a type",
        found=found,
        expected="a NumPy type of fixed size",
    )


def _without_metadata(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Drop h5py's notes on enums and encodings."""
    if dtype.subdtype is not None:
        return np.dtype((_without_metadata(dtype.subdtype[0]), dtype.subdtype[1]))
    if dtype.names is None or dtype.fields is None:
        return np.dtype(dtype.str) if dtype.metadata else dtype
    formats = [_without_metadata(dtype[name]) for name in dtype.names]
    offsets = [dtype.fields[name][1] for name in dtype.names]
    fields = {"names": dtype.names, "formats": formats, "offsets": offsets}
    return np.dtype({**fields, "itemsize": dtype.itemsize})  # type: ignore[call-overload, no-any-return]


def _is_stored_as_read(item: Any) -> bool:
    """Say whether HDF5 would leave the stored bytes as they are."""
    h5t, stored = library().h5t, item.get_type()
    native = ("COMPLEX_IEEE_F32", "COMPLEX_IEEE_F64") if hasattr(h5t, "COMPLEX") else ()
    if any(stored == getattr(h5t, name + order) for name in native for order in ("LE", "BE")):
        return True
    return bool(stored == h5t.py_create(item.dtype, logical=True))


def _has_true_index(handle: Any, item: Any) -> bool:
    """Say whether ``chunk_iter`` is known to give the right places and addresses."""
    h5py, creation = library(), handle.get_create_plist()
    if creation.get_userblock() and h5py.h5.get_libversion() < (1, 14, 4):
        return False
    limits = item.get_space().get_simple_extent_dims(True)
    unlimited = [axis for axis, limit in enumerate(limits) if limit == h5py.h5s.UNLIMITED]
    if len(unlimited) == 1 and unlimited != [0] and ask("H5Dget_chunk_index_type", item) != 0:
        return False  # only the oldest kind of index is listed rightly then
    # The one option leaves the chunks at the edges unfiltered.
    return hasattr(item, "chunk_iter") and ask("H5Pget_chunk_opts", item.get_create_plist()) == 0


def _fill(item: Any) -> bytes:
    h5d, plist = library().h5d, item.get_create_plist()
    is_set = plist.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
    if not is_set or plist.get_fill_time() == h5d.FILL_TIME_NEVER:
        return b""
    return np.asarray(library().Dataset(item).fillvalue, item.dtype.base).tobytes()


def _check_sources(item: Any) -> None:
    """Refuse a virtual dataset that lacks a source, for which HDF5 would give fill values."""
    h5py, plist = library(), item.get_create_plist()
    if plist.get_layout() != h5py.h5d.VIRTUAL:
        return
    own = os.fsdecode(h5py.h5f.get_name(item))
    count = range(plist.get_virtual_count())
    for name, member in {
        (plist.get_virtual_filename(k), plist.get_virtual_dsetname(k)) for k in count
    }:
        if "%b" in name + member:  # a series, which ends at the first that is missing
            continue
        path = own if name == "." else next(filter(os.path.exists, _places(name, own)), None)
        if path is not None:
            with opened(os.fsencode(path)) as source:
                if leaves_file(source, member) is not None:
                    continue
        raise FormatError(
            f"it is a virtual dataset, and its source {member[:200]!r} in {name[:200]!r} is "
            "missing; put that file beside this one"
        )


def _places(name: str, own: str) -> Iterator[str]:
    """Yield the paths at which HDF5 looks for a virtual dataset's source."""
    name, folder = name.replace("%%", "%"), os.path.dirname(own)
    if os.path.isabs(name):
        yield name
        name = os.path.basename(name)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder).split(":")
    for prefix in (*prefixes, folder, "", os.path.dirname(os.path.realpath(own))):
        yield os.path.join(prefix, name)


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

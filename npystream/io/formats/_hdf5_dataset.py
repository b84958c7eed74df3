"""How one open HDF5 dataset is read: by its strides, by its chunks, or by h5py."""

import math
from typing import Any

import numpy as np

from npystream._typing import Shape
from npystream.errors import FormatError, LimitError
from npystream.io.formats._chunked import Chunked, grid_of, range_chunks
from npystream.io.formats._codec_libraries import missing_library
from npystream.io.formats._codecs import Chain
from npystream.io.formats._format import (
    ListedFile,
    StoredArray,
    Strided,
    check_dimensions,
    dense_strides,
    truncated,
    unsupported_member,
)
from npystream.io.formats._hdf5_chunks import Finder, codec_of, filter_name, load_filters
from npystream.io.formats._hdf5_file import ask, library

_FIXED = "a NumPy type of fixed size"
_FEW_CHUNKS = 256
"""Up to this, listing the chunks costs less than opening the file again."""
_LEAST_ROW = 1 << 10
"""From this size on, a row of a plain chunk is worth a read of its own."""


def describe_dataset(
    file: ListedFile, handle: Any, item: Any, name: str, *, by_path: bool
) -> StoredArray:
    """Describe a dataset of an open file, which h5py has to open ``by_path`` if that is set."""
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
    chunks = stated or range_chunks(shape[:axes], math.prod(inner) * dtype.itemsize) + inner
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
    if direct and math.prod(grid_of(shape, chunks)) <= _FEW_CHUNKS:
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
        raise unsupported_member(f"one that NumPy lacks ({str(error)[:200]})", _FIXED) from None
    if dtype.hasobject:
        raise unsupported_member("of variable length, or a reference", _FIXED)
    if shape is None:
        raise FormatError("it has an empty dataspace, and so no array; read another member")
    while dtype.subdtype is not None:
        dtype, inner = dtype.subdtype[0], inner + dtype.subdtype[1]
    check_dimensions(len(shape + inner))
    if math.prod(filter(None, shape + inner)) * dtype.itemsize >> 62:
        raise LimitError("it has 2**62 bytes or more, past the fixed limit; copy the file again")
    return _without_metadata(dtype), shape, inner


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

"""What a plain program reads from a file, for the benchmark command to compare with.

That program uses NumPy, h5py or zarr-python. The last two are imported only for their formats.
"""

import io
import os
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npystream.errors import FormatError
from npystream.io.formats._chunked import Chunked
from npystream.io.formats._format import StoredArray, Strided
from npystream.io.formats._hdf5_chunks import Finder, load_filters
from npystream.io.formats._hdf5_file import encoded, library

Download = Callable[[str | None], bytes]
"""Fetches an object or, given a name, the object of that name below it."""

_LIBRARIES = {"HDF5": "h5py", "Zarr 2": "zarr-python", "Zarr 3": "zarr-python"}


def library_for(stored: StoredArray) -> str | None:
    """Name the library that reads an array's format, unless NumPy does."""
    return _LIBRARIES.get(stored.format)


def read_by_h5py(stored: StoredArray) -> bool:
    """Say whether npystream itself leaves the reading of the values to h5py."""
    finder = _hdf5_finder(stored)
    return finder is not None and not finder.direct


def missing_package(stored: StoredArray) -> str | None:
    """Import what :class:`LibraryArray` needs. If that fails, say what is missing."""
    if finder := _hdf5_finder(stored):
        try:
            load_filters(finder.filters)
        except FormatError:
            return "h5py lacks a filter of these files; install it with: pip install hdf5plugin"
    elif library_for(stored) == "zarr-python":
        try:
            import_module("zarr.abc.store")
        except ImportError:
            return 'zarr-python 3 is missing; install it with: pip install "zarr>=3"'
    return None


class LibraryArray:
    """An array that h5py or zarr-python has opened. Whatever they raise is a ``FormatError``.

    With ``download``, ``path`` only names the objects, each of which is fetched once and whole.
    """

    def __init__(
        self, path: str, stored: StoredArray, member: str | None, download: Download | None = None
    ) -> None:
        self._path, self._library = path, library_for(stored)
        with _blamed(self._library, self._path):
            opener = _open_hdf5 if self._library == "h5py" else _open_zarr
            self._array = opener(path, member or "", download)

    def read(self, rows: slice | None = None) -> NDArray[Any]:
        """Read some rows, or else everything."""
        with _blamed(self._library, self._path):
            return np.asarray(self._array[... if rows is None else rows], self._array.dtype.base)


def chunk_files(path: str, stored: StoredArray, member: str | None) -> tuple[list[str], int]:
    """Return the files that hold a local chunked array, and the bytes that it takes in them.

    The sources of a virtual dataset are left out.
    """
    if library_for(stored) == "h5py":
        with _blamed("h5py", path):
            dataset = _open_hdf5(path, member or "", None)
            return [dataset.file.filename], dataset.id.get_storage_size() or stored.nbytes
    top = os.path.join(path, (member or "").strip("/"))
    files = [os.path.join(folder, name) for folder, _, names in os.walk(top) for name in names]
    files = list(filter(os.path.isfile, files))
    return files, sum(map(os.path.getsize, files))


def numpy_function(stored: StoredArray) -> str:
    """Name the function that :func:`numpy_load` calls."""
    return "np.load" if stored.format in (".npy", ".npz") else "np.fromfile"


def numpy_load(
    path: str,
    stored: StoredArray,
    member: str | None,
    *,
    mapped: bool = False,
    content: bytes | None = None,
) -> NDArray[Any]:
    """Read an array, mapping it if asked and able. With ``content``, ``path`` only names that."""
    try:
        if numpy_function(stored) == "np.load" and not (mapped and stored.format == ".npz"):
            return _load(path if content is None else io.BytesIO(content), member, mapped)
        if not isinstance(storage := stored.storage, Strided):
            return _load(path, member, mapped=False)
        data: Any
        if content is not None:
            data = np.frombuffer(content, np.uint8, stored.nbytes, storage.offset)
        elif mapped and stored.nbytes:
            data = np.memmap(path, np.uint8, "r", storage.offset, stored.nbytes)
        else:
            data = np.fromfile(path, np.uint8, stored.nbytes, offset=storage.offset)
        return np.ndarray(stored.shape, stored.dtype, data, order="F" if stored.fortran else "C")
    except (ValueError, TypeError, EOFError, LookupError, zipfile.BadZipFile, zlib.error) as error:
        raise _unreadable(numpy_function(stored), path, error) from error


def numpy_cast(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Cast as ``astype`` does; but records go by their names, and a pair may become complex."""
    if array.dtype.names is None:
        with np.errstate(all="ignore"):  # of signalling NaNs
            return array.astype(dtype, copy=False)
    out = np.zeros(array.shape, dtype)
    if dtype.names is None:
        out.real, out.imag = (array[name] for name in array.dtype.names)
    for name in dtype.names or ():
        out[name] = numpy_cast(array[name], dtype[name].base)
    return out


def numpy_pad(array: NDArray[Any], out: NDArray[Any]) -> None:
    """Write an array at the start of each axis of ``out``."""
    corner: Any = (*map(slice, array.shape), ...)
    out[corner] = array


@contextmanager
def _blamed(name: str | None, path: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # each codec has exceptions of its own
        raise _unreadable(name, path, error) from error


def _unreadable(name: str | None, path: str, error: Exception) -> FormatError:
    return FormatError(f"{name} cannot read it for comparison: {error}", path=path)


def _hdf5_finder(stored: StoredArray) -> Finder | None:
    finder = stored.storage.finder if isinstance(stored.storage, Chunked) else None
    return finder if isinstance(finder, Finder) else None


def _open_hdf5(path: str, member: str, download: Download | None) -> Any:
    """The file stays open until the dataset is dropped."""
    h5py = library()
    # Not a file object: h5py crashes if Python ends while one is open.
    file = h5py.File(h5py.h5f.open_file_image(download(None)) if download else path, "r")
    return file[encoded(member)]


def _open_zarr(path: str, member: str, download: Download | None) -> Any:
    zarr = import_module("zarr")
    if download is None:  # a string might be taken for a URL
        store = zarr.storage.LocalStore(path, read_only=True)
    else:
        store = zarr.storage.MemoryStore(_Objects(download), read_only=True)
    with warnings.catch_warnings(action="ignore"):  # of codecs that are not in the standard
        return zarr.open_array(store, path=member.strip("/"), mode="r")


class _Objects(dict[str, Any]):
    """The objects of a remote store as zarr-python's buffers, fetched when first asked for."""

    def __init__(self, download: Download) -> None:
        self._download = download

    def __missing__(self, name: str) -> Any:
        try:
            content = self._download(name)
        except FileNotFoundError:
            raise KeyError(name) from None
        buffer = import_module("zarr.core.buffer").default_buffer_prototype().buffer
        return self.setdefault(name, buffer.from_bytes(content))


def _load(file: str | io.BytesIO, member: str | None, mapped: bool) -> NDArray[Any]:
    # NumPy's own limit would refuse records with many fields; ours has been applied.
    loaded = np.load(file, "r" if mapped else None, allow_pickle=False, max_header_size=2**62)
    if isinstance(loaded, np.ndarray):
        return np.asarray(loaded)
    with loaded:
        return np.asarray(loaded[loaded.files[0] if member is None else member])

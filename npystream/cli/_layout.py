"""How an array of an HDF5 file or a Zarr store is laid out."""

from dataclasses import dataclass

from npystream.io.formats._chunked import Chunked
from npystream.io.formats._format import StoredArray, dense_strides
from npystream.io.formats._reference import library_for, read_by_h5py


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Chunks and codecs as the file states them. ``h5py`` says whether that reads the values."""

    format: str
    chunks: tuple[int, ...] | None = None
    codecs: tuple[str, ...] = ()
    h5py: bool = False


def layout_of(stored: StoredArray) -> Layout | None:
    """Return ``None`` for the formats that never have chunks."""
    if isinstance(storage := stored.storage, Chunked):
        chunks, codecs, h5py = storage.stated, storage.codecs, read_by_h5py(stored)
        return Layout(format=stored.format, chunks=chunks, codecs=codecs, h5py=h5py)
    return Layout(format=stored.format) if library_for(stored) else None


def in_fortran_order(stored: StoredArray) -> bool:
    """Say whether the array is, or else each of its chunks."""
    if not isinstance(storage := stored.storage, Chunked):
        return stored.fortran
    form = storage.shape, stored.dtype.itemsize
    return dense_strides(*form) != storage.inner == dense_strides(*form, fortran=True)

"""HDF5 files, written and read back by h5py, and ways to damage them."""

import math
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np

import npystream as ns
from tests.support.samples import check_equal, noise

DEFLATE, SHUFFLE, FLETCHER = (1, (1,)), (2, ()), (3, ())
FILTERS = {
    "none": {},
    "deflate": {"compression": 1},
    "shuffle": {"shuffle": True},
    "fletcher": {"fletcher32": True},
    "shuffle, deflate": {"shuffle": True, "compression": 1},
    "shuffle, deflate, fletcher": {"shuffle": True, "compression": 1, "fletcher32": True},
    "fletcher, shuffle, deflate": {"pipeline": [FLETCHER, SHUFFLE, DEFLATE]},
    "lzf": {"compression": "lzf"},
    "shuffle, lzf": {"shuffle": True, "compression": "lzf"},
    "blosc": dict(hdf5plugin.Blosc("lz4")),
    "blosc with blosclz": dict(hdf5plugin.Blosc("blosclz", shuffle=hdf5plugin.Blosc.NOSHUFFLE)),
    "blosc with zstd": dict(hdf5plugin.Blosc("zstd", 1, hdf5plugin.Blosc.BITSHUFFLE)),
    "lz4": dict(hdf5plugin.LZ4()),
    "lz4 in blocks": dict(hdf5plugin.LZ4(nbytes=100)),
    "zstd": dict(hdf5plugin.Zstd(1)),
    "shuffle, zstd, fletcher": {"shuffle": True, "fletcher32": True, **hdf5plugin.Zstd(1)},
    "bitshuffle": dict(hdf5plugin.Bitshuffle(cname="none")),
    "bitshuffle with lz4": dict(hdf5plugin.Bitshuffle(cname="lz4")),
    "bitshuffle in blocks": dict(hdf5plugin.Bitshuffle(nelems=16, cname="lz4")),
    "bitshuffle with zstd": dict(hdf5plugin.Bitshuffle(cname="zstd")),
}
"""The options of `add` for each pipeline that must be decoded without h5py."""

LAYOUTS = {
    "contiguous": {},
    "chunked": {"chunks": 3},
    "compressed": {"chunks": 3, **FILTERS["shuffle, deflate"]},
    "left to h5py": {"chunks": 3, **hdf5plugin.BZip2(1)},
}
"""The options of `add` for each way of being read."""


def add(group, name, array=None, *, pipeline=(), layout=None, **options):
    """Create a dataset. A number as ``chunks`` is their length on every axis.

    ``pipeline`` holds filters in an order of its own, each as its number and its parameters.
    """
    plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    for number, parameters in pipeline:
        plist.set_filter(number, h5py.h5z.FLAG_OPTIONAL, parameters)
    if layout is not None:
        plist.set_layout(layout)
    if isinstance(length := options.get("chunks"), int):
        shape = options.get("shape") or array.shape
        options["chunks"] = tuple(min(length, size) or length for size in shape)
        if 0 in shape:
            options["maxshape"] = tuple(size or length for size in shape)
    return group.create_dataset(name, data=array, dcpl=plist, **options)


def add_typed(group, name, stored_type, data, shape):
    """Create a contiguous dataset of an HDF5 type that holds exactly the bytes of ``data``."""
    space = h5py.h5s.create_simple(shape)
    dataset = h5py.h5d.create(group.id, name.encode(), stored_type, space)
    dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, np.ascontiguousarray(data), stored_type)


def save(path, arrays, *, libver=None, userblock_size=None, **options):
    """Write ``{name: array}``, or one array as ``x``, with the options of `add`."""
    with h5py.File(path, "w", libver=libver, userblock_size=userblock_size) as file:
        for name, array in (arrays if isinstance(arrays, dict) else {"x": arrays}).items():
            add(file, name, array, **options)
    return path


def oracle(path, member="x"):
    with h5py.File(path) as file:
        return file[member][...]


def counts(shape, seed=0, dtype="i4"):
    """Return numbers that compress, and that differ from place to place and from seed to seed."""
    return (np.arange(1, math.prod(shape) + 1).reshape(shape) + 1000 * seed).astype(dtype)


def patchy(dtype, shape, seed=0):
    """Return noise with runs of one value, so that some chunks compress and others do not."""
    array = noise(dtype, shape, seed)
    items = array.reshape(-1)
    items[len(items) // 3 :] = items[:1]
    items[::17] = items[1:2] if len(items) > 1 else items
    return array


def check_same(found, wanted):
    """Like ``check_equal``, but blind to the padding of records, which HDF5 does not keep."""
    found = found if isinstance(found, np.ndarray) else found.numpy()
    if not wanted.dtype.names:
        return check_equal(found, wanted)
    assert found.dtype == wanted.dtype.newbyteorder("=")
    for name in wanted.dtype.names:
        check_same(found[name], wanted[name])
    return None


def read(source, engine, batch_size=5, **options):
    """Return the samples of one pass, in the source's order, and the reader's statistics."""
    with ns.Reader(source, engine=engine, batch_size=batch_size, **options) as reader:
        batches = list(reader)
        values = np.empty((len(source), *batches[0].shape[1:]), batches[0].dtype)
        assert sorted(i for batch in batches for i in batch.indices) == list(range(len(values)))
        for batch in batches:
            values[batch.indices] = batch.numpy()
        return values, reader.stats()


def check_dataset(path, engine, member="x"):
    """Assert that a dataset, whole and by rows, equals h5py's. Tell whether h5py read it."""
    wanted = oracle(path, member)
    values, stats = read(ns.Files(path, member=member), engine)
    check_same(values[0, ...], wanted)
    if wanted.ndim and len(wanted):
        rows = ns.Rows(path, member=member)
        check_same(read(rows, engine, len(wanted) // 2 + 1)[0], wanted)
    return "h5py" in stats.transport


def stored_chunks(path, member="x"):
    """Return h5py's entry for each chunk that was written, by the index of its first item."""
    entries = []
    with h5py.File(path) as file:
        file[member].id.chunk_iter(entries.append)
    return {entry.chunk_offset: entry for entry in entries}


def overwrite(path, offset, data):
    with Path(path).open("r+b") as file:
        file.seek(offset)
        file.write(data)


def ruin_chunk(path, first, member="x"):
    """Overwrite a chunk with bytes that no decoder accepts."""
    entry = stored_chunks(path, member)[first]
    overwrite(path, entry.byte_offset, b"\xff" * entry.size)

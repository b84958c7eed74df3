"""How h5py, TensorStore and zarr-python read a shuffled epoch, each in several ways.

Each loop opens its data and draws its order anew. A batch need only be valid until the next. The
loops import their libraries, so that no other benchmark needs them; the checked pass pays for that.
"""

import os
from collections import deque
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np

from bench._loops import Array, Batches, Epoch, Loop
from bench._processes import Spread

MEMBER = "data"
_FLYING = 3
"""Batches that TensorStore reads at once."""

Peers = dict[tuple[str, str], Loop | Spread]
"""By loader and mode."""


def _buffer(epoch: Epoch, sample: tuple[int, ...], dtype: Any) -> Array:
    return np.empty((epoch.batch_size, *sample), dtype)


def _h5py_each(epoch: Epoch) -> Batches:
    import h5py

    with h5py.File(epoch.paths[0], "r") as file:
        rows = file[MEMBER]
        out = _buffer(epoch, rows.shape[1:], rows.dtype)
        for indices in epoch.indices():
            for place, index in enumerate(indices.tolist()):
                out[place] = rows[index]
            yield indices, out


def _h5py_sorted(epoch: Epoch) -> Batches:
    import h5py

    with h5py.File(epoch.paths[0], "r") as file:
        rows = file[MEMBER]
        for indices in epoch.indices():
            indices.sort()
            yield indices, rows[indices]


def _h5py_low_level(epoch: Epoch) -> Batches:
    import h5py

    with h5py.File(epoch.paths[0], "r") as file:
        rows = file[MEMBER].id
        out, extent = _buffer(epoch, rows.shape[1:], rows.dtype), (1, *rows.shape[1:])
        memory, stored, kind = h5py.h5s.create_simple(extent), rows.get_space(), rows.get_type()
        for indices in epoch.indices():
            for sample, index in zip(out, indices.tolist(), strict=True):
                stored.select_hyperslab((index, 0), extent)
                rows.read(memory, stored, sample, kind)
            yield indices, out


def _listed(folder: str) -> list[bytes]:
    prefix = os.fsencode(folder + os.sep)
    return [prefix + name for name in sorted(os.listdir(prefix))]


def _h5py_files(epoch: Epoch) -> Batches:
    import h5py

    paths = _listed(epoch.paths[0])
    with h5py.File(paths[0], "r") as file:
        out = _buffer(epoch, file[MEMBER].shape, file[MEMBER].dtype)
    for indices in epoch.indices():
        for place, index in enumerate(indices.tolist()):
            with h5py.File(paths[index], "r") as file:
                out[place] = file[MEMBER][...]
        yield indices, out


def _h5py_files_low_level(epoch: Epoch) -> Batches:
    from h5py import h5d, h5f, h5s, h5t

    def opened(path: bytes) -> Any:  # The file closes with its last reference.
        return h5d.open(h5f.open(path, h5f.ACC_RDONLY), name)

    paths, name = _listed(epoch.paths[0]), MEMBER.encode()
    like = opened(paths[0])
    out, kind = _buffer(epoch, like.shape, like.dtype), h5t.py_create(like.dtype)
    for indices in epoch.indices():
        for sample, index in zip(out, indices.tolist(), strict=True):
            opened(paths[index]).read(h5s.ALL, h5s.ALL, sample, kind)
        yield indices, out


def _zarr_python(epoch: Epoch) -> Batches:
    import zarr

    rows = zarr.open_array(epoch.paths[0], mode="r")
    for indices in epoch.indices():
        indices.sort()
        yield indices, rows.oindex[indices]


def _tensorstore(epoch: Epoch, *, driver: str, reuse: bool, context: dict[str, Any]) -> Batches:
    """Keep batches in flight, each in a new array or in one that is used again."""
    import tensorstore as ts

    store = {"driver": "file", "path": epoch.paths[0]}
    rows = ts.open({"driver": driver, "kvstore": store, "context": context}, read=True).result()
    buffers = cycle(_buffer(epoch, rows.shape[1:], rows.dtype.numpy_dtype) for _ in range(_FLYING))

    def start(indices: Array) -> tuple[Array, Any, Array | None]:
        indices.sort()
        if not reuse:
            return indices, rows[indices].read(), None
        out = next(buffers)
        return indices, ts.array(out, copy=False, write=True).write(rows[indices]), out

    started = map(start, epoch.indices())
    flying = deque(islice(started, _FLYING))
    while flying:
        indices, future, out = flying.popleft()
        result = future.result()
        yield indices, out if reuse else result
        flying.extend(islice(started, 1))


def zarr_peers(driver: str) -> Peers:
    """Give the loops for a version of Zarr, which TensorStore's ``driver`` reads."""
    peers: Peers = {("zarr-python", "oindex, processes"): Spread(_zarr_python)}
    alone = {"file_io_concurrency": {"limit": 1}, "data_copy_concurrency": {"limit": 1}}
    mapped = {"file_io_mode": {"mode": "memmap"}}
    for mode, reuse in (("read", False), ("into a buffer", True)):
        loop = partial(_tensorstore, driver=driver, reuse=reuse)
        peers["TensorStore", mode] = partial(loop, context={})
        peers["TensorStore", f"{mode}, memmap"] = partial(loop, context=mapped)
        peers["TensorStore", f"{mode}, processes"] = Spread(partial(loop, context=alone))
    return peers


HDF5: Peers = {
    ("h5py", "d[i]"): Spread(_h5py_each),
    ("h5py", "sorted list"): Spread(_h5py_sorted),
    ("h5py", "low-level"): Spread(_h5py_low_level),
}
HDF5_FILES: Peers = {
    ("h5py", "File"): Spread(_h5py_files),
    ("h5py", "low-level"): Spread(_h5py_files_low_level),
}

"""HDF5 and Zarr, in five layouts and two sample sizes. A new one is a new row of ``_KINDS``.

Each is a copy of an ``.npy`` array, which says what every reader must give. A chunk is one sample.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import npystream as ns
from bench import _libraries
from bench._everyday import Layout
from bench._libraries import MEMBER
from bench._loops import Array
from bench._stored import Format, Stored, same_rows
from bench._workloads import KIB, MIB

_SHARD_BYTES = 32 * MIB


def _noise(size: int) -> Stored:
    """Describe noise in steps of 1/256, which these codecs compress 1.6 to 2.4 times."""

    def arrays(count: int, rng: np.random.Generator) -> Iterator[Array]:
        yield np.round(256 * rng.standard_normal((count, size // 4), np.float32)) / 256

    return Stored(f"noise-{size}", size, arrays, same_rows)


def _write_hdf5(path: Path, array: Array, **options: Any) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        file.create_dataset(MEMBER, data=array, **options)


def _write_gzip(path: Path, rows: Array) -> None:
    _write_hdf5(path, rows, chunks=(1, rows.shape[1]), compression="gzip", shuffle=True)


def _write_files(folder: Path, rows: Array) -> None:
    folder.mkdir(exist_ok=True)
    for index, row in enumerate(rows):
        _write_hdf5(folder / f"{index:08}.h5", row)


def _write_zarr(path: Path, rows: Array, **options: Any) -> None:
    import zarr

    zarr.create_array(path, data=rows, chunks=(1, rows.shape[1]), overwrite=True, **options)


def _write_shards(path: Path, rows: Array) -> None:
    shards = min(_SHARD_BYTES // rows[0].nbytes, len(rows)), rows.shape[1]
    zstd = {"name": "zstd", "configuration": {"level": 3, "checksum": False}}
    _write_zarr(path, rows, zarr_format=3, shards=shards, compressors=zstd)


def _write_blosc(path: Path, rows: Array) -> None:
    blosc = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1}
    _write_zarr(path, rows, zarr_format=2, compressors=blosc)


def _folder(paths: list[str]) -> ns.Files:
    return ns.Files(paths[0], pattern="*.h5", member=MEMBER)


_DATASET = partial(ns.Rows, member=MEMBER)
_KINDS = {
    "hdf5": (
        "HDF5, contiguous",
        Format("contiguous.h5", _write_hdf5, _libraries.HDF5),
        _DATASET,
        (4.0, 1.7),
    ),
    "hdf5-gzip": (
        "HDF5, gzip and shuffle",
        Format("gzip.h5", _write_gzip, _libraries.HDF5),
        _DATASET,
        (2.0, 2.0),
    ),
    "hdf5-files": (
        "Many small HDF5 files",
        Format("files", _write_files, _libraries.HDF5_FILES, rows=False),
        _folder,
        (10.0, 4.0),
    ),
    "zarr3": (
        "Zarr 3, Zstandard, sharded",
        Format("sharded.zarr", _write_shards, _libraries.zarr_peers("zarr3")),
        ns.Rows,
        (2.0, 1.0),
    ),
    "zarr2": (
        "Zarr 2, Blosc",
        Format("blosc.zarr", _write_blosc, _libraries.zarr_peers("zarr")),
        ns.Rows,
        (1.8, 1.2),
    ),
}
"""Each kind's title, format, source, and goals for the two sizes."""


def _layouts() -> Iterator[Layout]:
    for kind, (title, form, source, goals) in _KINDS.items():
        for (size, batch_size), goal in zip(((4, 256), (128, 64)), goals, strict=True):
            total = 32 * MIB if size == 4 and not form.rows else 256 * MIB
            batches, stored = total // (batch_size * size * KIB), _noise(size * KIB)
            name = f"{kind}-{size}KiB"
            yield Layout(name, title, goal, stored, batch_size, batches, {}, source, format=form)


FORMATS = {layout.name: layout for layout in _layouts()}

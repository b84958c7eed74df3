"""The data that the frozen states were saved for. Nothing here may change what it writes."""

import json
import zipfile

import h5py
import numpy as np

import npystream as ns
from tests.support.builders import header

RECORD = np.dtype([("tag", "u1"), ("pair", ">i2", (2,)), ("inner", [("value", "<f4")])])


def counting(start, shape):
    values = np.arange(start, start + np.prod(shape), dtype="<i4")
    return header("<i4", shape) + values.tobytes()


def files(folder):
    for number in range(12):
        (folder / f"part{number % 2}").mkdir(exist_ok=True)
        (folder / f"part{number % 2}/{number:02}.npy").write_bytes(counting(number, (50, 50)))
    return ns.Files(folder)


def rows(folder):
    for number, method in enumerate([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]):
        with zipfile.ZipFile(folder / f"{number}.npz", "w", method) as archive:
            archive.writestr("x.npy", counting(number * 10_000, (9 + number, 300)))
    return ns.Rows(folder, member="x")


def deflated(folder):
    with zipfile.ZipFile(folder / "0.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", counting(0, (20, 3)))
    return ns.Rows(folder, member="x", window=2, stride=1)


def stack(folder):
    with zipfile.ZipFile(folder / "0.npz", "w") as archive:
        for number, name in enumerate("uv"):
            archive.writestr(f"{name}.npy", counting(100 * number, (11, 3)))
    return ns.Rows(folder, member=["v", "u"])


def _records():
    return np.arange(14 * RECORD.itemsize, dtype="u1").view(RECORD)


def records(folder):
    (folder / "a.npy").write_bytes(header(RECORD, (14,)) + _records().tobytes())
    return ns.Rows(folder)


def mapped(folder):
    (folder / "a.npy").write_bytes(counting(3, (13, 400)))
    return np.load(folder / "a.npy", mmap_mode="r")


def first_file_bad(folder):
    source = files(folder)
    (folder / "part0/00.npy").write_bytes(b"")
    return source


def hdf5(folder, member):
    with h5py.File(folder / "a.h5", "w") as file:
        values = np.arange(9 * 2000, dtype=">i4").reshape(9, 2000)
        file["plain"] = values
        file.create_dataset("chunked", data=-values, chunks=(2, 1500), compression=1)
    return ns.Rows(folder / "a.h5", member=member)


def zarr(folder):
    described = {"shape": [11, 5], "chunks": [4, 3], "dtype": "<i2", "order": "F", "fill_value": 7}
    (folder := folder / "a.zarr").mkdir()
    (folder / ".zarray").write_text(json.dumps(described | {"zarr_format": 2, "compressor": None}))
    (folder / "0.0").write_bytes(np.arange(12, dtype="<i2").tobytes())
    return ns.Rows(folder)


SOURCES = {
    "files": files,
    "rows": rows,
    "deflated": deflated,
    "dict": lambda folder: {"x": files(folder), "y": np.arange(12, dtype="<i2") * 3},
    "array": lambda folder: np.arange(15 * 300, dtype=">f8").reshape(15, 300),
    "long array": lambda folder: np.arange(600, dtype="<u2"),
    "strided array": lambda folder: np.arange(600, dtype="<i4").reshape(10, 6, 10).T[:, ::-2],
    "array of records": lambda folder: _records(),
    "text": lambda folder: np.array([*"abcdefghi"], "<U2"),
    "mapped": mapped,
    "records": records,
    "first file bad": first_file_bad,
    "sampler": files,
    "short sequence": files,
    "long sequence": files,
    "stack": stack,
    "list": lambda folder: list(range(10)),
    "rows of an array": lambda folder: ns.Rows(np.arange(30, dtype="<i2"), window=3, stride=2),
    "slice": lambda folder: files(folder)[10:1:-1],
    "indices": lambda folder: ns.subset(rows(folder), [7, 1, 1, -1, 0, 12, 3, 4]),
    "split": lambda folder: ns.split(rows(folder), [0.3, 0.7], seed=2)[1],
    "split by file": lambda folder: ns.split(files(folder), [0.75, 0.25], by="file")[0],
    "concat": lambda folder: ns.concat([rows(folder), np.ones((2, 300), "<i4")]),
    "mix": lambda folder: ns.mix([rows(folder)[2:], np.ones((2, 300), "<i4")], [2, 1], length=9),
    "per_file": lambda folder: rows(folder).per_file(np.array([5, 6], "<i2")),
    "hdf5": lambda folder: hdf5(folder, "plain"),
    "hdf5 in chunks": lambda folder: hdf5(folder, "chunked"),
    "hdf5 stack": lambda folder: hdf5(folder, ["plain", "chunked"]),
    "zarr": zarr,
    "blocks": rows,
    "finished": files,
}
SEQUENCES = {"short sequence": [3, 1, 4, 1, 5, 9, 2], "long sequence": np.arange(700) ** 2 % 11}


def reader_for(kind, folder):
    options = {"device": "cpu", "batch_size": 2, "seed": 5, "shuffle": True}
    if kind == "sampler":
        options |= {"shuffle": False, "sampler": lambda epoch: [k * epoch % 12 for k in range(15)]}
    elif kind in SEQUENCES:
        options |= {"shuffle": False, "sampler": SEQUENCES[kind]}
    elif kind == "blocks":
        options["shuffle"] = ns.Blocks(3, 2)
    elif kind == "long array":
        options |= {"shard": (3, 50), "last": "drop"}
    elif kind == "first file bad":
        options |= {"shuffle": False}
    return ns.Reader(SOURCES[kind](folder), **options)


def rest_of(reader):
    """Return the indices of the next pass."""
    batches = [step["x"] if isinstance(step, dict) else step for step in reader]
    return [index for batch in batches for index in batch.indices.tolist()]

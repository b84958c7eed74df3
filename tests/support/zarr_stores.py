"""Zarr stores that zarr-python writes, what it reads from them, and the means to spoil them."""

import json
import warnings
from pathlib import Path

import google_crc32c
import numcodecs
import numpy as np
import zarr

import npystream as ns

ABSENT = 2**64 - 1
"""A shard index's offset and length for a chunk that is not there."""
COMPRESSORS = {
    "zlib": {"level": 1},
    "gzip": {"level": 1},
    "zstd": {"level": 1, "checksum": False},
    "blosc": {"cname": "lz4", "clevel": 5, "shuffle": 1, "blocksize": 0},
    "lz4": {"acceleration": 1},
    "bz2": {"level": 1},
    "lzma": {"preset": 0},
}
CHECKSUMS = ["crc32c", "crc32", "adler32", "fletcher32"]
LAYOUTS = {
    "v2": {"version": 2, "codecs": ["blosc"]},
    "v3": {"codecs": ["zstd"]},
    "sharded": {"codecs": ["zstd"], "per_shard": 2},
}
"""The options of `save` for the three usual kinds of store."""

_IN_THE_STANDARD = {"blosc", "bytes", "crc32c", "gzip", "transpose", "zstd"}
_SHUFFLES = ["noshuffle", "shuffle", "bitshuffle"]


def spelled(codec, version):
    """Return the JSON for a codec's name, or for its name and numcodecs' options."""
    name, options = (codec, {}) if isinstance(codec, str) else codec
    options = COMPRESSORS.get(name, {}) | options
    if version == 2:
        return {"id": name, **options}
    if name == "blosc":
        options["shuffle"] = _SHUFFLES[options["shuffle"]]
    prefix = "" if name in _IN_THE_STANDARD else "numcodecs."
    return {"name": prefix + name, "configuration": options}


def create(
    path,
    dtype,
    shape,
    chunks,
    *,
    version=3,
    member=None,
    filters=(),
    codecs=(),
    order=None,
    per_shard=None,
    index="end",
    index_checksum=True,
    keys=None,
    **options,
):
    """Return a new array of zarr-python's, which has no chunks yet.

    ``filters`` take arrays and ``codecs`` bytes. ``order`` is ``"F"``, or in version 3 the axes of
    a transpose. ``per_shard`` counts a shard's chunks on each axis, or on the first alone. ``keys``
    is the name of the key encoding and its separator.
    """
    dtype = np.dtype(dtype)
    filters, codecs = ([spelled(each, version) for each in chain] for chain in (filters, codecs))
    if keys:
        options["chunk_key_encoding"] = {"name": keys[0], "configuration": {"separator": keys[1]}}
    if version == 2:
        filters = [numcodecs.get_codec(each) for each in filters + codecs[:-1]]
        options |= {"order": order or "C", "filters": filters or None}
        options["compressors"] = codecs[-1] if codecs else None
    else:
        if order is not None:
            axes = range(len(shape))[::-1] if order == "F" else order
            filters.insert(0, spelled(("transpose", {"order": list(axes)}), 3))
        serializer = spelled(("bytes", {"endian": "big" if dtype.str[0] == ">" else "little"}), 3)
        if per_shard is not None:
            counts = (per_shard, *[1] * len(shape[1:])) if np.isscalar(per_shard) else per_shard
            of_index = [spelled(("bytes", {"endian": "little"}), 3), {"name": "crc32c"}]
            sharding = {
                "chunk_shape": chunks,
                "codecs": [*filters, serializer, *codecs],
                "index_codecs": of_index[: 1 + index_checksum],
                "index_location": index,
            }
            serializer = {"name": "sharding_indexed", "configuration": sharding}
            chunks = tuple(n * count for n, count in zip(chunks, counts, strict=True))
            filters = codecs = ()
        options |= {"filters": filters, "serializer": serializer, "compressors": codecs}
    with unwarned():
        return zarr.create_array(
            path,
            name=member,
            shape=shape,
            chunks=chunks,
            dtype=dtype,
            zarr_format=version,
            **options,
        )


def save(path, values, chunks=None, **options):
    """Write ``values`` with the options of `create`, by default as one chunk. Return the path."""
    chunks = tuple(max(n, 1) for n in values.shape) if chunks is None else chunks
    with unwarned():
        create(path, values.dtype, values.shape, chunks, **options)[...] = values
    return path


def unwarned():
    """Silence zarr-python about types and codecs that are not in the standard."""
    return warnings.catch_warnings(action="ignore")


def oracle(path, member=None):
    """Return what zarr-python reads."""
    with unwarned():
        array = zarr.open_array(path, path=member or "", mode="r")
        return np.asarray(array[...], array.dtype)


def whole(where, **options):
    """Return what npystream reads."""
    return ns.Files(where, **options)[0]


def ramp(shape, dtype="i4", start=1):
    """Return values that compress, and that all differ if the type can hold them."""
    return np.arange(start, start + np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def metadata_path(path):
    return path / ".zarray" if (path / ".zarray").exists() else path / "zarr.json"


def metadata(path):
    return json.loads(metadata_path(path).read_text())


def edit(path, **changes):
    """Change entries of an array's metadata; ``...`` removes one. Return the path."""
    entries = {key: value for key, value in (metadata(path) | changes).items() if value is not ...}
    metadata_path(path).write_text(json.dumps(entries))
    return path


def chunk_files(path):
    """Return the files of an array's chunks or shards, sorted by name."""
    files = (file for file in path.rglob("*") if file.is_file())
    return sorted(file for file in files if not file.name.startswith((".z", "zarr.json")))


def shard_index(data, count):
    """Return the offsets and lengths at the end of a shard, before their checksum."""
    return np.frombuffer(data[-4 - 16 * count : -4], "<u8").reshape(count, 2).tolist()


def shard(body, entries):
    """Return a shard that ends with an index of these offsets and lengths, and its checksum."""
    index = np.array(entries, "<u8").tobytes()
    return body + index + google_crc32c.value(index).to_bytes(4, "little")


def publish(server, path, prefix=None):
    """Put a folder's files on an object server, by default under the folder's name."""
    for file in filter(Path.is_file, path.rglob("*")):
        key = f"{prefix or path.name}/{file.relative_to(path).as_posix()}"
        server.objects[key] = file.read_bytes()

"""Fuzz the Zarr reader: ``python -m tests.fuzz.run_zarr metadata|shard FOLDER SECONDS``.

An input is an array's metadata, or one of its shards. The store may be refused with one of the
library's errors, which must name it, or be read as zarr-python reads it. Anything else (another
exception, a warning, a slow input) ends the run and leaves that input in the folder.
"""

import json
import math
import random
import shutil
import sys
import warnings
from functools import partial
from pathlib import Path

import atheris
import google_crc32c
import numpy as np

with atheris.instrument_imports(include=["npystream"]):
    import npystream as ns

from tests.support.samples import check_equal
from tests.support.zarr_stores import chunk_files, metadata_path, oracle, ramp, save

MOST_ITEMS = 256
DELTA = ("delta", {"dtype": "<i2", "astype": "|i1"})
SCALED = ("fixedscaleoffset", {"offset": 1, "scale": 10, "dtype": "<f4", "astype": "<i2"})
ARRAYS = [
    (">i2", {"version": 2, "order": "F", "keys": ("v2", "/")}),
    ("<i2", {"version": 2, "filters": [DELTA], "codecs": ["zlib"]}),
    ("f4", {"version": 2, "filters": [SCALED], "codecs": ["blosc"], "fill_value": np.nan}),
    ("f8", {"version": 2, "codecs": [("shuffle", {"elementsize": 8}), "lzma", "adler32"]}),
    ("?", {"version": 2, "filters": ["packbits"], "codecs": ["lz4"]}),
    ("u1,>f4", {"version": 2, "codecs": ["fletcher32", "bz2"]}),
    ("U2", {"version": 2, "fill_value": "a"}),
    (">c8", {"order": [1, 0], "fill_value": complex(np.nan, 1), "codecs": ["gzip", "crc32c"]}),
    ("f4", {"filters": [("bitround", {"keepbits": 9})], "keys": ("v2", ".")}),
    ("M8[10s]", {"per_shard": 2, "codecs": ["zstd"]}),
    ("S2,i2", {}),
    ("S2", {"per_shard": (1, 2), "index": "start", "index_checksum": False}),
]
SHARDED = [
    {"index": index, "index_checksum": checksum, "codecs": codecs}
    for index in ("start", "end")
    for checksum in (False, True)
    for codecs in ([], ["zstd"], ["blosc"], ["gzip"], ["lz4"])
]
INDEX = 4 * 16
ODD = [None, True, -1, 0, 1, 2, 3, 0.5, 2**31, 2**63, 2**64, 1e400, "", "NaN", "0x1", "|O", [], {}]


def compare(path, engine):
    """Read an array, or a corner of a large one, and compare if zarr-python reads it too."""
    try:
        shape = ns.Files(path).shape
        large = math.prod(filter(None, shape)) > MOST_ITEMS
        corner = (np.s_[-2:], *[np.s_[-1:]] * len(shape[1:])) if large else None
        with ns.Reader(ns.Files(path, region=corner), engine=engine) as reader:
            (batch,) = reader
    except ns.Error as error:
        if str(path) not in str(error) or len(str(error)) > 2000:
            raise
        return
    try:
        theirs = None if large else oracle(path)
    except Exception:
        return  # it checks fields that have no bearing on the values
    if theirs is not None:
        check_equal(batch, theirs[None])


def parts(value):
    """Yield every container in some JSON with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from parts(value[key])


class Metadata:
    """An input's first byte chooses the chunks, and the rest is their metadata."""

    def __init__(self, folder):
        self.paths = [
            save(folder / f"{k}", ramp((3, 3)).astype(dtype), (2, 2), **options)
            for k, (dtype, options) in enumerate(ARRAYS)
        ]
        for path in self.paths:
            chunk_files(path)[-1].unlink()
        documents = [json.loads(metadata_path(path).read_text()) for path in self.paths]
        self.seeds = [bytes([k]) + json.dumps(each).encode() for k, each in enumerate(documents)]
        self.known = [parent[key] for each in documents for parent, key in parts(each)]

    def mutate(self, data, most, seed):
        """Few changes of bytes leave JSON, so most often a whole value is changed."""
        rng = random.Random(seed)
        try:
            parent, key = rng.choice(list(parts(document := json.loads(data[1:]))))
        except (ValueError, IndexError, RecursionError):
            return atheris.Mutate(rng.choice(self.seeds), most)
        value, how = rng.choice(rng.choice([ODD, self.known])), rng.random()
        if how < 0.3:
            return atheris.Mutate(data, most)
        if how < 0.4:
            del parent[key]
        elif how < 0.55 and isinstance(parent, list):
            parent.insert(key, value)
        else:
            parent[key] = value
        return (data[:1] + json.dumps(document).encode())[:most]

    def check(self, engine, data):
        path = self.paths[sum(data[:1]) % len(self.paths)]
        metadata_path(path).write_bytes(data[1:])
        compare(path, engine)


class Shard:
    """An input's first byte chooses the metadata, and the rest is the array's only shard."""

    mutate = None

    def __init__(self, folder):
        values = ramp((4, 100), "i2") // 16
        values[2:, 64:] = 0
        self.paths = [
            save(folder / f"{k}", values[:3, :80], (2, 64), per_shard=(2, 2), **options)
            for k, options in enumerate(SHARDED)
        ]
        self.seeds = [bytes([k]) + (p / "c/0/0").read_bytes() for k, p in enumerate(self.paths)]

    def check(self, engine, data):
        choice = sum(data[:1])
        path, options = (each[choice % len(SHARDED)] for each in (self.paths, SHARDED))
        shard = bytearray(data[1:])
        # No mutation of an index mends its checksum too, so that is done here for most inputs.
        if options["index_checksum"] and len(shard) >= INDEX + 4 and choice < 200:
            end = INDEX if options["index"] == "start" else len(shard) - 4
            checksum = google_crc32c.value(bytes(shard[end - INDEX : end]))
            shard[end : end + 4] = checksum.to_bytes(4, "little")
        (path / "c/0/0").write_bytes(shard)
        compare(path, engine)


def main(name, folder, seconds):
    corpus, stores = Path(folder, f"zarr-{name}"), Path(folder, f"zarr-{name}-stores").absolute()
    corpus.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(stores, ignore_errors=True)
    target = {"metadata": Metadata, "shard": Shard}[name](stores)
    for index, content in enumerate(target.seeds):
        (corpus / f"seed-{index}").write_bytes(content)
    warnings.simplefilter("error")
    engine = ns.Engine(device="cpu", threads=1, host_memory="16MiB")
    options = [f"-max_total_time={seconds}", "-timeout=5", "-rss_limit_mb=1024", "-max_len=4096"]
    arguments = [sys.argv[0], *options, f"-artifact_prefix={corpus}-", str(corpus)]
    mutator = {"custom_mutator": target.mutate} if target.mutate else {}
    atheris.Setup(arguments, partial(target.check, engine), **mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])

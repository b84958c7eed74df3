"""A Zarr store that asks for too much is refused in little memory."""

import bz2
import json
import lzma
import os
import sys
import zlib

import numcodecs
import numpy as np
import pytest

import npystream as ns
from tests.support.processes import python
from tests.support.samples import check_equal
from tests.support.zarr_stores import create, edit, ramp, save, shard, whole

MIB, GIB = 2**20, 2**30
ZEROS = bytes(MIB)


def array(codec=None, chunk=None, size=None, **changes):
    """Return a function that makes a version 2 array of one chunk, of ``size`` bytes if given."""

    def make(path):
        create(path, "u1", (64,), (64,), version=2, codecs=[codec] if codec else [])
        edit(path, **changes)
        if chunk is not None:
            (path / "0").write_bytes(chunk())
        if size:
            os.truncate(path / "0", size)  # a hole, which takes no space

    return make


def described(text, size=None):
    def make(path):
        path.mkdir()
        (path / ".zarray").write_text(text)
        os.truncate(path / ".zarray", size or len(text))

    return make


def sharded(count, data, size=None, **options):
    def make(path):
        create(path, "u1", (64,), (64,), per_shard=1, codecs=["zstd"], **options)
        edit(path, chunk_grid={"name": "regular", "configuration": {"chunk_shape": [64 * count]}})
        (path / "c").mkdir()
        (path / "c/0").write_bytes(data)
        os.truncate(path / "c/0", size or len(data))

    return make


def deflated(wbits):
    """Return the start of a stream of 2 GiB, compressing only two mebibytes."""
    packer = zlib.compressobj(wbits=wbits)
    first, again = (packer.compress(ZEROS) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return first + again * 2047


def zstandard():
    """Return a frame of 2 GiB that does not state its size, as blocks of one repeated byte."""
    blocks = [(2**20 | 2 | last).to_bytes(3, "little") + b"\0" for last in (0, 1)]
    return b"\x28\xb5\x2f\xfd\0\x50" + blocks[0] * 16383 + blocks[1]


def stating(codec, at):
    data = bytes(codec.encode(bytes(64)))
    return data[:at] + (2 * GIB - 99).to_bytes(4, "little") + data[at + 4 :]


def with_dictionary(size):
    data = lzma.compress(bytes(63), lzma.FORMAT_ALONE, preset=0)
    return data[:1] + size.to_bytes(4, "little") + data[5:]


def nested(depth):
    return [["a", nested(depth - 1)]] if depth else "|u1"


WIDENING = {"id": "astype", "encode_dtype": f"|S{GIB}", "decode_dtype": "|u1"}
CASES = {
    "zlib of 2 GiB": array("zlib", lambda: deflated(15)),
    "gzip of 2 GiB": array("gzip", lambda: deflated(31)),
    "zstd of 2 GiB": array("zstd", zstandard),
    "bz2 of 2 GiB": array("bz2", lambda: bz2.compress(ZEROS) * 2048),
    "lzma of 2 GiB": array("lzma", lambda: lzma.compress(ZEROS, preset=0) * 2048),
    "bz2 of 2 GiB, in a large chunk": array(
        "bz2", lambda: bz2.compress(ZEROS) * 2048, chunks=[MIB]
    ),
    "zstd of 2 GiB, in a large chunk": array("zstd", zstandard, chunks=[MIB]),
    "zstd of 2 GiB, under another codec": array(
        "zstd", zstandard, chunks=[MIB], filters=[{"id": "zlib"}]
    ),
    "lzma with a 4 GiB dictionary": array(
        ("lzma", {"format": 2}), lambda: with_dictionary(2**32 - 1)
    ),
    "blosc that states 2 GiB": array("blosc", lambda: stating(numcodecs.Blosc(), 4)),
    "lz4 that states 2 GiB": array("lz4", lambda: stating(numcodecs.LZ4(), 0)),
    "plain chunk of 4 GiB": array(None, bytes, 4 * GIB),
    "compressed chunk of 4 GiB": array("zstd", bytes, 4 * GIB),
    "chunks of 2 GiB": array("zstd", zstandard, chunks=[2 * GIB]),
    "chunks of a terabyte": array("zstd", zstandard, chunks=[2**40]),
    "chunks that overflow": array("zstd", zstandard, chunks=[2**70]),
    "shape that wraps": array(shape=[2**32, 2**32], chunks=[1, 1]),
    "shape that overflows": array(shape=[2**64]),
    "dimensions": array(shape=[1] * 64, chunks=[1] * 64),
    "huge items": array(dtype="|V4294967297", fill_value=None),
    "items of 2 GiB": array(dtype=f"|S{2 * GIB - 1}", fill_value=""),
    "huge field": array(dtype=[["a", "<f8", [2**20, 2**20]]], fill_value=None),
    "nested records": array(dtype=nested(200), fill_value=None),
    "filter that widens": array("zstd", zstandard, filters=[WIDENING]),
    "many filters": array("zstd", zstandard, filters=[{"id": "zlib"}] * 50_000),
    "long codec name": array(compressor={"id": "x" * 500_000}),
    "long fill value": array(fill_value="x" * 500_000),
    "brackets": described("[" * 500_000),
    "long number": described('{"zarr_format": 2, "shape": [' + "9" * 500_000 + "]}"),
    "metadata of 2 GiB": described("{", 2 * GIB),
    "index of terabytes": sharded(2**36, bytes(99)),
    "index of 2 GiB": sharded(2**27, b"", 3 * GIB),
    "index that names 3 GiB": sharded(1, shard(b"", [(20, 3 * GIB)]), 4 * GIB, index="start"),
}

READ_EACH = """
    import json, os, resource, sys
    import npystream as ns

    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    results = {}
    with ns.Engine(device="cpu", threads=2) as engine:
        for entry in os.scandir(sys.argv[1]):
            source = ns.Files(entry.path, member="psi")
            try:
                with ns.Reader(source, engine=engine) as reader:
                    list(reader)
                results[entry.name] = None, "it was read"
            except Exception as error:
                results[entry.name] = type(error).__name__, str(error)
    print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    """Each case's error and message, from one process with 1 GiB of memory."""
    folder = tmp_path_factory.mktemp("limits")
    for name, make in CASES.items():
        (group := folder / name).mkdir()
        make(group / "psi")
        if (group / "psi/.zarray").exists():
            (group / ".zgroup").write_text('{"zarr_format": 2}')
        else:
            (group / "zarr.json").write_text('{"zarr_format": 3, "node_type": "group"}')
    return json.loads(python(READ_EACH, folder, OPENBLAS_NUM_THREADS="1"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mappings in RLIMIT_DATA")
@pytest.mark.parametrize("case", CASES)
def test_refusal_takes_under_a_gibibyte_and_names_the_store_and_the_array(refusals, case):
    error, message = refusals[case]
    assert error in ("FormatError", "LimitError"), message
    assert "psi" in message.partition(case)[2]
    assert len(message) < 1000


def test_long_metadata_is_read_once_the_limit_is_raised(tmp_path):
    path = save(tmp_path / "a.zarr", ramp((3,)), attributes={"notes": "." * MIB})
    with pytest.raises(ns.LimitError, match=r"a\.zarr.*max_header"):
        whole(path)
    with ns.Engine(device="cpu", max_header="2MiB") as engine:
        check_equal(next(iter(ns.Reader(path, engine=engine)))[0], ramp((3,)))


def test_a_chunk_past_the_budget_names_the_option(tmp_path):
    path = save(tmp_path / "a.zarr", np.ones((4, MIB), "u1"), codecs=["zstd"])
    with ns.Engine(device="cpu", host_memory="1MiB") as engine:
        reader = ns.Reader(ns.Rows(path, region=np.s_[:2]), batch_size=4, engine=engine)
        with pytest.raises(ns.LimitError, match=r"a\.zarr.*host_memory"):
            list(reader)


@pytest.mark.parametrize("options", [{"version": 2}, {"per_shard": (2, 2)}], ids=str)
def test_an_array_of_a_trillion_chunks_costs_only_those_read(tmp_path, options):
    path = tmp_path / "a.zarr"
    create(path, "i2", (2**22, 2**22), (4, 4), fill_value=3, **options)[-1, -1] = 5
    rows = ns.Rows(path, region=np.s_[-2:])
    assert (len(rows), rows[0].tolist(), rows[-1].tolist()) == (2**22, [3, 3], [3, 5])
    with ns.Reader(rows, batch_size=2, device="cpu") as reader:
        assert next(iter(reader)).tolist() == [[3, 3]] * 2

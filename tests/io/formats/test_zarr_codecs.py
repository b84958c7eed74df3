"""Each of Zarr's codecs, on sound chunks and on those that are cut, overlong or damaged."""

import gzip

import numcodecs
import numpy as np
import pytest

import npystream as ns
from tests.support.samples import check_equal, noise
from tests.support.zarr_stores import (
    CHECKSUMS,
    COMPRESSORS,
    chunk_files,
    oracle,
    ramp,
    save,
    spelled,
    whole,
)

pytestmark = pytest.mark.usefixtures("read_loop")
VALUES = ramp((2, 500))
SCALED = {"offset": 1000.5, "scale": 10, "dtype": "<f8", "astype": "<i2"}
RAW_LZMA = {"format": 3, "preset": None, "filters": [{"id": 3, "dist": 4}, {"id": 33, "preset": 0}]}
CHAINS = {
    "delta that wraps": ("i1", [("delta", {"dtype": "|i1"})]),
    "delta, big-endian": (">i4", [("delta", {"dtype": ">i4"})]),
    "delta, narrowed": ("i8", [("delta", {"dtype": "<i8", "astype": "|i1"})]),
    "delta of floats": ("f4", [("delta", {"dtype": "<f4"})]),
    "delta, shuffled": ("i2", [("delta", {"dtype": "<i2"}), ("shuffle", {"elementsize": 2})]),
    "shuffle of half items": ("c8", [("shuffle", {"elementsize": 4})]),
    "shuffle of nothing": ("i4", [("shuffle", {"elementsize": 0})]),
    "fixedscaleoffset": ("f8", [("fixedscaleoffset", SCALED)]),
    "fixedscaleoffset, single": ("f4", [("fixedscaleoffset", SCALED | {"dtype": "<f4"})]),
    "fixedscaleoffset, whole": ("i4", [("fixedscaleoffset", SCALED | {"dtype": "<i4"})]),
    "quantize, narrowed": ("f8", [("quantize", {"digits": 2, "dtype": "<f8", "astype": "<f4"})]),
    "bitround": ("f4", [("bitround", {"keepbits": 3})]),
    "astype, wider": ("i2", [("astype", {"encode_dtype": ">f8", "decode_dtype": "<i2"})]),
    "packbits": ("?", ["packbits"]),
    "two compressors": ("i4", ["lz4", "zlib"]),
    "two checksums": ("i4", ["fletcher32", "zstd", "crc32"]),
    "crc32 at the end": ("i4", [("crc32", {"location": "end"})]),
    "adler32 at the end": ("i4", [("adler32", {"location": "end"})]),
    "crc32c at the start": ("i4", [("crc32c", {"location": "start"})]),
    "fletcher32 of an odd length": ("u1", ["fletcher32"]),
    "lzma, alone": ("i4", [("lzma", {"format": 2})]),
    "lzma, raw": ("i4", [("lzma", RAW_LZMA)]),
    "blosc, stored": ("i4", [("blosc", {"clevel": 0})]),
    "blosc, small blocks": ("f8", [("blosc", {"cname": "zstd", "shuffle": 2, "blocksize": 256})]),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "g.zarr"


def encoded(name, data):
    return bytes(numcodecs.get_codec(spelled(name, 2)).encode(data)) if name else bytes(data)


def store_of(path, name, version=2):
    """Return the file of the last chunk of a new member, ``psi``."""
    save(path, VALUES, (1, 500), member="psi", version=version, codecs=[name] if name else [])
    return chunk_files(path / "psi")[-1]


def check_refused(path, chunk, data):
    chunk.write_bytes(data)
    rows = ns.Rows(path, member="psi")
    with pytest.raises(ns.FormatError, match=r"g\.zarr.*psi"):
        rows[1]
    check_equal(rows[0], VALUES[0])


@pytest.mark.parametrize("chain", CHAINS)
def test_filters_and_options_give_what_zarr_python_gives(path, chain):
    dtype, codecs = CHAINS[chain]
    values = np.random.default_rng(0).uniform(0, 2 if dtype == "?" else 120, (5, 151))
    values = (values if np.dtype(dtype).kind in "fc" else values.astype(int)).astype(dtype)
    save(path, values, (3, 101), version=2, codecs=codecs, order="F")
    check_equal(whole(path), oracle(path))


@pytest.mark.parametrize("name", COMPRESSORS)
def test_a_chunk_may_be_larger_compressed_than_plain(path, name):
    values = noise("u1", (70_001,))
    save(path, values, (70_000,), codecs=["crc32c", name])
    assert chunk_files(path)[0].stat().st_size > 70_000
    check_equal(whole(path), values)


def test_a_zstandard_frame_need_not_state_its_size(path):
    block = (VALUES[1].nbytes << 3 | 1).to_bytes(3, "little")  # the last, and stored as it is
    store_of(path, "zstd").write_bytes(b"\x28\xb5\x2f\xfd\0\x50" + block + VALUES[1].tobytes())
    check_equal(whole(path), oracle(path, "psi"))


@pytest.mark.parametrize("name", ["zstd", "gzip", "bz2", "lzma"])
def test_a_chunk_may_be_several_frames(path, name):
    store_of(path, name).write_bytes(b"".join(encoded(name, v) for v in np.split(VALUES[1], 2)))
    check_equal(whole(path), oracle(path, "psi"))


def test_a_gzip_header_may_hold_a_name(path):
    with gzip.GzipFile(store_of(path, "gzip"), "wb") as file:
        file.write(VALUES[1].tobytes())
    check_equal(whole(path), VALUES)


@pytest.mark.parametrize("name", [None, *COMPRESSORS, *CHECKSUMS])
def test_a_chunk_that_is_cut_or_decodes_to_another_size_is_refused(path, name):
    chunk = store_of(path, name)
    sound, plain = chunk.read_bytes(), VALUES[1].tobytes()
    for kept in (0, 1, 3, 15, 17, len(sound) // 2, len(sound) - 4, len(sound) - 1):
        check_refused(path, chunk, sound[:kept])
    for other in (plain[:-4], plain[:4], plain + bytes(4), plain * 50):
        check_refused(path, chunk, encoded(name, other))
    check_refused(path, chunk, noise("u1", (len(sound) + 1,)).tobytes())


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "name", [*CHECKSUMS, "zlib", "gzip", "bz2", "lzma", ("zstd", {"checksum": True})], ids=str
)
def test_a_checksum_finds_one_wrong_bit(path, name, version):
    chunk = store_of(path, name, version)
    check_equal(whole(path), VALUES)
    sound = chunk.read_bytes()
    for place in (0, len(sound) // 2, len(sound) - 2):
        check_refused(path, chunk, sound[:place] + bytes([sound[place] ^ 4]) + sound[place + 1 :])


@pytest.mark.parametrize("field", [4, 8, 12, 16], ids=["size", "block", "length", "offset"])
def test_a_blosc_header_is_not_believed(path, field):
    chunk = store_of(path, "blosc")
    sound = chunk.read_bytes()
    for value in (0, 2**31 - 1, 2**32 - 1):
        check_refused(path, chunk, sound[:field] + value.to_bytes(4, "little") + sound[field + 4 :])


@pytest.mark.parametrize("name", ["blosc", "lz4"])
def test_a_short_chunk_that_states_the_right_size_is_refused(path, name):
    chunk, at = store_of(path, name), 4 * (name == "blosc")
    short = encoded(name, VALUES[1, :-100])
    check_refused(
        path, chunk, short[:at] + VALUES[1].nbytes.to_bytes(4, "little") + short[at + 4 :]
    )


def test_packed_bits_with_the_wrong_padding_are_refused(path):
    save(path, np.ones(13, "?"), version=2, codecs=["packbits"])
    for padding in (0, 4, 200):
        (path / "0").write_bytes(bytes([padding, 255, 248]))
        with pytest.raises(ns.FormatError, match=r"g\.zarr"):
            whole(path)

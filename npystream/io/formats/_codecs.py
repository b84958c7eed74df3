"""The codecs of chunks, and how each is undone in Python.

The extension undoes those that are a ``Step``. What it cannot, or finds fault with, comes here, so
errors are worded once. No codec gives more than ``room`` bytes, whatever its input states.
"""

import bz2
import enum
import json
import lzma
import struct
import zlib
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from npystream._typing import Bytes
from npystream.errors import FormatError

MOST_CODECS = 32
MOST_DICTIONARY = 128 << 20
"""For LZMA, whose highest preset takes half of this."""

Data = bytes | bytearray | memoryview | Bytes


class Step(enum.IntEnum):
    """The codecs that the extension undoes, in the order of ``native/decode.h``."""

    ZLIB = 0
    GZIP = 1
    ZSTD = 2
    BLOSC = 3
    LZ4 = 4
    LZ4_BLOCKS = 5
    LZF = 6
    BITSHUFFLE = 7
    BITSHUFFLE_LZ4 = 8
    BITSHUFFLE_ZSTD = 9
    SHUFFLE = 10
    FLETCHER32 = 11
    CRC32C = 12


class Codec(NamedTuple):
    """One stage of a chunk's encoding."""

    name: str
    item: int = 1
    block: int = 0
    """For the shuffles: the size of an item, and the items in a block."""
    options: tuple[Any, ...] = ()
    """The further arguments of its function. The extension takes only codecs without."""

    @property
    def step(self) -> Step | None:
        """How the extension undoes it, if it can."""
        return None if self.options else Step.__members__.get(self.name.upper())


class Chain(NamedTuple):
    """A chunk's codecs, in the order of encoding."""

    codecs: tuple[Codec, ...]
    nbytes: int
    """The size of a decoded chunk."""
    widest: int
    """The largest that it is made by a change of type."""

    @property
    def room(self) -> int:
        """The most that a chunk may take at any stage. Noise grows when it is compressed."""
        return 2 * self.widest + 4096 if self.codecs else self.nbytes

    def undo(self, data: Data, skipped: int = 0) -> Bytes:
        """Return a decoded chunk, which may share memory with ``data``.

        Raises:
            FormatError: With only the cause.
        """
        view = np.frombuffer(data, np.uint8)
        for number, codec in reversed(list(enumerate(self.codecs))):
            if skipped >> number & 1:
                continue
            try:
                result = _UNDO[codec.name](view, self.room, codec)
            except FormatError:
                raise
            except _REFUSALS:
                cause = f"{codec.name} cannot decode its {len(view):,} bytes"
                raise FormatError(cause) from None
            view = np.frombuffer(result, np.uint8)
        if len(view) != self.nbytes:
            raise FormatError(f"it holds {len(view):,} bytes, expected {self.nbytes:,}")
        return view


_REFUSALS = (ValueError, RuntimeError, OSError, EOFError, zlib.error, lzma.LZMAError, struct.error)


def library_of(codec: Codec) -> str | None:
    """Name the module that a codec needs, unless Python and NumPy are enough."""
    if codec.name == "crc32c":
        return "google_crc32c"
    return None if codec.step in (None, Step.ZLIB, Step.GZIP, Step.SHUFFLE) else "imagecodecs"


def _require(holds: object) -> None:
    if not holds:
        raise ValueError


def _streams(new: Callable[[], Any], data: Data, room: int, *, several: bool = True) -> bytes:
    parts, rest = [], data
    while True:
        decoder = new()
        parts.append(decoder.decompress(rest, room + 1))
        room -= len(parts[-1])
        _require(decoder.eof and room >= 0)
        if not (several and (rest := decoder.unused_data).strip(b"\0")):
            return b"".join(parts)


def _lzma(data: Bytes, room: int, codec: Codec) -> Data:
    form, filters = codec.options
    limit = None if form == lzma.FORMAT_RAW else MOST_DICTIONARY
    return _streams(partial(lzma.LZMADecompressor, form, limit, json.loads(filters)), data, room)


def _call(function: str, data: Bytes, room: int, **options: object) -> Bytes:
    _require(len(data))
    out = np.empty(room, np.uint8)
    result = getattr(import_module("imagecodecs"), function)(data.data, out=out, **options)
    return out[: len(result)]


def _blosc(data: Bytes, room: int, codec: Codec) -> Data:
    # Blosc believes the length in its header.
    size, block, length = struct.unpack_from("<3I", data.data, 4)
    _require(16 <= length <= len(data) and 0 < block <= size <= room)
    _require(len(result := _call("blosc_decode", data[:length], size, numthreads=1)) == size)
    return result


def _lz4_block(data: Bytes, size: int) -> Bytes:
    _require(len(result := _call("lz4_decode", data, size, header=False)) == size)
    return result


def _lz4(data: Bytes, room: int, codec: Codec) -> Data:
    (size,) = struct.unpack_from("<I", data.data)
    _require(size <= room)
    return _lz4_block(data[4:], size)


def _bitshuffle(data: Bytes, room: int, codec: Codec) -> Data:
    _require(not len(data) % codec.item and not codec.block % 8)
    return _call("bitshuffle_decode", data, len(data), itemsize=codec.item, blocksize=codec.block)


def _blocks(data: Bytes, room: int, codec: Codec) -> Data:
    """Undo HDF5's LZ4 and bitshuffle filters; see ``blocks`` in ``native/codecs.c``."""
    size, block = struct.unpack_from(">QI", data.data)
    bits = codec.step is not Step.LZ4_BLOCKS
    unit, at = 8 * codec.item if bits else 1, 12
    _require(size <= room and block and not block % unit)
    out, whole = np.empty(size, np.uint8), size - size % unit
    for done in range(0, whole, block):
        count, (length,) = min(block, whole - done), struct.unpack_from(">I", data.data, at)
        packed, at = data[at + 4 : at + 4 + length], at + 4 + length
        _require(len(packed) == length)
        if codec.step is Step.BITSHUFFLE_ZSTD:
            _require(len(packed := _call("zstd_decode", packed, count)) == count)
        elif bits or length != count:
            packed = _lz4_block(packed, count)
        inner = codec._replace(block=count // codec.item)
        out[done : done + count] = _bitshuffle(packed, count, inner) if bits else packed
    _require(len(rest := data[at : at + size - whole]) == size - whole)
    out[whole:] = rest
    return out


def _shuffle(data: Bytes, room: int, codec: Codec) -> Data:
    whole = len(data) - len(data) % codec.item
    return np.concatenate((data[:whole].reshape(codec.item, -1).T.reshape(-1), data[whole:]))


def _checked(sums: Callable[[Bytes], tuple[int, ...]], data: Bytes, _: int, codec: Codec) -> Data:
    _require(len(data) >= 4)
    stated, body = (data[:4], data[4:]) if "start" in codec.options else (data[-4:], data[:-4])
    if int.from_bytes(stated, "little") not in sums(body):
        raise FormatError(f"its {codec.name} checksum does not match")
    return body


def _fletcher32(body: Bytes) -> tuple[int, ...]:
    """HDF5 before 1.6.3 swapped the bytes of each half."""
    found = import_module("imagecodecs").h5checksum_fletcher32(body) if len(body) else 0
    return found, (found & 0x00FF00FF) << 8 | (found >> 8 & 0x00FF00FF)


def _numbers(change: Callable[..., Any], data: Bytes, room: int, codec: Codec) -> Data:
    """Undo a filter whose options begin with the decoded type and the encoded one."""
    decoded, encoded, *options = codec.options
    values = data.view(encoded)
    _require(len(values) * np.dtype(decoded).itemsize <= room)
    out = np.empty(len(values), decoded)
    with np.errstate(all="ignore"):
        change(values, out, *options)
    return out.view(np.uint8)


def _assign(values: Any, out: Any) -> None:
    np.copyto(out, values, casting="unsafe")


def _packbits(data: Bytes, room: int, codec: Codec) -> Data:
    (padding,) = struct.unpack_from("B", data.data)
    count = 8 * (len(data) - 1) - padding
    _require(padding < 8 and 0 <= count <= room)
    return np.unpackbits(data[1:], count=count)


_UNDO: dict[str, Callable[[Bytes, int, Codec], Data]] = {
    "zlib": lambda data, room, _: _streams(zlib.decompressobj, data, room, several=False),
    "gzip": lambda data, room, _: _streams(partial(zlib.decompressobj, 31), data, room),
    "bz2": lambda data, room, _: _streams(bz2.BZ2Decompressor, data, room),
    "lzma": _lzma,
    "zstd": lambda data, room, _: _call("zstd_decode", data, room),
    "lzf": lambda data, room, _: _call("lzf_decode", data, room),
    "blosc": _blosc,
    "lz4": _lz4,
    "lz4_blocks": _blocks,
    "bitshuffle": _bitshuffle,
    "bitshuffle_lz4": _blocks,
    "bitshuffle_zstd": _blocks,
    "shuffle": _shuffle,
    "fletcher32": partial(_checked, _fletcher32),
    "crc32c": partial(_checked, lambda body: (import_module("google_crc32c").value(body),)),
    "crc32": partial(_checked, lambda body: (zlib.crc32(body.data),)),
    "adler32": partial(_checked, lambda body: (zlib.adler32(body.data),)),
    "astype": partial(_numbers, _assign),
    "delta": partial(_numbers, lambda values, out: np.cumsum(values, out=out)),
    "fixedscaleoffset": partial(
        _numbers, lambda values, out, scale, offset: _assign(values / scale + offset, out)
    ),
    "packbits": _packbits,
}

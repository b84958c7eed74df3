"""What the JSON of a Zarr array says, in version 2 or 3. Pure."""

import json
import lzma
import math
import re
import reprlib
from typing import Any, NamedTuple

import numpy as np

from npystream._typing import Shape
from npystream.errors import Error, FormatError, LimitError
from npystream.io.formats._codecs import MOST_CODECS, MOST_DICTIONARY, Chain, Codec
from npystream.io.formats._format import check_dimensions, dense_strides
from npystream.io.formats._zarr_types import fill_of, named, type_in_2, type_in_3, unexpected

_MOST_PER_SHARD = 1 << 22
_NUMBER = re.compile(r"[<>|=]?([biuf]\d\d?|[mM]8(\[\w{1,12}\])?)|bool|(u?int|float)\d\d?")
_PLAIN = ("zlib", "gzip", "zstd", "blosc", "lz4", "bz2", "fletcher32")
_FILTERS = ("astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize")
"""The codecs that take numbers, and not bytes."""
_KNOWN_IN_3 = {
    *("zarr_format", "node_type", "shape", "data_type", "chunk_grid", "chunk_key_encoding"),
    *("fill_value", "codecs", "attributes", "storage_transformers", "dimension_names"),
}

Named = tuple[str, dict[str, Any]]


class Sharding(NamedTuple):
    """How chunks are packed into files."""

    counts: Shape
    """The chunks of a shard, on each axis."""
    at_end: bool
    order: str
    chain: Chain
    """The place of a shard's index, its byte order, and its checksums."""


class Metadata(NamedTuple):
    """All that bears on an array's values."""

    version: int
    dtype: np.dtype[Any]
    shape: Shape
    chunks: Shape
    inner: Shape
    chain: Chain
    codecs: tuple[str, ...]
    fill: bytes
    key: str
    """The name of a chunk's or shard's file, with a ``%d`` for each axis."""
    sharding: Sharding | None = None


def parse(entries: dict[str, Any], version: int) -> Metadata:
    """Check an array's metadata. Errors have no path, and do not name the array."""
    try:
        if (stated := entries["zarr_format"]) != version:
            raise _refused(f"zarr_format {reprlib.repr(stated)}")
        return _parse_2(entries) if version == 2 else _parse_3(entries)
    except Error:
        raise
    except KeyError as error:
        raise damaged(f"it lacks {error}") from None
    except (ValueError, TypeError) as error:
        raise damaged(str(error)[:300]) from None


def damaged(cause: str) -> FormatError:
    return FormatError(f"damaged Zarr metadata: {cause}; copy the store again, or write it again")


def _refused(what: str) -> FormatError:
    return FormatError(
        f"the array has {what}, which npystream does not read; if you trust it, read it with "
        "zarr-python and save it again with that library's defaults"
    )


def _parse_2(entries: dict[str, Any]) -> Metadata:
    dtype, shape = type_in_2(entries["dtype"]), _lengths(entries["shape"], 0)
    chunks = _lengths(entries["chunks"], 1, len(shape))
    stages = [] if entries.get("filters") is None else _list(entries["filters"])
    stages = stages + [entries["compressor"]] * (entries["compressor"] is not None)
    for stage in stages:
        if not (isinstance(stage, dict) and isinstance(stage.get("id"), str)):
            raise unexpected(stage, "a codec with an id")
    codecs = [(stage["id"], stage) for stage in stages]
    axes = range(len(shape))[:: 1 if _one_of(entries["order"], "C", "F") == "C" else -1]
    separator = _one_of(entries.get("dimension_separator") or ".", ".", "/")
    key = separator.join(["%d"] * len(shape)) or "0"
    return _metadata(2, entries, dtype, shape, chunks, list(axes), codecs, key)


def _parse_3(entries: dict[str, Any]) -> Metadata:
    _one_of(entries["node_type"], "array")
    for name, value in entries.items():
        optional = isinstance(value, dict) and value.get("must_understand") is False
        if name not in _KNOWN_IN_3 and not optional:
            raise _refused(f"the extension {reprlib.repr(name)}")
    if entries.get("storage_transformers"):
        raise _refused("a storage transformer")
    shape, (kind, grid) = _lengths(entries["shape"], 0), named(entries["chunk_grid"])
    if kind != "regular":
        raise _refused(f"the chunk grid {reprlib.repr(kind)}")
    chunks, sharding = _lengths(grid["chunk_shape"], 1, len(shape)), None
    codecs = _codecs_in_3(entries["codecs"])
    if [name for name, _ in codecs] == ["sharding_indexed"]:
        outer, options = chunks, codecs[0][1]
        chunks = _lengths(options["chunk_shape"], 1, len(shape))
        sharding, codecs = _sharding(outer, chunks, options), _codecs_in_3(options["codecs"])
    type_in_3(entries["data_type"], "<")  # one of variable length has a codec that is unknown too
    axes, order, codecs = _stages(codecs, len(shape))
    key = _key_in_3(entries["chunk_key_encoding"], len(shape))
    dtype = type_in_3(entries["data_type"], order)
    return _metadata(3, entries, dtype, shape, chunks, axes, codecs, key)._replace(
        sharding=sharding
    )


def _metadata(
    version: int,
    entries: dict[str, Any],
    dtype: np.dtype[Any],
    shape: Shape,
    chunks: Shape,
    axes: list[int],
    codecs: list[Named],
    key: str,
) -> Metadata:
    """``axes`` are a chunk's, from the outermost in its bytes to the innermost."""
    if any(math.prod(filter(None, each)) * dtype.itemsize >> 62 for each in (shape, chunks)):
        raise LimitError(
            "the array or one of its chunks has 2**62 bytes or more, past the fixed limit; copy "
            "the store again, or write it again with a smaller shape"
        )
    strides = dense_strides([chunks[axis] for axis in axes], dtype.itemsize)
    inner = tuple(strides[axes.index(axis)] for axis in range(len(shape)))
    chain = _chain(codecs, math.prod(chunks) * dtype.itemsize)
    names, fill = tuple(name for name, _ in codecs), fill_of(entries["fill_value"], dtype)
    return Metadata(version, dtype, shape, chunks, inner, chain, names, fill, key)


def _key_in_3(entry: object, axes: int) -> str:
    name, options = named(entry)
    if name not in ("default", "v2"):
        raise _refused(f"the chunk key encoding {reprlib.repr(name)}")
    separator = _one_of(options.get("separator", "." if name == "v2" else "/"), ".", "/")
    return separator.join(["c"] * (name != "v2") + ["%d"] * axes) or "0"


def _codecs_in_3(entries: object) -> list[Named]:
    found = [named(entry) for entry in _list(entries)]
    return [(name.removeprefix("numcodecs."), options) for name, options in found]


def _stages(codecs: list[Named], count: int) -> tuple[list[int], str, list[Named]]:
    """Return the order of the axes, the byte order, and the other codecs."""
    axes, order, others = list(range(count)), None, list[Named]()
    for name, options in codecs:
        if name == "sharding_indexed":
            raise _refused("shards that lie within other shards or codecs")
        if name not in ("bytes", "transpose"):
            _codec(name, options)  # an unknown one is named, wherever it stands
            others.append((name, options))
        if (name in ("bytes", "transpose", *_FILTERS)) != (order is None):
            raise ValueError(f"the codec {name!r} is on the wrong side of 'bytes'")
        if name == "bytes":
            endian = _one_of(options.get("endian", "little"), "little", "big")
            order = "<" if endian == "little" else ">"
            if others and order == ">":
                raise _refused(f"the filter {others[0][0]!r} on big-endian values")
        elif name == "transpose":
            if sorted(turn := _lengths(options["order"], 0, count)) != list(range(count)):
                raise unexpected(turn, "an order of the axes")
            if others:
                raise _refused(f"a transpose after the filter {others[0][0]!r}")
            axes = [axes[axis] for axis in turn]
    if order is None:
        raise ValueError("its codecs lack 'bytes'")
    return axes, order, others


def _sharding(outer: Shape, chunks: Shape, options: dict[str, Any]) -> Sharding:
    if any(size % part for size, part in zip(outer, chunks, strict=True)):
        raise unexpected(chunks, f"chunks that divide the shards of {reprlib.repr(outer)}")
    counts = tuple(size // part for size, part in zip(outer, chunks, strict=True))
    if (count := math.prod(counts)) > _MOST_PER_SHARD:
        raise LimitError(
            f"a shard has more chunks than the fixed limit of {_MOST_PER_SHARD:,}; write the "
            "array again with smaller shards"
        )
    axes, order, codecs = _stages(_codecs_in_3(options["index_codecs"]), len(counts) + 1)
    if axes != sorted(axes) or any(name != "crc32c" for name, _ in codecs):
        raise _refused("a shard index with codecs other than 'bytes' and 'crc32c'")
    at_end = _one_of(options.get("index_location", "end"), "start", "end") == "end"
    return Sharding(counts, at_end, order, _chain(codecs, 16 * count))


def _chain(stages: list[Named], nbytes: int) -> Chain:
    codecs, size, widest = [], nbytes, nbytes
    for name, options in stages:
        if (codec := _codec(name, options)) is None:
            continue
        if codec.name in _FILTERS and codec.options:
            decoded, encoded = (np.dtype(kind).itemsize for kind in codec.options[:2])
            widest = max(widest, size := -(-size // decoded) * encoded)
        codecs.append(codec)
    return Chain(tuple(codecs), nbytes, widest)


def _codec(name: str, options: dict[str, Any]) -> Codec | None:
    """Return how a codec is undone; ``None`` if its output needs no decoding."""
    if name in (*_PLAIN, "packbits"):
        return Codec(name)
    if name in ("crc32c", "crc32", "adler32"):
        place = options.get("location") or ("end" if name == "crc32c" else "start")
        return Codec(name, options=("start",) * (_one_of(place, "start", "end") == "start"))
    if name == "shuffle":
        if type(item := options.get("elementsize", 4)) is not int or item >= 2**31:
            raise unexpected(item, "an elementsize")
        return Codec(name, item) if item > 1 else None
    if name == "lzma":
        return _lzma(options)
    if name == "bitround":
        return None
    if name == "astype":
        return Codec(name, options=_types(options["decode_dtype"], options["encode_dtype"]))
    if name not in _FILTERS:
        raise _refused(f"the codec {reprlib.repr(name)}")
    types = _types(options["dtype"], options.get("astype") or options["dtype"])
    if name != "fixedscaleoffset":
        return Codec("astype" if name == "quantize" else name, options=types)
    scale, offset = numbers = options["scale"], options["offset"]
    if not all(type(n) is float or (type(n) is int and abs(n) < 2**63) for n in numbers):
        raise unexpected(numbers, "numbers as scale and offset")
    return Codec(name, options=(*types, scale, offset))


def _lzma(options: dict[str, Any]) -> Codec:
    form = _one_of(options.get("format", lzma.FORMAT_XZ), *range(4))
    filters = _list(options["filters"]) if form == lzma.FORMAT_RAW else None
    for each in filters or ():
        if not isinstance(each, dict) or each.get("dict_size", 0) > MOST_DICTIONARY:
            raise unexpected(each, f"an LZMA filter of at most {MOST_DICTIONARY:,} bytes")
    try:
        lzma.LZMADecompressor(form, None, filters)
    except (lzma.LZMAError, OverflowError):
        raise unexpected(filters, "LZMA filters") from None
    return Codec("lzma", options=(form, json.dumps(filters)))


def _types(*names: object) -> tuple[str, ...]:
    for name in names:
        if not (isinstance(name, str) and _NUMBER.fullmatch(name)):
            raise unexpected(name, "a type of real numbers for the filter")
    return tuple(np.dtype(str(name)).str for name in names)


def _list(entry: object) -> list[Any]:
    if not isinstance(entry, list) or len(entry) >= MOST_CODECS:
        raise unexpected(entry, f"a list of fewer than {MOST_CODECS} codecs")
    return entry


def _lengths(entry: object, least: int, count: int | None = None) -> Shape:
    if not isinstance(entry, list) or not all(type(n) is int and n >= least for n in entry):
        raise unexpected(entry, f"a list of whole numbers from {least} up")
    check_dimensions(len(entry))
    if count not in (None, len(entry)):
        raise unexpected(entry, f"a number for each of {count} axes")
    return tuple(entry)


def _one_of(entry: Any, *choices: object) -> Any:
    if entry not in choices:
        raise unexpected(entry, " or ".join(map(repr, choices)))
    return entry

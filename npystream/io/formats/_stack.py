"""Several members of one file as one array, whose axis 0 counts them."""

import math
import operator
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from npystream._typing import Bytes, Ints, Shape
from npystream.dtypes._byte_order import native
from npystream.dtypes._names import describe
from npystream.errors import FormatError, MismatchError
from npystream.io.formats._chunked import Chunked, Chunks, Joined, range_chunks
from npystream.io.formats._codecs import Chain
from npystream.io.formats._format import (
    MEMBER_STRIDE,
    Contents,
    Decoder,
    Encoded,
    File,
    Signature,
    Stacked,
    StoredArray,
    Strided,
    check_dimensions,
    dense_strides,
    quote_name,
)


def stack(contents: Contents, file: File, members: Sequence[str]) -> StoredArray:
    """Describe the members, which must have one type and shape."""
    arrays = [contents.array(file, member) for member in members]
    first = arrays[0]
    for member, array in zip(members, arrays, strict=True):
        if array.shape != first.shape or native(array.dtype) != native(first.dtype):
            raise MismatchError(
                f"member {quote_name(member)} is {describe(array.dtype)} of shape {array.shape}, "
                f"but {quote_name(members[0])} is {describe(first.dtype)} of shape {first.shape}; "
                "stacked members must agree, so read this one as a source of its own, with "
                "replace(member=...)"
            )
    check_dimensions(len(shape := (len(arrays), *first.shape)))
    strides = dense_strides(shape, first.dtype.itemsize)
    surplus = max(array.surplus for array in arrays)
    if any(isinstance(array.storage, Chunked) for array in arrays):
        parts = [_as_chunked(*pair, first.dtype) for pair in zip(members, arrays, strict=True)]
        return StoredArray(first.format, first.dtype, shape, Joined(strides, tuple(parts)))
    plain = [a.storage for a in arrays if isinstance(a.storage, Strided) and _is_like(a, first)]
    if len(plain) == len(arrays):
        storage = Stacked(plain[0].offset, (MEMBER_STRIDE, *strides[1:]), tuple(plain))
        return StoredArray(
            first.format, first.dtype, shape, storage, _signature(arrays), None, surplus
        )
    start = min(array.storage.offset for array in arrays)
    stop = max(array.storage.offset + array.stored_nbytes for array in arrays)
    encoded = Encoded(start, strides, stop - start, _Members(tuple(arrays)))
    digest = b"".join(array.digest or b"" for array in arrays)
    return StoredArray(first.format, first.dtype, shape, encoded, None, digest, surplus)


def _as_chunked(member: str, array: StoredArray, dtype: np.dtype[Any]) -> StoredArray:
    """Describe a member as chunks of the stack's type."""
    if isinstance(storage := array.storage, Strided):
        shape = range_chunks(array.shape, dtype.itemsize)
        size, inner = math.prod(shape) * dtype.itemsize, dense_strides(shape, dtype.itemsize)
        steps = tuple(map(operator.mul, shape, storage.strides))
        finder = _Ranges(storage.offset, steps, size, storage.offset + array.nbytes)
        chain = Chain((), size, size)
        storage = Chunked(storage.strides, member, shape, inner, chain, b"", finder, None, ())
    assert isinstance(storage, Chunked)
    storage = storage._replace(recast=None if array.dtype == dtype else array.dtype)
    return StoredArray(array.format, dtype, array.shape, storage)


class _Ranges(NamedTuple):
    """Finds the chunks of a member in C order, which are ranges of it."""

    offset: int
    steps: Shape
    size: int
    end: int
    in_folder: Literal[False] = False
    way: None = None

    def locate(self, file: File, coords: Ints) -> Chunks | None:
        offsets = self._offsets(coords)
        whole = offsets.max() + self.size <= self.end
        return Chunks(offsets, np.full(len(offsets), self.size)) if whole else None

    def read(self, file: File, coords: Ints) -> list[Bytes]:
        """The last may be short."""
        parts = (
            file.read(at, min(self.size, self.end - at)) for at in self._offsets(coords).tolist()
        )
        return [np.frombuffer(bytearray(part.ljust(self.size)), np.uint8) for part in parts]

    def _offsets(self, coords: Ints) -> Ints:
        return coords @ np.array(self.steps, np.int64) + self.offset


def _is_like(array: StoredArray, first: StoredArray) -> bool:
    """Say whether a member's decoded bytes are already those of the stack."""
    return array.dtype == first.dtype and not array.fortran


def _signature(arrays: Sequence[StoredArray]) -> Signature | None:
    signatures = [array.signature for array in arrays if array.signature]
    if len(signatures) < len(arrays):
        return None
    marks = {mark for signature in signatures for mark in signature.marks}
    return signatures[0]._replace(marks=tuple(sorted(marks)))


class _Members(NamedTuple):
    """The codec of a stack in which some member is encoded, or is laid out unlike the others."""

    arrays: tuple[StoredArray, ...]

    def decoder(self, file: File, offset: int, length: int) -> Decoder:
        return _StackDecoder(file, self.arrays)


class _StackDecoder:
    """Decodes one member at a time, and leaves out those that are not asked for."""

    def __init__(self, file: File, arrays: Sequence[StoredArray]) -> None:
        self._file, self._arrays, self._size = file, arrays, arrays[0].nbytes
        self._current: tuple[int, Decoder] | None = None

    def gather(self, offsets: Ints, length: int, out: Bytes) -> None:
        if not length:
            return
        size, runs = self._size, out.reshape(-1, length)
        firsts, lasts = offsets // size, (offsets + length - 1) // size
        for member in range(int(firsts.min()), int(lasts.max()) + 1):
            start = member * size
            if len(inside := np.flatnonzero((firsts == member) & (lasts == member))):
                found = np.empty((len(inside), length), np.uint8)
                self._gather_of(member)(offsets[inside] - start, length, found.reshape(-1))
                runs[inside] = found
            for k in np.flatnonzero((firsts <= member) & (member <= lasts) & (firsts < lasts)):
                low, high = max(start - offsets[k], 0), min(start + size - offsets[k], length)
                at = offsets[k : k + 1] + low - start
                self._gather_of(member)(at, int(high - low), runs[k, low:high])

    def finish(self) -> None:
        if self._current is not None:
            self._current[1].finish()
        self._current = None

    def _gather_of(self, member: int) -> Callable[[Ints, int, Bytes], None]:
        if self._current is None or self._current[0] != member:
            self.finish()
            array, first = self._arrays[member], self._arrays[0]
            if isinstance(storage := array.storage, Encoded) and _is_like(array, first):
                decoder = storage.codec.decoder(self._file, storage.offset, storage.length)
            else:
                items = np.ndarray(array.shape, array.dtype, self._whole(array), 0, storage.strides)
                decoder = _Decoded(items.astype(first.dtype, "C").reshape(-1).view(np.uint8))
            self._current = member, decoder
        return self._current[1].gather

    def _whole(self, array: StoredArray) -> Bytes | bytes:
        if isinstance(storage := array.storage, Encoded):
            decoder = storage.codec.decoder(self._file, storage.offset, storage.length)
            decoder.gather(np.zeros(1, np.int64), self._size, out := np.empty(self._size, np.uint8))
            decoder.finish()
            return out
        assert isinstance(storage, Strided)
        data = self._file.read(storage.offset, self._size)
        if (checksum := storage.checksum) is not None:
            wanted = int.from_bytes(self._file.read(checksum.offset, 4), "little")
            if zlib.crc32(data, checksum.seed) != wanted:
                raise FormatError(checksum.advice, path=self._file.path)
        return data


class _Decoded(NamedTuple):
    data: Bytes

    def gather(self, offsets: Ints, length: int, out: Bytes) -> None:
        runs = np.lib.stride_tricks.sliding_window_view(self.data, length)
        out.reshape(-1, length)[:] = runs[offsets]

    def finish(self) -> None:
        """It was checked when it was read."""

"""A caller's array on its way out, as pieces of its bytes in C order."""

import math
import reprlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from npystream._typing import Bytes, Shape
from npystream.memory._construct_foreign import OnGpu, borrow, extent_of, is_array
from npystream.memory._gpu import Gpu
from npystream.memory._streams import ANY_STREAM, current_streams, stream_handle

_NO_BYTES = np.empty(0, np.uint8)

Consume = Callable[[int, Bytes], object]
"""Takes a piece and its offset. The bytes are valid only during the call."""


class DeviceRange(NamedTuple):
    """Bytes of an array on a GPU, which may be copied once ``events`` have passed."""

    array: OnGpu
    start: int
    nbytes: int
    events: tuple[Any, ...]


class Step(NamedTuple):
    """Something for a worker to do with the bytes of ``source``."""

    action: Callable[[Bytes], object]
    source: NDArray[Any] | DeviceRange = _NO_BYTES
    cost: int = 0
    """The host memory that is held for it."""


class Outgoing:
    """Borrows an array. Make it on the caller's thread, whose queued work it notes.

    Raises:
        TypeError: ``data`` is no array. The message calls it ``name``.
    """

    def __init__(self, data: object, name: str) -> None:
        if not (is_array(data) or isinstance(data, np.generic)):
            raise TypeError(
                f"{name} must be a Tensor, a Batch, or a NumPy, CuPy or DLPack array, not "
                f"{reprlib.repr(data)}; make an array of it with np.asarray"
            )
        self._values = values = borrow(data)
        self.dtype, self.shape = values.dtype, values.shape
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        self.device = values.device if isinstance(values, OnGpu) else "cpu"
        self._events = _events_after(values) if isinstance(values, OnGpu) and self.nbytes else ()

    def host_values(self) -> NDArray[Any] | None:
        """Return the array, unless it is on a GPU."""
        return None if isinstance(self._values, OnGpu) else self._values

    def steps(self, consume: Consume, most: int) -> Iterator[Step]:
        """Yield one step or more, which give ``consume`` pieces of up to ``most`` bytes."""
        values = self._values
        if not self.nbytes:
            yield Step(partial(consume, 0))
            return
        if isinstance(values, OnGpu):
            if values.contiguous:
                yield from self._from_gpu(values, 0, self.nbytes, consume, most)
                return
            # Gathering it on the GPU would take a kernel.
            if _is_nested(values, most):
                yield from self._gathered(values, consume, most)
                return
            start, size = extent_of(values.shape, values.strides, values.dtype)
            spanned = np.empty(size, np.uint8)
            yield from self._from_gpu(values, start, size, partial(put_into, spanned), most)
            values = np.ndarray(values.shape, values.dtype, spanned, -start, values.strides)
        offset = 0
        for part in _parts(values, most):
            yield Step(partial(consume, offset), part, part.nbytes * (not part.flags.c_contiguous))
            offset += part.nbytes

    def _from_gpu(
        self, array: OnGpu, start: int, size: int, consume: Consume, most: int
    ) -> Iterator[Step]:
        for offset in range(0, size, most):
            piece = DeviceRange(array, start + offset, min(most, size - offset), self._events)
            yield Step(partial(consume, offset), piece, piece.nbytes)

    def _gathered(self, array: OnGpu, consume: Consume, most: int) -> Iterator[Step]:
        """Copy the bytes that a few rows span, and pick the rows out of those."""

        def pick(offset: int, shape: Shape, start: int, piece: Bytes) -> None:
            consume(offset, bytes_of(np.ndarray(shape, array.dtype, piece, -start, array.strides)))

        offset = 0
        for at, shape in _spans(array.shape, array.strides, array.dtype, most):
            start, size = extent_of(shape, array.strides, array.dtype)
            piece = DeviceRange(array, at + start, size, self._events)
            nbytes = math.prod(shape) * array.dtype.itemsize
            yield Step(partial(pick, offset, shape, start), piece, size + nbytes)
            offset += nbytes


def bytes_of(array: NDArray[Any]) -> Bytes:
    """Return an array's bytes, which are copied only if they are not in C order."""
    if not array.nbytes:
        return _NO_BYTES
    items = np.ascontiguousarray(array.view((np.void, array.itemsize)))  # keeps a record's padding
    return items.reshape(-1).view(np.uint8)


def put_into(out: Bytes, offset: int, piece: Bytes) -> None:
    """Copy a piece to its place."""
    out[offset : offset + len(piece)] = piece


def _parts(array: NDArray[Any], most: int) -> Iterator[NDArray[Any]]:
    if array.nbytes <= most:
        yield array
        return
    array = bytes_of(array) if array.flags.c_contiguous else array
    if rows := most // (array.nbytes // len(array)):
        yield from (array[at : at + rows] for at in range(0, len(array), rows))
        return
    for at in range(len(array)):
        yield from _parts(array[at, ...], most)


def _is_nested(array: OnGpu, most: int) -> bool:
    """Say whether, in C order, it falls into parts that span ``most`` bytes and do not overlap."""
    shape, strides, dtype = array.shape, array.strides, array.dtype
    for axis in range(len(shape) + 1):
        if (size := extent_of(shape[axis:], strides[axis:], dtype)[1]) <= most:
            return math.prod(shape[axis:]) * dtype.itemsize <= size
        row = extent_of(shape[axis + 1 :], strides[axis + 1 :], dtype)[1]
        if axis < len(shape) and shape[axis] > 1 and abs(strides[axis]) < row:
            break
    return False


def _spans(
    shape: Shape, strides: Shape, dtype: np.dtype[Any], most: int
) -> Iterator[tuple[int, Shape]]:
    """Yield those parts: the offset of the first element of each, and its shape."""
    if extent_of(shape, strides, dtype)[1] <= most:
        yield 0, shape
        return
    row, stride = extent_of(shape[1:], strides[1:], dtype)[1], strides[0]
    if row <= most:
        rows = (most - row) // abs(stride) + 1
        for at in range(0, shape[0], rows):
            yield at * stride, (min(rows, shape[0] - at), *shape[1:])
        return
    for at in range(shape[0]):
        for offset, part in _spans(shape[1:], strides[1:], dtype, most):
            yield at * stride + offset, (1, *part)


def _events_after(array: OnGpu) -> tuple[Any, ...]:
    """Mark the work that is queued so far, on the caller's streams and on the array's."""
    gpu = Gpu(array.device)
    with gpu.calls("note the work that is queued") as runtime:
        streams = {*array.streams, *map(stream_handle, current_streams(gpu))} - {ANY_STREAM}
        events = tuple(gpu.cupy.cuda.Event(disable_timing=True) for _ in streams)
        for event, stream in zip(events, streams, strict=True):
            runtime.eventRecord(event.ptr, stream)
    return events

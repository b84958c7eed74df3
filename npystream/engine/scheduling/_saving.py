"""Saving, encoding and copying to the host, as steps of the write lane."""

import os
import reprlib
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from npystream._kept_errors import extended
from npystream._options import flag
from npystream._typing import Bytes
from npystream.engine.scheduling._core import Core
from npystream.engine.scheduling._promise import Promise
from npystream.engine.scheduling._write_lane import Output, WriteLane, write_lane
from npystream.errors import ClosedError, Error
from npystream.io.formats._encoding import ArchiveEncoder, Parts, check_member, npy_header
from npystream.io.reading._batch_layout import PIECE_BYTES
from npystream.io.storage._new_file import NewFile
from npystream.memory._outgoing import Outgoing, Step, put_into

_SHORT_PIECE = 1 << 20
"""For a response, whose reader may be slow, and for compressing, which is."""
_LEAST_PIECE = 64 << 10


class AsyncSink(Protocol):
    """A file of aiofiles, anyio or trio, or the like."""

    def write(self, data: bytes, /) -> Awaitable[Any]: ...


Target = str | os.PathLike[str] | AsyncSink


def piece_bytes(core: Core, most: int = PIECE_BYTES) -> int:
    """Return the size of a piece, of which several fit the budget."""
    return min(max(core.settings.host_memory // 4, _LEAST_PIECE), most)


async def outcome(lane: WriteLane, output: Output, promise: Promise[None]) -> None:
    """Wait for some steps, or raise. A caller that leaves gives up the whole output."""
    try:
        await promise.wait()
    except BaseException:
        lane.abort(output, interrupted(output))
        raise
    promise.result()


def interrupted(output: Output) -> ClosedError:
    """Return the error of an output whose caller has left."""
    return ClosedError(
        "a write was cancelled or interrupted, so the file was given up; write it again",
        path=output.file.path if output.file else None,
    )


class Encoding:
    """What a caller gave to be saved, checked and borrowed on the caller's thread."""

    def __init__(self, data: object, compress: object) -> None:
        self._compress, self._named = flag("compress", compress), isinstance(data, Mapping)
        if self._compress and not self._named:
            raise ValueError(
                "compress=True needs a dict, since only an .npz can be compressed; pass "
                '{"x": data}, or leave compress out'
            )
        self._arrays: list[tuple[str, Outgoing, bytes]] = []
        for name, values in data.items() if isinstance(data, Mapping) else [("", data)]:
            check_member(name)
            label = f"data[{reprlib.repr(name)}]" if self._named else "data"
            try:
                array = Outgoing(values, label)
                self._arrays.append((name, array, npy_header(array.dtype, array.shape)))
            except Error as error:
                raise extended(error, before=f"{label}: " * self._named) from None
        self.device = max((array.device for _, array, _ in self._arrays), default="cpu")
        self.nbytes = sum(array.nbytes for _, array, _ in self._arrays)

    def steps(self, emit: Callable[[Parts], object], most: int) -> Iterator[Step]:
        """Yield the steps that give ``emit`` the file's bytes, once for each step at most."""
        if not self._named:
            ((_, array, header),) = self._arrays
            yield from array.steps(lambda at, piece: emit([piece] if at else [header, piece]), most)
            return
        archive = ArchiveEncoder(compress=self._compress)

        def add(name: str, header: bytes, offset: int, piece: Bytes) -> None:
            emit(archive.add(name, header, offset, piece))

        most = min(most, _SHORT_PIECE) if self._compress else most
        for name, array, header in self._arrays:
            yield from array.steps(partial(add, name, header), most)
        yield Step(lambda _: emit([_joined(archive.close())]))


async def save_file(core: Core, file: NewFile, encoding: Encoding) -> None:
    """Write a file, and put it at its path."""

    def steps() -> Iterator[Step]:
        yield from encoding.steps(file.write, piece_bytes(core))
        if encoding.nbytes > PIECE_BYTES:  # so that small files do not wait for it in their commit
            yield Step(lambda _: file.sync())

    lane, output = write_lane(core), Output(file)
    await outcome(lane, output, lane.finish(output, steps()))


async def save_stream(sink: AsyncSink, chunks: "Chunks") -> None:
    """Write to an async file, and leave it open."""
    try:
        async for chunk in chunks:
            rest = chunk
            # An unbuffered file may take only a part.
            while type(count := await sink.write(rest)) is int and 0 < count < len(rest):
                rest = rest[count:]
    finally:
        chunks.close()


class Chunks:
    """The bytes of a file, as an async iterator. It works one piece ahead of its caller."""

    def __init__(self, start: Callable[[], Awaitable[Core]], encoding: Encoding) -> None:
        self._start, self._encoding = start, encoding
        self._lane: WriteLane | None = None
        self._output, self._steps = Output(), iter(list[Step]())
        self._pending: deque[Promise[None]] = deque()
        self._chunks: deque[bytes] = deque()
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        """A wait that is cancelled loses nothing."""
        if self._lane is None and not self._closed:
            core, chunks = await self._start(), self._chunks
            self._lane, most = write_lane(core), piece_bytes(core, _SHORT_PIECE)
            self._steps = self._encoding.steps(lambda parts: chunks.append(_joined(parts)), most)
            del self._encoding
        while self._lane is not None and not self._closed:
            while len(self._pending) < 2 and (step := next(self._steps, None)):
                self._pending.append(self._lane.submit(self._output, [step]))
            if self._pending:
                await self._pending[0].wait()
                self._pending[0].result()
                self._pending.popleft()
            elif not self._chunks:
                break
            while self._chunks:
                if chunk := self._chunks.popleft():
                    return chunk
        raise StopAsyncIteration

    def close(self) -> None:
        """End the iteration, and let go of the arrays."""
        self._closed, self._steps = True, iter(())
        if self._lane is not None and self._pending:
            self._lane.abort(self._output, interrupted(self._output))

    async def aclose(self) -> None:
        """The same, for callers that treat this as a generator."""
        self.close()


def _joined(parts: Parts) -> bytes:
    return b"".join(parts)  # type: ignore[arg-type]


async def copy_to_host(core: Core, array: Outgoing) -> NDArray[Any]:
    """Return a new NumPy array with the same values."""
    out, lane, output = np.empty(array.nbytes, np.uint8), write_lane(core), Output()
    await outcome(
        lane, output, lane.submit(output, array.steps(partial(put_into, out), piece_bytes(core)))
    )
    return np.ndarray(array.shape, array.dtype, out)

"""Receives a stream on the caller's loop, and refuses it as soon as its header allows.

Its bytes are on the ledger while they are in memory. Uploads may fill only half of the host's
budget, since they can stall. Beyond that they go to a temporary file, so none waits for another.
"""

import inspect
import os
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

from npystream.engine.scheduling._budget import Account
from npystream.engine.scheduling._core import Core
from npystream.engine.scheduling._items import Uploaded, check_upload, is_async_file
from npystream.engine.scheduling._load_lane import on_worker
from npystream.engine.scheduling._promise import TURN, checkpoint
from npystream.errors import FormatError
from npystream.io.formats._registry import HEAD, LEAST_HEAD, Parser, find_array
from npystream.io.reading._selection import SampleOptions
from npystream.io.storage._bytes import MemoryStore, OneFileStore, SpillStore
from npystream.io.storage._stores import Opened

_MOST_READ = 1 << 20
_LEAST_HELD = 32 << 10
"""Every upload may hold this much, so that tiny chunks do not each cost a write."""
_FIRST_READ = 64 << 10
_COPY = 256 << 10
_LARGE_CHUNK = 16 << 10
_SHORT_HEADER = 1024
"""A header of up to this size is parsed on the caller's loop, and a longer one by a worker."""
_UNKNOWN = 1 << 62


class _Incomplete(Exception):
    """Its argument is how many bytes of the stream are needed."""


class _Start:
    """As much of a stream as has come, as a file."""

    def __init__(self, parts: list[OneFileStore], limit: int) -> None:
        self._parts, self._limit = parts, limit
        self.path, self.size = parts[0].path(0), _UNKNOWN

    def read(self, offset: int, length: int) -> bytes:
        if offset + length > self._limit:
            raise _Incomplete(offset + length)
        data = b""
        for part in self._parts:
            if (count := min(length - len(data), part.size - offset)) > 0:
                data += part.file().read(offset, count)
            offset = max(offset - part.size, 0)
        return data


async def _position(item: Any) -> int | None:
    """Return the position of a file that is at its end, if it can tell."""
    if inspect.iscoroutinefunction(tell := getattr(item, "tell", None)):
        with suppress(OSError):  # a pipe has none
            return int(await tell())
    size = getattr(item, "size", None)  # an UploadFile has no tell
    return size if isinstance(size, int) and hasattr(item, "seek") else None


class Upload:
    """The bytes of a stream so far, which are held until exit. With ``whole``, for all members."""

    def __init__(
        self, core: Core, item: Any, options: SampleOptions, *, whole: bool = False
    ) -> None:
        self._core, self._item, self._options, self._whole = core, item, options, whole
        name = getattr(item, "filename", None) or getattr(item, "name", None)
        self._path = os.fsdecode(name) if isinstance(name, str | os.PathLike) else None
        self._parser = Parser(core.settings.max_header, options.format, uploads=True)
        self._spilled = SpillStore(self._path)
        self._chunks: list[memoryview] = []
        self._tail = bytearray()
        self._size = self._held = 0
        self._check_at: int | None = LEAST_HEAD
        self._end = _UNKNOWN
        """Nothing from here on is needed."""
        self._account = Account()
        self._turn_due = perf_counter() + TURN

    def __enter__(self) -> "Upload":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._chunks, self._tail = [], bytearray()
        self._core.scheduler.locked(self._let_go)

    def _let_go(self) -> None:
        self._charge(0)
        if self._spilled.size:  # closing a large file takes long
            self._core.scheduler.discard(self._spilled)
        del self._spilled

    async def receive(self) -> Uploaded:
        """Read a file up to the end of its array, or an iterable to its own end."""
        item = self._item
        if is_async_file(item):
            while self._size < self._end:
                # What is asked for is not yet on the ledger, so it keeps in step with what is.
                most = min(max(4 * self._held, _COPY if self._size else _FIRST_READ), _MOST_READ)
                if not (chunk := await item.read(min(self._end - self._size, most))):
                    break
                await self._add(chunk)
        else:
            chunks = aiter(item)
            try:
                async for chunk in chunks:
                    await self._add(chunk)
            except GeneratorExit:  # this coroutine is being collected, and cannot wait
                raise
            except BaseException:
                if isinstance(chunks, AsyncGenerator):  # or it would be finalized in another task
                    await chunks.aclose()
                raise
        if not self._size:
            await self._check_unread()
        if not self._spilled.size:
            return Uploaded(Opened.of(self._memory()))
        await self._spill()
        return Uploaded(Opened.of(self._spilled))

    async def _check_unread(self) -> None:
        """Raise for a stream that gave nothing, unless it may be taken for an empty file."""
        if (position := await _position(self._item)) is None:
            if self._options.format is None:  # raw values may be none at all
                raise FormatError(
                    "the stream gave no bytes, so it is empty or has been read to its end; a "
                    "stream can be loaded once, so keep its bytes and load those, or use load_all "
                    "for several members",
                    path=self._path,
                )
        elif position:
            raise FormatError(
                f"the file is at its end, byte {position:,}, as after an earlier load; rewind it "
                "with `await file.seek(0)`, or use load_all for several members",
                path=self._path,
            )

    async def _add(self, chunk: Any) -> None:
        self._core.check()
        if not isinstance(chunk, bytes | bytearray | memoryview):
            raise TypeError(
                f"a stream must give bytes, not {type(chunk).__name__}; open files in binary mode"
            )
        view = memoryview(chunk).cast("B")
        if isinstance(chunk, bytes):
            await self._append(view, copy=len(view) < _LARGE_CHUNK)
            return
        # The stream may reuse its buffer. Copying in steps lets the loop and the limits have a say.
        for at in range(0, len(view) or 1, _COPY):
            await self._append(view[at : at + _COPY], copy=True)

    async def _append(self, view: memoryview, *, copy: bool) -> None:
        fits = True
        if self._size < self._end:
            if copy:
                self._tail += view
            else:
                self._flush()
                self._chunks.append(view)
            with self._core.scheduler.lock:
                fits = self._charge(self._held + len(view))
        self._size += len(view)
        while self._check_at is not None and self._size >= self._check_at:
            self._check_at = await self._check_start(self._check_at)
        check_upload("the stream has at least", self._size, self._core, self._path)
        if not fits and self._held > _LEAST_HELD:
            await self._spill()
        elif perf_counter() > self._turn_due:  # a stream in memory never lets the loop run
            await checkpoint()
            self._turn_due = perf_counter() + TURN

    def _charge(self, held: int) -> bool:
        self._held = held
        return self._core.ledger.charge_upload(self._account, held)

    async def _spill(self) -> None:
        self._flush()
        await on_worker(self._core, partial(self._spilled.append, self._chunks))
        self._chunks = []
        self._core.scheduler.locked(partial(self._charge, 0))

    def _flush(self) -> None:
        if self._tail:
            self._chunks.append(memoryview(self._tail))
            self._tail = bytearray()

    def _memory(self) -> MemoryStore:
        self._flush()
        return MemoryStore(self._chunks[:], self._path)

    async def _check_start(self, needed: int) -> int | None:
        """Refuse the stream if its start allows. Return the size at which to look again, if any."""
        parts: list[OneFileStore] = [self._spilled, self._memory()]
        if needed <= _SHORT_HEADER and not self._parser.calls_user:
            return self._check_header(_Start(parts, min(self._size, _SHORT_HEADER)))
        return await on_worker(self._core, partial(self._check_header, _Start(parts, self._size)))

    def _check_header(self, start: _Start) -> int | None:
        core, options = self._core, self._options
        parser, head = self._parser, start.read(0, min(self._size, HEAD))
        try:
            start.size, known = parser.least_size(start, head)
        except _Incomplete as incomplete:
            return int(incomplete.args[0])
        what = "the header declares" if known else "its start declares at least"
        check_upload(what, start.size, core, self._path)
        if known:
            contents = parser.open(start, head)
            if not self._whole:
                stored = find_array(contents, start, options.selection.member)
                if not callable(options.region):  # the caller's code is run only once
                    options.read_for(stored, self._path)
            # np.load ignores what follows an array. Other formats refuse it, so must see some.
            self._end = start.size + (contents.signature is None or contents.signature.exact)
        return None

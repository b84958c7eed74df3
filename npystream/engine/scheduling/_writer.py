"""One ``.npy`` file, built from rows that come a few at a time."""

import os
import threading
import weakref
from collections import deque
from functools import partial
from time import perf_counter
from typing import Self, final

import numpy as np
from numpy.typing import ArrayLike

from npystream._kept_errors import copy_of
from npystream._options import whole_number
from npystream._typing import Ints
from npystream.engine.scheduling._core import Core
from npystream.engine.scheduling._defaults import default_engine
from npystream.engine.scheduling._engine import Engine
from npystream.engine.scheduling._promise import TURN, Promise, checkpoint
from npystream.engine.scheduling._row_file import RowFile
from npystream.engine.scheduling._saving import interrupted, outcome, piece_bytes
from npystream.engine.scheduling._write_lane import Output, WriteLane, write_lane
from npystream.errors import ClosedError
from npystream.io.storage._new_file import NewFile
from npystream.memory._outgoing import Outgoing, Step, bytes_of

_QUICK_COPY = 256 << 10
"""Up to this, copying rows takes less time than handing them to a worker would."""
_GATHERED = 2 << 20
_MOST_BEHIND = 2


@final
class Writer:
    """Builds one ``.npy`` file from rows, under ``async with`` or ``with``.

    The first rows fix the type and the shape of a row. The file appears at ``path`` whole and
    synced as the block is left. After an exception, what was there before is intact.

    Args:
        path: Where the file goes. Its name is not changed.
        length: How many rows the file has. With it, rows may be placed by index.
        engine: Whose workers and budget to use; by default those of the default CPU engine. Rows
            may be on any device.

    Raises:
        MismatchError: On leaving the block, some rows have never been written.
        OSError: The file cannot be made or written.
    """

    _lane: WriteLane
    _core: Core

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        length: int | None = None,
        engine: Engine | None = None,
    ) -> None:
        if engine is not None and not isinstance(engine, Engine):
            raise TypeError(f"engine must be an npystream.Engine, not {engine!r}")
        file = NewFile(path, "path")
        length = None if length is None else whole_number("length", length, minimum=0)
        self._engine, self._rows, self._output = engine, RowFile(file, length), Output(file)
        self._entered = self._open = False
        self._lock = threading.Lock()
        self._buffer, self._places = bytearray(), list[int | Ints]()
        self._behind: deque[Promise[None]] = deque()
        self._turn_due = 0.0

    async def write(self, rows: object, indices: ArrayLike | None = None) -> None:
        """Append ``rows``, or put them at ``indices``, which needs ``length``.

        This returns when the caller may change ``rows``, and waits while the budget is spent. Rows
        that are refused change nothing. Cancelling either leaves the rows out, or gives up the
        file, so that the next call raises :class:`ClosedError`.

        Args:
            rows: A ``Tensor``, a ``Batch``, or a NumPy, CuPy or DLPack array on either device.
                Axis 0 counts the rows.
            indices: A place for each row. Of rows with one place, the last stays.

        Raises:
            MismatchError: The rows are unlike the first, or have no place in the file.
            OSError: These rows or earlier ones could not be written.
        """
        array = Outgoing(rows, "rows")
        if perf_counter() > self._turn_due:  # small rows wait for nothing
            await checkpoint()
            self._turn_due = perf_counter() + TURN
        while oldest := self._oldest():
            await oldest.wait()
        if taken := self._add(array, indices):
            await outcome(self._lane, self._output, taken)

    def write_sync(self, rows: object, indices: ArrayLike | None = None) -> None:
        """Like :meth:`write`, but block. Ctrl-C counts as cancelling."""
        array = Outgoing(rows, "rows")
        while oldest := self._oldest():
            oldest.join()
        if taken := self._add(array, indices):
            self._join(taken)

    async def __aenter__(self) -> Self:
        created = self._begin(await self._claim()._started())
        await outcome(self._lane, self._output, created)
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            await outcome(self._lane, self._output, self._finish())
        elif self._give_up() and issubclass(kind, Exception):  # a cancelled task cannot wait
            await self._output.ended.wait()

    def __enter__(self) -> Self:
        self._join(self._begin(self._claim().__enter__()._core))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._join(self._finish())
        elif self._give_up() and issubclass(kind, Exception):
            self._output.ended.join()

    def _claim(self) -> Engine:
        if self._entered:
            raise ClosedError("a writer can be entered once; make a new Writer", path=self._path)
        self._entered, self._engine = True, self._engine or default_engine("cpu")
        return self._engine

    def _begin(self, core: Core) -> Promise[None]:
        self._core, self._lane, self._open = core, write_lane(core), True
        abort = partial(self._lane.abort, self._output, interrupted(self._output))
        weakref.finalize(self, core.scheduler.post, abort).atexit = False
        create = self._rows.file.write
        return self._lane.submit(self._output, [Step(lambda _: create([]))])

    def _oldest(self) -> Promise[None] | None:
        """Return what has to be written before more rows are taken, if anything."""
        with self._lock:
            self._check()
            while self._behind and self._behind[0].done:
                self._behind.popleft()
            return self._behind[0] if len(self._behind) >= _MOST_BEHIND else None

    def _check(self) -> None:
        if not self._open:
            raise ClosedError(
                "the writer is not open; write inside `async with writer:` or `with writer:`",
                path=self._path,
            )
        self._core.check()
        if (error := self._output.error) is not None:
            raise copy_of(error)

    def _add(self, array: Outgoing, indices: object) -> Promise[None] | None:
        """Take some rows. Return when their memory is no longer needed, unless that is now."""
        with self._lock:
            self._check()
            place = None
            try:
                place = self._rows.claim(array.dtype, array.shape, indices)
                return self._take(array, place)
            except BaseException as error:
                if place is not None or not isinstance(error, Exception):  # counted, but lost
                    self._abort()
                raise

    def _take(self, array: Outgoing, place: int | Ints) -> Promise[None] | None:
        values = array.host_values() if array.nbytes <= _QUICK_COPY else None
        data = None if values is None else bytes_of(values)
        if data is None or (self._places and type(place) is not type(self._places[0])):
            self._flush()
        if data is None:
            steps = array.steps(partial(self._rows.write, place), piece_bytes(self._core))
            return self._lane.submit(self._output, steps, early=True)
        self._buffer += data.data
        if not (self._places and isinstance(place, int)):
            self._places += [place] * bool(len(data))
        if len(self._buffer) >= piece_bytes(self._core, _GATHERED):
            self._flush()
        return None

    def _flush(self) -> None:
        if places := self._places:
            place = places[0] if isinstance(places[0], int) else np.concatenate(places)
            data = np.frombuffer(self._buffer, np.uint8)
            self._buffer, self._places = bytearray(), []
            step = Step(partial(self._rows.write, place, 0), data, len(data))
            self._behind.append(self._lane.submit(self._output, [step]))

    def _finish(self) -> Promise[None]:
        with self._lock:
            self._open = False
            self._core.check()
            self._flush()
            finish = self._rows.finish
            return self._lane.finish(self._output, [Step(lambda _: finish())])

    def _give_up(self) -> bool:
        """Say whether the file's removal can be waited for."""
        self._open = False
        self._abort()
        return not self._core.forked

    def _abort(self) -> None:
        self._lane.abort(self._output, interrupted(self._output))

    def _join(self, promise: Promise[None]) -> None:
        try:
            promise.join()
        except BaseException:
            self._abort()
            raise
        promise.result()

    @property
    def _path(self) -> str:
        return self._rows.file.path

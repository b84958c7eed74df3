"""The reader: a source, an order and an engine."""

import math
import os
from dataclasses import asdict
from typing import NamedTuple, Self, final

from npystream.engine._column import FileColumn
from npystream.engine._engine import Engine, default_engine
from npystream.engine._iterator import BatchIterator
from npystream.engine._lane import Lane
from npystream.engine._options import whole_number
from npystream.engine._planner import Planner
from npystream.engine._scheduler import GRACE
from npystream.engine._sources import Files, WhereArgument
from npystream.engine._stats import ReaderStats, Tally
from npystream.engine._waiting import Promise
from npystream.errors import ClosedError
from npystream.io._access import Access
from npystream.memory._batch import Batch
from npystream.memory._devices import DeviceChoice


class _Opened(NamedTuple):
    engine: Engine
    planner: Planner


@final
class Reader:
    """Streams a source as batches, in order, with ``async for`` or ``for``.

    Each loop over the reader is one pass. Making a reader touches no file and starts nothing;
    entering it, which is optional, lists the files and starts the device early. Leaving it
    closes it.

    A batch is complete when it is yielded, and its memory is not reused while anything refers
    to it. A bad file raises when its batch is due, after the batches before it.

    Args:
        source: A ``Files``, or anything that ``Files`` takes.
        batch_size: Samples per batch. The last batch of a pass may be smaller.
        device: ``"cpu"``, ``"cuda:N"``, ``"cuda"`` for this thread's current GPU, or ``"auto"``
            for the engine's device if one is passed, else that GPU, else the CPU.
        prefetch: How many batches to read ahead. By default, enough to keep the workers busy.
        engine: The engine to run on. By default, one that all readers of the device share.
    """

    def __init__(
        self,
        source: Files | WhereArgument,
        *,
        batch_size: int = 1,
        device: str = "auto",
        prefetch: int | None = None,
        engine: Engine | None = None,
    ) -> None:
        if engine is not None and not isinstance(engine, Engine):
            raise TypeError(f"engine must be an npystream.Engine, not {engine!r}")
        self._source = source if isinstance(source, Files) else Files(source)
        self._batch_size = whole_number("batch_size", batch_size, minimum=1)
        self._device = DeviceChoice.parse(device)
        self._prefetch = None if prefetch is None else whole_number("prefetch", prefetch, minimum=0)
        self._engine = engine
        self._opening: Promise[_Opened] | None = None
        self._process = os.getpid()
        self._closed = False
        self._lanes: list[Lane] = []
        self._past = Tally()
        self._transport = "none"
        self._latest: Lane | None = None
        """The last pass that delivered a batch."""

    @property
    def device(self) -> str:
        """``"cpu"`` or ``"cuda:N"``. Before the reader is entered, this may start CUDA."""
        if self._engine is None:
            return self._device.resolve()
        device = self._engine._core.settings.device.resolve()
        asked = self._device
        if asked.kind == "auto" or (not asked.explicit and device != "cpu"):
            return device
        if (name := asked.resolve()) != device:
            raise ValueError(
                f"the reader's device is {name} but its engine's is {device}; leave out the "
                "reader's device, or pass an engine for that device"
            )
        return device

    @property
    def epoch(self) -> int:
        """The number of the pass under way, or else of the next one."""
        lane = self._latest
        return 0 if lane is None else lane.epoch + (lane.abandoned or lane.ending is not None)

    def stats(self) -> ReaderStats:
        """Return a frozen snapshot of the totals over all passes."""
        self._notice_fork()
        total = self._past
        for lane in self._lanes:
            total = total.plus(lane.delivered())
        return ReaderStats(**asdict(total), transport=self._transport)

    def __len__(self) -> int:
        """Return the batches per pass. This blocks on the listing unless the reader was entered."""
        return math.ceil(len(self._source._listing()) / self._batch_size)

    def __bool__(self) -> bool:
        return True  # or a mere `if reader:` would list the files

    def __iter__(self) -> BatchIterator[Batch]:
        return BatchIterator(self, 0 if self._latest is None else self._latest.epoch + 1)

    def __aiter__(self) -> BatchIterator[Batch]:
        return self.__iter__()

    def close(self) -> None:
        """Stop every pass, and wait up to a second for reads under way. Batches stay valid."""
        for lane in self._stop():
            lane.drained.join()

    async def aclose(self) -> None:
        """Like :meth:`close`. The passes are stopped even if the wait is cancelled."""
        for lane in self._stop():
            await lane.drained.wait()

    def __enter__(self) -> Self:
        self._open().result()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        opening = self._open()
        await opening.wait()
        opening.result()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def _check(self) -> None:
        if self._closed:
            raise ClosedError("the reader is closed; make a new Reader")
        if self._engine is not None:
            self._engine._core.check()

    def _notice_fork(self) -> None:
        if self._process != os.getpid():
            self._process, self._opening, self._lanes = os.getpid(), None, []

    def _open(self) -> Promise[_Opened]:
        """Do the slow part of starting, off the calling thread. A failure is tried again."""
        self._notice_fork()
        self._check()
        if self._opening is None or self._opening.error is not None:
            self._opening = Promise.in_thread(self._prepare, "npystream-open")
        return self._opening

    def _prepare(self) -> _Opened:
        device = self.device
        engine = self._engine or default_engine(device)
        started = engine._core.start()
        settings = engine._core.settings
        access = Access(self._source._listing(), max_header=settings.max_header)
        column = FileColumn(self._source._selection, access)
        planner = Planner([column], self._batch_size, settings)
        started.result()
        self._transport = engine._core.transport.name
        return _Opened(engine, planner)

    def _begin(self, epoch: int) -> Lane:
        engine, planner = self._open().result()
        length = len(planner.columns[0])
        lane = Lane(engine._core, planner, epoch=epoch, length=length, prefetch=self._prefetch)
        for old in [old for old in self._lanes if old.drained.done]:
            self._past = self._past.plus(old.delivered())
            self._lanes.remove(old)
        self._lanes.append(lane)
        return lane

    def _note_delivery(self, lane: Lane) -> None:
        self._latest = lane

    def _stop(self) -> list[Lane]:
        self._notice_fork()
        self._closed = True
        error = ClosedError("the reader is closed; make a new Reader")
        if self._opening is not None:
            self._opening.fail(error)
        lanes = [lane for lane in list(self._lanes) if lane.close(error)]
        for lane in lanes:
            lane.give_up_after(GRACE)
        return lanes

"""The slow part of starting a reader: device, engine, listing and first sample."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from npystream.datasets._dataset import Dataset
from npystream.datasets._doubts import report
from npystream.datasets._given import Sources
from npystream.datasets.order._sampling import Sampling
from npystream.engine.reader._planner import Planner
from npystream.engine.scheduling._defaults import default_engine
from npystream.engine.scheduling._engine import Engine, device_argument
from npystream.engine.scheduling._promise import Promise
from npystream.errors import ClosedError
from npystream.io.storage._ways import Ways
from npystream.memory._devices import DeviceChoice, gpu_count

T = TypeVar("T")


class OpenedReader(NamedTuple):
    """All that a pass needs."""

    engine: Engine
    planner: Planner | None
    """``None`` for a feed."""
    length: int


class Opener:
    """Opens a reader once per process, off the calling thread. A failure is tried again."""

    def __init__(
        self,
        sources: Sources | None,
        sampling: Sampling,
        device: str,
        engine: Engine | None,
        *,
        masks: bool,
        max_errors: int,
        prefetch: int | None,
        transforms: bool,
    ) -> None:
        if engine is not None and not isinstance(engine, Engine):
            raise TypeError(f"engine must be an npystream.Engine, not {engine!r}")
        self._transport, self._ways = "none", Ways()
        self.sources, self._sampling, self._masks = sources, sampling, masks
        self._max_errors = max_errors if masks else 0
        self.prefetch, self._transforms = prefetch, transforms
        self._device, self._engine = DeviceChoice.parse(device), engine
        self._dataset: Dataset | None = None
        self._opening: Promise[OpenedReader] | None = None
        self._process = os.getpid()
        self._closing: Promise[None] = Promise()

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.sources, self._sampling, device_argument(self._device), self._engine
        options = {"masks": self._masks, "prefetch": self.prefetch, "transforms": self._transforms}
        return partial(Opener, max_errors=self._max_errors, **options), arguments  # type: ignore[arg-type]

    def check_unstarted(self) -> None:
        """Raise unless the reader can be pickled."""
        if self._opening is not None and self._opening.error is None:
            raise TypeError(
                "a reader that has started cannot be pickled, since its threads and buffers stay "
                "here; pickle it before it is entered or iterated over, or send its sources and "
                "state_dict()"
            )
        if self._closing.done:
            raise _closed()

    @property
    def transport(self) -> str:
        """The way that the reader's bytes have taken."""
        return self._ways.describe(self._transport)

    def device(self) -> str:
        """Work out the device, which may start CUDA."""
        asked = chosen = self._device
        if self._engine is not None:
            chosen = self._engine._core.settings.device
        device = chosen.resolve()
        follows = asked.kind == "auto" or (not asked.explicit and device != "cpu")
        if not follows and (name := asked.resolve()) != device:
            raise ValueError(
                f"the reader's device is {name} but its engine's is {device}; leave out the "
                "reader's device, or pass an engine for that device"
            )
        ranks = self._sampling.shard[1]
        chose = device == "cpu" or asked.explicit or chosen.explicit
        if ranks > 1 and not chose and gpu_count() > 1:
            raise ValueError(
                f"{ranks} ranks that see {gpu_count()} GPUs might all take the same one; give "
                'each its index, as in device=f"cuda:{local_rank}"'
            )
        return device

    def dataset(self) -> Dataset:
        """List the sources, unless that is done."""
        if self.sources is None:
            raise TypeError("a feed has no length and no state: it gives whatever is put into it")
        if self._dataset is None:
            self._dataset = list_sources(
                self.sources, self._sampling.seed, self._engine, self._max_errors
            )
        return self._dataset

    def report_doubts(self) -> None:
        """Warn of what the listing has shown, if there is one. For the caller's thread."""
        if self._dataset is not None:
            report(self._dataset.doubts)

    def check(self) -> None:
        """Raise :class:`ClosedError` if the reader or its engine can no longer be used."""
        if self._closing.done:
            raise _closed()
        if self._engine is not None:
            self._engine._core.check()

    def open(self) -> Promise[OpenedReader]:
        """Begin to open, unless that is under way or done."""
        self.check()
        _ = self._sampling.shard  # here, since a launcher's context may be tied to this thread
        opening = self._opening
        if (
            opening is None
            or opening.error is not None
            or self._process != os.getpid()
            or (opening.done and opening.result().engine._core.scheduler.ended)
        ):
            self._process = os.getpid()
            opening = self._opening = self.in_thread(self._prepare, "open")
        return opening

    def in_thread(self, function: Callable[[], T], role: str) -> Promise[T]:
        """Run slow ``function`` on a thread. Closing the reader or its engine ends the wait."""
        promise = Promise.in_thread(function, role)
        promise.follow(self._closing)
        if self._engine is not None:
            promise.follow(self._engine._core.closing)
        return promise

    def close(self) -> ClosedError:
        """Refuse further use, and return the error for those who are waiting."""
        self._closing.fail(_closed())
        opening = self._opening if self._process == os.getpid() else None
        if opening and opening.done and not opening.error and (planner := opening.result().planner):
            planner.release()
        return _closed()

    def _prepare(self) -> OpenedReader:
        device = self.device()
        engine = self._engine or default_engine(device)
        started = engine._core.start()
        planner = None if self.sources is None else self._plan(engine, device)
        started.result()
        self._transport = engine._core.transport.name
        if self._transforms and engine._core.staging is not None:
            self._transport = "pinned"
        self._ways = planner.ways if planner else self._ways
        return OpenedReader(engine, planner, self.dataset().length if planner else 0)

    def _plan(self, engine: Engine, device: str) -> Planner:
        dataset, sampling = self.dataset(), self._sampling
        planner = Planner(
            dataset,
            engine._core.settings,
            batch_size=sampling.batch_size,
            in_order=sampling.in_order,
            shuffle=sampling.shuffle,
            masks=self._masks,
            prefetch=self.prefetch,
            on_gpu=device != "cpu" and not self._transforms,
        )
        dataset.values(masks=self._masks)  # now, so that state_dict() will read no file
        return planner


def list_sources(
    sources: Sources, seed: int, engine: Engine | None = None, max_errors: int = 0
) -> Dataset:
    """List sources within an engine's limits. This blocks, but starts no engine and no CUDA."""
    settings = (engine or default_engine("cpu"))._core.settings
    return Dataset(
        sources,
        seed=seed,
        max_header=settings.max_header,
        threads=settings.threads,
        max_errors=max_errors,
    )


def _closed() -> ClosedError:
    return ClosedError("the reader is closed; make a new Reader")

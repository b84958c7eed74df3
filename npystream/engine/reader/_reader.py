"""The reader: sources, an order and an engine."""

import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, Generic, Literal, Self, TypedDict, TypeVar, Unpack, final, overload

from npystream._options import one_of, whole_number
from npystream.datasets._given import Sources
from npystream.datasets._sources import NotAPath, SourceArgument
from npystream.datasets.order._blocks import Blocks
from npystream.datasets.order._checkpoint import State
from npystream.datasets.order._order import END, Last, Schedule
from npystream.datasets.order._sampling import Sampler, Sampling
from npystream.engine.reader._doubts import ProcessDoubts
from npystream.engine.reader._epoch_pass import EpochPass
from npystream.engine.reader._feed import Feed
from npystream.engine.reader._feed_pass import FeedPass
from npystream.engine.reader._iterator import BatchIterator
from npystream.engine.reader._masking import Masking
from npystream.engine.reader._opener import OpenedReader, Opener
from npystream.engine.reader._pass import Pass
from npystream.engine.reader._progress import Progress
from npystream.engine.reader._transform import Transform, TransformFunction
from npystream.engine.scheduling._engine import Engine
from npystream.engine.scheduling._scheduler import GRACE
from npystream.engine.scheduling._stats import ReaderStats, Tally
from npystream.memory._batch import Batch

T = TypeVar("T")
K = TypeVar("K")


class _Options(TypedDict, total=False):
    batch_size: int
    device: str
    shuffle: bool | Blocks
    seed: int
    sampler: Sampler | None
    shard: tuple[int, int] | Literal["auto"] | None
    last: Last | None
    on_error: Literal["raise", "mask"]
    max_errors: int
    prefetch: int | None
    engine: Engine | None


@final
class Reader(Generic[T]):
    """Streams sources as batches, in order, with ``async for`` or ``for``.

    Each loop over the reader is one pass. Making a reader touches no file and starts nothing;
    entering it, which is optional, lists the files and starts the device early. Leaving it
    closes it. Until it starts it can be pickled, with its epoch and any restored position.

    A batch is complete when it is yielded, and its memory is not reused while anything refers
    to it. A bad file raises when its batch is due, after the batches before it.

    Args:
        source: ``Files``, ``Rows``, a ``Feed``, samples in memory, or what ``Files`` takes. A
            dict or tuple of equally long sources yields a dict or tuple of batches.
        batch_size: Samples per batch, on each rank.
        device: ``"cpu"``, ``"cuda:N"``, ``"cuda"`` for this thread's current GPU, or ``"auto"``
            for the engine's device if one is passed, else that GPU, else the CPU.
        shuffle: Whether each epoch is a new permutation, the same on all ranks; or ``Blocks``.
        seed: Chooses the permutations, random crops, and the generators that functions get.
        sampler: A function from the epoch to indices, or a re-iterable of indices.
        shard: ``(rank, world)``. This rank takes positions ``rank::world`` of the order.
            ``"auto"`` asks torch.distributed, Ray Train, JAX, then the variables of torchrun, MPI,
            Flux, Slurm and PALS, at each pass. Finding none is an error.
        last: ``"partial"`` gives every sample once. ``"drop"`` and ``"pad"`` give all ranks equal
            steps and full batches. Several ranks must choose.
        on_error: ``"mask"`` puts ``fill`` in a bad sample's place and clears ``valid`` there.
        max_errors: How many samples may be masked in one epoch.
        transform: A function ``(batch, rng)`` that workers call on what a CPU reader would yield.
            The reader yields its arrays, which have a row for each sample, in the batch's place.
        prefetch: How many batches to read ahead. By default, enough to keep the workers busy.
        engine: The engine to run on. By default, one that all readers of the device share.
    """

    @overload
    def __init__(
        self: "Reader[Any]",
        source: SourceArgument | Feed | Mapping[Any, SourceArgument] | tuple[SourceArgument, ...],
        *,
        transform: TransformFunction | None,
        **options: Unpack[_Options],
    ) -> None: ...

    @overload
    def __init__(
        self: "Reader[dict[K, Batch]]",
        source: Mapping[K, SourceArgument],
        **options: Unpack[_Options],
    ) -> None: ...

    @overload
    def __init__(
        self: "Reader[tuple[Batch, ...]]",
        source: tuple[NotAPath, ...],
        **options: Unpack[_Options],
    ) -> None: ...

    @overload
    def __init__(
        self: "Reader[Batch]", source: SourceArgument | Feed, **options: Unpack[_Options]
    ) -> None: ...

    def __init__(
        self,
        source: SourceArgument | Feed | Mapping[Any, SourceArgument] | tuple[SourceArgument, ...],
        *,
        batch_size: int = 1,
        device: str = "auto",
        shuffle: bool | Blocks = False,
        seed: int = 0,
        sampler: Sampler | None = None,
        shard: tuple[int, int] | Literal["auto"] | None = None,
        last: Last | None = None,
        on_error: Literal["raise", "mask"] = "raise",
        max_errors: int = 100,
        transform: TransformFunction | None = None,
        prefetch: int | None = None,
        engine: Engine | None = None,
    ) -> None:
        self._sampling = Sampling(
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            sampler=sampler,
            shard=shard,
            last=last,
        )
        masks = one_of("on_error", on_error, ("raise", "mask")) == "mask"
        max_errors = whole_number("max_errors", max_errors, minimum=0)
        self._masking = Masking(max_errors) if masks else None
        prefetch = None if prefetch is None else whole_number("prefetch", prefetch, minimum=0)
        self._feed = source if isinstance(source, Feed) else None
        sources = None if self._feed else source if isinstance(source, Sources) else Sources(source)
        self._transform = None if transform is None else Transform(transform, self._sampling.seed)
        self._opener = Opener(
            sources,
            self._sampling,
            device,
            engine,
            masks=masks,
            max_errors=max_errors,
            prefetch=prefetch,
            transforms=transform is not None,
        )
        if self._feed is not None:
            given = {
                "shuffle": shuffle,
                "seed": seed and transform is None,
                "sampler": sampler is not None,
                "shard": shard is not None,
                "last": last not in (None, "partial"),
                "on_error": masks,
            }
            for name in filter(given.get, given):
                raise ValueError(
                    f"a feed gives items in the order in which they were put, and a bad one raises "
                    f"to whoever put it, so leave {name} out"
                )
            self._feed._queue.engine = engine
        self._doubts = ProcessDoubts(self._sampling, transforms=transform is not None)
        self._progress = Progress()
        self._process = os.getpid()
        self._passes: list[Pass] = []
        self._past = Tally()

    def __getstate__(self) -> dict[str, Any]:
        if self._feed is not None:
            self._feed.__reduce__()  # raises, before the state can be blamed
        self._opener.check_unstarted()
        return self.__dict__

    @property
    def device(self) -> str:
        """``"cpu"`` or ``"cuda:N"``. Before the reader is entered, this may start CUDA."""
        return self._opener.device()

    @property
    def shard(self) -> tuple[int, int]:
        """This rank, and the number of ranks."""
        return self._sampling.shard

    @property
    def epoch(self) -> int:
        """The number of the pass under way, or else of the next one."""
        return self._progress.epoch()

    @property
    def errors(self) -> list[BaseException]:
        """The errors behind the samples masked in the pass under way, or else in the last one."""
        return self._passes[-1].errors() if self._own_passes() else []

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass. A restored position is kept if this is the restored epoch."""
        self._progress = self._progress.chosen(whole_number("epoch", epoch, minimum=0))
        self._doubts.epoch_chosen = True

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch delivered, as a small dict of JSON values.

        Any rank's state restores all, under any world or batch size. Before the reader has
        started, this blocks on the listing.
        """
        epoch, position = self._progress.position()
        ended = position == END
        state = self._state(epoch + ended, 0 if ended else position, finished=ended)
        file, values = self._opener.dataset().values(masks=self._masking is not None)
        return replace(state, file=file, values=values).dump()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from ``state``. This blocks on the listing unless entered.

        Raises:
            MismatchError: The state is for other data, another kind of order or another seed.
            FormatError: It is not a state, or is from a later release.
        """
        saved = State.load(state)
        own, dataset = self._state(0, 0, finished=False), self._opener.dataset()
        saved.check(own, same_data=dataset.matches(saved), path=dataset.columns[0].schema.path)
        at = (saved.epoch - 1, END) if saved.finished else (saved.epoch, saved.position)
        self._progress = Progress(*at)

    def stats(self) -> ReaderStats:
        """Return a frozen snapshot of the totals over all passes."""
        total = self._past
        for current in self._own_passes():
            total = total.plus(current.delivered())
        return ReaderStats(**asdict(total), transport=self._opener.transport)

    def __len__(self) -> int:
        """Return the batches per epoch. This blocks on the listing unless entered."""
        return self._sampling.steps(self._opener.dataset().length, self.epoch)

    def __bool__(self) -> bool:
        return True  # or a mere `if reader:` would list the files

    def __iter__(self) -> BatchIterator[T]:
        progress, (epoch, start) = self._progress, self._progress.upcoming()
        opening = self._opener.open()

        def schedule() -> Schedule:
            return self._sampling.schedule(opening.result().length, epoch, start)

        # A sampler is the caller's code, which may be slow.
        drawn = None
        if self._sampling.sampler is not None:
            drawn = self._opener.in_thread(schedule, "sampler")

        def begin() -> Pass:
            return self._begin(opening.result(), drawn.result() if drawn else schedule(), epoch)

        return BatchIterator(drawn or opening, begin, self._opener.check, progress.follow)

    def __aiter__(self) -> BatchIterator[T]:
        return self.__iter__()

    def close(self) -> None:
        """Stop every pass, and wait up to a second for reads under way. Batches stay valid."""
        for current in self._stop():
            current.drained.join()

    async def aclose(self) -> None:
        """Like :meth:`close`. The passes are stopped even if the wait is cancelled."""
        for current in self._stop():
            await current.drained.wait()

    def __enter__(self) -> Self:
        self._opener.open().result()
        self._opener.report_doubts()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        opening = self._opener.open()
        await opening.wait()
        opening.result()
        self._opener.report_doubts()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def _state(self, epoch: int, position: int, *, finished: bool) -> State:
        sampling, order = self._sampling, self._sampling.order_name
        dataset = self._opener.dataset()
        return State(
            epoch=epoch,
            position=position,
            finished=finished,
            order=order,
            seed=sampling.seed,
            samples=dataset.length,
            fingerprint=dataset.fingerprint(),
        )

    def _own_passes(self) -> list[Pass]:
        if self._process != os.getpid():
            self._process, self._passes = os.getpid(), []
        return list(self._passes)

    def _begin(self, opened: OpenedReader, schedule: Schedule, epoch: int) -> Pass:
        core, prefetch = opened.engine._core, self._opener.prefetch
        self._opener.report_doubts()
        current: Pass
        if opened.planner is not None:
            self._doubts.report(opened.planner.columns, opened.planner.doubt)
            current = EpochPass(
                core,
                opened.planner,
                schedule,
                epoch=epoch,
                prefetch=prefetch,
                masking=self._masking,
                transform=self._transform,
            )
        else:
            assert self._feed is not None
            queue, batch_size = self._feed._queue, self._sampling.batch_size
            current = FeedPass(
                core, queue, batch_size, epoch=epoch, prefetch=prefetch, transform=self._transform
            )
        for old in self._own_passes():
            if old.drained.done:
                self._past = self._past.plus(old.delivered())
                self._passes.remove(old)
        self._passes.append(current)
        return current

    def _stop(self) -> list[Pass]:
        error = self._opener.close()
        passes = [current for current in self._own_passes() if current.close(error)]
        for current in passes:
            current.give_up_after(GRACE)
        if self._feed is not None:  # or its producers would wait for room for ever
            self._feed.close()
        return passes

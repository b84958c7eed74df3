"""The public face of an engine."""

import inspect
import os
import reprlib
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self, TypeVar, final, overload

from numpy.typing import ArrayLike

from npystream._machine import cores
from npystream._options import byte_size, flag, one_of, whole_number
from npystream.datasets._choices import checked_indices
from npystream.datasets._doubts import report
from npystream.datasets._given import Sources
from npystream.datasets._schema import checked_shape
from npystream.datasets._sources import NotAPath, SourceArgument
from npystream.datasets._take import open_take
from npystream.engine.scheduling._core import Core, Settings
from npystream.engine.scheduling._items import Item, ShapeCheck, content_of, open_all, open_one
from npystream.engine.scheduling._load_lane import LoadRequest, on_worker, run_loads
from npystream.engine.scheduling._saving import (
    Chunks,
    Encoding,
    Target,
    save_file,
    save_stream,
)
from npystream.engine.scheduling._stats import EngineStats
from npystream.engine.scheduling._upload import Upload
from npystream.io import native
from npystream.io.formats._registry import FormatArgument, checked_format
from npystream.io.reading._selection import SampleOptions, Selection
from npystream.io.storage._new_file import NewFile
from npystream.memory._batch import Batch
from npystream.memory._cuda import DeviceAllocator
from npystream.memory._devices import DeviceChoice
from npystream.memory._tensor import Tensor

K = TypeVar("K")
A = TypeVar("A", Tensor, Batch)

_MOST_THREADS = 16


@final
class Engine:
    """The threads, buffers and copy stream that any number of readers, loads and saves share.

    An engine starts when it is entered or first used, and closes when it is left or dropped.
    Batches stay valid after that. Sizes are integers or strings such as ``"512MiB"``, and are
    caps: memory is taken as it is needed. An engine pickles as its options, and arrives unstarted.

    Args:
        device: ``"cpu"``, ``"cuda:N"``, ``"cuda"`` for this thread's current GPU, or ``"auto"``
            for that GPU if there is one and the CPU otherwise.
        threads: How many workers read at once. By default one per usable core, from 2 to 16.
        host_memory: The cap on payload in flight in host memory, pinned memory included.
        device_memory: The cap on payload in flight on the GPU.
        transport: How bytes reach a GPU: ``"pinned"`` buffers, which ``"auto"`` also means, or
            ``"kvikio"``.
        direct: Whether to bypass the page cache, where the file system allows it.
        mmap: Whether to copy from mapped files. By default, rows and crops are while they are
            cached and local; that installs a handler for SIGBUS.
        max_header: The longest header, or Zarr metadata file, that is parsed.
        max_upload: The largest item of bytes or stream, and the most that one may inflate to.
    """

    def __init__(
        self,
        *,
        device: str = "auto",
        threads: int | None = None,
        host_memory: int | str = "1GiB",
        device_memory: int | str = "2GiB",
        transport: Literal["auto", "pinned", "kvikio"] = "auto",
        direct: bool = False,
        mmap: bool | None = None,
        max_header: int | str = "1MiB",
        max_upload: int | str = "1GiB",
    ) -> None:
        mmap = None if mmap is None else flag("mmap", mmap)
        if flag("direct", direct) and mmap:
            raise ValueError("direct bypasses the page cache and mmap reads from it; choose one")
        elastic = threads is None
        if threads is None:
            threads = min(max(cores(), 2), _MOST_THREADS)
        settings = Settings(
            device=DeviceChoice.parse(device),
            threads=whole_number("threads", threads, minimum=1),
            host_memory=byte_size("host_memory", host_memory),
            device_memory=byte_size("device_memory", device_memory),
            elastic=elastic,
            transport=one_of("transport", transport, ("auto", "pinned", "kvikio")),
            direct=bool(direct),
            mmap=mmap,
            max_header=byte_size("max_header", max_header),
            max_upload=byte_size("max_upload", max_upload),
        )
        self._core = Core(settings)
        weakref.finalize(self, self._core.abandon).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self._core.settings
        options: dict[str, Any] = vars(settings) | {"device": device_argument(settings.device)}
        if options.pop("elastic"):
            options["threads"] = None
        return partial(Engine, **options), ()

    @property
    def native(self) -> bool:
        """Whether reads run in the C loop. Without it they run, more slowly, in Python."""
        return native.BUILT

    async def load(
        self,
        item: Item,
        *,
        format: FormatArgument = None,
        member: str | Sequence[str] | None = None,
        field: str | None = None,
        region: object = None,
        view: object = None,
        dtype: object = None,
        shape: Sequence[int | None] | None = None,
    ) -> Tensor:
        """Read one array of an item to the engine's device. The options are ``Files``'s.

        A stream is parsed as it arrives, and a bad or oversized one is refused at its header. A
        bad item raises here and nowhere else. Cancelling leaks nothing.

        Args:
            item: A path; bytes, an ``io.BytesIO`` or a NumPy array, which must not change until
                this returns; an async file; or an async iterable of bytes. HDF5 and Zarr are
                read only from a path or a ``Remote``.
            shape: The shape that the result must have, with ``None`` for any length. It is checked
                at the header.

        Raises:
            LimitError: The item is past ``max_header`` or, if bytes or a stream, ``max_upload``;
                or one of its chunks takes more than half of ``host_memory``.
        """
        options = SampleOptions.checked(
            member=member, field=field, region=region, view=view, dtype=dtype, format=format
        )
        if shape is not None:
            options = replace(options, check_shape=ShapeCheck(checked_shape(shape)))
        core = await self._started()
        if (content := content_of(item, core)) is not None:
            file = (content, options) if isinstance(content, str) else None
            requests = [LoadRequest(partial(open_one, core, content, options), file=file)]
            tensors = await run_loads(core, requests)
        else:
            with Upload(core, item, options) as upload:
                requests = [LoadRequest(partial(open_one, core, await upload.receive(), options))]
                tensors = await run_loads(core, requests)
        tensor: Tensor = tensors[0]
        return _handed_over(tensor)

    async def load_all(
        self, item: Item, *, members: Iterable[str] | None = None, format: FormatArgument = None
    ) -> dict[str, Tensor]:
        """Read ``members``, or else every array, of what :meth:`load` takes, opening it once.

        An array with no name, as in an ``.npy`` file, is ``"arr_0"``. Those of an HDF5 file or
        a Zarr group go by their paths. For bytes and streams, ``max_upload`` also limits the
        arrays' total size.
        """
        names = None if members is None or isinstance(members, str) else list(members)
        if members is not None and (names is None or not all(isinstance(n, str) for n in names)):
            raise TypeError(f"members must be a list of names, not {reprlib.repr(members)}")
        options = SampleOptions(Selection(), format=checked_format(format))
        core = await self._started()
        with ExitStack() as stack:
            if (content := content_of(item, core)) is None:
                content = await stack.enter_context(
                    Upload(core, item, options, whole=True)
                ).receive()
            opening = on_worker(core, partial(open_all, core, content, options, names))
            del content  # so that a temporary file is not closed here
            reads = await opening
            names, requests = [*reads], [LoadRequest(reads.pop(name)) for name in [*reads]]
            tensors = await run_loads(core, requests) if requests else []
        return dict(zip(names, map(_handed_over, tensors), strict=True))

    @overload
    async def take(  # type: ignore[overload-overlap]
        self, sources: Mapping[K, SourceArgument], indices: ArrayLike
    ) -> dict[K, Batch]: ...

    @overload
    async def take(
        self, sources: tuple[NotAPath, ...], indices: ArrayLike
    ) -> tuple[Batch, ...]: ...

    @overload
    async def take(self, sources: SourceArgument, indices: ArrayLike) -> Batch: ...

    async def take(self, sources: object, indices: object) -> Any:
        """Read the samples at ``indices`` as one batch, or a dict or tuple of batches.

        They are what a reader with seed 0 and these indices as its sampler gives in epoch 0. A
        bad sample raises. Cancelling leaks nothing.
        """
        given, which = Sources(sources), checked_indices(indices, "take")
        core = await self._started()
        # Mappings would not outlast the call, and making them costs more than they save.
        ways = replace(core.settings.ways(), mmap=bool(core.settings.mmap))
        opening = partial(open_take, given, which, ways, core.settings.max_header)
        loads, doubts = await on_worker(core, opening)
        report(doubts)
        batches = await run_loads(core, [LoadRequest(load) for load in loads])
        return given.pack([[_handed_over(batch)] for batch in batches])[0]

    async def save(self, target: Target, data: object, *, compress: bool = False) -> None:
        """Write an array as ``.npy``, or a dict of arrays as ``.npz``.

        A path appears whole, synced and by rename, or not at all. The arrays must not change until
        this returns. A copy from a GPU comes after the work queued on the caller's current stream.

        Args:
            target: A path, whose name is not changed; or an async file, which is left open.
            data: A ``Tensor``, a ``Batch``, or a NumPy, CuPy or DLPack array on either device; or a
                dict of those by name.
            compress: Whether to deflate the members of an ``.npz``.

        Raises:
            UnsupportedDTypeError: A type has no fixed size.
            OSError: The file cannot be made or written.
        """
        await save_to(self._started, target, Encoding(data, compress))

    def stats(self) -> EngineStats:
        """Return a frozen snapshot of the memory held, the queue and the waits."""
        core = self._core
        if core.forked or not core.running:
            return EngineStats()
        ledger, (host_cached, device_cached) = core.ledger, core.unused()
        with core.scheduler.lock:
            return EngineStats(
                host_bytes=ledger.host.held,
                device_bytes=ledger.output.held * ledger.on_gpu,
                host_cached_bytes=host_cached,
                device_cached_bytes=device_cached,
                queue_depth=core.scheduler.backlog(),
                queue_wait=ledger.queue_wait,
                memory_waits=ledger.waits,
            )

    def close(self) -> None:
        """Stop all readers and loads, end the threads, and free what the caller does not hold.

        A read that is still under way after a second is left behind with its buffer. Closing
        twice is harmless.
        """
        if closed := self._core.close():
            closed.join()

    async def aclose(self) -> None:
        """Like :meth:`close`. If the wait is cancelled, closing still goes on to its end."""
        if closed := self._core.close():
            await closed.wait()

    def __enter__(self) -> Self:
        self._core.start().result()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        await self._started()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _started(self) -> Core:
        core = self._core
        core.check()
        if not core.running:
            started = core.start()
            await started.wait()
            started.result()
        return core


def device_argument(choice: DeviceChoice) -> str:
    """Return ``device`` as it was given, for another process to work out again."""
    return f"cuda:{choice.index}" if choice.kind == "cuda" and choice.explicit else choice.kind


def _handed_over(tensor: A) -> A:
    if isinstance(allocator := tensor._lease.allocator, DeviceAllocator):
        allocator.note_current_stream(tensor._lease)
    return tensor


async def save_to(start: Callable[[], Awaitable[Core]], target: Any, encoding: Encoding) -> None:
    """Write to a path or an async file, on the core that ``start`` gives."""
    if isinstance(target, str | bytes | os.PathLike):
        file = NewFile(target, "target")
        await save_file(await start(), file, encoding)
    elif inspect.iscoroutinefunction(getattr(target, "write", None)):
        await save_stream(target, Chunks(start, encoding))
    else:
        raise TypeError(
            f"target must be a path or an async file, not {reprlib.repr(target)}; for anything "
            "else, take the bytes from npystream.encode(data)"
        )

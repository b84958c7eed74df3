"""The public face of an engine, and the default engines."""

import os
import weakref
from typing import Self, final

from npystream.engine._core import Core, Settings
from npystream.engine._options import byte_size, whole_number
from npystream.io import _table
from npystream.memory._devices import DeviceChoice

_MOST_THREADS = 16


@final
class Engine:
    """The threads, buffers and copy stream that any number of readers share.

    An engine starts when it is entered or first used, and closes when it is left or dropped.
    Batches stay valid after that. Sizes are integers or strings such as ``"512MiB"``, and are
    caps: memory is taken as it is needed.

    Args:
        device: ``"cpu"``, ``"cuda:N"``, ``"cuda"`` for this thread's current GPU, or ``"auto"``
            for that GPU if there is one and the CPU otherwise.
        threads: How many workers read at once. By default one per core, from 2 to 16.
        host_memory: The cap on payload in flight in host memory, pinned memory included.
        device_memory: The cap on payload in flight on the GPU.
        max_header: The longest ``.npy`` header that is parsed.
    """

    def __init__(
        self,
        *,
        device: str = "auto",
        threads: int | None = None,
        host_memory: int | str = "1GiB",
        device_memory: int | str = "2GiB",
        max_header: int | str = "1MiB",
    ) -> None:
        if threads is None:
            threads = min(max(_cores(), 2), _MOST_THREADS)
        settings = Settings(
            device=DeviceChoice.parse(device),
            threads=whole_number("threads", threads, minimum=1),
            host_memory=byte_size("host_memory", host_memory),
            device_memory=byte_size("device_memory", device_memory),
            max_header=byte_size("max_header", max_header),
        )
        self._core = Core(settings)
        weakref.finalize(self, self._core.abandon).atexit = False

    @property
    def native(self) -> bool:
        """Whether reads run in the C loop. Without it they run, more slowly, in Python."""
        return _table.NATIVE

    def close(self) -> None:
        """Stop all readers, end the threads and free the memory that the caller does not hold.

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
        started = self._core.start()
        await started.wait()
        started.result()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


def _cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


_defaults: dict[str, Engine] = {}
os.register_at_fork(after_in_child=_defaults.clear)


def default_engine(device: str) -> Engine:
    """Return the engine that callers without one share on a resolved ``device``."""
    engine = _defaults.get(device)
    if engine is not None and engine._core.scheduler.ended:
        _defaults.pop(device, None)
        engine = None
    return engine or _defaults.setdefault(device, Engine(device=device))

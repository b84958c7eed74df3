"""The running part of an engine.

Threads and lanes hold the core and never the ``Engine``, so that dropping an engine can close it.
"""

import atexit
import functools
import logging
import math
import os
import threading
import time
from dataclasses import dataclass
from typing import Any

from npystream._threads import OwnThread
from npystream.engine.scheduling._budget import Budget, Ledger
from npystream.engine.scheduling._promise import Promise
from npystream.engine.scheduling._scheduler import GRACE, Scheduler
from npystream.errors import ClosedError, DeviceError
from npystream.io.reading._item_read import LoadGuess
from npystream.io.storage._stores import let_clients_finish, load_kvikio
from npystream.io.storage._ways import Ways
from npystream.memory import _janitor, _pool
from npystream.memory._devices import DeviceChoice
from npystream.memory._downloads import Downloads
from npystream.memory._gpu import mark_private_thread
from npystream.memory._host import HostAllocator
from npystream.memory._staging import StagingTransport
from npystream.memory._transport import HostTransport, PinnedTransport, Transport

_log = logging.getLogger("npystream")

_LEAST_REPLY = 256 << 10
_LEAST_CHUNK = 1 << 20
_LOADS_RECUR = 10.0
"""Seconds after a load for which more are expected."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """An engine's options, checked."""

    device: DeviceChoice
    threads: int
    elastic: bool
    """Whether the caller left the number of threads to the engine."""
    host_memory: int
    device_memory: int
    transport: str
    direct: bool
    mmap: bool | None
    max_header: int
    max_upload: int

    def __post_init__(self) -> None:
        if self.transport != "auto" and self.device.kind == "cpu":
            raise ValueError(
                f'transport="{self.transport}" is a way to a GPU, but device="cpu"; name a GPU, or '
                "leave transport out"
            )
        if self.transport == "kvikio" and self.mmap:
            raise ValueError(
                'transport="kvikio" reads files into the GPU and mmap=True gathers on the host; '
                "choose one"
            )

    def ways(self) -> Ways:
        """Return the ways to read, of which none has been taken yet."""
        replies = min(max(self.host_memory // 8, _LEAST_REPLY), Ways.reply_bytes)
        chunks = max(self.host_memory // 2, _LEAST_CHUNK)
        return Ways(self.direct, self.mmap, self.transport == "kvikio", replies, chunks)


class Core:
    """A scheduler, budgets and a device's memory. They exist once :meth:`start` has succeeded."""

    device: str
    ledger: Ledger
    transport: Transport
    staging: StagingTransport | None = None
    """The transport, if stores may read into the device. Its blocks come off that budget."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.scheduler = Scheduler(settings.threads, elastic=settings.elastic)
        self.forked = False
        self.load_ways = settings.ways()
        self.load_guess = LoadGuess()
        self.load_lanes: dict[int, Any] = {}
        """The lane of each thread that has loads under way."""
        self.write_lane: Any = None
        self._downloads: dict[str, Downloads] = {}
        self._downloads_lock = threading.Lock()
        self.loaded_at = -math.inf
        """When a load last ended."""
        self._lock = threading.Lock()
        self._started: Promise[None] | None = None
        self._closed: Promise[None] = Promise()
        self.closing: Promise[None] = Promise()
        """Fails as soon as closing begins, for waits that no lane would end."""

    def check(self) -> None:
        """Raise :class:`ClosedError` unless this core can still be used."""
        if self.forked:
            raise ClosedError(
                "the engine was started before this process was forked, and its threads did not "
                'come along; make a new Engine and Reader here, or use the "spawn" start method'
            )
        if self.closing.done:
            self.closing.result()

    @property
    def running(self) -> bool:
        """Whether :meth:`start` has succeeded."""
        started = self._started
        return started is not None and started.done and started.error is None

    @property
    def serves_loads(self) -> bool:
        """Whether a load may soon wait for a worker."""
        return bool(self.load_lanes) or time.monotonic() - self.loaded_at < _LOADS_RECUR

    def start(self) -> Promise[None]:
        """Start the threads and the device, off the calling thread. A failed start is retried."""
        self.check()
        with self._lock:
            if self._started is None or self._started.error is not None:
                started: Promise[None] = Promise()
                scheduler = Scheduler(self.settings.threads, elastic=self.settings.elastic)
                closed: Promise[None] = Promise()
                thread = OwnThread("scheduler", self._run, scheduler, started, closed)
                _running.add(self)
                try:
                    thread.start()
                except BaseException:  # after Ctrl-C the thread may be running all the same
                    _running.discard(self)
                    raise
                self.scheduler, self._started, self._closed = scheduler, started, closed
                if self.closing.done:
                    scheduler.end()
            return self._started

    def downloads(self, device: str) -> Downloads:
        """Return the way from a GPU to the host, which need not be this engine's. For a worker."""
        with self._downloads_lock:
            self.scheduler.check()
            if device not in self._downloads:
                self._downloads[device] = Downloads(device, self._download_room, self.scheduler.end)
            return self._downloads[device]

    def unused(self) -> tuple[int, int]:
        """Return the bytes kept for reuse, on the host and on the device."""
        host, device = self.transport.unused()
        return host + sum(way.slots.unused for way in [*self._downloads.values()]), device

    def abandon(self) -> None:
        """Begin to close. Safe in a finalizer."""
        self.closing.fail(ClosedError("the engine is closed; make a new Engine"))
        self.scheduler.end()

    def close(self) -> Promise[None] | None:
        """Begin to close, and return the end of that if there is anything to wait for."""
        self.abandon()
        if self.forked or self._started is None or self.scheduler.interrupted:
            return None
        return self._closed

    def _run(self, scheduler: Scheduler, started: Promise[None], closed: Promise[None]) -> None:
        with self._lock:
            if self.scheduler is not scheduler:  # `start` was interrupted before publishing it
                return
        mark_private_thread()
        try:
            transport = self._open(scheduler)
        except BaseException as error:
            _running.discard(self)
            started.fail(error)
            closed.keep(None)
            return
        try:
            _log.debug("engine on %s starts with %s", self.device, self.settings)
            deadline = scheduler.serve(started)
            with self._downloads_lock:
                ways: list[Transport | Downloads] = [transport, *self._downloads.values()]
            ended = [way.close(max(deadline - time.monotonic(), GRACE / 20)) for way in ways]
            if not all(ended):
                _log.warning("closed with copies still under way; their buffers are set aside")
            _log.debug("engine on %s has closed", self.device)
        finally:
            if self.scheduler is scheduler:
                _running.discard(self)
            closed.keep(None)

    def _open(self, scheduler: Scheduler) -> Transport:
        settings = self.settings
        self.device = settings.device.resolve()
        if self.device == "cpu":
            if settings.transport == "kvikio":
                raise DeviceError(
                    'transport="kvikio" needs a GPU, and none can be used; check nvidia-smi and '
                    "CUDA_VISIBLE_DEVICES, or leave transport out"
                )
            self.ledger = Ledger(host=settings.host_memory, device=None)
            room = functools.partial(self._room, self.ledger.host)
            self.transport = HostTransport(_pool.Pool(HostAllocator(), room))
        else:
            self.ledger = ledger = Ledger(host=settings.host_memory, device=settings.device_memory)
            options: dict[str, Any] = {
                "host_room": functools.partial(self._room, ledger.host),
                "device_room": functools.partial(self._room, ledger.output),
                "depth": settings.threads,
                "on_failure": scheduler.end,
            }
            if settings.transport != "kvikio":
                self.transport = PinnedTransport(self.device, **options)
            else:
                load_kvikio()
                staging = StagingTransport(
                    self.device, device_memory=settings.device_memory, **options
                )
                self.transport = self.staging = staging
                ledger.output.limit = max(ledger.output.limit - staging.nbytes, 1)
        return self.transport

    def _download_room(self) -> int:
        return self._room(self.ledger.host) - self.transport.unused()[0]

    def _room(self, budget: Budget) -> int:
        return budget.room() if self.scheduler.idle_seconds() < _pool.IDLE_SECONDS else 0


_running: set[Core] = set()


def core_of(pool: object) -> Core | None:
    """Return the core whose blocks these are, if it is still open."""
    usable = (core for core in [*_running] if core.running and not core.scheduler.ended)
    return next((core for core in usable if core.transport.blocks is pool), None)


@atexit.register
def _close_all() -> None:
    _janitor.begin_exit()
    endings = [core.close() for core in list(_running)]
    deadline = time.monotonic() + 2 * GRACE
    for ending in filter(None, endings):
        ending.join(max(deadline - time.monotonic(), 0))
    _janitor.await_exit(deadline)
    let_clients_finish(time.monotonic() + GRACE)


def _disown_all() -> None:
    for core in _running:
        core.forked = True
        core.scheduler.lock = threading.RLock()  # its owner may not have come along
    _running.clear()


os.register_at_fork(after_in_child=_disown_all)

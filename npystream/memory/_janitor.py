"""The thread that looks after blocks which come back while nobody asks for one.

A lease's finalizer may not lock or call CUDA, and a lease may outlive its engine, so one daemon
thread per process does the freeing.
"""

import logging
import os
import threading
import time
from queue import SimpleQueue
from typing import Protocol

_PAUSE = 0.1


class Untidy(Protocol):
    """What the janitor needs of a pool."""

    queued: bool
    process: int

    def tidy(self) -> bool: ...


class _Janitor:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # SimpleQueue.put is reentrant, which makes it safe in a finalizer.
        self.pools: SimpleQueue[Untidy] = SimpleQueue()
        self.lock = threading.Lock()
        self.running = False

    def run(self) -> None:
        while True:
            try:
                self._round()
            except Exception:
                logging.getLogger("npystream").exception("could not free unused memory")

    def _round(self) -> None:
        pools = [self.pools.get()]
        time.sleep(_PAUSE)  # a busy pool reuses its blocks long before this
        while not self.pools.empty():
            pools.append(self.pools.get())
        for pool in pools:
            pool.queued = False
            # A pool inherited through a fork may have its lock held for ever.
            if pool.process == os.getpid() and pool.tidy():
                call(pool)


_janitor = _Janitor()
os.register_at_fork(after_in_child=_janitor.reset)


def start() -> None:
    """Make sure that the thread runs in this process."""
    with _janitor.lock:
        if not _janitor.running:
            threading.Thread(target=_janitor.run, name="npystream-janitor", daemon=True).start()
            _janitor.running = True


def call(pool: Untidy) -> None:
    """Have ``pool`` tidied soon. Safe in a finalizer."""
    pool.queued = True
    _janitor.pools.put(pool)

"""Blocks of memory, lent out and taken back.

A block is in exactly one state: idle, leased, returned or fenced. The invariants:

* A leased block comes back only when its :class:`Lease` dies, and every array, export, read and
  copy that touches the block holds the lease. Nothing else can release it, so no cancellation,
  error or shutdown can hand out memory that is still in use.
* A returned block becomes idle only after a fence, placed after its return, has passed.
* A lease may die on any thread at any moment, so its finalizer only enqueues.
* ``acquire`` never waits for a lease: a caller that keeps every batch makes the pool grow.
"""

import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from npystream.errors import DeviceError
from npystream.memory import _janitor

Bytes = NDArray[np.uint8]
Streams = dict[int, object]
"""Stream handles, each with the object that keeps it valid."""

ALIGNMENT = 256
"""Every array handed out starts on such a boundary, which is what XLA and DLPack ask for."""
_LINGER = 0.02


@dataclass(slots=True, eq=False)
class Block:
    """One allocation. ``host`` is its bytes, where the host can reach them."""

    address: int
    size: int
    host: Bytes | None = None


class Fence(Protocol):
    """The end of the work that was queued on a block when it came back."""

    def passed(self) -> bool: ...

    def wait(self) -> None: ...


class Allocator(Protocol):
    """One kind of memory."""

    device: str

    def allocate(self, size: int) -> Block: ...

    def free(self, block: Block) -> None: ...

    def fence(self, streams: Streams) -> Fence | None: ...

    def wrap(
        self, lease: "Lease", offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Any:
        """Return an array over part of the block, which keeps ``lease`` alive."""


class Lease:
    """The use of one block, until the last reference to this object goes."""

    __slots__ = ("allocator", "block", "pool", "streams")

    def __init__(self, pool: "Pool", block: Block) -> None:
        self.pool = pool
        self.allocator = pool.allocator
        self.block = block
        self.streams: Streams = {}

    @property
    def __array_interface__(self) -> dict[str, object]:
        data = (self.block.address, False)
        return {"version": 3, "typestr": "|u1", "shape": (self.block.size,), "data": data}

    def __del__(self) -> None:
        # Ctrl-C can interrupt the constructor.
        if hasattr(self, "streams"):
            self.pool.give_back(self.block, self.streams)


def block_size(nbytes: int) -> int:
    """Round up to one of eight sizes per octave, so that similar requests share blocks."""
    step = max(ALIGNMENT, 1 << max(nbytes.bit_length() - 4, 0))
    return max(-(-nbytes // step), 1) * step


class Pool:
    """Reuses the blocks of one allocator. Safe on any thread; most methods can block.

    Args:
        allocator: Where blocks come from.
        room: Says how many bytes may lie unused just now.
    """

    def __init__(self, allocator: Allocator, room: Callable[[], int]) -> None:
        self.allocator = allocator
        self.queued = False
        self.process = os.getpid()
        self.unused = 0
        """Bytes in idle and fenced blocks."""
        self._room = room
        self._lock = threading.Lock()
        self._returned: deque[tuple[Block, Streams]] = deque()
        self._fenced: list[tuple[Block, Fence]] = []
        self._idle: dict[int, list[Block]] = {}
        self._owned: Counter[int] = Counter()
        self._closed = False
        _janitor.start()

    def acquire(self, nbytes: int, *, stock: int = 1) -> Lease:
        """Lease a block of at least ``nbytes``, with whatever its last user left in it.

        ``stock`` is how many such blocks the caller will keep in circulation. They are allocated
        together, since allocating later would stall a GPU in mid-stream.

        Raises:
            MemoryError: The host is out of memory.
            DeviceError: The device is out of memory or has failed.
        """
        size = block_size(nbytes)
        block = self._reuse(size, exact=stock > 1)
        if block is None and 1 < stock <= self._owned[size]:
            block = self._linger(size)
        if block is None:
            block = self._make_room(size) or self._allocate(size)
        lease = Lease(self, block)
        if self._owned[size] < stock:
            self._stock_up(size, stock)
        return lease

    def give_back(self, block: Block, streams: Streams) -> None:
        """Note that a lease has ended. Takes no lock and calls no CUDA."""
        self._returned.append((block, streams))
        if not self.queued:
            _janitor.call(self)

    def tidy(self) -> bool:
        """Free what there is no room for. Return whether blocks are still behind a fence."""
        with self._lock:
            self._collect()
        self._trim(0 if self._closed else self._room())
        return bool(self._fenced)

    def close(self) -> None:
        """Free the unused blocks now, and the others as they come back."""
        self._closed = True
        if self.tidy():
            _janitor.call(self)

    def _reuse(self, size: int, *, exact: bool) -> Block | None:
        with self._lock:
            self._collect()
            blocks = self._idle.get(size)
            if not blocks and not exact:
                near = [s for s, idle in self._idle.items() if idle and size < s <= size * 3 // 2]
                blocks = self._idle[min(near)] if near else None
            if not blocks:
                return None
            self.unused -= blocks[-1].size
            return blocks.pop()  # the last one in is the likeliest to be in the CPU's cache

    def _linger(self, size: int) -> Block | None:
        """Give fences a moment: even on an idle stream, a new one does not pass at once."""
        deadline = time.monotonic() + _LINGER
        while any(block.size == size for block, _ in self._fenced) and time.monotonic() < deadline:
            time.sleep(_LINGER / 100)
            if block := self._reuse(size, exact=True):
                return block
        return self._reuse(size, exact=True)

    def _collect(self) -> None:
        """Move returned blocks behind their fences, and those whose fences passed to idle."""
        while self._returned:
            block, streams = self._returned.popleft()
            # Where a fence fails, nobody knows who still uses the block, so it is abandoned.
            with suppress(DeviceError):
                fence = self.allocator.fence(streams)
                self.unused += block.size
                if fence is None:
                    self._idle.setdefault(block.size, []).append(block)
                else:
                    self._fenced.append((block, fence))
        if self._fenced:
            waiting, self._fenced = self._fenced, []
            for block, fence in waiting:
                try:
                    if fence.passed():
                        self._idle.setdefault(block.size, []).append(block)
                    else:
                        self._fenced.append((block, fence))
                except DeviceError:
                    self.unused -= block.size

    def _make_room(self, size: int) -> Block | None:
        """Get within the budget before growing; a fitting block may come free meanwhile."""
        self._trim(self._room())
        while self.unused > self._room() and self._await_fence():
            if block := self._reuse(size, exact=False):
                return block
            self._trim(self._room())
        return None

    def _await_fence(self) -> bool:
        oldest = self._fenced[:1]
        for _, fence in oldest:
            fence.wait()
        return bool(oldest)

    def _allocate(self, size: int) -> Block:
        try:
            block = self.allocator.allocate(size)
        except (MemoryError, DeviceError):
            if not self.unused:
                raise
            while self._await_fence():
                with self._lock:
                    self._collect()
            self._trim(0)
            block = self.allocator.allocate(size)
        with self._lock:
            self._owned[size] += 1
        return block

    def _stock_up(self, size: int, stock: int) -> None:
        with self._lock:
            missing = max(min(stock - self._owned[size], (self._room() - self.unused) // size), 0)
            self._owned[size] += missing
        try:
            while missing:
                block = self.allocator.allocate(size)
                missing -= 1
                with self._lock:
                    self.unused += size
                    self._idle.setdefault(size, []).insert(0, block)
        except (MemoryError, DeviceError):  # spares are optional; a real need will report it
            with self._lock:
                self._owned[size] -= missing

    def _trim(self, room: int) -> None:
        doomed = []
        with self._lock:
            for size, blocks in list(self._idle.items()):
                while blocks and self.unused > room:
                    doomed.append(blocks.pop(0))
                    self.unused -= size
                    self._owned[size] -= 1
                if not blocks:
                    del self._idle[size]
        for block in doomed:
            with suppress(DeviceError):
                self.allocator.free(block)

"""Copies from a GPU into pinned slots.

They have a stream of their own, since they wait for the caller's kernels, and reads must not.
"""

from collections.abc import Callable

from npystream._typing import Bytes
from npystream.memory._copies import CopyStream, Done
from npystream.memory._cuda import PinnedAllocator
from npystream.memory._gpu import Gpu
from npystream.memory._outgoing import DeviceRange
from npystream.memory._pool import Lease, Pool
from npystream.memory._slabs import shared_slab_size
from npystream.memory._streams import ANY_STREAM

MOST_QUEUED = 8
"""With more copies than this under way, :meth:`Downloads.copy` blocks."""


class Downloads:
    """The pinned slots and the copy stream for one GPU."""

    def __init__(self, device: str, room: Callable[[], int], on_failure: Done) -> None:
        self._gpu = gpu = Gpu(device)
        self.slots = Pool(PinnedAllocator(gpu), room)
        try:
            self._copies = CopyStream(gpu, MOST_QUEUED, on_failure=on_failure, on_end=self._free)
        except BaseException:
            gpu.close()
            raise

    def slot(self, nbytes: int) -> tuple[Lease, Bytes]:
        """Lease a slot. Its bytes are valid while the lease lives."""
        lease = self.slots.acquire(nbytes, slab=shared_slab_size(nbytes))
        assert lease.block.host is not None
        return lease, lease.block.host[:nbytes]

    def copy(self, source: DeviceRange, slot: Lease, done: Done) -> None:
        """Queue a copy. Either this raises, or ``done`` is called once; it must hold ``source``."""
        if ANY_STREAM in source.array.streams:
            with self._gpu.calls("wait for an array") as runtime:
                source.array.wait(runtime)
        move = slot.block.address, source.array.address + source.start, source.nbytes
        kind, after = self._gpu.runtime.memcpyDeviceToHost, [event.ptr for event in source.events]
        self._copies.queue([move], kind, [slot], done, after)

    def close(self, patience: float) -> bool:
        """Free the slots once the copies have ended. Say whether they have, in so many seconds."""
        return self._copies.close(patience)

    def _free(self) -> None:
        self._gpu.close()
        self.slots.close()

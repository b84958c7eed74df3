"""What every store does, and one file of a store."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from npystream._typing import Bytes, Ints
from npystream.errors import Error, FormatError
from npystream.io.storage._descriptors import KeptFiles
from npystream.io.storage._table import Buffer, Outcome, gather_rows
from npystream.io.storage._ways import Ways
from npystream.memory._staging import Stage

if TYPE_CHECKING:
    from npystream.io.storage._listing import Listing


class NeedsHost(Exception):
    """What was begun on the device has to be done again, whole, on the pinned path."""


def changed(path: str | None) -> FormatError:
    """Return the error for a file that is no longer what its header said."""
    return FormatError(
        "the file was changed, replaced or cut short after its header was read; finish writing "
        "files before reading them, then make a new source",
        path=path,
    )


class Store(ABC):
    """Runs read tables over one listing, and counts their bytes. For one thread at a time."""

    most_files = 1024
    """How many files are worth putting in one piece."""
    runs_plans = False
    """Whether :meth:`run_plan` can be called."""
    mappings: object = None
    """Where mappings are kept from one store to the next; see ``new_mappings``."""
    on_host = True
    """Whether the host can see what was read."""

    def __init__(self, listing: "Listing", ways: Ways, kept: KeptFiles | None = None) -> None:
        self.listing, self.ways = listing, ways
        # Direct reads set a flag on their descriptor, so threads cannot share one.
        self._kept = None if ways.direct else kept
        self.bytes_read = 0

    def fresh(self) -> "Store":
        """Return a store like this one, for another thread."""
        return self.listing.store(self.ways, self._kept)

    @abstractmethod
    def read(
        self, files: Ints, rows: Ints, buffers: Sequence[Buffer], *, stat: bool = False
    ) -> Outcome:
        """Run a table; see :func:`npystream.io.storage._table.read_table`."""

    @abstractmethod
    def failure(self, file: int, got: int) -> Error | OSError:
        """Return the error behind a row's negative result."""

    def path(self, file: int) -> str | None:
        """Return what errors call a file."""
        return self.listing.path(file)

    def size_of(self, stamp: Ints) -> int:
        """Return the size of a file with this stamp."""
        return int(stamp[0])

    def location(self, file: int) -> bytes | None:
        """Return a file's absolute path, if the system can open it."""
        return None

    def may_be_folder(self, file: int, got: int, head: bytes) -> bool:
        """Say whether a path might be a folder, given what came of reading its start."""
        return False

    def is_absent(self, file: int, got: int) -> bool:
        """Say whether a row's negative result means only that there is no such file."""
        return False

    def run_plan(self, *parts: object) -> Ints:
        """Run a plan in the extension, and return the samples that it left; see ``plan.h``."""
        raise NotImplementedError

    def read_held(self, file: int, offset: int, length: int) -> bytes | None:
        """Return a range without a table, if that is cheaper and all goes well."""
        return None

    def holding(self, files: Ints | Sequence[int]) -> AbstractContextManager[None]:
        """Keep ``files`` open, for every read in the block to borrow. Blocks may nest."""
        return nullcontext()

    def most_held(self, threads: int) -> int:
        """Return how many files each of ``threads`` may hold, or prefetch the headers of."""
        return 1

    def prefetch(self, ranges: Iterable[tuple[int, int, int]]) -> None:  # noqa: B027
        """Note that each (file, start, stop) is about to be read."""

    def prefetch_headers(self, files: Ints, parse: Callable[[Any], None]) -> None:  # noqa: B027
        """Note that these files' headers come next. ``parse`` may be given files, to try them."""

    def reply_bytes(self, ranges: int, nbytes: int) -> int:
        """Return the most memory that a store holds of its own, to read ranges of this total."""
        return 0

    def staged(self, stage: Stage) -> "Store":
        """Return a store whose first buffers stand for the stage's spans, on the device.

        Raises:
            NeedsHost: This store has no such way. The result's reads may raise it too.
        """
        raise NeedsHost


class StoredFile:
    """File ``number`` of a store. If a ``stamp`` is given, the file must keep it.

    One that is only ``seen`` is not checked.
    """

    def __init__(
        self,
        store: Store,
        number: int,
        size: int,
        stamp: Ints | None = None,
        head: bytes = b"",
        *,
        seen: Ints | None = None,
    ) -> None:
        self.path: str | None = store.path(number)
        self.size = size
        self._store, self.number, self._stamp, self._head = store, number, stamp, head
        self._seen = stamp if seen is None else seen

    @property
    def location(self) -> bytes | None:
        return self._store.location(self.number)

    @property
    def version(self) -> bytes | None:
        return self._seen.tobytes() if self._seen is not None and self._seen.any() else None

    def read(self, offset: int, length: int) -> bytes:
        if offset + length <= len(self._head):
            return self._head[offset : offset + length]
        if (data := self._store.read_held(self.number, offset, length)) is not None:
            return data
        self.gather(np.array([offset]), length, out := np.empty(length, np.uint8))
        return out.tobytes()

    def gather(self, offsets: Ints, length: int, out: Bytes) -> None:
        rows, stamp = gather_rows(offsets, length), self._stamp
        outcome = self._store.read(np.array([self.number]), rows, [out], stat=stamp is not None)
        if outcome.incomplete and (got := int(outcome.got.min())) < 0:
            raise self._store.failure(self.number, got)
        if outcome.incomplete or (stamp is not None and not outcome.bears(stamp)):
            raise changed(self.path)

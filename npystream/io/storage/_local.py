"""The store for files that the system can open."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from npystream._trace import traced
from npystream._typing import Ints
from npystream.io import native
from npystream.io.storage import _table
from npystream.io.storage._descriptors import spare_descriptors
from npystream.io.storage._kvikio import KvikioStore
from npystream.io.storage._search import unexpanded
from npystream.io.storage._store import Store
from npystream.io.storage._table_fallback import OPEN_FLAGS
from npystream.memory._staging import Stage

_MOST_HELD = 16
_MAP_CACHED, _MAP_ALWAYS = 1, 2
_DESCRIPTORS = "raise the limit with ulimit -n, or give the engine fewer threads"
_GLOB = (
    "a glob is expanded only when it is a source's one path; give each to a source of its own, "
    "and join those with ns.concat"
)
_REMEDIES = {
    errno.EAGAIN: "another program kept its lease on the file for a minute; close the file there",
    errno.ENOENT: "check the path, and that nothing has moved or deleted the file",
    errno.EACCES: "check the permissions of the file and of its folders",
    errno.EISDIR: (
        "a list of paths must hold files or Zarr stores; pass a folder by itself to search it"
    ),
    errno.ESPIPE: "this is a pipe, socket or device; save its contents to a regular file",
    errno.EIO: "the storage failed to deliver the file; check the disk or mount",
    errno.EMFILE: _DESCRIPTORS,
    errno.ENFILE: _DESCRIPTORS,
}


class LocalStore(Store):
    """Runs tables in the read loop, on descriptors that are held, kept, or opened for one table."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.runs_plans = native.BUILT
        self._held: dict[int, int] = {}

    @traced("read")
    def read(
        self, files: Ints, rows: Ints, buffers: Sequence[_table.Buffer], *, stat: bool = False
    ) -> _table.Outcome:
        listing, ways, kept, fds = self.listing, self.ways, self._kept, None
        if self._held:
            fds = np.array([self._held.get(file, -1) for file in files.tolist()], np.int32)
        elif kept is not None:
            fds = kept.descriptors(files)
        outcome = _table.read_table(
            listing.blob,
            listing.starts,
            files,
            rows,
            buffers,
            fds=fds,
            stat=stat,
            way=ways.way,
            mappings=self.mappings if ways.mmap else None,
            depth=spare_descriptors() if len(rows) > 1 else 0,
        )
        ways.note(outcome.ways)
        self.bytes_read += outcome.bytes_read
        return outcome

    @traced("read")
    def run_plan(self, *parts: object) -> Ints:
        listing, ways, kept = self.listing, self.ways, self._kept and self._kept.table
        maps = _MAP_ALWAYS if ways.mmap else _MAP_CACHED
        files = (
            listing.blob,
            listing.starts,
            kept,
            self.mappings,
            ways.way,
            maps,
            spare_descriptors(),
        )
        left, bytes_read, taken = _table.run_plan(files, *parts)
        ways.note(taken)
        self.bytes_read += bytes_read
        return left

    def read_held(self, file: int, offset: int, length: int) -> bytes | None:
        if file in self._held and self.ways.way == _table.BUFFERED:
            with suppress(OSError):  # the table tries again, and explains
                if len(data := os.pread(self._held[file], length, offset)) == length:
                    self.bytes_read += length
                    return data
        return None

    @contextmanager
    def holding(self, files: Ints | Sequence[int]) -> Iterator[None]:
        opened, borrowed = [], set()
        try:
            for file in map(int, files):
                if file not in self._held:
                    opened.append(file)
                    kept = -1 if self._kept is None else self._kept.descriptors(np.array([file]))[0]
                    if kept >= 0:
                        borrowed.add(file)
                        self._held[file] = int(kept)
                        continue
                    with suppress(OSError):  # its read reports it
                        self._held[file] = os.open(self.listing.absolute(file), OPEN_FLAGS)
            yield
        finally:
            for file in opened:
                if (descriptor := self._held.pop(file, None)) is not None and file not in borrowed:
                    # Nothing was written, and the descriptor is released even by a failed close.
                    with suppress(OSError):
                        os.close(descriptor)

    def location(self, file: int) -> bytes:
        return self.listing.absolute(file)

    def may_be_folder(self, file: int, got: int, head: bytes) -> bool:
        return got == -errno.EISDIR

    def is_absent(self, file: int, got: int) -> bool:
        """A link to nowhere is not, be it the file or a folder above: its disk may be unmounted."""
        if got != -errno.ENOENT:
            return False
        path = self.listing.absolute(file)
        while not os.access(path, os.F_OK, follow_symlinks=False) and path != b"/":
            path = os.path.dirname(path)
        return os.access(path, os.F_OK)

    def most_held(self, threads: int) -> int:
        return min(max(spare_descriptors() // threads, 1), _MOST_HELD)

    def staged(self, stage: Stage) -> Store:
        return KvikioStore(self, stage)

    def failure(self, file: int, got: int) -> OSError:
        reason = os.strerror(-got)
        if note := self.listing.note(file):
            reason = f"{reason}, {note}"
        path, remedy = self.listing.path(file), _REMEDIES.get(-got)
        if -got == errno.ENOENT:
            remedy = unexpanded(path) or (_GLOB if "*" in path or "?" in path else remedy)
        return OSError(-got, f"{reason} ({remedy})" if remedy else reason, path)

"""The read table over objects.

Replies are fetched in rounds of bounded size, and copied into the buffers by the calling thread.
A store remembers the first stamp that it saw on each object, and takes no byte with another.
"""

import errno
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from npystream._trace import traced
from npystream._typing import Ints
from npystream.errors import FormatError
from npystream.io.storage._store import Store, changed
from npystream.io.storage._table import Buffer, Outcome
from npystream.io.storage._walk import NAMED_AS_A_FILE, named_as_zarr
from npystream.io.storage._ways import Ways
from npystream.io.storage.remote._client import Site
from npystream.io.storage.remote._faults import NO_OBJECT, Fault
from npystream.io.storage.remote._fetch import ByteRange, ObjectRanges, Reply, Stamp, fetch
from npystream.io.storage.remote._retries import Outage

if TYPE_CHECKING:
    from npystream.io.storage.remote._listing import RemoteListing

Range = tuple[int, int, int]
"""A file, a start and a stop."""

_MAX_GAP = 128 << 10
"""A gap of this size is read through, which costs less than another round trip."""
_REQUEST_BYTES = 4 << 20
_ROUND_REQUESTS = 1024
_HEAD = 16 << 10
_HEADER_ROUNDS = 5
_CHANGED = Fault(errno.ESTALE, "", "")


class _FetchedPart:
    """An object as far as it has been prefetched. A read of anything else is noted, and fails."""

    location = version = None

    def __init__(self, store: "RemoteStore", file: int, size: int, lacking: set[Range]) -> None:
        self.path, self.size = store.listing.path(file), size
        self._store, self._file, self._lacking = store, file, lacking

    def read(self, offset: int, length: int) -> bytes:
        if (data := self._store.prefetched(self._file, offset, length)) is not None:
            return bytes(data)
        start = max(min(offset, self.size - _HEAD), 0)
        self._lacking.add((self._file, start, offset + max(length, _HEAD)))
        raise FormatError("not fetched yet")


class RemoteStore(Store):
    """Runs read tables as range requests."""

    listing: "RemoteListing"
    most_files = 256  # each costs a request, and a job's first batch waits for them all

    def __init__(self, listing: "RemoteListing", ways: Ways) -> None:
        local = {
            "direct=True": ways.direct,
            "mmap=True": bool(ways.mmap),
            'transport="kvikio"': ways.kvikio,
        }
        for option in filter(local.get, local):
            raise ValueError(
                f"{listing.path(0)}: {option} is for local files, but this is a Remote; read it "
                "with an engine that leaves the option out"
            )
        super().__init__(listing, ways)
        self._stamps: dict[int, Stamp] = {}
        self._faults: dict[int, Fault] = {}
        self._ahead: dict[int, list[Reply]] = {}
        self._outages: dict[Hashable, Outage] = {}

    @traced("read")
    def read(
        self, files: Ints, rows: Ints, buffers: Sequence[Buffer], *, stat: bool = False
    ) -> Outcome:
        before, listed, table = self.bytes_read, files.tolist(), rows.tolist()
        views = [np.frombuffer(buffer, np.uint8) for buffer in buffers]
        got = [0] * len(table)
        needs: defaultdict[int, list[tuple[int, int, int]]] = defaultdict(list)

        def copy(row: int, start: int, data: memoryview) -> None:
            _, offset, _, buffer, dest = table[row]
            at = dest + start - offset
            views[buffer][at : at + len(data)] = data
            got[row] += len(data)

        for row, (key, offset, length, _, _) in enumerate(table):
            if length and (data := self.prefetched(listed[key], offset, length)) is not None:
                copy(row, offset, data)
            elif length:
                needs[listed[key]].append((offset, offset + length, row))
        used = {key: listed[key] for key in {row[0] for row in table}}
        served = {
            (file, start, stop): parts
            for file, wanted in needs.items()
            for start, stop, parts in _merged(wanted, min(_REQUEST_BYTES, self.ways.reply_bytes))
        }
        for file in set(used.values()) - needs.keys() - self._stamps.keys():
            served[file, 0, 1] = []  # only for its stamp
        for request, reply in self._fetch(served):
            for start, stop, row in served[request]:
                copy(row, start, reply.data[start - reply.start : stop - reply.start])

        stamps = np.zeros((len(files), 3), np.int64)
        for key, file in used.items():
            if file not in self._faults:
                stamps[key] = self._stamps[file]
        for row, (key, *_) in enumerate(table if self._faults else ()):
            if fault := self._faults.get(listed[key]):
                got[row] = -fault.code
        counts = np.array(got, np.int64)
        incomplete = sum(count != row[2] for count, row in zip(got, table, strict=True))
        return Outcome(incomplete, self.bytes_read - before, counts, stamps if stat else None)

    def most_held(self, threads: int) -> int:
        return 64

    def reply_bytes(self, ranges: int, nbytes: int) -> int:
        return min(nbytes + ranges * _MAX_GAP, 2 * self.ways.reply_bytes)  # a round, and prefetch

    @traced("read")
    def prefetch_headers(self, files: Ints, parse: Callable[[Any], None]) -> None:
        """Parse every file as far as the bytes at hand allow, fetch what each lacks, repeat."""
        self._ahead = {}
        wanted = {(file, 0, _HEAD) for file in files.tolist()}
        for _ in range(_HEADER_ROUNDS):
            fetched, wanted = self._keep(sorted(wanted)), set()
            for file in fetched:
                parse(_FetchedPart(self, file, self._stamps[file][0], wanted))

    @traced("read")
    def prefetch(self, ranges: Iterable[Range]) -> None:
        self._keep([r for r in set(ranges) if self.prefetched(r[0], r[1], r[2] - r[1]) is None])

    def failure(self, file: int, got: int) -> FormatError | OSError:
        fault, path = self._faults[int(file)], self.listing.path(file)
        return changed(path) if fault is _CHANGED else fault.error(path, self.listing.note(file))

    def may_be_folder(self, file: int, got: int, head: bytes) -> bool:
        """A web server may answer for a folder with a page, a redirection or a refusal."""
        fault, url = self._faults.get(file), self.listing.path(file)
        if fault is None and not head.startswith(b"<"):
            return not head and named_as_zarr(url)
        if named_as_zarr(url):
            return fault is None or not fault.transient
        return fault in (None, NO_OBJECT) and not NAMED_AS_A_FILE.search(url)

    def is_absent(self, file: int, got: int) -> bool:
        return self._faults[int(file)] is NO_OBJECT

    def _keep(self, ranges: list[Range]) -> set[int]:
        """Fetch as many of ``ranges`` as there is room to keep. Return the files that came."""
        room = self.ways.reply_bytes - sum(
            len(r.data) for replies in self._ahead.values() for r in replies
        )
        chosen, files = [], set()
        for file, start, stop in ranges:
            if 0 < stop - start <= room:
                chosen.append((file, start, stop))
                room -= stop - start
        for (file, _, _), reply in self._fetch(chosen):
            self._ahead.setdefault(file, []).append(reply)
            files.add(file)
        return files

    def prefetched(self, file: int, offset: int, length: int) -> memoryview | None:
        """Return a range, if it has been read ahead."""
        for start, data, (size, _, _) in self._ahead.get(file, ()):
            if start <= offset and min(offset + length, size) <= start + len(data):
                return data[offset - start : offset - start + length]
        return None

    def _fetch(self, ranges: Iterable[Range]) -> Iterator[tuple[Range, Reply]]:
        """Yield the replies that can be trusted, and note a fault for the files of the rest."""
        pending: defaultdict[int, list[ByteRange]] = defaultdict(list)
        size = count = 0
        for file, start, stop in ranges:
            if size + stop - start > self.ways.reply_bytes or count == _ROUND_REQUESTS:
                yield from self._fetch_round(pending)
                pending, size, count = defaultdict(list), 0, 0
            if file not in self._faults:
                pending[file].append((start, stop))
                size, count = size + stop - start, count + 1
        yield from self._fetch_round(pending)

    def _fetch_round(self, pending: dict[int, list[ByteRange]]) -> Iterator[tuple[Range, Reply]]:
        wanted, began = {}, time.monotonic()
        for file, ranges in pending.items():
            site = self.listing.site(file)
            outage = self._outages.get(site.server) if self._outages else None
            if outage and outage.verdict:
                self._faults[file] = outage.verdict
            else:
                since = outage.since if outage else None
                wanted[file] = ObjectRanges(site, self.listing.path(file), ranges, since)
        if results := fetch(list(wanted.values())):
            self.ways.taken.add("remote")
        if self._outages or any(isinstance(result, Fault) for result in results):
            self._note_outages([each.site for each in wanted.values()], results, began)
        for file, result in zip(wanted, results, strict=True):
            if isinstance(result, Fault):
                self._faults[file] = result
                continue
            for (start, stop), reply in zip(pending[file], result, strict=True):
                self.bytes_read += len(reply.data)
                if self._stamps.setdefault(file, reply.stamp) == reply.stamp:
                    yield (file, start, stop), reply
                else:
                    self._faults[file] = _CHANGED

    def _note_outages(
        self, sites: list[Site], results: list[list[Reply] | Fault], began: float
    ) -> None:
        """A server's outage starts with a round that it fails whole, and ends with an answer."""
        lost: dict[Hashable, tuple[Site, list[Fault]]] = {}
        answered = set()
        for site, result in zip(sites, results, strict=True):
            if isinstance(result, Fault) and (result.transient or result.shared):
                lost.setdefault(site.server, (site, []))[1].append(result)
            else:
                answered.add(site.server)
        for server, (site, faults) in lost.items():
            self._outages.setdefault(server, Outage(site.retries, began)).add(faults)
        for server in answered:
            self._outages.pop(server, None)


def _merged(rows: list[Range], most: int) -> list[tuple[int, int, list[Range]]]:
    """Join near ranges and cut long ones. Each request comes with the parts of rows it serves."""
    requests: list[tuple[int, int, list[tuple[int, int, int]]]] = []
    cuts = (
        (at, min(at + most, stop), row)
        for start, stop, row in rows
        for at in range(start, stop, most)
    )
    for cut in sorted(cuts):
        start, stop, _ = cut
        if requests:
            first, last, parts = requests[-1]
            if start <= last + _MAX_GAP and stop - first <= most:
                parts.append(cut)
                requests[-1] = (first, max(last, stop), parts)
                continue
        requests.append((start, stop, [cut]))
    return requests

"""Samples of chunked arrays: their chunks are fetched in rounds, decoded, and copied from."""

import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from npystream._typing import Bytes, Ints
from npystream.errors import FormatError, LimitError
from npystream.io import native
from npystream.io.formats._chunked import ABSENT, Chunked, about
from npystream.io.formats._codec_libraries import NativeChain, native_chain
from npystream.io.formats._format import StoredArray
from npystream.io.reading._chunk_fetch import ChunkedFiles, Fetch
from npystream.io.reading._chunk_grid import (
    Boxes,
    boxes_in,
    chunks_of,
    copies_for,
    members_of,
    present_users,
    row_users,
)
from npystream.io.reading._decoded_chunks import DecodedChunks, Entry
from npystream.io.reading._sample_read import SampleRead
from npystream.io.storage._ways import Ways

_MOST_PER_ROUND = 8192
_OVER_BUDGET = "more than half of host_memory"
_NO_BYTES = np.empty(0, np.uint8)

Acquire = Callable[[int], Bytes]


class Sharing(NamedTuple):
    """Where rows keep the chunks that they share, and the bytes from one row to the next."""

    kept: DecodedChunks
    hop: int


def working_bytes(stored: StoredArray, ways: Ways) -> int:
    """Return about how much memory a worker needs to read from a chunked array."""
    largest = max(chunks_of(member).chain.widest for member in members_of(stored))
    return min(ways.reply_bytes, stored.nbytes) + 3 * min(largest, ways.chunk_bytes)


def check_chunks(stored: StoredArray, ways: Ways, path: str | None) -> None:
    """Refuse an array whose chunks the budget cannot hold."""
    for storage in map(chunks_of, members_of(stored)):
        if storage.chain.widest > ways.chunk_bytes:
            raise _too_large(storage, _OVER_BUDGET, path)


def _too_large(storage: Chunked, cause: str, path: str | None) -> LimitError:
    text = (
        f"a chunk takes {storage.chain.widest:,} bytes, {cause}; raise Engine(host_memory=...) if "
        "the machine has room, or write the array with smaller chunks"
    )
    return LimitError(about(storage.name, text), path=path)


def read_chunked(
    stored: StoredArray,
    read: SampleRead,
    files: ChunkedFiles,
    samples: tuple[Ints, Ints, Ints],
    out: Bytes,
    acquire: Acquire = lambda nbytes: np.empty(nbytes, np.uint8),
    sharing: Sharing | None = None,
) -> dict[int, BaseException]:
    """Put into ``out`` what ``read`` finishes. Return the errors of the samples that fail.

    ``samples`` has each one's index into ``files``, its start in the array, and its place.
    """
    (which, starts, places), errors = samples, dict[int, BaseException]()
    if read.run_length:
        assert read.sections is not None
        for member, boxes in boxes_in(stored, read.sections, read.stored.itemsize, starts, places):
            _Copying(member, boxes, files, which, out, acquire, errors).run(sharing)
    return errors


class _Copying:
    """Some boxes of one member, on their way to ``out``. Chunks go by their index in ``copies``."""

    def __init__(
        self,
        member: StoredArray,
        boxes: Boxes,
        files: ChunkedFiles,
        which: Ints,
        out: Bytes,
        acquire: Acquire,
        errors: dict[int, BaseException],
    ) -> None:
        self._member, self._boxes, self._files = member, boxes, files
        self._storage, self._copies = chunks_of(member), copies_for(member, boxes, which)
        self._out, self._acquire, self._errors = out, acquire, errors
        fitting = files.store.ways.reply_bytes // self._storage.chain.widest
        self._per_round = min(max(fitting, 1), _MOST_PER_ROUND)

    def run(self, sharing: Sharing | None) -> None:
        copies, limit = self._copies, self._files.store.ways.chunk_bytes
        chunks = np.arange(len(copies.numbers))
        if self._storage.chain.widest > limit:
            self._too_large(chunks, _OVER_BUDGET)
        elif sharing is None or not sharing.kept.limit:
            self._decode_all(chunks)
        else:
            self._share(chunks, sharing)

    def _decode_all(self, chunks: Ints) -> None:
        for first in range(0, len(chunks), self._per_round):
            self._decode(chunks[first : first + self._per_round], {})

    def _share(self, chunks: Ints, sharing: Sharing) -> None:
        copies, nbytes = self._copies, self._storage.chain.nbytes
        users = row_users(self._member, self._boxes, copies, sharing.hop).tolist()
        present, array = present_users(copies).tolist(), id(self._storage.finder)
        places = np.column_stack((self._files.numbers[copies.files], copies.numbers)).tolist()
        keys: list[Hashable] = [(array, file, number) for file, number in places]
        found = sharing.kept.find(keys, present)
        others = {k: entry for k, entry in enumerate(found) if entry is not None}
        missing = [k for k, entry in enumerate(found) if entry is None]
        del found
        for first in range(0, len(missing), self._per_round):
            self._copy_from(others, wait=False)
            some, done = missing[first : first + self._per_round], threading.Event()
            try:
                asked = [(keys[k], present[k], users[k]) for k in some]
                claimed = zip(some, sharing.kept.claim(asked, nbytes, done), strict=True)
                entries = {k: entry for k, entry in claimed if entry is not None}
                others |= {k: entry for k, entry in entries.items() if entry.done is not done}
                if own := [k for k in some if k not in others]:
                    self._decode(np.array(own), entries)
            finally:
                done.set()
        self._copy_from(others, wait=True)

    def _copy_from(self, others: dict[int, Entry], *, wait: bool) -> None:
        """Copy from the chunks that others have decoded, and take them out of ``others``."""
        ready = sorted(k for k, e in others.items() if e.done.is_set() or (wait and e.done.wait()))
        found = {k: data for k in ready if (data := others.pop(k).data) is not None}
        self._copy(found)
        self._decode_all(np.array([k for k in ready if k not in found], np.int64))

    def _decode(self, chunks: Ints, entries: dict[int, Entry]) -> None:
        """Fetch, decode and copy from one round. Those with ``entries`` are kept in them."""
        try:
            decoded = self._round(chunks, entries)
        except MemoryError:
            self._too_large(chunks, "more than the system would give")
            return
        for k in entries.keys() & decoded.keys():
            entries[k].data = decoded[k] if decoded[k].flags.owndata else decoded[k].copy()

    def _round(self, chunks: Ints, entries: dict[int, Entry]) -> dict[int, Bytes]:
        copies, storage = self._copies, self._storage
        which, numbers = copies.files[chunks], copies.numbers[chunks]
        fetch = Fetch(self._member, self._files, which, numbers, self._acquire)
        fetched, results = fetch.run(), dict[int, Bytes]()
        decoded, errors, lengths = fetched.decoded, fetched.errors, fetched.lengths
        pending = lengths != ABSENT
        if len(absent := np.flatnonzero(~pending)):
            decoded |= dict.fromkeys(absent.tolist(), self._absent_chunk())
        pending[[*decoded, *errors]] = False
        left = np.flatnonzero(pending)
        chain = native.BUILT and storage.recast is None and native_chain(storage.chain.codecs)
        if chain and len(left):
            rows = np.full((len(left), 5), -1)
            rows[:, 0], rows[:, 1] = fetched.offsets[left], lengths[left]
            rows[:, 2], listed = fetched.skipped[left], chunks[left].tolist() if entries else []
            kept = [at for at, k in enumerate(listed) if k in entries]
            rows[kept, 3] = np.arange(len(kept))
            buffers = tuple(np.empty(storage.chain.nbytes, np.uint8) for _ in kept)
            faults = self._run(chain, chunks[left], rows, fetched.encoded, buffers)
            results = {listed[at]: b for at, b in zip(kept, buffers, strict=True) if not faults[at]}
            left = left[faults != 0]
        for at in left.tolist():
            data = fetched.encoded[fetched.offsets[at] :][: lengths[at]]
            try:
                decoded[at] = storage.chain.undo(data, fetched.skipped.item(at))
            except FormatError as error:
                errors[at] = fetch.damaged(at, error.args[0])
        for at, failure in errors.items():
            self._fail(chunks.item(at), failure)
        own = {chunks.item(at): self._recast(decoded[at]) for at in sorted(decoded.keys() - errors)}
        self._copy(own)
        return results | own

    def _absent_chunk(self) -> Bytes:
        chunk, item = np.zeros(self._storage.chain.nbytes, np.uint8), self._storage.fill
        if item:
            chunk.reshape(-1, self._member.dtype.itemsize)[:, : len(item)] = list(item)
        return chunk

    def _recast(self, chunk: Bytes) -> Bytes:
        if (own := self._storage.recast) is None:
            return chunk
        return chunk.view(own).astype(self._member.dtype).view(np.uint8)

    def _copy(self, decoded: dict[int, Bytes]) -> None:
        """Copy from decoded chunks, which ascend."""
        if not decoded:
            return
        chunks, copies = np.fromiter(decoded, np.int64), self._copies
        if native.BUILT and (chain := native_chain(())):
            rows = np.full((len(chunks), 5), -1)
            rows[:, 3] = np.arange(len(chunks))
            buffers = tuple(d if d.flags.writeable else d.copy() for d in decoded.values())
            self._run(chain, chunks, rows, _NO_BYTES, buffers)
            return
        inner, outer = ((*steps, 1) for steps in copies.steps.T.tolist())
        for k, data in decoded.items():
            for source, place, *box in copies.table[slice(*copies.edges[k : k + 2])].tolist():
                found = np.ndarray((*box, copies.item), np.uint8, data, source, inner)
                np.ndarray(found.shape, np.uint8, self._out, place, outer)[...] = found

    def _run(
        self, chain: NativeChain, chunks: Ints, rows: Ints, encoded: Bytes, kept: tuple[Bytes, ...]
    ) -> Ints:
        copies, sizes = self._copies, (self._storage.chain.nbytes, self._storage.chain.room)
        table, rows[:, 4] = copies.of(chunks)
        faults = np.empty(len(rows), np.int64)
        native.extension.decode_chunks(
            *chain, *sizes, encoded, rows, kept, table, copies.steps, copies.item, self._out, faults
        )
        return faults

    def _too_large(self, chunks: Ints, cause: str) -> None:
        store, numbers = self._files[:2]
        for k in chunks.tolist():
            path = store.path(int(numbers[self._copies.files[k]]))
            self._fail(k, _too_large(self._storage, cause, path))

    def _fail(self, chunk: int, error: BaseException) -> None:
        first, last = self._copies.edges[chunk : chunk + 2]
        for sample in self._copies.samples[first:last].tolist():
            self._errors.setdefault(sample, error)

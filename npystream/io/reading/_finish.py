"""What is done to a group's samples after the table has run: decode, check, convert and place."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from npystream._trace import traced
from npystream._typing import Bytes, Ints, Shape
from npystream.errors import Error, FormatError
from npystream.io.formats._format import dense_strides
from npystream.io.reading._chunk_fetch import ChunkedFiles
from npystream.io.reading._chunk_read import Sharing, read_chunked
from npystream.io.reading._request import Group, Request, Scratch
from npystream.io.reading._storage_kinds import (
    is_chunked,
    is_encoded,
    mismatches,
    origin,
    read_sample,
    read_whole,
)
from npystream.io.storage._bytes import MemoryStore
from npystream.io.storage._store import Store, StoredFile
from npystream.io.storage._table import Buffer


class Part(NamedTuple):
    """A group, and where its samples go."""

    group: Group
    buffer: int
    places: Ints
    """Each sample's offset in the buffer."""
    strides: Shape | None = None
    """Those of the padded sample, if padding breaks the sample up."""
    padding: "Padding | None" = None


class Padding(NamedTuple):
    """Slots that are covered with copies of one item, before their samples are read."""

    starts: Ints
    nbytes: int
    item: bytes

    def write(self, buffer: Bytes) -> None:
        """Cover the slots."""
        slot = np.frombuffer(self.item * (self.nbytes // len(self.item)), np.uint8)
        scatter(buffer, self.starts, slot[None])


def part_for(
    group: Group, buffer: int, slots: Ints, box: Shape | None, fill: Callable[[], bytes]
) -> Part:
    """Place a group's samples in their slots, which have the shape ``box`` or else their own."""
    read, frame = group.read, group.read.frame
    box = read.padded_shape if box is None else box
    if box == read.shape or not (nbytes := math.prod(box) * read.dtype.itemsize):
        return Part(group, buffer, slots)
    padding, strides = Padding(slots, nbytes, fill()), dense_strides(box, read.dtype.itemsize)
    if not read.nbytes:
        return Part(group, buffer, slots, None, padding)
    places = slots + sum(map(operator.mul, frame.corner, strides)) if frame else slots
    return Part(group, buffer, places, None if box[1:] == read.shape[1:] else strides, padding)


class FinishStep(NamedTuple):
    """A part that is not done when the table has run."""

    part: Part
    buffer: int
    places: Ints
    """Where its samples are read to: their final places, or back to back in scratch."""
    packed: bool
    """Whether the final places are back to back."""
    first_checksum: int


def step_for(part: Part, scratch: int, scratch_used: int, checksums_used: int) -> FinishStep | None:
    """Decide whether a part needs finishing, and where it is read to."""
    group, buffer, places, strides, _ = part
    read, count = group.read, len(places)
    plain = read.plain and strides is None
    if plain and not group.checksums and not group.indirect:
        return None
    packed = strides is None and (count == 1 or bool((np.diff(places) == read.nbytes).all()))
    if not (plain or (packed and read.in_place)):
        buffer, places = scratch, scratch_used + np.arange(count) * read.raw_nbytes
    return FinishStep(part, buffer, places, packed, checksums_used)


def scatter(buffer: Bytes, places: Ints, samples: Bytes) -> None:
    """Copy the rows of ``samples`` to their places in ``buffer``."""
    if size := samples.shape[1]:
        np.ndarray((len(buffer) - size + 1, size), np.uint8, buffer, 0, (1, 1))[places] = samples


def groups_of(labels: Ints) -> list[Ints]:
    """Split ``range(len(labels))`` by label, keeping each part in ascending order."""
    order = np.argsort(labels, kind="stable")
    edges = [0, *(np.flatnonzero(np.diff(labels[order])) + 1).tolist(), len(order)]
    return [order[start:stop] for start, stop in pairwise(edges)] if len(order) else []


@dataclass
class Finisher:
    """Runs the finishing steps of one run of a read plan. Failures go to the request."""

    request: Request
    store: Store
    file_of: Callable[[int], tuple[int, Ints | None]]
    """From a value of a group's ``files`` to the file's number and the stamp that the table saw."""
    numbers_of: Callable[[Ints], Ints]
    """The same, for only the numbers of many."""
    buffers: Sequence[Buffer]
    checksums: bytearray
    scratch: Scratch
    unproven: set[int]
    """Positions that hold garbage, so that errors about them mean nothing."""

    @traced("finish")
    def run(self, step: FinishStep) -> None:
        """Complete one part."""
        group, raw = step.part.group, np.asarray(self.buffers[step.buffer])
        if is_chunked(group.stored):
            self._from_chunks(step, raw)
        elif group.cached:
            for alike in groups_of(group.files) if group.read.run_length else ():
                self._attempt(group, alike, functools.partial(self._from_cache, step, raw, alike))
        elif group.indirect:
            for k in range(len(step.places)):
                self._attempt(group, [k], functools.partial(self._from_file, step, raw, k))
        elif checksums := group.checksums:
            wanted = np.frombuffer(self.checksums, "<u4")[step.first_checksum :]
            wanted = wanted[: len(checksums) * len(step.places)].reshape(len(checksums), -1)
            length = group.read.raw_nbytes
            for k, checksum in mismatches(checksums, raw, step.places, length, wanted):
                self._fail(group, k, FormatError(checksum.advice, path=self._path(group, k)))
        if not group.read.plain or step.part.strides is not None:
            self._convert(step, raw)

    def _attempt(self, group: Group, which: Ints | list[int], action: Callable[[], None]) -> None:
        try:
            if group.positions[which[0]] not in self.unproven:
                action()
        except (Error, OSError) as error:
            for k in which:
                self._fail(group, k, error)

    def _file(self, group: Group, k: int) -> StoredFile:
        number, stamp = self.file_of(group.files[k])
        assert stamp is not None
        # A codec's own checksum proves its bytes.
        checked = None if is_encoded(group.stored) else stamp
        return StoredFile(self.store, number, int(stamp[0]), checked)

    def _from_chunks(self, step: FinishStep, raw: Bytes) -> None:
        group, store = step.part.group, self.store
        assert group.stamps is not None
        keys, firsts, which = np.unique(group.files, return_index=True, return_inverse=True)
        numbers = self.numbers_of(keys)
        files = ChunkedFiles(store, numbers, group.stamps[firsts], group.unchanged, not group.rows)
        sharing = Sharing(self.request.cache.chunks, group.hop) if group.hop else None
        samples = which, group.starts, step.places

        def acquire(nbytes: int) -> Bytes:
            return np.asarray(self.scratch.acquire(max(nbytes, 1)))

        failed = read_chunked(group.stored, group.read, files, samples, raw, acquire, sharing)
        for k, error in failed.items():
            self._fail(group, k, error)

    def _from_file(self, step: FinishStep, raw: Bytes, k: int) -> None:
        group = step.part.group
        out = raw[step.places[k] :][: group.read.raw_nbytes]
        read_sample(self._file(group, k), group.stored, group.read, int(group.starts[k]), out)

    def _from_cache(self, step: FinishStep, raw: Bytes, alike: Ints) -> None:
        group = step.part.group
        read, stored, file = group.read, group.stored, self._file(group, alike[0])
        starts, places = group.starts[alike] - origin(stored), step.places[alike]

        def copy(array: Bytes) -> None:
            if read.sections is not None:
                for start, place in zip(starts.tolist(), places.tolist(), strict=True):
                    out = raw[place : place + read.raw_nbytes]
                    read.collect(MemoryStore([array.data], None).file().gather, start, out)
                return
            run = np.dtype((np.void, read.run_length))
            runs = np.ndarray(len(array) - run.itemsize + 1, run, array, 0, (1,))
            scatter(raw, places, runs[starts[:, None] + read.runs].view(np.uint8))

        key = (id(self.store.listing), self.file_of(group.files[alike[0]])[0], stored)
        self.request.cache.use(key, stored.nbytes, lambda: read_whole(file, stored), copy)

    def _convert(self, step: FinishStep, raw: Bytes) -> None:
        group, buffer, places, strides, _ = step.part
        read, count = group.read, len(places)
        target, size = np.asarray(self.buffers[buffer]), count * read.nbytes
        raw = raw[step.places[0] :][: count * read.raw_nbytes]
        if step.packed:
            out = target[places[0] :][:size]
        else:
            out = raw if read.in_place else np.asarray(self.scratch.acquire(size))[:size]
        for k, error in read.finish(raw, out, count).items():
            error.path = self._path(group, k)
            self._fail(group, k, error)
        if strides is not None:
            item = np.dtype((np.void, read.dtype.itemsize))
            samples = np.ndarray((count, *read.shape), item, out)
            reach = sum((n - 1) * s for n, s in zip(read.shape, strides, strict=True))
            anywhere = (len(target) - reach - item.itemsize + 1, *read.shape)
            np.ndarray(anywhere, item, target, 0, (1, *strides))[places] = samples
        elif not step.packed:
            scatter(target, places, out.reshape(count, -1))

    def _path(self, group: Group, k: int) -> str | None:
        return self.store.path(self.file_of(group.files[k])[0])

    def _fail(self, group: Group, k: int, error: BaseException) -> None:
        if (position := int(group.positions[k])) not in self.unproven:
            self.request.fail(position, error)
